//! What a member does for transactions that read, lock or write its copies.
//!
//! Invariant: a member takes claims only for the incarnation that the coordinator expects, and only
//! once that incarnation's start is applied. So no transaction spans a restart, which loses its locks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kindred_catalog::{
    CommitVersion, PartitionId, ReadView, Result, SqlError, Table, TableId, TransactionId,
};
use kindred_storage::{Claim, LoadId, LoadOutcome, LockName, Progress, Row, Rows, Visible};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use crate::changes::Target;
use crate::state::restarted;
use crate::transport::Reply;
use crate::{Cluster, CopySize, offload};

/// Work on more rows than this leaves the async threads.
pub(crate) const LIGHT_ROWS_MAX: usize = 64;

#[derive(Serialize, Deserialize)]
pub(crate) struct Write {
    pub(crate) claim: Claim,
    pub(crate) table: TableId,
    pub(crate) incarnation: u64,
    /// What the coordinator has applied, which includes the table's creation unless it is new.
    pub(crate) version: CommitVersion,
    /// The definition of a table that the transaction is creating, and its number of partitions.
    pub(crate) new_table: Option<(Arc<Table>, usize)>,
    pub(crate) action: Action,
    /// How long to wait for locks.
    pub(crate) patience: Duration,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Action {
    Claim {
        rows: Vec<Row>,
        wants_values: bool,
    },
    /// To a backup: small writes that their primaries have granted.
    Copy(Vec<(Claim, Vec<Row>)>),
    /// To a primary, with its partitions: do not hand them over while this large write lasts.
    Expect(LoadId, Vec<PartitionId>),
    Append(LoadId, Rows),
    /// With the partitions of which the holder is the primary, ascending.
    Sort(LoadId, Vec<PartitionId>),
    ClaimLoad(LoadId),
}

impl Write {
    pub(crate) fn new(
        Target { table, state }: &Target,
        incarnation: u64,
        version: CommitVersion,
        claim: Claim,
        action: Action,
        patience: Duration,
    ) -> Self {
        let new_table = (!state.has_table(table.id)).then(|| (table.clone(), state.partitions(table).len()));
        Self { claim, table: table.id, incarnation, version, new_table, action, patience }
    }

    pub(crate) fn is_heavy(&self) -> bool {
        match &self.action {
            Action::Claim { rows, .. } => rows.len() > LIGHT_ROWS_MAX,
            Action::Copy(writes) => writes.iter().map(|(_, rows)| rows.len()).sum::<usize>() > LIGHT_ROWS_MAX,
            Action::Expect(..) | Action::Append(..) | Action::Sort(..) | Action::ClaimLoad(_) => true,
        }
    }
}

/// Starts at the first wait, so that a request which never waits never reads the clock.
struct Deadline(Duration, Option<Instant>);

impl Cluster {
    pub(crate) async fn write(&self, write: Write) -> Result<Reply> {
        let transaction = write.claim.transaction;
        let reply = self.take_step(write).await?;
        self.check_pending(Some(transaction)).map(|()| reply)
    }

    /// Every row of one of this member's copies that `view` sees. It fails as `Store::read` does.
    pub fn read(&self, table: TableId, partition: PartitionId, view: &ReadView) -> Result<Vec<Visible>> {
        let rows = self.store().read(table, partition, view)?;
        self.check_pending(view.own_writes.map(|own| own.0)).map(|()| rows)
    }

    /// An abort frees pending writes before their coordinator hears of it, so an answer that took them
    /// into account holds only if this passes afterwards.
    fn check_pending(&self, transaction: Option<TransactionId>) -> Result<()> {
        transaction.map_or(Ok(()), |transaction| self.state().check_not_aborted(transaction))
    }

