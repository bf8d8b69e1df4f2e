//! Getting a transaction's commit record into the log exactly once.
//!
//! Invariant: each attempt is sent once. If its fate is unknown, a `Void` for it is logged and
//! applied here before the next is sent. Either the attempt came first, and its outcome is known by
//! then, or it counts for nothing wherever it lands.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_storage::Rows;

use crate::holder::LIGHT_ROWS_MAX;
use crate::offload;
use crate::record::{Command, Commit, EVERY_ATTEMPT, Record};
use crate::transaction::{Changes, Shared};
use crate::transport::Request;

/// A transaction with more rows than this stages them in files.
pub(crate) const RECORD_BYTES_MAX: usize = 1 << 20;
const ATTEMPTS_MAX: u32 = 20;
/// How long the client waits for the outcome, if a majority stays in reach.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(60);

impl Shared {
    pub(crate) async fn commit(self: Arc<Self>) -> Result<()> {
        {
            let changes = self.changes.lock();
            if changes.unfinished_writers > 0 {
                return Err(SqlError::new(
                    SqlState::IN_FAILED_SQL_TRANSACTION,
                    "cannot commit after a failed write",
                ));
            }
            if changes.is_empty() {
                return Ok(());
            }
        }
        let commit = self.prepare().await?;
        let cluster = self.cluster.clone();
        // Once a record may be on its way, the outcome must be followed whatever the client does.
        let outcome = cluster.runtime.spawn(async move { self.decide(commit).await });
        let cause = match cluster.while_majority(OUTCOME_TIMEOUT, outcome).await {
            Ok(Ok(Some(outcome))) => return outcome,
            Ok(_) => "the member is stopping".to_owned(),
            Err(error) => error.to_string(),
        };
        let message = format!("could not learn whether the transaction committed: {cause}");
        Err(SqlError::new(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, message)
            .hint("Look for its changes before running it again."))
    }

    /// Puts the rows in the record, or else on the disk of every copy.
    async fn prepare(&self) -> Result<Commit> {
        let is_small = self.changes.lock().bytes <= RECORD_BYTES_MAX;
        if !is_small {
            self.share_with_backups().await?;
        }
        let (mut commit, written) = {
            let Changes { created, dropped, footing, written, .. } = &mut *self.changes.lock();
            let commit = Commit {
                transaction: self.id,
                attempt: 0,
                footing: footing.clone(),
                dropped: std::mem::take(dropped),
                created: std::mem::take(created),
                rows: Vec::new(),
                staged: Vec::new(),
            };
            (commit, std::mem::take(written))
        };
        for (table, written) in written {
            if is_small {
                commit.rows.push((table, Rows::concat(written.rows, written.column_count)?));
            } else {
                commit.staged.extend(written.holders.iter().map(|&member| (table, member)));
            }
        }
        let stage = |&(table, member)| {
            let incarnation = commit.footing.holders[&member];
            self.cluster.ask(member, Request::Stage { transaction: self.id, table, incarnation })
        };
        try_join_all(commit.staged.iter().map(stage)).await?;
        Ok(commit)
    }

    /// The outcome as this member applies it, or `None` if the member stops first.
    async fn decide(&self, commit: Commit) -> Option<Result<()>> {
        let cluster = &self.cluster;
        let outcome = cluster.applier.await_outcome(self.id);
        self.changes.lock().fate = Fate::InDoubt;
        let propose = async {
            if let Err(error) = self.propose(commit).await {
                tracing::error!("could not propose a commit: {error}");
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            outcome = outcome => outcome.ok()?,
            () = cluster.stopped() => return None,
            never = propose => never,
        };
        self.changes.lock().fate = Fate::Decided;
        Some(outcome)
    }

    /// Returns once the log holds a record that decides the transaction.
    async fn propose(&self, commit: Commit) -> Result<()> {
        let cluster = &self.cluster;
        let void = |attempt| Record::encode(&Command::Void { transaction: self.id, attempt });
        for attempt in 0..ATTEMPTS_MAX {
            let is_heavy = commit.rows.iter().any(|(_, rows)| rows.count() > LIGHT_ROWS_MAX);
            let command = Command::Commit(Commit { attempt, ..commit.clone() });
            let Ok(record) = offload(is_heavy, move || Record::encode(&command)).await else { break };
            if cluster.propose_once(record).await.is_ok() {
                return Ok(());
            }
            cluster.propose_until_applied(void(attempt)?).await;
            if !cluster.applier.is_awaited(self.id) {
                return Ok(());
            }
        }
        cluster.propose_until_applied(void(EVERY_ATTEMPT)?).await;
        Ok(())
    }
}

#[derive(Default, PartialEq, Eq)]
pub(crate) enum Fate {
    /// No commit record has been sent, so the coordinator alone may abort it.
    #[default]
    Open,
    /// Only the log may free it now.
    InDoubt,
    /// The log has decided it, which frees it on every member.
    Decided,
}
