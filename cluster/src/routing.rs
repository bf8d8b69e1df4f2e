//! Where a transaction's reads and writes go, while copies move and members fail.
//!
//! Invariant: all that a transaction locks or writes in one partition of a table goes by one holding,
//! its route. The log refuses the commit unless that route's epoch still stands.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use kindred_catalog::{MemberId, PartitionId, Result, SqlError, SqlState, Table};
use kindred_storage::{Claim, LoadId};
use tokio::time::sleep;

use crate::changes::{Shared, Target};
use crate::holder::Action;
use crate::holdings::Holding;
use crate::roster::Status;
use crate::state::moved;
use crate::{Cluster, ClusterState, Statement};

const FAILOVER_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const FAILOVER_POLL: Duration = Duration::from_millis(5);
/// How many times a write looks for the next primary of a copy that is being handed over.
pub(crate) const DETOURS_MAX: u32 = 2000;
const PLACEMENT_WAIT: Duration = Duration::from_secs(1);

/// By partition.
pub(crate) type Routes = Arc<[Arc<Holding>]>;

/// The members that get a transaction's rows by `route`. Its primary is never left out.
pub(crate) fn reached(route: &Holding, left_out: &BTreeSet<MemberId>) -> impl Iterator<Item = MemberId> {
    route.recipients().filter(|member| *member == route.primary() || !left_out.contains(member))
}

/// The partitions of which `member` is the primary, ascending.
pub(crate) fn led_by(routes: &[Arc<Holding>], member: MemberId) -> Vec<PartitionId> {
    (0..).zip(routes).filter(|(_, route)| route.primary() == member).map(|(at, _)| PartitionId(at)).collect()
}

impl Cluster {
    /// The error for a partition of which no holder answers.
    pub(crate) fn unavailable(&self, table: &Table, partition: PartitionId, primary: MemberId) -> SqlError {
        self.unreachable(primary)
            .detail(format!("No other member has partition {partition} of table \"{}\".", table.name))
    }

    /// A request that `member` did not answer is worth another try, unless nobody can stand in for it.
    pub(crate) fn blame(&self, error: SqlError, table: &Table, member: MemberId) -> SqlError {
        if error.state != SqlState::SERIALIZATION_FAILURE || self.answers(member) {
            return error;
        }
        let state = self.state();
        let is_stranded = |&partition: &PartitionId| {
            let holders = state.holders(table, partition);
            holders.contains(&member) && !holders.iter().any(|&holder| self.answers(holder))
        };
        let stranded = state.partitions(table).find(is_stranded).filter(|_| state.has_table(table.id));
        stranded.map_or(error, |partition| self.unavailable(table, partition, member))
    }

    /// Waits a moment for some copy to move.
    pub async fn await_moves(&self, since: &ClusterState) {
        let mut applied = self.applier.versions.applied.subscribe();
        let has_moved = applied.wait_for(|(_, state)| !Arc::ptr_eq(&state.holdings, &since.holdings));
        drop(tokio::time::timeout(PLACEMENT_WAIT, async { has_moved.await.is_ok() }).await);
    }
}

impl Shared {
    /// The routes of `partitions`, once none is about to fail over. A large write also lets a member
    /// that is stopping hand over first, if it has nothing there yet.
    pub(crate) async fn routes(
        &self,
        target: &Target,
        partitions: &[PartitionId],
        is_large: bool,
    ) -> Result<Vec<Arc<Holding>>> {
        let (cluster, table) = (&self.cluster, &target.table);
        let attempt = || {
            let latest = cluster.state();
            let is_new = !latest.has_table(table.id);
            let (state, changes) = (if is_new { &target.state } else { &latest }, self.changes.lock());
            latest.check_placement(&changes.footing)?;
            let route = |partition| match changes.footing.routes.get(&(table.id, partition)) {
                Some(route) => route.clone(),
                None => state.holding(table, partition),
            };
            let routes: Vec<_> = partitions.iter().copied().map(route).collect();
            let is_going = |member| {
                let is_unused = !changes.footing.holders.contains_key(&member);
                !cluster.answers(member)
                    || is_large && !is_new && is_unused && latest.has_status(member, Status::Stopping)
            };
            let awaits_heir = |route: &Arc<Holding>| {
                is_going(route.primary())
                    && (is_new || route.holders[1..].iter().any(|&heir| cluster.is_up(heir)))
            };
            Ok((!routes.iter().any(awaits_heir)).then_some(routes))
        };
        if let Some(routes) = attempt()? {
            return Ok(routes);
        }
        let failed_over = async {
            loop {
                sleep(FAILOVER_POLL).await;
                if let Some(routes) = attempt().transpose() {
                    return routes;
                }
            }
        };
        Box::pin(cluster.while_majority(FAILOVER_TIMEOUT, failed_over)).await?
    }

