//! Locks on things other than rows.

use std::collections::HashMap;

use kindred_catalog::{ObjectId, Result, TransactionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Store;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LockName {
    /// Writers share it, and a change to the definition takes it alone.
    Table(ObjectId),
    /// PostgreSQL keeps one 64-bit key apart from a pair of 32-bit ones.
    Advisory { database: ObjectId, key: i64, is_pair: bool },
}

#[derive(Default)]
pub(crate) struct NamedLocks(Mutex<HashMap<LockName, Vec<Hold>>>);

#[derive(Clone, Copy, PartialEq)]
struct Hold {
    transaction: TransactionId,
    statement: u32,
    is_exclusive: bool,
}

impl NamedLocks {
    /// Frees those of `names` that were taken after statement `kept`, or all of them.
    pub(crate) fn release(&self, transaction: TransactionId, names: &[LockName], kept: Option<u32>) {
        let mut locks = self.0.lock();
        for name in names {
            let Some(holds) = locks.get_mut(name) else { continue };
            holds.retain(|hold| hold.transaction != transaction || Some(hold.statement) <= kept);
            if holds.is_empty() {
                locks.remove(name);
            }
        }
    }
}

impl Store {
    /// Takes a lock, or names a transaction that must end first.
    ///
    /// A wish for a table alone holds off new writers while it waits for the present ones, since
    /// steady writes would otherwise starve it. Asking to share an advisory lock gives up having it alone.
    pub fn lock_name(
        &self,
        transaction: TransactionId,
        statement: u32,
        name: LockName,
        is_exclusive: bool,
    ) -> Result<Option<TransactionId>> {
        let slot = self.slot(transaction);
        let mut work = slot.open(statement)?;
        let mut locks = self.named_locks.0.lock();
        let holds = locks.entry(name).or_default();
        if matches!(name, LockName::Advisory { .. }) && !is_exclusive {
            holds
                .iter_mut()
                .filter(|hold| hold.transaction == transaction)
                .for_each(|hold| hold.is_exclusive = false);
        }
        let is_own = |hold: &&Hold| hold.transaction == transaction;
        let conflicts = holds.iter().filter(|hold| !is_own(hold) && (is_exclusive || hold.is_exclusive));
        let blocker = conflicts.max_by_key(|hold| hold.is_exclusive).copied();
        let queues =
            matches!(name, LockName::Table(_)) && blocker.is_some_and(|blocker| !blocker.is_exclusive);
        let is_held = holds.iter().filter(is_own).any(|hold| hold.is_exclusive >= is_exclusive);
        if !is_held && (blocker.is_none() || queues) {
            holds.push(Hold { transaction, statement, is_exclusive });
            work.named_locks.push(name);
        }
        Ok(blocker.filter(|_| is_exclusive || !is_held).map(|blocker| blocker.transaction))
    }
}