    async fn take_step(&self, write: Write) -> Result<Reply> {
        let is_heavy = write.is_heavy();
        let Write { claim, table, incarnation, version, new_table, action, patience } = write;
        self.admit_claim(incarnation, version).await?;
        let (store, mut deadline) = (self.store().clone(), Deadline(patience, None));
        if let Some((table, partition_count)) = new_table {
            store.prepare_table(claim.transaction, &table, partition_count)?;
        }
        match action {
            Action::Claim { rows, wants_values } => {
                let (rows, mut found) = (Arc::new(rows), Vec::new());
                loop {
                    let (store, rows, done) = (store.clone(), rows.clone(), found.len());
                    let progress = offload(is_heavy, move || {
                        store.claim_rows(&claim, table, &rows[done..], wants_values)
                    })
                    .await?;
                    found.extend(progress.found);
                    if !self.outwait(progress.blocker, &mut deadline).await {
                        return Ok(Reply::Progress(Progress { found, blocker: progress.blocker }));
                    }
                }
            }
            Action::ClaimLoad(load) => loop {
                let store = store.clone();
                match offload(true, move || store.claim_load(&claim, load, table)).await? {
                    LoadOutcome::Blocked(blocker) if self.outwait(Some(blocker), &mut deadline).await => {}
                    outcome => return Ok(Reply::Load(outcome)),
                }
            },
            Action::Copy(writes) => {
                offload(is_heavy, move || {
                    writes.iter().try_for_each(|(claim, rows)| store.copy_rows(claim, table, rows))
                })
                .await?;
            }
            Action::Expect(load, partitions) => {
                return offload(true, move || {
                    store.expect_load(&claim, load, table, &partitions).map(Reply::Open)
                })
                .await;
            }
            Action::Append(load, rows) => offload(true, move || store.append(&claim, load, rows)).await?,
            Action::Sort(load, primaries) => {
                let is_primary = move |partition| primaries.binary_search(&partition).is_ok();
                offload(true, move || store.sort(&claim, load, table, &is_primary)).await?;
            }
        }
        Ok(Reply::Done)
    }

    /// Returns the transaction that is still in the way, if one is.
    pub(crate) async fn lock_name(
        &self,
        transaction: TransactionId,
        statement: u32,
        (name, is_exclusive): (LockName, bool),
        patience: Duration,
    ) -> Result<Option<TransactionId>> {
        let mut deadline = Deadline(patience, None);
        loop {
            let blocker = self.store().lock_name(transaction, statement, name, is_exclusive)?;
            if !self.outwait(blocker, &mut deadline).await {
                return Ok(blocker);
            }
        }
    }

    /// Whether there is a blocker, and it has freed some locks in time.
    async fn outwait(&self, blocker: Option<TransactionId>, Deadline(patience, end): &mut Deadline) -> bool {
        let Some(blocker) = blocker.filter(|_| !patience.is_zero()) else { return false };
        let end = *end.get_or_insert_with(|| Instant::now() + *patience);
        Instant::now() < end && Box::pin(timeout_at(end, self.store().freed_locks(blocker))).await.is_ok()
    }

    pub(crate) async fn admit_claim(&self, incarnation: u64, version: CommitVersion) -> Result<()> {
        self.check_incarnation(incarnation)?;
        if !*self.ready.borrow() {
            Box::pin(self.wait_ready()).await?;
        }
        self.wait_applied(version).await
    }

    pub(crate) fn check_incarnation(&self, expected: u64) -> Result<()> {
        if expected == self.me.incarnation {
            Ok(())
        } else if *self.ready.borrow() {
            Err(restarted(&self.me.name))
        } else {
            Err(SqlError::conflict(format!("Member \"{}\" is still starting.", self.me.name)))
        }
    }

    pub(crate) async fn release(&self, transaction: TransactionId) -> Result<()> {
        let store = self.store().clone();
        offload(store.is_large(transaction), move || {
            store.release(transaction);
            Ok(())
        })
        .await
    }

    pub(crate) async fn get(
        &self,
        view: ReadView,
        table: TableId,
        keys: Vec<Row>,
    ) -> Result<Vec<Option<Bytes>>> {
        self.wait_applied(view.version).await?;
        let store = self.store().clone();
        let is_heavy = keys.len() > LIGHT_ROWS_MAX;
        let rows =
            offload(is_heavy, move || keys.iter().map(|key| store.get(table, key, &view)).collect()).await?;
        self.check_pending(view.own_writes.map(|own| own.0)).map(|()| rows)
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
                let rows = segments.iter().map(Visible::rows).sum::<usize>() as u64;
                let bytes = segments.iter().map(|rows| rows.segment.memory_bytes() as u64).sum();
                sizes.push(CopySize { table, partition, member: self.me.id, rows, bytes });
            }
        }
        Ok(sizes)
    }
}
