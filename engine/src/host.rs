//! The cluster, as the planner wants to see it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use kindred_catalog::{MemberId, PartitionId, ReadView, Result, Table, TableId};
use kindred_cluster::{Cluster, ClusterState};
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
    cluster: &'a Cluster,
    state: &'a ClusterState,
    /// Noted once, so that a whole plan agrees on it.
    down: Vec<MemberId>,
    /// Those that serve only their primaries, since they are refilling their backups.
    refilling: Vec<MemberId>,
    /// Their backups lack the transaction's own writes.
    left_out: BTreeSet<MemberId>,
}

impl<'a> ClusterLayout<'a> {
    pub fn new(cluster: &'a Cluster, state: &'a ClusterState, left_out: BTreeSet<MemberId>) -> Self {
        let down = state.members.iter().map(|member| member.id).filter(|&member| !cluster.is_up(member));
        let (refilling, down) = down.partition(|&member| cluster.has_primaries_up(member));
        Self { cluster, state, down, refilling, left_out }
    }

    /// Asks again after the members that seem down, which may be back. Says whether there were any.
    pub async fn refresh(&mut self) -> bool {
        let before = self.down.len() + self.refilling.len();
        if before > 0 {
            drop(tokio::time::timeout(REFRESH_TIMEOUT, self.cluster.members()).await);
            *self = Self::new(self.cluster, self.state, std::mem::take(&mut self.left_out));
        }
        before > 0
    }
}

impl Layout for ClusterLayout<'_> {
    fn partition_count(&self) -> u16 {
        self.state.partition_map.partition_count()
    }

    fn readers(&self, table: &Table, partition: PartitionId) -> Result<Vec<MemberId>> {
        let holders = self.state.holders(table, partition);
        let serves = |holder: &MemberId| {
            let has_backups = !self.refilling.contains(holder) && !self.left_out.contains(holder);
            !self.down.contains(holder) && (*holder == holders[0] || has_backups)
        };
        let readers: Vec<MemberId> = holders.iter().copied().filter(serves).collect();
        if readers.is_empty() {
            let detail = format!("No other member has partition {partition} of table \"{}\".", table.name);
            return Err(self.cluster.unreachable(holders[0]).detail(detail));
        }
        Ok(readers)
    }

    fn member_count(&self) -> usize {
        self.state.members.len()
    }

    fn member_name(&self, member: MemberId) -> String {
        self.state.name_of(member)
    }
}
