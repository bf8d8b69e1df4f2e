//! This member's part in moves: filling its incoming copies, and handing its primaries over.
//!
//! Invariant: a copy is logged as filled only once it is whole and a checkpoint has saved it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use kindred_catalog::{MemberId, Result, SqlError, SqlState};
use kindred_storage::Chunk;
use tokio::time::{Instant, sleep, timeout};

use crate::holdings::CopyAt;
use crate::roster::{Change, Status};
use crate::transport::Request;
use crate::{Cluster, offload};

/// Each takes one thread at a time, which leaves the others to queries.
const FILLS_AT_ONCE: usize = 2;
/// Filled copies are saved and logged in rounds that start no new fill after this long.
const ROUND: Duration = Duration::from_secs(2);
/// Copies are taken on only while tables leave the rest of the member's memory to writes and queries.
const TABLES_PERCENT_MAX: u64 = 80;
const NO_ROOM_PAUSE: Duration = Duration::from_secs(2);
/// How long transactions may put a hand-over off. After that they fail with 40001.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_WHEN_STOPPING: Duration = Duration::from_secs(5);
const HAND_OVER_PAUSE: Duration = Duration::from_millis(10);
const WEIGH_TIMEOUT: Duration = Duration::from_secs(1);

impl Cluster {
    /// How many more bytes of copies this member would take on, given the memory that it uses.
    pub(crate) fn spare_bytes(&self, used_bytes: u64) -> u64 {
        let memory = (self.memory_bytes_max / 100 * TABLES_PERCENT_MAX).saturating_sub(used_bytes);
        memory.min(self.store().disk().spare_bytes())
    }

    /// Fills the copies that are due, until none is or one fails.
    pub(crate) async fn fill_copies(self: &Arc<Self>) -> Result<()> {
        loop {
            let (due, end) = (self.state().due_to_fill(self.me.id), Instant::now() + ROUND);
            if due.is_empty() {
                return Ok(());
            }
            let spare_bytes = &AtomicU64::new(self.spare_bytes(self.store().memory_bytes() as u64));
            let started = stream::iter(due).take_while(|_| std::future::ready(Instant::now() < end));
            let fills = started.map(|copy| async move { self.fill(copy, spare_bytes).await.map(|()| copy) });
            let outcomes: Vec<_> = fills.buffer_unordered(FILLS_AT_ONCE).collect().await;
            let filled: Vec<_> = outcomes.iter().flatten().copied().collect();
            if !filled.is_empty() {
                self.checkpoint().await?;
                tracing::info!(copies = filled.len(), "filled copies from other members");
                self.log_change(Change::Filled(self.me.id, filled)).await?;
            }
            match outcomes.into_iter().find_map(Result::err) {
                // The copy or its source has moved on, and the next round goes by the new state.
                Some(error) if error.state == SqlState::SERIALIZATION_FAILURE => return Ok(()),
                Some(error) => {
                    sleep(NO_ROOM_PAUSE).await;
                    return Err(error);
                }
                None => {}
            }
        }
    }

    async fn fill(&self, (table, partition, _): CopyAt, spare_bytes: &AtomicU64) -> Result<()> {
        if self.store().is_whole(table, partition) {
            return Ok(());
        }
        let refill = self.store().refill(table, partition)?;
        self.applier.versions.reached(refill.missed).await;
        let snapshot = self.applier.versions.pin_latest();
        let holders = snapshot.state.logged_holding(table, partition).map_or(&[][..], |now| &now.holders);
        let mut error = SqlError::conflict("No holder of the partition answers.");
        // Backups first, since the primary has the queries to serve.
        for &holder in holders.iter().rev().filter(|&&holder| holder != self.me.id && self.is_up(holder)) {
            match self.fetch(holder, (table, partition, snapshot.version), spare_bytes).await {
                Ok(chunks) => {
                    let version = snapshot.version;
                    return offload(!chunks.is_empty(), move || refill.finish(chunks, version)).await;
                }
                Err(failure) if failure.state == SqlState::OUT_OF_MEMORY => return Err(failure),
                Err(failure) => error = failure,
            }
        }
        Err(error)
    }

