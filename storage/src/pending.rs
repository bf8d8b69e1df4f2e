//! A transaction's work on this member: claiming rows one by one, taking statements back, and ending.
//!
//! Locks are taken in this order: a transaction's work, then one copy's contents.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use kindred_catalog::{PartitionId, Result, SqlError, SqlState, Table, TableId, TransactionId};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::bulk::{Load, LoadId, Staged};
use crate::store::Life;
use crate::{Claim, Found, Intent, LockName, Row, Store, files};

#[derive(Default)]
pub(crate) struct Slot {
    work: Mutex<Work>,
    freed_locks: Notify,
}

#[derive(Default)]
pub(crate) struct Work {
    ended: bool,
    /// Statements up to this one were taken back or have ended, so their late requests are refused.
    closed_statement: u32,
    created: Vec<TableId>,
    pub(crate) loads: HashMap<LoadId, Load>,
    pub(crate) pending: BTreeSet<(TableId, PartitionId)>,
    pub(crate) named_locks: Vec<LockName>,
    pub(crate) staged: Option<Staged>,
}

impl Slot {
    /// The work, unless it was released, or `statement` was taken back, while the caller was busy.
    pub(crate) fn open(&self, statement: u32) -> Result<MutexGuard<'_, Work>> {
        let work = self.work.lock();
        if work.ended || statement <= work.closed_statement {
            return Err(SqlError::new(
                SqlState::SERIALIZATION_FAILURE,
                "could not write in an aborted transaction",
            ));
        }
        Ok(work)
    }
}

/// How far a claim on some rows got.
#[derive(Debug, Serialize, Deserialize)]
pub struct Progress {
    /// For each of the leading rows.
    pub found: Vec<Found>,
    /// The transaction that has the next one. If rows are left and there is none, their copy is closed.
    pub blocker: Option<TransactionId>,
}

impl Store {
    /// Makes room for rows of a table that `transaction` is creating.
    pub fn prepare_table(
        &self,
        transaction: TransactionId,
        table: &Arc<Table>,
        partition_count: usize,
    ) -> Result<()> {
        let slot = self.slot(transaction);
        let mut work = slot.open(u32::MAX)?;
        if !work.created.contains(&table.id) {
            work.created.push(table.id);
            self.table_or_new(table, partition_count);
        }
        Ok(())
    }

    /// Claims `rows` in order, as their primary. A row to insert whose key is taken is left out.
    pub fn claim_rows(
        &self,
        claim: &Claim,
        table: TableId,
        rows: &[Row],
        wants_values: bool,
    ) -> Result<Progress> {
        let (copies, slot) = (self.table(table)?, self.slot(claim.transaction));
        let mut work = slot.open(claim.statement)?;
        let mut progress = Progress { found: Vec::with_capacity(rows.len()), blocker: None };
        for row in rows {
            let mut contents = copies.copy(row.partition)?.lock();
            if contents.is_closed {
                break;
            }
            let found = match contents.checker(claim, self.applied(), false)?.check(&row.key, wants_values) {
                Ok(found) => found,
                Err(blocker) => {
                    progress.blocker = Some(blocker);
                    break;
                }
            };
            if claim.intent != Intent::Insert || found.row.is_none() {
                work.pending.insert((table, row.partition));
                contents.pending.entry(claim.transaction).or_default().add_row(&copies.shapes, claim, row)?;
            }
            progress.found.push(found);
        }
        claim.since.map_or(Ok(()), |since| self.check_horizon(since))?;
        Ok(progress)
    }

    /// Stops a copy from granting locks, so that another can become its primary. Unless `insists`, it
    /// does so only if no transaction would lose any, and says whether it did.
    pub fn close(&self, table: TableId, partition: PartitionId, insists: bool) -> Result<bool> {
        let copies = self.table(table)?;
        let mut contents = copies.copy(partition)?.lock();
        contents.is_closed = insists || contents.pending.is_empty();
        Ok(contents.is_closed)
    }

    pub fn reopen(&self, table: TableId, partition: PartitionId) -> Result<()> {
        self.table(table)?.copy(partition)?.lock().is_closed = false;
        Ok(())
    }

