//! What a coordinator remembers of one transaction, and how it reaches the holders of its rows.
//!
//! Invariant: a transaction is listed as active from before it sends a row until its outcome is
//! applied here, or until it is certain never to propose a commit. Holders free all others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use kindred_catalog::{CommitVersion, Edit, MemberId, ObjectId, Result, Table, TableId, TransactionId};
use kindred_storage::{Claim, Row};
use parking_lot::Mutex;

use crate::commit::Fate;
use crate::holder::{Action, Write};
use crate::routing::reached;
use crate::state::Footing;
use crate::transport::{Reply, Request};
use crate::{ClientId, Cluster, ClusterState, Isolation, Member, Snapshot};

/// The part of a transaction that its statements, its writers and its commit keep alive.
pub(crate) struct Shared {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) id: TransactionId,
    pub(crate) client: ClientId,
    pub(crate) changes: Mutex<Changes>,
}

#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) isolation: Isolation,
    pub(crate) lock_timeout: Option<Duration>,
    /// The number of the last statement that has begun.
    pub(crate) statement: u32,
    /// The one snapshot, above READ COMMITTED.
    pub(crate) snapshot: Option<Snapshot>,
    pub(crate) footing: Footing,

    pub(crate) edits: BTreeMap<ObjectId, Edit>,
    /// The revision of each table that it has written to or locked rows of, and the statement that first did.
    pub(crate) relied: BTreeMap<ObjectId, (u64, u32)>,
    /// For SERIALIZABLE, the tables that it has read, and at which version.
    pub(crate) read: BTreeMap<TableId, CommitVersion>,
    /// The tables that it has locked, with the version and the statement at which it did.
    pub(crate) locked: BTreeMap<TableId, (CommitVersion, u32)>,

    /// The members that were sent rows or deletes of each table.
    pub(crate) written: BTreeMap<TableId, BTreeSet<MemberId>>,
    /// Members that were down when they were due rows as backups, and get none from then on.
    pub(crate) left_out: BTreeSet<MemberId>,
    /// The writes that the commit record will carry. A large transaction keeps only the unshared ones.
    pub(crate) small_writes: Vec<SmallWrite>,
    /// How many of those the backups have. They need them only if the transaction scans or is staged.
    pub(crate) shared_writes: usize,
    pub(crate) bytes: usize,
    /// Whether it commits through staged files.
    pub(crate) is_large: bool,
    pub(crate) loads: u32,
    pub(crate) notified: crate::messaging::Notified,

    /// Writers that have not finished. Rolling back their statement mends that.
    pub(crate) unfinished_writers: usize,
    /// Messages to holders that were cut short, which nothing mends.
    pub(crate) unfinished_steps: usize,
    pub(crate) fate: Fate,
}

#[derive(Clone)]
pub(crate) struct SmallWrite {
    pub(crate) target: Target,
    pub(crate) claim: Claim,
    pub(crate) rows: Vec<Row>,
}

impl Changes {
    pub(crate) fn has_changes(&self) -> bool {
        self.is_large || !self.edits.is_empty() || !self.small_writes.is_empty()
    }

    /// Forgets the writes of the statements after `kept`.
    pub(crate) fn take_back(&mut self, kept: u32, keeps_locks: bool) {
        self.small_writes.truncate(self.small_writes.partition_point(|write| write.claim.statement <= kept));
        self.shared_writes = self.shared_writes.min(self.small_writes.len());
        self.relied.retain(|_, (_, statement)| keeps_locks || *statement <= kept);
        self.locked.retain(|_, (_, statement)| keeps_locks || *statement <= kept);
        self.notified.take_back(kept);
        self.unfinished_writers = 0;
    }
}

/// A table that a statement acts on, and the state that places its rows.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) table: Arc<Table>,
    pub(crate) state: Arc<ClusterState>,
}

impl Shared {
    /// Notes that `member` will have something to free, and returns the incarnation to expect of it.
    pub(crate) fn enlist(&self, member: MemberId) -> u64 {
        let me = &self.cluster.me;
        let of = |member: &Member| member.incarnation;
        let current =
            if member == me.id { of(me) } else { self.cluster.state().member(member).map_or(0, of) };
        *self.changes.lock().footing.holders.entry(member).or_insert(current)
    }

    /// The members whose backups the transaction does without.
    pub(crate) fn leave_out(&self) -> BTreeSet<MemberId> {
        let down: Vec<_> = (self.cluster.state())
            .members
            .iter()
            .map(|member| member.id)
            .filter(|&member| !self.cluster.is_up(member))
            .collect();
        let left_out = &mut self.changes.lock().left_out;
        left_out.extend(down);
        left_out.clone()
    }

    /// Has `member` take one step of a claim, and wait up to `patience` for a lock.
    pub(crate) async fn send(
        &self,
        target: &Target,
        member: MemberId,
        claim: Claim,
        action: Action,
        patience: Duration,
    ) -> Result<Reply> {
        if !matches!(claim.intent, kindred_storage::Intent::Lock(_)) {
            self.changes.lock().written.entry(target.table.id).or_default().insert(member);
        }
        let (incarnation, version) = (self.enlist(member), self.cluster.applier.versions.latest());
        let write = Write::new(target, incarnation, version, claim, action, patience);
        self.cluster
            .ask(member, Request::Write(write))
            .await
            .map_err(|error| self.cluster.blame(error, &target.table, member))
    }

    pub(crate) async fn share_with_backups(&self) -> Result<()> {
        let unshared = {
            let changes = &mut *self.changes.lock();
            let unshared = changes.small_writes[changes.shared_writes..].iter();
            let has_backups =
                changes.footing.routes.values().any(|route| route.recipients().nth(1).is_some());
            let unshared: Vec<_> = unshared.take_while(|_| has_backups).cloned().collect();
            if changes.is_large {
                changes.small_writes.clear();
            }
            changes.shared_writes = changes.small_writes.len();
            changes.unfinished_steps += 1;
            unshared
        };
        // Each backup gets its share of a stretch of writes to one table at once, in their order.
        for stretch in unshared.chunk_by(|first, second| first.target.table.id == second.target.table.id) {
            let target = &stretch[0].target;
            let left_out = self.leave_out();
            let mut shares = BTreeMap::<MemberId, Vec<(Claim, Vec<Row>)>>::new();
            for SmallWrite { claim, rows, .. } in stretch {
                let (changes, mut by_member) = (self.changes.lock(), BTreeMap::<_, Vec<Row>>::new());
                for row in rows {
                    for backup in
                        reached(&changes.footing.routes[&(target.table.id, row.partition)], &left_out).skip(1)
                    {
                        by_member.entry(backup).or_default().push(row.clone());
                    }
                }
                by_member
                    .into_iter()
                    .for_each(|(member, rows)| shares.entry(member).or_default().push((*claim, rows)));
            }
            let send = |(member, writes)| {
                self.send(target, member, stretch[0].claim, Action::Copy(writes), Duration::ZERO)
            };
            try_join_all(shares.into_iter().map(send)).await?;
        }
        self.changes.lock().unfinished_steps -= 1;
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let changes = self.changes.get_mut();
        if changes.fate != Fate::InDoubt {
            self.cluster.coordinator.end(self.id.sequence);
        }
        if changes.fate != Fate::Open {
            return;
        }
        // A holder that misses this learns the same from the next ping.
        for &member in changes.footing.holders.keys() {
            let (cluster, request) = (self.cluster.clone(), Request::Release(self.id));
            self.cluster.runtime.spawn(async move { cluster.ask(member, request).await });
        }
    }
}
