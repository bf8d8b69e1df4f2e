//! What a member does for transactions that write to its copies.
//!
//! Invariant: a member takes writes only for the incarnation that the coordinator expects, and only
//! once that incarnation's start is applied. So no transaction spans a restart, which loses its locks.

use std::sync::Arc;
use std::time::Duration;

use kindred_catalog::{
    CommitVersion, PartitionId, ReadView, Result, SqlError, SqlState, Table, TableId, TransactionId,
};
use kindred_storage::{LockOutcome, Rows};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use crate::state::restarted;
use crate::transport::Reply;
use crate::{Cluster, CopySize, offload};

/// Work on more rows than this leaves the async threads.
pub(crate) const LIGHT_ROWS_MAX: usize = 32;
/// How long a write waits for a lock before its coordinator looks for a deadlock.
const LOCK_WAIT: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub(crate) struct Write {
    pub(crate) transaction: TransactionId,
    pub(crate) statement: u32,
    pub(crate) table: TableId,
    pub(crate) incarnation: u64,
    /// What the coordinator has applied, which includes the table's creation unless it is new.
    pub(crate) version: CommitVersion,
    /// The definition of a table that the transaction is creating, and the holder's partitions of it.
    pub(crate) new_table: Option<(Arc<Table>, Vec<PartitionId>)>,
    pub(crate) steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Append(Rows),
    Sort,
    Lock,
}

impl Write {
    /// Steps that bring no rows work on any number sent earlier.
    pub(crate) fn is_heavy(&self) -> bool {
        !matches!(self.steps.first(), Some(Step::Append(rows)) if rows.count() <= LIGHT_ROWS_MAX)
    }
}

impl Cluster {
    pub(crate) async fn write(&self, write: Write) -> Result<Reply> {
        let is_heavy = write.is_heavy();
        let Write { transaction, statement, table, incarnation, version, new_table, steps } = write;
        self.check_incarnation(incarnation)?;
        self.wait_ready().await?;
        self.wait_applied(version).await?;
        let (store, state, me) = (self.store().clone(), self.state(), self.me.id);
        let take_steps = move || {
            if let Some((table, held)) = new_table {
                store.prepare_table(transaction, &table, &held)?;
            }
            let is_primary = |table: &Table, partition| state.holders(table, partition).first() == Some(&me);
            let mut outcome = LockOutcome::Locked;
            for step in steps {
                match step {
                    Step::Append(rows) => store.append(transaction, table, rows)?,
                    Step::Sort => store.sort(transaction, statement, table, &is_primary)?,
                    Step::Lock => outcome = store.lock(transaction)?,
                }
            }
            Ok(outcome)
        };
        let mut outcome = offload(is_heavy, take_steps).await?;
        let deadline = Instant::now() + LOCK_WAIT;
        while let LockOutcome::Blocked(blocker) = outcome
            && timeout_at(deadline, self.store().released(blocker)).await.is_ok()
        {
            let store = self.store().clone();
            outcome = offload(is_heavy, move || store.lock(transaction)).await?;
        }
        Ok(Reply::Lock(outcome))
    }

    pub(crate) fn check_incarnation(&self, expected: u64) -> Result<()> {
        if expected == self.me.incarnation {
            Ok(())
        } else if *self.ready.borrow() {
            Err(restarted(&self.me.name))
        } else {
            let message = format!("could not write to member \"{}\", which is still starting", self.me.name);
            Err(SqlError::new(SqlState::SYSTEM_ERROR, message))
        }
    }

    pub(crate) async fn release(&self, transaction: TransactionId) -> Result<()> {
        let store = self.store().clone();
        offload(true, move || {
            store.release(transaction);
            Ok(())
        })
        .await
    }

    pub(crate) async fn sizes(
        &self,
        view: ReadView,
        copies: Vec<(TableId, Vec<PartitionId>)>,
    ) -> Result<Vec<CopySize>> {
        self.wait_applied(view.version).await?;
        let mut sizes = Vec::new();
        for (table, partitions) in copies {
            for partition in partitions {
                let segments = self.store().read(table, partition, &view)?;
                let rows = segments.iter().map(|segment| segment.rows() as u64).sum();
                let bytes = segments.iter().map(|segment| segment.memory_bytes() as u64).sum();
                sizes.push(CopySize { table, partition, member: self.me.id, rows, bytes });
            }
        }
        Ok(sizes)
    }
}
