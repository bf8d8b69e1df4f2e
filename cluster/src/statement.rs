//! One statement of a transaction: what it sees, and its changes to the catalog.
//!
//! Its reads and locks by key are in `keyed.rs`, and its writes in `writer.rs`.

use std::collections::btree_map::Entry;
use std::sync::Arc;

use kindred_catalog::access::Access;
use kindred_catalog::{
    Catalog, Comments, Edit, MemberId, Object, ObjectId, ReadView, Result, SqlError, SqlState, Table,
};
use kindred_storage::{Claim, Intent, LockName};

use crate::changes::{Changes, Shared, Target};
use crate::transport::Request;
use crate::waiting::Waiting;
use crate::{ClusterState, Isolation, Snapshot, Wait};

/// Keep its snapshot until the statement has read its last row.
#[derive(Clone)]
pub struct Statement {
    pub(crate) transaction: Arc<Shared>,
    /// Its state's catalog includes the edits of the transaction's earlier statements.
    pub snapshot: Snapshot,
    /// Includes the rows of those statements. Call `share_writes` before scanning with it.
    pub view: ReadView,
}

/// An id for a new object or for a table's new storage.
pub fn fresh_id() -> u64 {
    rand::random_range(1 << 16..i64::MAX as u64)
}

impl Statement {
    pub(crate) fn next(
        transaction: &Arc<Shared>,
        changes: &mut Changes,
        mut snapshot: Snapshot,
    ) -> Result<Self> {
        if !changes.footing.holders.is_empty() {
            transaction.cluster.state().check_footing(transaction.id, &changes.footing)?;
        }
        if !changes.edits.is_empty() {
            let catalog = snapshot.state.catalog.edited(changes.edits.values())?;
            Arc::make_mut(&mut snapshot.state).catalog = Arc::new(catalog);
        }
        changes.statement =
            changes.statement.checked_add(1).filter(|&next| next < u32::MAX).ok_or_else(|| {
                SqlError::new(
                    SqlState::PROGRAM_LIMIT_EXCEEDED,
                    "cannot have more than 2^32-2 commands in a transaction",
                )
            })?;
        let own_writes = changes.has_changes().then_some((transaction.id, changes.statement));
        Ok(Self {
            transaction: transaction.clone(),
            view: ReadView { version: snapshot.version, own_writes },
            snapshot,
        })
    }

    pub fn state(&self) -> &Arc<ClusterState> {
        &self.snapshot.state
    }

