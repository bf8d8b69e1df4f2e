//! How a member that has missed writes becomes whole again.
//!
//! Only backups ever miss a write, so the primary of each can refill it. Commits go on meanwhile.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::{StreamExt, stream};
use kindred_catalog::{CommitVersion, MemberId, PartitionId, Result, TableId};
use kindred_storage::Chunk;
use tokio::time::sleep;

use crate::record::{Command, EVERY_ATTEMPT, Record};
use crate::transport::Request;
use crate::{Cluster, offload};

const REFILLS_AT_ONCE: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

impl Cluster {
    pub(crate) fn is_caught_up(&self) -> bool {
        self.mended.load(SeqCst) == self.store().setbacks() && !self.applier.is_absent()
    }

    /// Waits as long as it must for the members that have the missing rows.
    pub(crate) async fn catch_up_at_start(&self) {
        let mut last_error = None;
        while !self.is_caught_up() {
            // From now on the others send this member its rows, and keep the versions that it asks for.
            self.ping_all().await;
            if let Err(error) = self.catch_up().await {
                if last_error.replace(error.clone()).as_ref() != Some(&error) {
                    tracing::warn!("waiting to copy the rows that this member missed: {error}");
                }
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    pub(crate) async fn catch_up(&self) -> Result<()> {
        if self.applier.is_absent() {
            self.end_absence().await?;
        }
        let setbacks = self.store().setbacks();
        if self.mended.load(SeqCst) == setbacks {
            return Ok(());
        }
        let refills = stream::iter(self.store().copies_behind())
            .map(|(table, partition)| self.refill(table, partition));
        let outcomes: Vec<_> = refills.buffer_unordered(REFILLS_AT_ONCE).collect().await;
        outcomes.into_iter().collect::<Result<()>>()?;
        // Should this fail, the rows are still right, and a restart would only copy them again.
        drop(self.checkpoint().await);
        self.mended.store(setbacks, SeqCst);
        self.ping_all().await;
        Ok(())
    }

    async fn end_absence(&self) -> Result<()> {
        // Commits that were refused in the part of the log that this member skipped have no outcome here.
        let transactions = self.applier.awaited();
        if !transactions.is_empty() {
            self.propose_until_applied(Record::encode(&Command::Void {
                transactions,
                attempt: EVERY_ATTEMPT,
            })?)
            .await;
        }
        self.checkpoint().await?;
        self.propose_until_applied(Record::encode(&Command::Back(
            self.me.id,
            self.applier.checkpoints.version(),
        ))?)
        .await;
        Ok(())
    }

    async fn refill(&self, table: TableId, partition: PartitionId) -> Result<()> {
        let refill = self.store().refill(table, partition)?;
        self.applier.versions.reached(refill.missed).await;
        let snapshot = self.applier.versions.pin_latest();
        let (state, version) = (&snapshot.state, snapshot.version);
        let Some(definition) = state.catalog.tables().find(|stored| stored.id == table) else {
            return Ok(());
        };
        let holders = state.holders(definition, partition);
        let mut error = self.unreachable(holders[0]);
        for &holder in
            holders.iter().filter(|&&holder| holder != self.me.id && self.liveness.lost_for(holder).is_none())
        {
            match self.fetch(holder, table, partition, version).await {
                Ok(chunks) => return offload(true, move || refill.finish(chunks, version)).await,
                Err(failure) => error = failure,
            }
        }
        Err(error)
    }

    async fn fetch(
        &self,
        holder: MemberId,
        table: TableId,
        partition: PartitionId,
        version: CommitVersion,
    ) -> Result<Vec<Chunk>> {
        let (mut chunks, mut start) = (Vec::new(), None);
        loop {
            let page = self.ask(holder, Request::Page { table, partition, version, start }).await?.page()?;
            chunks.extend(page.chunks);
            start = page.end;
            if start.is_none() {
                return Ok(chunks);
            }
        }
    }
}