    /// Notes that a large write is coming, and says whether these copies are still open to it. To be sure
    /// that none is coming, call `has_loads` after `close`.
    pub fn expect_load(
        &self,
        claim: &Claim,
        load: LoadId,
        table: TableId,
        partitions: &[PartitionId],
    ) -> Result<bool> {
        let (copies, slot) = (self.table(table)?, self.slot(claim.transaction));
        slot.open(claim.statement)?.loads.entry(load).or_default();
        partitions.iter().try_fold(true, |are_open, &at| Ok(are_open && !copies.copy(at)?.lock().is_closed))
    }

    /// Whether a large write is under way, whose rows may be bound for any copy.
    pub fn has_loads(&self) -> bool {
        let slots: Vec<_> = self.transactions.lock().values().cloned().collect();
        slots.iter().any(|slot| !slot.work.lock().loads.is_empty())
    }

    /// Notes, on a backup, what the primary has granted.
    pub fn copy_rows(&self, claim: &Claim, table: TableId, rows: &[Row]) -> Result<()> {
        let (copies, slot) = (self.table(table)?, self.slot(claim.transaction));
        // A statement before a savepoint may reach a backup only after the rollback to it.
        let mut work = slot.open(u32::MAX)?;
        rows.iter().try_for_each(|row| {
            work.pending.insert((table, row.partition));
            let mut contents = copies.copy(row.partition)?.lock();
            contents.pending.entry(claim.transaction).or_default().add_row(&copies.shapes, claim, row)
        })
    }

    /// Takes back the statements after `kept`, up to `last`, which is the last that has begun.
    pub fn roll_back(
        &self,
        transaction: TransactionId,
        kept: u32,
        last: u32,
        keeps_locks: bool,
    ) -> Result<()> {
        let slot = self.slot(transaction);
        let mut work = slot.open(u32::MAX)?;
        work.closed_statement = last;
        work.loads.clear();
        for &(table, partition) in &work.pending {
            if let Ok(copies) = self.table(table)
                && let Some(pending) = copies.copy(partition)?.lock().pending.get_mut(&transaction)
            {
                pending.truncate(kept, keeps_locks)?;
            }
        }
        if !keeps_locks {
            self.named_locks.release(transaction, &work.named_locks, Some(kept));
        }
        slot.freed_locks.notify_waiters();
        Ok(())
    }

    /// Frees whatever a transaction still has here: its locks, its memory and its uncommitted files.
    pub fn release(&self, transaction: TransactionId) {
        let Some(slot) = self.transactions.lock().get(&transaction).cloned() else { return };
        let work = std::mem::replace(&mut *slot.work.lock(), Work { ended: true, ..Work::default() });
        for &(table, partition) in &work.pending {
            if let Ok(copies) = self.table(table)
                && let Ok(copy) = copies.copy(partition)
            {
                let pending = copy.lock().pending.remove(&transaction);
                drop(pending);
            }
        }
        for &table in &work.created {
            if self.table(table).is_ok_and(|copies| *copies.life.lock() == Life::Uncommitted) {
                self.tables.write().remove(&table);
            }
        }
        self.named_locks.release(transaction, &work.named_locks, None);
        work.staged.iter().for_each(|staged| files::remove(&self.folder.join(&*staged.file.name)));
        self.transactions.lock().remove(&transaction);
        slot.freed_locks.notify_waiters();
    }

    /// Whether releasing the transaction could take long.
    pub fn is_large(&self, transaction: TransactionId) -> bool {
        let slot = self.transactions.lock().get(&transaction).cloned();
        slot.is_some_and(|slot| {
            slot.work.try_lock().is_none_or(|work| work.pending.len() > 8 || !work.loads.is_empty())
        })
    }

    /// The transactions that have something here.
    pub fn transactions(&self) -> Vec<TransactionId> {
        self.transactions.lock().keys().copied().collect()
    }

    /// Waits until `transaction` ends or gives up some locks.
    pub async fn freed_locks(&self, transaction: TransactionId) {
        let Some(slot) = self.transactions.lock().get(&transaction).cloned() else { return };
        let freed = slot.freed_locks.notified();
        if self.transactions.lock().contains_key(&transaction) {
            freed.await;
        }
    }

    pub(crate) fn slot(&self, transaction: TransactionId) -> Arc<Slot> {
        self.transactions.lock().entry(transaction).or_default().clone()
    }
}
