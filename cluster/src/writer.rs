//! One statement's inserts, deletes or locks in one table: checking them, placing them and claiming their keys.
//!
//! A small write goes to its primaries as rows, and rides in the commit record. A large one is
//! gathered before it is split, so that each partition gets a useful number of rows at a time. Holders
//! sort only at the end, which leaves one segment per partition however long the input.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::UInt64Array;
use futures::future::try_join_all;
use kindred_catalog::codec::Zone;
use kindred_catalog::{MemberId, PartitionId, Result, SqlError, Table};
use kindred_storage::{Chunk, Duplicate, Intent, LoadId, LoadOutcome, LockMode, Room, Rows};
use tokio::task::JoinSet;

use crate::changes::{SmallWrite, Target};
use crate::commit::RECORD_BYTES_MAX;
use crate::delegation::{Receipt, Ticket};
use crate::holder::{Action, LIGHT_ROWS_MAX};
use crate::keyed::{encode, place};
use crate::routing::{Routes, led_by, reached};
use crate::state::restarted;
use crate::waiting::Waiting;
use crate::{Statement, Wait, offload, violations};

/// A write with more rows, or more bytes than a commit record takes, is large.
const SMALL_ROWS_MAX: u64 = 8192;
pub(crate) const BUFFER_BYTES_MAX: usize = 8 << 20;
/// With `BUFFER_BYTES_MAX`, this bounds the memory that a load needs besides its rows.
const BUFFERS_IN_FLIGHT_MAX: usize = 4;

/// Nothing is claimed before `finish`. So to change rows, feed a writer of deletes and a writer of
/// inserts side by side, and finish them in that order.
pub struct TableWriter {
    statement: Statement,
    target: Target,
    /// Of what it is given: the table, or its keys.
    shape: Arc<Table>,
    intent: Intent,
    acts_on_snapshot: bool,
    zone: Zone,
    load: LoadId,
    buffer: Vec<Chunk>,
    buffer_bytes: usize,
    /// Full buffers being split and sent. Each gives the members that it went to.
    in_flight: JoinSet<Result<Vec<MemberId>>>,
    /// Fixed before its first rows are sent, if it is large.
    routes: Option<Routes>,
    holders: BTreeSet<MemberId>,
    rows: u64,
    bytes: usize,
    /// For COPY, the line of each row that is still in the buffer.
    lines: Option<Vec<u64>>,
}

impl Statement {
    /// Error messages show values in `zone`. The transaction cannot commit unless the writer
    /// finishes or its statement is rolled back.
    pub async fn writer(&self, table: &Arc<Table>, intent: Intent, zone: Zone) -> Result<TableWriter> {
        let target = self.target(table).await?;
        let mut changes = self.transaction.changes.lock();
        changes.unfinished_writers += 1;
        changes.loads = changes.loads.wrapping_add(1);
        Ok(TableWriter {
            statement: self.clone(),
            target,
            shape: if intent == Intent::Insert { table.clone() } else { Arc::new(table.key_shape()) },
            intent,
            acts_on_snapshot: intent != Intent::Insert,
            zone,
            load: LoadId(changes.loads),
            buffer: Vec::new(),
            buffer_bytes: 0,
            in_flight: JoinSet::new(),
            routes: None,
            holders: BTreeSet::new(),
            rows: 0,
            bytes: 0,
            lines: None,
        })
    }

    /// Gives new rows their row ids, if the table has them and the rows lack them.
    pub async fn add_row_ids(&self, table: &Table, rows: &mut Chunk) -> Result<()> {
        self.transaction.cluster.add_row_ids(table, rows).await
    }
}

impl TableWriter {
    /// Says that the keys come from `Statement::lock`, so that changes since the snapshot are known.
    pub fn of_locked_rows(self) -> Self {
        Self { acts_on_snapshot: false, ..self }
    }

    /// Takes rows to insert, with or without their row ids, or else the table's `sort_columns`.
    /// For COPY, `lines` gives each row's line, which errors then name. Fails with 23502 or 53100.
    pub async fn write(&mut self, mut chunk: Chunk, lines: Option<Vec<u64>>) -> Result<()> {
        if chunk.rows == 0 {
            return Ok(());
        }
        if self.intent == Intent::Insert {
            self.statement.add_row_ids(&self.shape, &mut chunk).await?;
            violations::check_rows(&self.shape, &chunk, lines.as_deref(), &self.zone)?;
        } else {
            violations::check_types(&self.shape, &chunk, lines.as_deref())?;
        }
        self.statement.transaction.cluster.check_room(match self.intent {
            Intent::Insert => Room::ForRows,
            Intent::Delete(_) => Room::ForDeletes,
            Intent::Lock(_) => Room::ForLog,
        })?;
        let bytes = chunk.bytes();
        if self.buffer_bytes + bytes > BUFFER_BYTES_MAX {
            self.send_buffer().await?;
        }
        if let Some(lines) = lines {
            self.lines.get_or_insert_default().extend(lines);
        }
        self.buffer_bytes += bytes;
        self.bytes += bytes;
        self.rows += chunk.rows as u64;
        self.buffer.push(chunk);
        Ok(())
    }