    async fn fetch(&self, holder: MemberId, copy: CopyAt, spare_bytes: &AtomicU64) -> Result<Vec<Chunk>> {
        let (mut chunks, mut start) = (Vec::new(), None);
        loop {
            let is_first = start.is_none();
            let bytes_max = if is_first { spare_bytes.load(SeqCst) } else { u64::MAX };
            let page = self.ask(holder, Request::Page { copy, start, bytes_max }).await?.page()?;
            if is_first {
                let take = |spare: u64| spare.checked_sub(page.copy_bytes);
                spare_bytes.fetch_update(SeqCst, SeqCst, take).map_err(|_| no_room())?;
            }
            chunks.extend(page.chunks);
            start = page.end;
            if start.is_none() {
                return Ok(chunks);
            }
        }
    }

    /// Some of a copy's rows, unless the whole of it would take more than `bytes_max`.
    pub(crate) async fn page(
        &self,
        (table, partition, version): CopyAt,
        start: Option<bytes::Bytes>,
        bytes_max: u64,
    ) -> Result<kindred_storage::Page> {
        self.wait_applied(version).await?;
        let store = self.store().clone();
        let bytes = store.copy_bytes(table, partition)?;
        if bytes > bytes_max {
            return Err(no_room());
        }
        offload(bytes > 0, move || store.page(table, partition, version, start.as_deref())).await
    }

    /// Hands each primary that is due over at a moment when no transaction has a lock there. Claims that
    /// come meanwhile find it closed, and go to the next primary, so no transaction notices.
    pub(crate) async fn hand_over_primaries(&self) -> Result<()> {
        let mut due_since = HashMap::<CopyAt, Instant>::new();
        loop {
            let (state, store) = (self.state(), self.store().clone());
            let due = state.due_to_hand_over(self.me.id).into_iter();
            due_since =
                due.map(|copy| (copy, due_since.get(&copy).copied().unwrap_or_else(Instant::now))).collect();
            if due_since.is_empty() {
                return Ok(());
            }
            let patience = if state.has_status(self.me.id, Status::Stopping) {
                PATIENCE_WHEN_STOPPING
            } else {
                PATIENCE
            };
            let mut closed: Vec<_> =
                due_since.iter().map(|(&copy, since)| (copy, since.elapsed() > patience)).collect();
            let closed: Vec<CopyAt> = offload(true, move || {
                let had_loads = store.has_loads();
                closed.retain(|&((table, partition, _), insists)| {
                    (insists || !had_loads) && store.close(table, partition, insists).unwrap_or(false)
                });
                if store.has_loads() {
                    closed.retain(|&((table, partition, _), insists)| {
                        insists || store.reopen(table, partition).is_err()
                    });
                }
                Ok(closed.into_iter().map(|(copy, _)| copy).collect())
            })
            .await?;
            if !closed.is_empty() {
                let logged = self.log_change(Change::HandOver(closed.clone())).await;
                let state = self.state();
                for (table, partition, _) in closed {
                    if state.logged_holding(table, partition).is_some_and(|now| now.primary() == self.me.id) {
                        drop(self.store().reopen(table, partition));
                    }
                }
                logged?;
            }
            sleep(HAND_OVER_PAUSE).await;
        }
    }

    /// Logs the sizes of the partitions, ahead of a change to the map. It does without members that are slow.
    pub(crate) async fn weigh_partitions(&self) -> Result<()> {
        let state = self.state();
        if state.holdings.is_empty() {
            return Ok(());
        }
        let ask = |member| timeout(WEIGH_TIMEOUT, self.ask(member, Request::Weigh));
        let serving = state.members.iter().map(|member| member.id).filter(|&member| state.serves(member));
        let mut bytes = vec![0; state.partition_map.partition_count().into()];
        for reply in join_all(serving.map(ask)).await.into_iter().flatten().flatten() {
            bytes.iter_mut().zip(reply.weights()?).for_each(|(sum, bytes)| *sum += bytes);
        }
        self.log_change(Change::Weigh(bytes)).await
    }

    /// The bytes of this member's primaries, by partition.
    pub(crate) fn primary_bytes(&self) -> Vec<u64> {
        let state = self.state();
        let mut bytes = vec![0; state.partition_map.partition_count().into()];
        for (&id, table) in state.holdings.iter().filter(|(_, table)| !table.is_replicated) {
            for (partition, _) in table.each().filter(|(_, holding)| holding.primary() == self.me.id) {
                bytes[usize::from(partition.0)] += self.store().copy_bytes(id, partition).unwrap_or(0);
            }
        }
        bytes
    }
}

fn no_room() -> SqlError {
    SqlError::new(
        SqlState::OUT_OF_MEMORY,
        "could not take on more copies: the member's memory or disk is too full",
    )
}
