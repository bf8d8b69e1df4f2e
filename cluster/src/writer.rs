//! One statement's inserts into one table: checking them, placing them and locking their keys.
//!
//! Rows are gathered before they are split, so that each partition gets a useful number at a time.
//! Holders sort only at the end, which leaves one segment per partition however long the input.
//!
//! Invariant: keys are locked in order of member and then partition. Two statements that each
//! lock only in that order cannot deadlock, so only longer transactions can.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use futures::future::try_join_all;
use kindred_catalog::affinity::partitions_of;
use kindred_catalog::codec::Zone;
use kindred_catalog::{MemberId, PartitionId, Placement, Result, SqlError, SqlState, TransactionId};
use kindred_storage::{Chunk, Duplicate, LockOutcome, Rows};
use tokio::task::JoinSet;

use crate::commit::RECORD_BYTES_MAX;
use crate::holder::{LIGHT_ROWS_MAX, Step};
use crate::transaction::{Shared, Target};
use crate::transport::Request;
use crate::{offload, violations};

const BUFFER_BYTES_MAX: usize = 8 << 20;
/// With `BUFFER_BYTES_MAX`, this bounds the memory that a load needs besides its rows.
const BUFFERS_IN_FLIGHT_MAX: usize = 4;

pub struct TableWriter {
    transaction: Arc<Shared>,
    target: Target,
    zone: Zone,
    buffer: Vec<Chunk>,
    buffer_bytes: usize,
    /// Full buffers being split and sent. Each gives the members that it went to.
    in_flight: JoinSet<Result<Vec<MemberId>>>,
    holders: BTreeSet<MemberId>,
    rows: u64,
    bytes: usize,
    has_lines: bool,
}

impl TableWriter {
    pub(crate) fn new(transaction: Arc<Shared>, target: Target, zone: Zone) -> Self {
        Self {
            transaction,
            target,
            zone,
            buffer: Vec::new(),
            buffer_bytes: 0,
            in_flight: JoinSet::new(),
            holders: BTreeSet::new(),
            rows: 0,
            bytes: 0,
            has_lines: false,
        }
    }

    /// Takes rows with the table's column types, whatever their schema says of names and NULLs.
    /// For COPY, `lines` gives each row's line, which errors then name. Fails with 23502.
    pub async fn write(&mut self, batch: RecordBatch, lines: Option<Vec<u64>>) -> Result<()> {
        let table = &self.target.table;
        let (_, columns, rows) = batch.into_parts();
        let mut chunk = Chunk { columns, rows };
        if rows == 0 {
            return Ok(());
        }
        violations::check_rows(table, &chunk, lines.as_deref(), &self.zone)?;
        self.has_lines = lines.is_some();
        if table.primary_key.is_some() {
            let positions = lines.unwrap_or_else(|| (self.rows..).take(rows).collect());
            chunk.columns.push(Arc::new(UInt64Array::from(positions)));
        }
        let bytes = chunk.bytes();
        if self.buffer_bytes + bytes > BUFFER_BYTES_MAX {
            self.send_buffer().await?;
        }
        self.buffer.push(chunk);
        self.buffer_bytes += bytes;
        self.bytes += bytes;
        self.rows += rows as u64;
        Ok(())
    }

    /// Locks the keys, waiting for any transaction that has written one, and returns the number of
    /// rows. Fails with 23505 for a key that is taken and with 40P01 for a deadlock.
    pub async fn finish(mut self) -> Result<u64> {
        let is_small = {
            let mut changes = self.transaction.changes.lock();
            changes.bytes += self.bytes;
            changes.bytes <= RECORD_BYTES_MAX
        };
        if self.rows > 0 {
            if is_small { self.finish_small().await? } else { self.finish_large().await? }
        }
        self.transaction.changes.lock().unfinished_writers -= 1;
        Ok(self.rows)
    }

    /// Sends the rows to their primaries only, and keeps them for the commit record.
    async fn finish_small(&mut self) -> Result<()> {
        let (transaction, target) = (self.transaction.clone(), self.target.clone());
        let buffer = std::mem::take(&mut self.buffer);
        let (rows, shares) = offload(self.rows > LIGHT_ROWS_MAX as u64, move || {
            let rows = place(&transaction, &target, buffer)?;
            target.shares(&rows, |holders| &holders[..1]).map(|shares| (rows, shares))
        })
        .await?;
        let steps = shares.into_iter().map(|(member, rows)| (member, vec![Step::Append(rows), Step::Sort]));
        self.lock(steps.collect()).await?;

        let mut changes = self.transaction.changes.lock();
        let written = changes.written.entry(self.target.table.id).or_default();
        written.column_count = self.target.table.columns.len();
        written.rows.push(rows.clone());
        changes.unshared.push((self.target.clone(), rows));
        Ok(())
    }