    /// Lets other members add rows to insert, with `Cluster::append_for`.
    pub async fn ticket(&mut self) -> Result<Vec<u8>> {
        let routes = self.routes().await?;
        let (transaction, table) = (&self.statement.transaction, &self.target.table);
        let state = transaction.cluster.state();
        let mut incarnations: BTreeMap<_, _> =
            state.members.iter().map(|member| (member.id, member.incarnation)).collect();
        incarnations.extend(&transaction.changes.lock().footing.holders);
        let ticket = Ticket {
            table: table.clone(),
            claim: self.statement.claim(self.intent, false),
            load: self.load,
            version: transaction.cluster.applier.versions.latest(),
            incarnations,
            routes,
            left_out: transaction.leave_out(),
            zone: self.zone.to_string(),
        };
        postcard::to_stdvec(&ticket).map_err(SqlError::internal)
    }

    async fn routes(&mut self) -> Result<Routes> {
        if let Some(routes) = &self.routes {
            return Ok(routes.clone());
        }
        let claim = self.statement.claim(Intent::Lock(LockMode::KeyShare), false);
        let routes = self.statement.transaction.pin_all(&self.target, claim, self.load).await?;
        Ok(self.routes.insert(routes).clone())
    }

    /// Takes over the rows that a member has added, and returns their number.
    pub fn add_receipt(&mut self, receipt: &[u8]) -> Result<u64> {
        let Receipt { rows, holders } = postcard::from_bytes(receipt).map_err(SqlError::internal)?;
        self.rows += rows;
        for (member, incarnation) in holders {
            let mut changes = self.statement.transaction.changes.lock();
            if *changes.footing.holders.entry(member).or_insert(incarnation) != incarnation {
                return Err(restarted(&self.target.state.name_of(member)));
            }
            self.holders.insert(member);
        }
        Ok(rows)
    }

    /// Claims the keys, waiting for any transaction that has one, and returns their number.
    ///
    /// Fails with 23505 for a key that is taken, 40P01 for a deadlock, 55P03 at the lock timeout, and
    /// `Statement::stale` for a row that has changed since the snapshot.
    pub async fn finish(mut self) -> Result<u64> {
        let is_changed = match self.rows {
            0 => false,
            ..=SMALL_ROWS_MAX if self.bytes <= RECORD_BYTES_MAX && self.holders.is_empty() => {
                self.finish_small().await?
            }
            _ => Box::pin(self.finish_large()).await?,
        };
        if is_changed {
            return Err(self.statement.stale());
        }
        self.statement.transaction.changes.lock().unfinished_writers -= 1;
        Ok(self.rows)
    }

    async fn finish_small(&mut self) -> Result<bool> {
        let (shape, state, mut buffer) =
            (self.shape.clone(), self.target.state.clone(), std::mem::take(&mut self.buffer));
        let (chunk, rows) = offload(self.rows > LIGHT_ROWS_MAX as u64, move || {
            let chunk = if buffer.len() == 1 { buffer.remove(0) } else { Chunk::concat(&buffer)? };
            encode(&shape, &chunk, &state).map(|rows| (chunk, rows))
        })
        .await?;
        let claim = self.statement.claim(self.intent, self.acts_on_snapshot);
        let found = self.statement.claim_rows(&self.target, claim, &rows, Wait::UntilFree, false).await?;
        if self.intent == Intent::Insert
            && let Some(row) =
                found.iter().position(|found| found.as_ref().is_some_and(|found| found.row.is_some()))
        {
            let line = self.lines.as_ref().map(|lines| lines[row]);
            return Err(violations::duplicate_key(&self.shape, &chunk.slice(row, 1), line, &self.zone)?);
        }
        let transaction = &self.statement.transaction;
        if !matches!(self.intent, Intent::Lock(_)) {
            let is_large = {
                let mut changes = transaction.changes.lock();
                changes.bytes += rows.iter().map(|row| row.bytes()).sum::<usize>();
                changes.is_large |= changes.bytes > RECORD_BYTES_MAX;
                changes.small_writes.push(SmallWrite { target: self.target.clone(), claim, rows });
                changes.is_large
            };
            if is_large {
                transaction.share_with_backups().await?;
            }
        }
        Ok(found.iter().flatten().any(|found| found.is_changed))
    }

