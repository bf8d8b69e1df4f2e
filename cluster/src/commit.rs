//! Getting a transaction's commit record into the log exactly once.
//!
//! Invariant: each attempt is sent once. If its fate is unknown, a `Void` for it is logged and
//! applied here before the next is sent. Either the attempt came first, and its outcome is known by
//! then, or it counts for nothing wherever it lands.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use kindred_catalog::{Object, Result, SqlError, SqlState, TableId};
use kindred_storage::Intent;

use crate::changes::{Shared, SmallWrite};
use crate::record::{Command, Commit, EVERY_ATTEMPT, Record, RowsWritten, Staged};
use crate::routing::reached;
use crate::transport::Request;
use crate::{Cluster, offload};

/// A transaction with more rows than this stages them in files.
pub(crate) const RECORD_BYTES_MAX: usize = 1 << 20;
/// Larger records are encoded off the async threads.
const LIGHT_BYTES_MAX: usize = 32 << 10;
const ATTEMPTS_MAX: u32 = 20;
/// How long the client waits for the outcome, if a majority stays in reach.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default, PartialEq, Eq)]
pub(crate) enum Fate {
    /// No commit record has been sent, so the coordinator alone may abort it.
    #[default]
    Open,
    /// Only the log may free it now.
    InDoubt,
    /// It is freed on every member, by the log or by its coordinator.
    Decided,
}

impl Shared {
    pub(crate) async fn commit(self: Arc<Self>) -> Result<()> {
        let (commit, cluster) = (self.prepare().await?, self.cluster.clone());
        // From here on the outcome is followed whatever the client does.
        self.changes.lock().fate = Fate::InDoubt;
        let outcome = cluster.applier.await_outcome(self);
        cluster.commits.add(commit);
        let cause = match cluster.while_majority(OUTCOME_TIMEOUT, outcome).await {
            Ok(Ok(outcome)) => return outcome,
            Ok(Err(_)) => "the member is stopping".to_owned(),
            Err(error) => error.to_string(),
        };
        let message = format!("could not learn whether the transaction committed: {cause}");
        Err(SqlError::new(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, message)
            .hint("Look for its changes before running it again."))
    }

    /// Puts the rows in the record, or else on the disk of every copy.
    async fn prepare(&self) -> Result<Commit> {
        let is_large = {
            let changes = self.changes.lock();
            if changes.unfinished_writers + changes.unfinished_steps > 0 {
                return Err(SqlError::new(
                    SqlState::IN_FAILED_SQL_TRANSACTION,
                    "cannot commit after a failed write",
                ));
            }
            changes.is_large
        };
        if is_large {
            self.share_with_backups().await?;
        }
        let state = self.cluster.state();
        let commit = {
            let changes = &mut *self.changes.lock();
            let edits: Vec<_> = std::mem::take(&mut changes.edits).into_values().collect();
            let storage =
                |object: &Option<Object>| object.as_ref().and_then(Object::as_table).map(|table| table.id);
            // Storage that the transaction made and then dropped, or dropped after writing, gets no rows.
            let lasts = |table: TableId| {
                edits.iter().any(|edit| storage(&edit.after) == Some(table))
                    || state.has_table(table) && edits.iter().all(|edit| storage(&edit.before) != Some(table))
            };
            let written = |SmallWrite { target, claim, rows }| {
                let (table, is_deleted) = (target.table.id, claim.intent != Intent::Insert);
                lasts(table).then_some(RowsWritten { table, is_deleted, rows })
            };
            let staged = changes.written.iter().filter(|(table, _)| is_large && lasts(**table));
            let routes =
                changes.footing.routes.iter().filter(|((table, _), _)| {
                    is_large && changes.written.contains_key(table) && lasts(*table)
                });
            let staged = Staged {
                tables: staged.clone().map(|(&table, _)| table).collect(),
                on: staged.flat_map(|(_, members)| members).copied().collect(),
                reached: routes
                    .map(|(&(table, at), route)| (table, at, reached(route, &changes.left_out).collect()))
                    .collect(),
                left_out: changes.left_out.clone(),
            };
            let locked = changes.locked.iter().map(|(&table, &(version, _))| (table, version));
            Commit {
                transaction: self.id,
                attempt: 0,
                notifications: changes.notified.take(),
                footing: changes.footing.clone(),
                relied: changes.relied.iter().map(|(&table, &(revision, _))| (table, revision)).collect(),
                unchanged: changes
                    .read
                    .iter()
                    .map(|(&table, &version)| (table, version))
                    .chain(locked)
                    .collect(),
                rows: std::mem::take(&mut changes.small_writes).into_iter().filter_map(written).collect(),
                staged,
                edits,
            }
        };
        let stage = |&member| {
            let (tables, incarnation) = (commit.staged.tables.clone(), commit.footing.holders[&member]);
            self.cluster.ask(member, Request::Stage { transaction: self.id, tables, incarnation })
        };
        try_join_all(commit.staged.on.iter().map(stage)).await?;
        Ok(commit)
    }
}

impl Cluster {
    /// Logs waiting commits, a record at a time, for as long as the member runs.
    pub(crate) async fn propose_commits(&self) {
        loop {
            let (commits, bytes) = self.commits.take().await;
            let (count, start) = (commits.len(), Instant::now());
            if let Err(error) = self.propose(commits, bytes).await {
                tracing::error!("could not propose a commit: {error}");
            }
            self.commits.linger(count, start.elapsed()).await;
        }
    }

    /// Returns once the log holds records that decide every one of `commits`.
    async fn propose(&self, mut commits: Vec<Commit>, bytes: usize) -> Result<()> {
        let void = |commits: &[Commit], attempt| {
            Record::encode(&Command::Void {
                transactions: commits.iter().map(|commit| commit.transaction).collect(),
                attempt,
            })
        };
        for attempt in 0..ATTEMPTS_MAX {
            commits.iter_mut().for_each(|commit| commit.attempt = attempt);
            let record;
            (record, commits) =
                offload(bytes > LIGHT_BYTES_MAX, move || Ok((Record::of_commits(&commits)?, commits)))
                    .await?;
            if self.propose_once(record).await.is_ok() {
                return Ok(());
            }
            self.propose_until_applied(void(&commits, attempt)?).await;
            commits.retain(|commit| self.applier.is_awaited(commit.transaction));
            if commits.is_empty() {
                return Ok(());
            }
        }
        self.propose_until_applied(void(&commits, EVERY_ATTEMPT)?).await;
        Ok(())
    }
}
