//! One session's advisory locks.
//!
//! Each key that the session holds, in whatever ways and however often, is one `Transaction` of its
//! client's that never writes. So a session cannot block itself, a key can be freed alone, and waits
//! for keys and for rows meet in one search for deadlocks.
//!
//! Invariant: the cluster's lock is exclusive exactly when some count of exclusive holds is above zero.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use kindred_catalog::{ObjectId, Result, SqlError, SqlState};
use kindred_cluster::{ClientId, Cluster, Statement, Transaction, Wait};
use kindred_planner::sql::AdvisoryLock;
use kindred_storage::LockName;

const KEYS_MAX: usize = 10_000;

#[derive(Default)]
pub struct AdvisoryLocks {
    held: HashMap<LockName, Held>,
    /// The holds that end with the transaction, oldest first.
    of_transaction: Vec<(LockName, Hold)>,
    /// The lasting holds that the running statement has added, and whether it has removed any.
    of_statement: Vec<(LockName, Hold)>,
    has_unlocked: bool,
}

#[derive(Clone, Copy)]
struct Hold {
    is_exclusive: bool,
    ends_with_transaction: bool,
}

struct Held {
    holder: Transaction,
    /// By `Hold::is_exclusive`, then by `Hold::ends_with_transaction`.
    counts: [[u64; 2]; 2],
}

impl Held {
    fn count(&mut self, hold: Hold) -> &mut u64 {
        &mut self.counts[usize::from(hold.is_exclusive)][usize::from(hold.ends_with_transaction)]
    }

    fn has(&self, is_exclusive: bool) -> bool {
        self.counts[usize::from(is_exclusive)] != [0, 0]
    }
}

/// The statement that asks for a lock.
pub struct Asker<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub client: ClientId,
    pub statement: &'a Statement,
    pub timeout: Option<Duration>,
}

impl AdvisoryLocks {
    /// Says whether it got the lock.
    pub async fn lock(&mut self, asker: &Asker<'_>, name: LockName, lock: AdvisoryLock) -> Result<bool> {
        let AdvisoryLock { is_exclusive, waits, ends_with_transaction } = lock;
        if ends_with_transaction && self.of_transaction.is_empty() {
            // This ties the transaction to the member that keeps the locks: should that restart and
            // forget them, the log refuses the commit.
            asker.statement.lock_advisory(LockName::Table(ObjectId::ROOT), false, Wait::UntilFree).await?;
        }
        let acquire = async |holder: &Transaction| {
            holder.set_lock_timeout(asker.timeout);
            let wait = if waits { Wait::UntilFree } else { Wait::Skip };
            holder.statement().await?.lock_advisory(name, is_exclusive, wait).await
        };
        let key_count = self.held.len();
        let held = match self.held.entry(name) {
            Entry::Occupied(entry) => {
                let held = entry.into_mut();
                if is_exclusive && !held.has(true) && !acquire(&held.holder).await? {
                    return Ok(false);
                }
                held
            }
            Entry::Vacant(_) if key_count >= KEYS_MAX => {
                let message = format!("a session cannot hold more than {KEYS_MAX} advisory locks");
                return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            Entry::Vacant(entry) => {
                let holder = asker.cluster.begin(asker.client);
                if !acquire(&holder).await? {
                    return Ok(false);
                }
                entry.insert(Held { holder, counts: Default::default() })
            }
        };
        let hold = Hold { is_exclusive, ends_with_transaction };
        // A transaction cannot unlock, so its first hold is the only one that matters.
        if !ends_with_transaction || *held.count(hold) == 0 {
            *held.count(hold) += 1;
            if ends_with_transaction { &mut self.of_transaction } else { &mut self.of_statement }
                .push((name, hold));
        }
        Ok(true)
    }

    /// Says whether the session held the lock in that mode.
    pub async fn unlock(&mut self, name: LockName, is_exclusive: bool) -> bool {
        let was_held = self.remove(name, Hold { is_exclusive, ends_with_transaction: false }, 1).await;
        self.has_unlocked |= was_held;
        was_held
    }

    pub async fn unlock_all(&mut self) {
        for name in self.held.keys().copied().collect::<Vec<_>>() {
            for is_exclusive in [false, true] {
                let hold = Hold { is_exclusive, ends_with_transaction: false };
                self.has_unlocked |= self.remove(name, hold, u64::MAX).await;
            }
        }
    }

    pub fn transaction_hold_count(&self) -> usize {
        self.of_transaction.len()
    }

    /// Frees all but the transaction's first `kept` holds.
    pub async fn free_transaction_holds(&mut self, kept: usize) {
        for (name, hold) in self.of_transaction.split_off(kept.min(self.of_transaction.len())) {
            self.remove(name, hold, 1).await;
        }
    }

    pub fn begin_statement(&mut self) {
        (self.of_statement, self.has_unlocked) = (Vec::new(), false);
    }

    /// Makes it as if the statement had not run, and says whether that could be done.
    pub async fn undo_statement(&mut self) -> bool {
        if self.has_unlocked {
            return false;
        }
        for (name, hold) in std::mem::take(&mut self.of_statement) {
            self.remove(name, hold, 1).await;
        }
        true
    }

    /// Fails, once, if the cluster has forgotten the locks. They are all kept in one place.
    pub fn check(&mut self) -> Result<()> {
        let Some(Err(cause)) = self.held.values().next().map(|held| held.holder.check()) else {
            return Ok(());
        };
        self.held.clear();
        Err(SqlError::new(SqlState::LOCK_NOT_AVAILABLE, "the session has lost its advisory locks")
            .detail(cause.detail.clone().unwrap_or_default())
            .hint("Take them again."))
    }

    /// Removes up to `count` holds, and says whether there were any.
    async fn remove(&mut self, name: LockName, hold: Hold, count: u64) -> bool {
        let Entry::Occupied(mut entry) = self.held.entry(name) else { return false };
        let held = entry.get_mut();
        let before = *held.count(hold);
        *held.count(hold) = before.saturating_sub(count);
        if !held.has(true) && !held.has(false) {
            entry.remove().holder.roll_back().await;
        } else if hold.is_exclusive && before > 0 && !held.has(true) {
            let share = async { held.holder.statement().await?.lock_advisory(name, false, Wait::Skip).await };
            // The lock then stays exclusive until it is freed, which is safe.
            if let Err(error) = share.await {
                tracing::warn!("could not make an advisory lock shared: {error}");
            }
        }
        before > 0
    }
}
