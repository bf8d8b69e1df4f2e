//! The replicated state, and the pure rules by which log records change it.
//!
//! Invariant: the state and every verdict depend only on the records applied so far, so they are
//! the same on all members. Nothing here, in `roster.rs` or in `holdings.rs` reads a clock, a disk or
//! the order of a hash map.

use std::collections::BTreeMap;
use std::sync::Arc;

use kindred_catalog::{
    Catalog, CommitVersion, MemberId, Object, ObjectId, PartitionId, PartitionMap, Result, SqlError,
    SqlState, TableId, TransactionId,
};
use serde::{Deserialize, Serialize};

use crate::holdings::{Holding, Holdings};
use crate::record::{Commit, EVERY_ATTEMPT};
use crate::roster::{Member, Roster};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterState {
    pub catalog: Arc<Catalog>,
    /// In order of joining. `Cluster::is_up` says which of them answer.
    pub members: Vec<Member>,
    /// Where partitions should be. `holders` says where they are.
    pub partition_map: Arc<PartitionMap>,
    pub(crate) roster: Arc<Roster>,
    pub(crate) holdings: Arc<Holdings>,
    /// The latest epoch of any partition.
    pub(crate) last_epoch: CommitVersion,
    /// For each transaction in doubt, its last attempt to commit that no longer counts.
    pub(crate) voided: BTreeMap<TransactionId, u32>,
}

impl ClusterState {
    pub(crate) fn found(&mut self, founder: MemberId, partition_count: u16, verifier: String) {
        if self.partition_map.partition_count() == 0 {
            Arc::make_mut(&mut self.catalog).set_first_verifier(verifier);
            self.partition_map = Arc::new(PartitionMap::even(partition_count, &[founder]));
        }
    }

    pub(crate) fn void(&mut self, transaction: TransactionId, attempt: u32) {
        if self.is_running(transaction.coordinator, transaction.incarnation) {
            let voided = self.voided.entry(transaction).or_default();
            *voided = attempt.max(*voided);
        }
    }

    /// Whether this attempt was given up in favour of a later one.
    pub(crate) fn is_superseded(&self, commit: &Commit) -> bool {
        self.voided
            .get(&commit.transaction)
            .is_some_and(|&last| last != EVERY_ATTEMPT && commit.attempt <= last)
    }

    /// Whether `transaction` can never commit from now on.
    pub(crate) fn is_aborted(&self, transaction: TransactionId) -> bool {
        let restarted = |coordinator: &Member| coordinator.incarnation > transaction.incarnation;
        self.member(transaction.coordinator).is_some_and(restarted)
            || self.is_removed(transaction.coordinator)
            || self.voided.get(&transaction) == Some(&EVERY_ATTEMPT)
    }

    pub(crate) fn check_not_aborted(&self, transaction: TransactionId) -> Result<()> {
        if self.is_aborted(transaction) {
            return Err(SqlError::conflict("The transaction was aborted while its member was out of reach."));
        }
        Ok(())
    }

    fn is_running(&self, member: MemberId, incarnation: u64) -> bool {
        self.member(member).is_some_and(|member| member.incarnation == incarnation)
    }

    /// Fails if a transaction's locks or pending rows may be gone, or lie on the wrong members.
    pub(crate) fn check_footing(&self, transaction: TransactionId, footing: &Footing) -> Result<()> {
        self.check_not_aborted(transaction)?;
        let has_restarted = |(id, run): &(&_, &_)| !self.is_running(**id, **run) && !self.is_removed(**id);
        if let Some((&member, _)) = footing.holders.iter().find(has_restarted) {
            return Err(restarted(&self.name_of(member)));
        }
        if self.is_absent(transaction.coordinator) {
            return Err(away(&self.name_of(transaction.coordinator)));
        }
        if footing.keeper_epoch.is_some_and(|epoch| epoch != self.roster.keeper.1) {
            return Err(SqlError::conflict("The member that kept the advisory locks went away."));
        }
        self.check_placement(footing)
    }

    pub(crate) fn check_placement(&self, footing: &Footing) -> Result<()> {
        if footing.hosts_epoch.is_some_and(|epoch| epoch != self.roster.hosts_epoch) {
            return Err(SqlError::conflict(
                "A member came or went while the transaction was filling a new table.",
            ));
        }
        if self.last_epoch <= footing.began && self.roster.absences.is_empty() {
            return Ok(());
        }
        for (&(table, partition), route) in &footing.routes {
            let Some(now) = self.logged_holding(table, partition) else { continue };
            if now.epoch != route.epoch {
                return Err(moved());
            } else if let Some(&absent) = now.holders.iter().find(|&&holder| self.is_absent(holder)) {
                return Err(away(&self.name_of(absent)));
            }
        }
        Ok(())
    }