    async fn finish_large(&mut self) -> Result<()> {
        self.send_buffer().await?;
        self.await_in_flight(0).await?;
        let sort = |&member| self.transaction.send(&self.target, member, vec![Step::Sort]);
        try_join_all(self.holders.iter().map(sort)).await?;
        self.lock(self.holders.iter().map(|&member| (member, Vec::new())).collect()).await
    }

    async fn send_buffer(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        self.await_in_flight(BUFFERS_IN_FLIGHT_MAX - 1).await?;
        let (transaction, target) = (self.transaction.clone(), self.target.clone());
        let buffer = std::mem::take(&mut self.buffer);
        self.buffer_bytes = 0;
        let split = {
            let (transaction, target) = (transaction.clone(), target.clone());
            move || target.shares(&place(&transaction, &target, buffer)?, |holders| holders)
        };
        let send_all = async move {
            let shares = offload(true, split).await?;
            let members = shares.keys().copied().collect();
            let send = |(member, rows)| transaction.send(&target, member, vec![Step::Append(rows)]);
            try_join_all(shares.into_iter().map(send)).await?;
            Ok(members)
        };
        self.in_flight.spawn_on(send_all, &self.transaction.cluster.runtime);
        Ok(())
    }

    async fn await_in_flight(&mut self, at_most: usize) -> Result<()> {
        while self.in_flight.len() > at_most
            && let Some(sent) = self.in_flight.join_next().await
        {
            self.holders.extend(sent.map_err(SqlError::internal)??);
        }
        Ok(())
    }

    /// Has each member in turn take its steps and then lock. After one finds a duplicate, the rest
    /// are asked only whether they have an earlier one.
    async fn lock(&self, steps: BTreeMap<MemberId, Vec<Step>>) -> Result<()> {
        let waiting = Waiting(&self.transaction);
        let mut duplicates: Vec<Duplicate> = Vec::new();
        for (member, mut steps) in steps {
            loop {
                steps.push(Step::Lock);
                match self.transaction.send(&self.target, member, std::mem::take(&mut steps)).await?.lock()? {
                    LockOutcome::Blocked(blocker) if duplicates.is_empty() => {
                        waiting.check_for_deadlock(blocker).await?;
                        continue;
                    }
                    LockOutcome::Duplicate(duplicate) => duplicates.push(duplicate),
                    LockOutcome::Locked | LockOutcome::Blocked(_) => {}
                }
                break;
            }
        }
        match duplicates.into_iter().min_by_key(|duplicate| duplicate.position) {
            Some(Duplicate { position, row }) => {
                let line = self.has_lines.then_some(position);
                Err(violations::duplicate_key(&self.target.table, &row, line, &self.zone)?)
            }
            None => Ok(()),
        }
    }
}

fn place(transaction: &Shared, Target { table, state, .. }: &Target, buffer: Vec<Chunk>) -> Result<Rows> {
    let chunk = Chunk::concat(&buffer)?;
    drop(buffer);
    let count = state.partition_map.partition_count();
    let partitions = match &table.placement {
        Placement::Affinity(columns) => partitions_of(&chunk.project(columns), count)?,
        Placement::Replicated => vec![PartitionId(0); chunk.rows],
        Placement::Spread => {
            let turns = transaction.cluster.coordinator.deal(table.id, chunk.rows);
            turns.map(|turn| PartitionId((turn % u64::from(count)) as u16)).collect()
        }
    };
    Rows::split(chunk, &partitions)
}

/// A transaction's place in the graph of who waits for whom, which it leaves when this is dropped.
struct Waiting<'a>(&'a Shared);

impl Waiting<'_> {
    /// Follows the waits from `blocker`. Every member of a cycle finds it; the greatest id gives way.
    async fn check_for_deadlock(&self, blocker: TransactionId) -> Result<()> {
        let Shared { cluster, id, .. } = self.0;
        cluster.coordinator.set_awaited(id.sequence, Some(blocker));
        let (mut seen, mut next) = (BTreeSet::new(), blocker);
        while next < *id && seen.insert(next) {
            // A coordinator that does not answer has its transactions aborted, which ends the wait.
            match cluster
                .ask(next.coordinator, Request::Awaited(next))
                .await
                .and_then(|reply| reply.awaited())
            {
                Ok(Some(awaited)) => next = awaited,
                Ok(None) | Err(_) => break,
            }
        }
        if next != *id {
            return Ok(());
        }
        Err(SqlError::new(SqlState::DEADLOCK_DETECTED, "deadlock detected").detail(format!(
            "{} transactions each wait for a key that the next has inserted.",
            seen.len() + 1
        )))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.cluster.coordinator.set_awaited(self.0.id.sequence, None);
    }
}
