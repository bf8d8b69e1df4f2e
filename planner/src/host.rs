//! What the planner asks of the member that it runs on. The engine implements both traits.

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use futures::stream::BoxStream;
use kindred_catalog::{MemberId, PartitionId, ReadView, Result, Table, TableId};
use kindred_storage::Visible;

/// This member's rows, and its ways to the others.
#[async_trait]
pub trait Host: Send + Sync {
    fn member_id(&self) -> MemberId;

    /// Returns once this member holds every commit that `view` sees.
    async fn catch_up(&self, view: &ReadView) -> Result<()>;

    fn read(&self, table: TableId, partition: PartitionId, view: &ReadView) -> Result<Vec<Visible>>;

    /// Sends rows on to their holders for the coordinator that issued `ticket`, and returns its receipt.
    async fn insert(&self, ticket: &[u8], rows: BoxStream<'static, Result<RecordBatch>>) -> Result<Vec<u8>>;

    fn channel(&self, member: MemberId) -> Result<BoxCloneSyncChannel>;
}

/// Where the copies are, as of one statement's snapshot.
pub trait Layout: Send + Sync {
    fn partition_count(&self) -> u16;

    fn member_count(&self) -> usize;

    /// The members that can serve a partition now, best first. Fails if there is none.
    fn readers(&self, table: &Table, partition: PartitionId) -> Result<Vec<MemberId>>;

    fn member_name(&self, member: MemberId) -> String;
}
