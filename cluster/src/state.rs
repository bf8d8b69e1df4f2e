//! The replicated state, and the pure rules by which log records change it.
//!
//! Invariant: the state and every verdict depend only on the records applied so far, so they are
//! the same on all members. Nothing here reads a clock, a disk or the order of a hash map.

use std::collections::BTreeMap;
use std::sync::Arc;

use kindred_catalog::{
    Catalog, CommitVersion, MemberId, Object, ObjectId, PartitionId, PartitionMap, Placement, Result,
    SqlError, SqlState, Table, TableId, TransactionId,
};
use serde::{Deserialize, Serialize};

use crate::record::{Commit, EVERY_ATTEMPT};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    pub name: String,
    /// Where other members reach it, as `host:port`.
    pub address: String,
    pub zone: Option<String>,
    /// How many times it has started.
    pub incarnation: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterState {
    pub catalog: Arc<Catalog>,
    /// In order of joining. `Cluster::is_up` says which of them answer.
    pub members: Vec<Member>,
    pub partition_map: PartitionMap,
    is_founded: bool,
    /// For each table, the members that there were when it was created.
    members_at_creation: BTreeMap<TableId, Vec<MemberId>>,
    /// The ids of `members`.
    member_ids: Vec<MemberId>,
    /// For each transaction in doubt, its last attempt to commit that no longer counts.
    voided: BTreeMap<TransactionId, u32>,
    pub(crate) absences: BTreeMap<MemberId, Absence>,
}

/// A member that the log no longer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Absence {
    /// No later commit is coordinated by the member, or changes a partition of which it is the primary.
    pub(crate) since: CommitVersion,
    /// The log may be purged up to here.
    pub(crate) through: CommitVersion,
}

impl Default for ClusterState {
    fn default() -> Self {
        Self {
            catalog: Arc::default(),
            members: Vec::new(),
            partition_map: PartitionMap::even(0, &[]),
            is_founded: false,
            members_at_creation: BTreeMap::new(),
            member_ids: Vec::new(),
            voided: BTreeMap::new(),
            absences: BTreeMap::new(),
        }
    }
}

impl ClusterState {
    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// The partitions that `table` has: only partition 0 if it is replicated.
    pub fn partitions(&self, table: &Table) -> impl Iterator<Item = PartitionId> + use<> {
        let replicated = table.placement == Placement::Replicated;
        (0..if replicated { 1 } else { self.partition_map.partition_count() }).map(PartitionId)
    }

    /// The members with a copy of a partition, primary first. Any of them can serve any read.
    /// It also answers for a table that a transaction is creating. A member that joined after a
    /// replicated table was created is not among its holders.
    pub fn holders(&self, table: &Table, partition: PartitionId) -> &[MemberId] {
        match table.placement {
            Placement::Replicated => self.members_at_creation.get(&table.id).unwrap_or(&self.member_ids),
            _ => self.partition_map.owners(partition, table.backups),
        }
    }

    /// The partitions of `table` of which `member` has a copy.
    pub fn held_by(&self, table: &Table, member: MemberId) -> Vec<PartitionId> {
        self.partitions(table).filter(|&partition| self.holders(table, partition).contains(&member)).collect()
    }

    /// Those of `held_by` of which it is not the primary.
    pub(crate) fn backed_up_by(&self, table: &Table, member: MemberId) -> impl Iterator<Item = PartitionId> {
        self.partitions(table).filter(move |&partition| self.holders(table, partition)[1..].contains(&member))
    }

    pub fn name_of(&self, id: MemberId) -> String {
        self.member(id).map_or_else(|| id.to_string(), |member| member.name.clone())
    }

    pub(crate) fn has_table(&self, table: TableId) -> bool {
        self.members_at_creation.contains_key(&table)
    }

    pub(crate) fn found(&mut self, founder: MemberId, partition_count: u16, verifier: String) {
        if !std::mem::replace(&mut self.is_founded, true) {
            Arc::make_mut(&mut self.catalog).set_first_verifier(verifier);
            self.partition_map = PartitionMap::even(partition_count, &[founder]);
        }
    }

    /// Admits a member or a new run of one. A repeat, or a name that is taken, changes nothing.
    pub(crate) fn start(&mut self, member: Member) {
        let conflicts = |other: &Member| match other.id == member.id {
            true => other.incarnation >= member.incarnation,
            false => other.name == member.name,
        };
        if self.members.iter().any(conflicts) {
            return;
        }
        self.voided.retain(|transaction, _| transaction.coordinator != member.id);
        if let Some(known) = self.members.iter_mut().find(|known| known.id == member.id) {
            *known = member;
            return;
        }
        self.member_ids.push(member.id);
        self.members.push(member);
        if self.members_at_creation.is_empty() {
            self.partition_map = PartitionMap::even(self.partition_map.partition_count(), &self.member_ids);
        }
    }

    pub(crate) fn void(&mut self, transaction: TransactionId, attempt: u32) {
        if self.is_running(transaction.coordinator, transaction.incarnation) {
            let voided = self.voided.entry(transaction).or_default();
            *voided = attempt.max(*voided);
        }
    }

    pub(crate) fn excuse(&mut self, member: MemberId, version: CommitVersion) {
        self.absences.entry(member).or_insert(Absence { since: version, through: version }).through = version;
    }

    /// Ends an absence, once the member needs none of the log that may have been purged.
    pub(crate) fn take_back(&mut self, member: MemberId, checkpointed: CommitVersion) {
        self.absences.retain(|&absent, absence| absent != member || checkpointed < absence.through);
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
        if let Some((&member, _)) = footing.holders.iter().find(|(id, run)| !self.is_running(**id, **run)) {
            return Err(restarted(&self.name_of(member)));
        }
        let mut members = footing.holders.keys().chain([&transaction.coordinator]);
        if let Some(&member) = members.find(|member| self.absences.contains_key(member)) {
            let name = self.name_of(member);
            return Err(SqlError::conflict(format!(
                "Member \"{name}\" was away for long, and has not caught up."
            )));
        }
        if footing.member_count.is_some_and(|count| count != self.members.len()) {
            return Err(SqlError::conflict("A member joined while the transaction was filling a new table."));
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
        if !commit.edits.is_empty() {
            let catalog = self.catalog.edited(commit.edits.iter())?;
            catalog.check_dependencies()?;
            let state = Arc::make_mut(self);
            state.catalog = Arc::new(catalog);
            for table in commit.dropped() {
                state.members_at_creation.remove(&table.id);
                tallies.last_written.remove(&table.id);
            }
            for table in commit.created() {
                state.members_at_creation.insert(table.id, state.member_ids.clone());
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
    /// How many members there were when rows were first placed in a table not yet committed.
    pub(crate) member_count: Option<usize>,
}

pub(crate) fn restarted(member: &str) -> SqlError {
    SqlError::conflict(format!("Member \"{member}\" restarted and lost the transaction's pending rows."))
}

pub(crate) fn name_taken(name: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("a member named \"{name}\" already exists"))
        .hint("Choose another name. A member whose data folder was lost joins under a new one.")
}
