//! Waiting for locks: how long, and finding deadlocks.
//!
//! A holder waits only briefly and then names the transaction in the way. The coordinator follows the
//! chain of waits across members before it asks again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kindred_catalog::{Result, SqlError, SqlState, TransactionId};
use parking_lot::Mutex;

use crate::changes::Shared;
use crate::transport::Request;

/// How long a holder waits for a lock before the coordinator looks for a deadlock.
const PATIENCE: Duration = Duration::from_millis(500);

/// What to do about a lock that another transaction has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Or until the lock timeout.
    UntilFree,
    /// Fail with 55P03.
    Never,
    /// Go on without it.
    Skip,
}

/// A connection. While one of its transactions waits, its others cannot end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientId(u64);

impl ClientId {
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A transaction that waits, and the one that it waits for.
pub(crate) type Edge = (TransactionId, TransactionId);

/// The transactions that this member coordinates.
#[derive(Default)]
pub(crate) struct Coordinator(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    next_sequence: u64,
    active: BTreeMap<u64, ClientId>,
    waits: HashMap<ClientId, Edge>,
}

impl Coordinator {
    pub(crate) fn begin(&self, client: ClientId) -> u64 {
        let mut registry = self.0.lock();
        let sequence = registry.next_sequence;
        registry.next_sequence += 1;
        registry.active.insert(sequence, client);
        sequence
    }

    pub(crate) fn end(&self, sequence: u64) {
        self.0.lock().active.remove(&sequence);
    }

    /// The next sequence number, and those below it that are active, ascending.
    pub(crate) fn active(&self) -> (u64, Vec<u64>) {
        let registry = self.0.lock();
        (registry.next_sequence, registry.active.keys().copied().collect())
    }

    /// The wait that holds up a transaction's client.
    pub(crate) fn wait_of(&self, sequence: u64) -> Option<Edge> {
        let registry = self.0.lock();
        registry.waits.get(registry.active.get(&sequence)?).copied()
    }
}

/// A transaction's place in the graph of who waits for whom, which it leaves when this is dropped.
pub(crate) struct Waiting<'a> {
    transaction: &'a Shared,
    timeout: Option<Duration>,
    /// The transaction in the way, and since when.
    blocker: Option<(TransactionId, Instant)>,
}

impl<'a> Waiting<'a> {
    pub(crate) fn new(transaction: &'a Shared, wait: Wait) -> Self {
        let timeout = if wait == Wait::UntilFree {
            transaction.changes.lock().lock_timeout
        } else {
            Some(Duration::ZERO)
        };
        Self { transaction, timeout, blocker: None }
    }

    /// How long the next request may wait at the holder.
    pub(crate) fn patience(&self) -> Duration {
        let waited = self.blocker.map_or(Duration::ZERO, |(_, since)| since.elapsed());
        self.timeout.map_or(PATIENCE, |timeout| timeout.saturating_sub(waited).min(PATIENCE))
    }

    /// Call it when a request has run out of patience. Fails if waiting on is of no use.
    pub(crate) async fn go_on(&mut self, blocker: TransactionId) -> Result<()> {
        let since = match self.blocker {
            Some((same, since)) if same == blocker => since,
            _ => Instant::now() - self.patience(),
        };
        self.blocker = Some((blocker, since));
        match self.timeout {
            Some(Duration::ZERO) => Err(SqlError::new(SqlState::LOCK_NOT_AVAILABLE, "could not obtain lock")),
            Some(timeout) if since.elapsed() >= timeout => {
                Err(SqlError::new(SqlState::LOCK_NOT_AVAILABLE, "canceling statement due to lock timeout"))
            }
            _ => self.check_for_deadlock(blocker).await,
        }
    }

    /// Every waiter in a cycle finds it, and the one with the greatest id gives way.
    async fn check_for_deadlock(&self, blocker: TransactionId) -> Result<()> {
        let Shared { cluster, id, client, .. } = self.transaction;
        cluster.coordinator.0.lock().waits.insert(*client, (*id, blocker));
        let (mut seen, mut next) = (BTreeSet::new(), blocker);
        while seen.insert(next) {
            // A coordinator that does not answer has its transactions aborted, which ends the wait.
            match cluster.ask(next.coordinator, Request::WaitOf(next)).await.and_then(|reply| reply.wait()) {
                Ok(Some((waiter, _))) if waiter == *id => {
                    let detail =
                        format!("{} transactions each wait for a lock that the next one holds.", seen.len());
                    return Err(
                        SqlError::new(SqlState::DEADLOCK_DETECTED, "deadlock detected").detail(detail)
                    );
                }
                Ok(Some((waiter, awaited))) if waiter < *id => next = awaited,
                _ => break,
            }
        }
        Ok(())
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.blocker.is_some() {
            self.transaction.cluster.coordinator.0.lock().waits.remove(&self.transaction.client);
        }
    }
}
