//! The cluster, as the planner wants to see it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use kindred_catalog::{MemberId, PartitionId, ReadView, Result, SqlError, SqlState, Table, TableId};
use kindred_cluster::{Cluster, ClusterState, Readers, Statement};
use kindred_planner::{Host, Layout};
use kindred_storage::Visible;

use crate::context::Batches;
use crate::dml::insert_delegated;

/// A member that has come back answers at once, and a query that lacks one must fail soon.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(250);

pub struct ClusterHost(pub Arc<Cluster>);

#[async_trait]
impl Host for ClusterHost {
    fn member_id(&self) -> MemberId {
        self.0.member_id()
    }

    async fn catch_up(&self, view: &ReadView) -> Result<()> {
        self.0.wait_applied(view.version).await
    }

    fn read(&self, table: TableId, partition: PartitionId, view: &ReadView) -> Result<Vec<Visible>> {
        self.0.read(table, partition, view)
    }

    async fn insert(&self, ticket: &[u8], rows: Batches) -> Result<Vec<u8>> {
        insert_delegated(&self.0, ticket, rows).await
    }

    fn channel(&self, member: MemberId) -> Result<BoxCloneSyncChannel> {
        self.0.channel(member).map(BoxCloneSyncChannel::new)
    }
}

pub struct ClusterLayout<'a> {
    state: &'a ClusterState,
    readers: Readers<'a>,
}

impl<'a> ClusterLayout<'a> {
    pub fn new(statement: &'a Statement) -> Self {
        Self { state: statement.state(), readers: statement.readers() }
    }
}

/// For a plan that lacked a copy. Says whether planning again could help, since a member that seemed down
/// may be back. Or else waits a moment for a copy that is on its way, which a later snapshot will find.
pub async fn look_again(cluster: &Cluster, state: &ClusterState, error: &SqlError) -> bool {
    if error.state == SqlState::SERIALIZATION_FAILURE {
        cluster.await_moves(state).await;
    }
    let lacks_member = error.state == SqlState::SYSTEM_ERROR;
    if lacks_member {
        drop(tokio::time::timeout(REFRESH_TIMEOUT, cluster.members()).await);
    }
    lacks_member
}

impl Layout for ClusterLayout<'_> {
    fn partition_count(&self) -> u16 {
        self.state.partition_map.partition_count()
    }

    fn readers(&self, table: &Table, partition: PartitionId) -> Result<Vec<MemberId>> {
        self.readers.of(table, partition)
    }

    fn member_count(&self) -> usize {
        self.state.members.len()
    }

    fn member_name(&self, member: MemberId) -> String {
        self.state.name_of(member)
    }
}
