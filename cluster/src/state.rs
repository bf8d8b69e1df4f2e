//! The replicated state, and the pure rules by which log records change it.
//!
//! Invariant: the state and every verdict depend only on the records applied so far, so they are
//! the same on all members. Nothing here reads a clock, a disk or the order of a hash map.

use std::collections::BTreeMap;
use std::sync::Arc;

use kindred_catalog::{
    Catalog, MemberId, PartitionId, PartitionMap, Placement, Result, SqlError, SqlState, Table, TableId,
    TransactionId,
};
use serde::{Deserialize, Serialize};

use crate::record::{Commit, EVERY_ATTEMPT};

const FIRST_USER: &str = "kindred";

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
    pub catalog: Catalog,
    /// In order of joining. `Cluster::is_up` says which of them answer.
    pub members: Vec<Member>,
    pub partition_map: PartitionMap,
    /// Each user's SCRAM verifier.
    pub users: BTreeMap<String, String>,
    /// For each table, the members that there were when it was created.
    members_at_creation: BTreeMap<TableId, Vec<MemberId>>,
    /// The ids of `members`.
    member_ids: Vec<MemberId>,
    /// For each transaction in doubt, its last attempt to commit that no longer counts.
    voided: BTreeMap<TransactionId, u32>,
}

impl Default for ClusterState {
    fn default() -> Self {
        Self {
            catalog: Catalog::default(),
            members: Vec::new(),
            partition_map: PartitionMap::even(0, &[]),
            users: BTreeMap::new(),
            members_at_creation: BTreeMap::new(),
            member_ids: Vec::new(),
            voided: BTreeMap::new(),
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

    pub fn name_of(&self, id: MemberId) -> String {
        self.member(id).map_or_else(|| id.to_string(), |member| member.name.clone())
    }

    pub(crate) fn has_table(&self, table: TableId) -> bool {
        self.members_at_creation.contains_key(&table)
    }

    pub(crate) fn found(&mut self, founder: MemberId, partition_count: u16, verifier: String) {
        if self.users.is_empty() {
            self.users.insert(FIRST_USER.to_owned(), verifier);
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

    fn is_running(&self, member: MemberId, incarnation: u64) -> bool {
        self.member(member).is_some_and(|member| member.incarnation == incarnation)
    }

    /// Fails if a transaction's locks or pending rows may be gone, or lie on the wrong members.
    pub(crate) fn check_footing(&self, transaction: TransactionId, footing: &Footing) -> Result<()> {
        if self.is_aborted(transaction) {
            return Err(conflict("The transaction was aborted while its member was out of reach."));
        }
        if let Some((&member, _)) = footing.holders.iter().find(|(id, run)| !self.is_running(**id, **run)) {
            return Err(restarted(&self.name_of(member)));
        }
        if footing.member_count.is_some_and(|count| count != self.members.len()) {
            return Err(conflict("A member joined while the transaction was filling a new table."));
        }
        Ok(())
    }

    /// Decides a commit, and applies its changes to the catalog if it stands.
    pub(crate) fn commit(self: &mut Arc<Self>, commit: &Commit) -> Result<()> {
        self.check_footing(commit.transaction, &commit.footing)?;
        let is_new = |table| commit.created.iter().any(|created| created.id == table);
        if !commit.written_tables().all(|table| self.has_table(table) || is_new(table)) {
            return Err(conflict("Another transaction dropped a table that this one wrote to."));
        }
        if commit.created.is_empty() && commit.dropped.is_empty() {
            return Ok(());
        }
        let catalog = self.catalog_with(&commit.dropped, &commit.created)?;
        let state = Arc::make_mut(self);
        state.catalog = catalog;
        for table in &commit.dropped {
            state.members_at_creation.remove(&table.id);
        }
        for table in &commit.created {
            state.members_at_creation.insert(table.id, state.member_ids.clone());
        }
        Ok(())
    }

    /// The catalog after one transaction's changes, unless another's got in their way.
    pub(crate) fn catalog_with(&self, dropped: &[Arc<Table>], created: &[Arc<Table>]) -> Result<Catalog> {
        let mut catalog = self.catalog.clone();
        for table in dropped {
            if catalog.remove(&table.name).is_none_or(|found| found.id != table.id) {
                return Err(conflict(format!("Another transaction dropped table \"{}\" first.", table.name)));
            }
        }
        created.iter().try_for_each(|table| catalog.add(table.clone()))?;
        Ok(catalog)
    }
}

/// What must still be true of the cluster for a transaction's writes to count.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Footing {
    /// The members that were sent rows, each with its incarnation at the time.
    pub(crate) holders: BTreeMap<MemberId, u64>,
    /// How many members there were when rows were first placed in a table not yet committed.
    pub(crate) member_count: Option<usize>,
}

pub(crate) fn conflict(detail: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::SERIALIZATION_FAILURE, "could not serialize access due to a concurrent change")
        .detail(detail)
        .hint("The transaction might succeed if retried.")
}

pub(crate) fn restarted(member: &str) -> SqlError {
    conflict(format!("Member \"{member}\" restarted and lost the transaction's pending rows."))
}

pub(crate) fn name_taken(name: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("a member named \"{name}\" already exists"))
        .hint("Choose another name. A member whose data folder was lost joins under a new one.")
}