    async fn finish_large(&mut self) -> Result<bool> {
        self.send_buffer().await?;
        self.await_in_flight(0).await?;
        let routes = self.routes().await?;
        let transaction = &self.statement.transaction;
        transaction.changes.lock().is_large |= !matches!(self.intent, Intent::Lock(_));
        transaction.share_with_backups().await?;
        let claim = self.statement.claim(self.intent, self.acts_on_snapshot);
        let send = |member, action, patience| transaction.send(&self.target, member, claim, action, patience);
        let sort = |&member| send(member, Action::Sort(self.load, led_by(&routes, member)), Duration::ZERO);
        try_join_all(self.holders.iter().map(sort)).await?;

        // After one member finds a duplicate, the rest are asked only whether they have an earlier one.
        let mut waiting = Waiting::new(transaction, Wait::UntilFree);
        let (mut duplicates, mut is_changed) = (Vec::<Duplicate>::new(), false);
        for &member in &self.holders {
            loop {
                match send(member, Action::ClaimLoad(self.load), waiting.patience()).await?.load()? {
                    LoadOutcome::Blocked(blocker) if duplicates.is_empty() => {
                        waiting.go_on(blocker).await?;
                        continue;
                    }
                    LoadOutcome::Blocked(_) => {}
                    LoadOutcome::Duplicate(duplicate) => duplicates.push(duplicate),
                    LoadOutcome::Claimed(has_changes) => is_changed |= has_changes,
                }
                break;
            }
        }
        match duplicates.into_iter().min_by_key(|duplicate| duplicate.position) {
            Some(Duplicate { position, row }) => {
                let line = self.lines.is_some().then_some(position);
                Err(violations::duplicate_key(&self.shape, &row, line, &self.zone)?)
            }
            None => Ok(is_changed),
        }
    }

    async fn send_buffer(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        self.await_in_flight(BUFFERS_IN_FLIGHT_MAX - 1).await?;
        let routes = self.routes().await?;
        let (transaction, target, shape) =
            (self.statement.transaction.clone(), self.target.clone(), self.shape.clone());
        let (buffer, lines) = (std::mem::take(&mut self.buffer), self.lines.as_mut().map(std::mem::take));
        let (intent, load, end) = (self.intent, self.load, self.rows);
        self.buffer_bytes = 0;
        let split =
            Split { target: target.clone(), shape, intent, routes, left_out: transaction.leave_out() };
        let claim = self.statement.claim(intent, false);
        let send_all = async move {
            let shares = offload(true, move || split.shares(buffer, lines, end)).await?;
            let members = shares.iter().map(|(member, _)| *member).collect();
            let send = |(member, rows)| {
                transaction.send(&target, member, claim, Action::Append(load, rows), Duration::ZERO)
            };
            try_join_all(shares.into_iter().map(send)).await?;
            Ok(members)
        };
        self.in_flight.spawn_on(send_all, &self.statement.transaction.cluster.runtime);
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
}

/// How a large write's rows are shared out.
pub(crate) struct Split {
    pub(crate) target: Target,
    pub(crate) shape: Arc<Table>,
    pub(crate) intent: Intent,
    pub(crate) routes: Routes,
    pub(crate) left_out: BTreeSet<MemberId>,
}

impl Split {
    /// Each member's part of `buffer`, whose rows have `lines`, or else the positions before `end`.
    pub(crate) fn shares(
        self,
        buffer: Vec<Chunk>,
        lines: Option<Vec<u64>>,
        end: u64,
    ) -> Result<Vec<(MemberId, Rows)>> {
        let Self { target: Target { state, .. }, shape, intent, routes, left_out } = self;
        let mut chunk = Chunk::concat(&buffer)?;
        drop(buffer);
        let partitions = place(&shape, &chunk, &state)?;
        if intent == Intent::Insert && shape.primary_key.is_some() {
            let positions = lines.unwrap_or_else(|| (end - chunk.rows as u64..end).collect());
            chunk.columns.push(Arc::new(UInt64Array::from(positions)));
        }
        let (rows, mut shares) = (Rows::split(chunk, &partitions)?, Vec::new());
        // Backups take no part in locks.
        let copies = if matches!(intent, Intent::Lock(_)) { 1 } else { usize::MAX };
        let recipients: Vec<Vec<_>> =
            routes.iter().map(|route| reached(route, &left_out).take(copies).collect()).collect();
        for &member in recipients.iter().flatten().collect::<BTreeSet<_>>() {
            let holds = |partition: PartitionId| recipients[usize::from(partition.0)].contains(&member);
            shares.extend(rows.select(holds)?.map(|share| (member, share)));
        }
        Ok(shares)
    }
}