    /// Decides a commit at `version`, and applies its changes to the catalog and the tallies if it stands.
    pub(crate) fn commit(
        self: &mut Arc<Self>,
        commit: &Commit,
        version: CommitVersion,
        tallies: &mut Tallies,
    ) -> Result<()> {
        self.check_footing(commit.transaction, &commit.footing)?;
        let is_as_planned =
            |&(table, revision): &_| self.catalog.table(table).is_some_and(|now| now.revision == revision);
        let exists = |table| self.has_table(table) || commit.created().any(|created| created.id == table);
        if !commit.relied.iter().all(is_as_planned) || !commit.written_tables().all(exists) {
            return Err(SqlError::conflict(
                "Another transaction changed or dropped a table that this one wrote to.",
            ));
        }
        if !commit
            .unchanged
            .iter()
            .all(|(table, since)| tallies.last_written.get(table).is_some_and(|last| last <= since))
        {
            return Err(SqlError::conflict("Another transaction wrote to a table that this one read."));
        }
        if self.would_thin_out(&commit.staged) {
            return Err(moved());
        }
        if commit.created().next().is_some() && !self.roster.hosts.iter().all(|&host| self.is_up(host)) {
            return Err(SqlError::conflict("No member that could hold a new table is up."));
        }
        if !commit.edits.is_empty() {
            let catalog = self.catalog.edited(commit.edits.iter())?;
            catalog.check_dependencies()?;
            let state = Arc::make_mut(self);
            state.catalog = Arc::new(catalog);
            for table in commit.dropped() {
                Arc::make_mut(&mut state.holdings).remove(&table.id);
                tallies.last_written.remove(&table.id);
            }
            for table in commit.created() {
                state.place_table(table);
                tallies.last_written.insert(table.id, version);
            }
            for edit in commit.edits.iter() {
                if let Some(Object::Sequence(old)) = &edit.before
                    && !matches!(&edit.after, Some(Object::Sequence(new)) if new.counter == old.counter)
                {
                    tallies.counters.remove(&old.counter);
                }
            }
        }
        let has_missed =
            !commit.staged.reached.is_empty() && Arc::make_mut(self).drop_unreached(&commit.staged);
        if has_missed || commit.created().chain(commit.dropped()).next().is_some() {
            Arc::make_mut(self).settle(version);
        }
        tallies.last_written.extend(commit.written_tables().map(|table| (table, version)));
        Ok(())
    }
}

/// The part of the replicated state that nearly every record changes. No reader keeps a version of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tallies {
    pub(crate) last_written: BTreeMap<TableId, CommitVersion>,
    /// Each counter's first value that no leader has reserved.
    pub(crate) counters: BTreeMap<ObjectId, i128>,
}

impl Tallies {
    pub(crate) fn reserve(&mut self, counter: ObjectId, expected: Option<i128>, next: i128) {
        if self.counters.get(&counter).copied() == expected {
            self.counters.insert(counter, next);
        }
    }
}

/// All the replicated state at one version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Image {
    pub(crate) state: Arc<ClusterState>,
    pub(crate) tallies: Tallies,
}

/// What must still be true of the cluster for a transaction's writes to count.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Footing {
    /// The members that were sent rows, each with its incarnation at the time.
    pub(crate) holders: BTreeMap<MemberId, u64>,
    /// How it reaches each partition in which it has locks or rows.
    #[serde(serialize_with = "only_epochs")]
    pub(crate) routes: BTreeMap<(TableId, PartitionId), Arc<Holding>>,
    /// No route was read from an earlier state.
    pub(crate) began: CommitVersion,
    /// That of the hosts when rows were first placed in a table not yet committed.
    pub(crate) hosts_epoch: Option<CommitVersion>,
    /// That of the keeper when it first granted an advisory lock.
    pub(crate) keeper_epoch: Option<CommitVersion>,
}

/// The log needs no more of a route.
fn only_epochs<S: serde::Serializer>(
    routes: &BTreeMap<(TableId, PartitionId), Arc<Holding>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let bare = |route: &Holding| Holding { epoch: route.epoch, ..Holding::default() };
    serializer.collect_map(routes.iter().map(|(copy, route)| (copy, bare(route))))
}

pub(crate) fn moved() -> SqlError {
    SqlError::conflict("A partition moved to another member meanwhile.")
}

fn away(member: &str) -> SqlError {
    SqlError::conflict(format!("Member \"{member}\" was away for long, and has not caught up."))
}

pub(crate) fn restarted(member: &str) -> SqlError {
    SqlError::conflict(format!("Member \"{member}\" restarted and lost the transaction's pending rows."))
}

pub(crate) fn name_taken(name: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("a member named \"{name}\" already exists"))
        .hint("Choose another name, or first remove that member with CALL kindred.remove_member.")
}