    /// Commits the transaction to a route, and returns the one that it may have had already.
    pub(crate) fn pin(
        &self,
        table: &Table,
        partition: PartitionId,
        route: &Arc<Holding>,
    ) -> Result<Arc<Holding>> {
        let footing = &mut self.changes.lock().footing;
        let pinned = footing.routes.entry((table.id, partition)).or_insert_with(|| route.clone());
        if pinned.epoch == route.epoch { Ok(pinned.clone()) } else { Err(moved()) }
    }

    /// For a large write, whose rows may go anywhere. The primaries are told, so that they put off moving.
    pub(crate) async fn pin_all(&self, target: &Target, claim: Claim, load: LoadId) -> Result<Routes> {
        let partitions: Vec<_> = target.state.partitions(&target.table).collect();
        for _ in 0..DETOURS_MAX {
            let routes = self.routes(target, &partitions, true).await?;
            let primaries: BTreeSet<_> = routes.iter().map(|route| route.primary()).collect();
            let tell = |member| {
                self.send(
                    target,
                    member,
                    claim,
                    Action::Expect(load, led_by(&routes, member)),
                    Duration::ZERO,
                )
            };
            let replies =
                try_join_all(primaries.into_iter().filter(|&at| self.cluster.answers(at)).map(tell)).await?;
            if replies.into_iter().all(|reply| reply.openness() == Ok(true)) {
                return partitions
                    .into_iter()
                    .zip(&routes)
                    .map(|(at, route)| self.pin(&target.table, at, route))
                    .collect();
            }
            sleep(FAILOVER_POLL).await;
        }
        Err(moved())
    }
}

/// Who can serve one statement's reads. It goes by one moment's opinion, so that a whole plan agrees.
pub struct Readers<'a> {
    statement: &'a Statement,
    latest: Arc<ClusterState>,
    silent: Vec<MemberId>,
}

impl Readers<'_> {
    /// Best first. Fails with 58000 if no holder answers, and with 40001 if a later statement would find one.
    pub fn of(&self, table: &Table, partition: PartitionId) -> Result<Vec<MemberId>> {
        let Statement { transaction, snapshot, view } = self.statement;
        let answers = |holder: &MemberId| !self.silent.contains(holder);
        let mut readers: Vec<_> =
            snapshot.state.holders(table, partition).iter().copied().filter(answers).collect();
        if view.own_writes.is_some() {
            let changes = transaction.changes.lock();
            if let Some(route) = changes.footing.routes.get(&(table.id, partition)) {
                readers.retain(|&holder| reached(route, &changes.left_out).any(|member| member == holder));
            }
        }
        if !readers.is_empty() {
            readers.sort_by_key(|&holder| !self.latest.is_up(holder));
            return Ok(readers);
        }
        match self.latest.logged_holding(table.id, partition) {
            Some(now) if !now.holders.iter().any(answers) => {
                Err(transaction.cluster.unavailable(table, partition, now.primary()))
            }
            _ => Err(moved()),
        }
    }
}

impl Statement {
    /// Call `share_writes` first.
    pub fn readers(&self) -> Readers<'_> {
        let (cluster, latest) = (&self.transaction.cluster, self.transaction.cluster.state());
        let members = self.state().members.iter().chain(&latest.members).map(|member| member.id);
        let silent = members.filter(|&member| !cluster.answers(member)).collect();
        Readers { statement: self, latest, silent }
    }

    /// The member to ask for a row by its key, whether it answers or not.
    pub(crate) fn key_reader(&self, table: &Table, partition: PartitionId) -> MemberId {
        let cluster = &self.transaction.cluster;
        // Only the primary is sure to have the transaction's own writes.
        if self.view.own_writes.is_some()
            && let Some(route) = self.transaction.changes.lock().footing.routes.get(&(table.id, partition))
        {
            return route.primary();
        }
        match self.state().holders(table, partition) {
            holders if holders.contains(&cluster.me.id) => cluster.me.id,
            holders => {
                let first = |is_fit: fn(&Cluster, MemberId) -> bool| {
                    holders.iter().copied().find(|&at| is_fit(cluster, at))
                };
                first(Cluster::is_up).or_else(|| first(Cluster::answers)).unwrap_or(holders[0])
            }
        }
    }
}
