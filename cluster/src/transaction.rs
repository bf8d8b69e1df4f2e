//! Transactions, as their coordinator sees them: the member that the client is connected to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use kindred_catalog::{Edit, ObjectId, Result, SqlError, TransactionId};
use parking_lot::Mutex;

use crate::changes::{Changes, Shared};
use crate::commit::Fate;
use crate::state::Footing;
use crate::transport::Request;
use crate::{ClientId, Cluster, Statement};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    /// A snapshot for each statement. One that meets a newer row fails with `STALE_STATEMENT`, and
    /// is to be run again after `Transaction::redo`.
    #[default]
    ReadCommitted,
    /// One snapshot. A write that meets a newer row fails with 40001.
    RepeatableRead,
    /// As well, a writer cannot commit if a table that it read has changed since its snapshot.
    Serializable,
}

/// Dropping it aborts it. After an error from one of its statements, drop it or roll it back.
pub struct Transaction {
    shared: Arc<Shared>,
}

/// A point between two statements.
pub struct Savepoint {
    statement: u32,
    edits: BTreeMap<ObjectId, Edit>,
}

impl Transaction {
    pub(crate) fn new(cluster: Arc<Cluster>, client: ClientId) -> Self {
        let sequence = cluster.coordinator.begin(client);
        let id = TransactionId { coordinator: cluster.me.id, incarnation: cluster.me.incarnation, sequence };
        let footing = Footing { began: cluster.applier.versions.latest(), ..Footing::default() };
        let changes = Mutex::new(Changes { footing, ..Changes::default() });
        Self { shared: Arc::new(Shared { cluster, id, client, changes }) }
    }

    /// Call it before the first statement.
    pub fn set_isolation(&self, isolation: Isolation) {
        self.shared.changes.lock().isolation = isolation;
    }

    /// How long a statement waits for any one lock before it fails with 55P03.
    pub fn set_lock_timeout(&self, timeout: Option<Duration>) {
        self.shared.changes.lock().lock_timeout = timeout;
    }

    /// Starts the next statement.
    pub async fn statement(&self) -> Result<Statement> {
        let kept = self.shared.changes.lock().snapshot.clone();
        let snapshot = match kept {
            Some(snapshot) => snapshot,
            None => self.shared.cluster.snapshot().await?,
        };
        let mut changes = self.shared.changes.lock();
        if changes.isolation != Isolation::ReadCommitted {
            changes.snapshot = Some(snapshot.clone());
        }
        Statement::next(&self.shared, &mut changes, snapshot)
    }

    /// Fails if it has lost its locks: a holder has restarted or been replaced, or the log has aborted it.
    pub fn check(&self) -> Result<()> {
        self.shared.cluster.state().check_footing(self.shared.id, &self.shared.changes.lock().footing)
    }

    pub fn savepoint(&self) -> Savepoint {
        let changes = self.shared.changes.lock();
        Savepoint { statement: changes.statement, edits: changes.edits.clone() }
    }

    /// Takes back every statement since `savepoint`, and frees the locks that they took.
    pub async fn roll_back_to(&self, savepoint: &Savepoint) -> Result<()> {
        self.take_back(savepoint, false).await
    }

    /// As `roll_back_to`, but the locks stay, so that the next try does not lose the same rows again.
    pub async fn redo(&self, savepoint: &Savepoint) -> Result<()> {
        self.take_back(savepoint, true).await
    }

    async fn take_back(&self, savepoint: &Savepoint, keeps_locks: bool) -> Result<()> {
        let Shared { cluster, id, changes, .. } = &*self.shared;
        let (kept, (last, holders)) = (savepoint.statement, {
            let changes = &mut *changes.lock();
            changes.take_back(savepoint.statement, keeps_locks);
            changes.edits = savepoint.edits.clone();
            changes.unfinished_steps += 1;
            (changes.statement, changes.footing.holders.clone())
        });
        let request = || Request::RollBack { transaction: *id, kept, last, keeps_locks };
        // A member that was removed has handed all that mattered over, or else the commit is refused.
        let state = cluster.state();
        try_join_all(
            holders
                .into_keys()
                .filter(|&member| !state.is_removed(member))
                .map(|member| cluster.ask(member, request())),
        )
        .await?;
        let mut changes = changes.lock();
        changes.unfinished_steps -= 1;
        if changes.unfinished_steps > 0 {
            return Err(SqlError::conflict(
                "A statement was stopped while members were being sent earlier writes.",
            ));
        }
        Ok(())
    }

    /// Makes the changes durable and visible through every member, or none of them.
    ///
    /// After 08007 the outcome is unknown. After any other error nothing was committed.
    pub async fn commit(self) -> Result<()> {
        if self.shared.needs_record() {
            return self.shared.commit().await;
        }
        self.roll_back().await;
        Ok(())
    }

    /// Unlike dropping, this returns only when the locks are free on the members that answer.
    pub async fn roll_back(self) {
        let Shared { cluster, id, changes, .. } = &*self.shared;
        let holders = {
            let Changes { footing, fate, .. } = &*changes.lock();
            if *fate != Fate::Open || footing.holders.is_empty() {
                return;
            }
            footing.holders.clone()
        };
        join_all(holders.into_keys().map(|member| cluster.ask(member, Request::Release(*id)))).await;
        changes.lock().fate = Fate::Decided;
    }
}