    /// It is the same `Arc` for as long as nothing in it changes.
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.snapshot.state.catalog
    }

    /// A further step of this statement. It sees all that the transaction has done so far, and every
    /// commit until now whatever the isolation level, as checking a constraint needs.
    pub async fn latest(&self) -> Result<Self> {
        let snapshot = self.transaction.cluster.snapshot().await?;
        Self::next(&self.transaction, &mut self.transaction.changes.lock(), snapshot)
    }

    /// Sends the transaction's small writes to the backups too, so that a scan may run on any copy.
    pub async fn share_writes(&self) -> Result<()> {
        if self.view.own_writes.is_some() { self.transaction.share_with_backups().await } else { Ok(()) }
    }

    /// Every table that a statement reads must be noted, for SERIALIZABLE.
    pub fn note_read(&self, table: &Table) {
        let mut changes = self.transaction.changes.lock();
        if changes.isolation == Isolation::Serializable && self.state().has_table(table.id) {
            // A step from `latest` may come before a read at the older snapshot.
            let since = changes.read.entry(table.id).or_insert(self.view.version);
            *since = self.view.version.min(*since);
        }
    }

    /// Adds an object to the catalog or replaces the one with its id, and returns it as it now is.
    /// Fails if its name is taken, as the commit does if it is by then.
    ///
    /// A table keeps its rows if it keeps its `id`. With a `fresh_id` it starts empty, and may have
    /// another shape. Call `lock_table` before replacing or removing a table.
    pub fn put(&mut self, mut object: Object) -> Result<Object> {
        let before = self.catalog().get(object.id()).cloned();
        if let Object::Table(table) = &mut object {
            let earlier = before.as_ref().and_then(Object::as_table);
            if earlier.is_some_and(|earlier| earlier.id == table.id && !earlier.has_shape_of(table)) {
                return Err(SqlError::internal(format_args!(
                    "the stored rows of \"{}\" do not fit it",
                    table.name
                )));
            }
            Arc::make_mut(table).revision = fresh_id();
        }
        self.own_catalog().put(object.clone())?;
        self.note_edit(object.id(), Edit { before, after: Some(object.clone()) });
        Ok(object)
    }

    /// Whatever depends on the object must go or change too, or the commit fails.
    pub fn remove(&mut self, id: ObjectId) {
        let before = self.own_catalog().remove(id);
        self.note_edit(id, Edit { before, after: None });
        for beside in [Access::id_for(id), Comments::id_for(id)] {
            if let before @ Some(_) = self.own_catalog().remove(beside) {
                self.note_edit(beside, Edit { before, after: None });
            }
        }
    }

    fn own_catalog(&mut self) -> &mut Catalog {
        Arc::make_mut(&mut Arc::make_mut(&mut self.snapshot.state).catalog)
    }

    fn note_edit(&self, id: ObjectId, edit: Edit) {
        match self.transaction.changes.lock().edits.entry(id) {
            Entry::Occupied(mut earlier) => earlier.get_mut().after = edit.after,
            Entry::Vacant(first) => drop(first.insert(edit)),
        }
    }

    /// Waits for the table's writers to end, and keeps new ones out until this transaction ends.
    /// Readers go on. Returns a further step that sees all the table's rows.
    pub async fn lock_table(&self, table: &Table) -> Result<Self> {
        self.lock_table_name(table, true, Wait::UntilFree).await?;
        let latest = self.latest().await?;
        if latest.catalog().table(table.object).is_none_or(|now| now.revision != table.revision) {
            return Err(self.stale());
        }
        if latest.state().has_table(table.id) {
            let changes = &mut *self.transaction.changes.lock();
            changes.locked.entry(table.id).or_insert((latest.view.version, changes.statement));
        }
        Ok(latest)
    }

    /// Locks a table as its writers do or, if `is_exclusive`, against them.
    pub async fn lock_table_name(&self, table: &Table, is_exclusive: bool, wait: Wait) -> Result<()> {
        let cluster = &self.transaction.cluster;
        // Writers lock where they are coordinated. Should one be out of reach, the log refuses it or us.
        let is_needed = |member| member == cluster.me.id || is_exclusive && cluster.is_up(member);
        for member in cluster.state().members.iter().filter(|member| is_needed(member.id)) {
            self.lock_name(member.id, LockName::Table(table.object), is_exclusive, wait).await?;
        }
        Ok(())
    }

    /// Takes an advisory lock until the transaction ends, and says whether it got it.
    pub async fn lock_advisory(&self, name: LockName, is_exclusive: bool, wait: Wait) -> Result<bool> {
        let (keeper, epoch) = self.transaction.cluster.state().roster.keeper;
        self.transaction.changes.lock().footing.keeper_epoch.get_or_insert(epoch);
        self.lock_name(keeper, name, is_exclusive, wait).await
    }

    async fn lock_name(
        &self,
        member: MemberId,
        name: LockName,
        is_exclusive: bool,
        wait: Wait,
    ) -> Result<bool> {
        let Shared { cluster, id: transaction, changes, .. } = &*self.transaction;
        let (incarnation, statement) = (self.transaction.enlist(member), changes.lock().statement);
        let mut waiting = Waiting::new(&self.transaction, wait);
        loop {
            let (transaction, version, patience) = (*transaction, self.view.version, waiting.patience());
            let request = Request::LockName {
                transaction,
                statement,
                incarnation,
                version,
                name,
                is_exclusive,
                patience,
            };
            match cluster.ask(member, request).await?.blocker()? {
                Some(_) if wait == Wait::Skip => return Ok(false),
                Some(blocker) => waiting.go_on(blocker).await?,
                None => return Ok(true),
            }
        }
    }

    /// Keeps the table's definition as it is until the transaction ends.
    pub(crate) async fn target(&self, table: &Arc<Table>) -> Result<Target> {
        let Shared { cluster, changes, .. } = &*self.transaction;
        let is_settled = {
            let changes = &mut *changes.lock();
            if !self.state().has_table(table.id) {
                changes.footing.hosts_epoch.get_or_insert(self.state().roster.hosts_epoch);
            }
            changes.edits.contains_key(&table.object) || changes.relied.contains_key(&table.object)
        };
        if !is_settled {
            let name = LockName::Table(table.owner.unwrap_or(table.object));
            self.lock_name(cluster.me.id, name, false, Wait::UntilFree).await?;
            if cluster.state().catalog.table(table.object).is_none_or(|now| now.revision != table.revision) {
                return Err(self.stale());
            }
            let changes = &mut *changes.lock();
            changes.relied.insert(table.object, (table.revision, changes.statement));
        }
        Ok(Target { table: table.clone(), state: self.state().clone() })
    }

    /// With `acts_on_snapshot`, the keys were chosen by what this statement's snapshot holds.
    pub(crate) fn claim(&self, intent: Intent, acts_on_snapshot: bool) -> Claim {
        let changes = self.transaction.changes.lock();
        let since =
            (acts_on_snapshot || changes.isolation != Isolation::ReadCommitted).then_some(self.view.version);
        Claim { transaction: self.transaction.id, statement: changes.statement, intent, since }
    }

    /// The error for meeting something newer than the snapshot.
    pub fn stale(&self) -> SqlError {
        let state = match self.transaction.changes.lock().isolation {
            Isolation::ReadCommitted => SqlState::STALE_STATEMENT,
            Isolation::RepeatableRead | Isolation::Serializable => SqlState::SERIALIZATION_FAILURE,
        };
        SqlError::new(state, "could not serialize access due to concurrent update")
    }
}
