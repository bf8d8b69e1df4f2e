//! Writes that are not committed yet.
//!
//! A statement's rows are appended as they come, sorted into one segment per partition, and then
//! made pending. On a partition's primary the pending segment is also the lock on its keys.
//!
//! Invariant: on a primary, no key is in two segments, whether committed or pending. A commit adds
//! its rows before its pending segments go, so its keys are never free in between.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use arrow::buffer::ScalarBuffer;
use kindred_catalog::{
    CommitVersion, PartitionId, Result, SqlError, SqlState, Table, TableId, TransactionId,
};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::checkpoint::RowFile;
use crate::order::{Keys, shared_keys};
use crate::packing::{BLOCK_BYTES, pack};
use crate::segment::segment_groups;
use crate::store::{Life, TableCopies};
use crate::{Chunk, Rows, Segment, Store, files, parallel};

/// Rows are regrouped this much at a time, so that sorting frees their memory in 32 steps.
const ARRIVED_BYTES_MAX: usize = 32 * BLOCK_BYTES;

#[derive(Debug, Serialize, Deserialize)]
pub enum LockOutcome {
    Locked,
    /// That transaction has written one of the keys. Lock again once it has ended.
    Blocked(TransactionId),
    Duplicate(Duplicate),
}

/// The earliest row of a statement whose key was taken.
#[derive(Debug, Serialize, Deserialize)]
pub struct Duplicate {
    /// The tag that the row was appended with.
    pub position: u64,
    pub row: Chunk,
}

/// What one transaction has on this member. Its lock is never held across long work.
#[derive(Default)]
pub(crate) struct Work {
    ended: bool,
    created: Vec<TableId>,
    unsorted: BTreeMap<TableId, Unsorted>,
    /// In partition order: statements that all lock in one order cannot deadlock each other.
    unlocked: VecDeque<Sorted>,
    pending: BTreeSet<(TableId, PartitionId)>,
    staged: BTreeMap<TableId, RowFile>,
}

/// What a statement has sent of one table so far.
#[derive(Default)]
struct Unsorted {
    arrived: Vec<Rows>,
    arrived_bytes: usize,
    /// Earlier arrivals. A few partitions share each block, which goes as soon as they are sorted.
    by_partition: Vec<(PartitionId, Chunk)>,
}

struct Sorted {
    partition: PartitionId,
    statement: u32,
    segment: Arc<Segment>,
    /// Where each row came in its statement, if its key is to be checked here.
    positions: Option<ScalarBuffer<u64>>,
    /// The earliest row that repeats a key of the same segment.
    repeat: Option<usize>,
}

impl Store {
    /// Makes room for rows of a table that `transaction` is creating.
    pub fn prepare_table(
        &self,
        transaction: TransactionId,
        table: &Arc<Table>,
        held: &[PartitionId],
    ) -> Result<()> {
        let work = self.work(transaction);
        let mut work = live(&work)?;
        if !work.created.contains(&table.id) {
            work.created.push(table.id);
            self.table_or_new(table, held);
        }
        Ok(())
    }

    /// Takes some of a statement's rows. Those of a table with a primary key are tagged with their
    /// positions in the statement.
    pub fn append(&self, transaction: TransactionId, table: TableId, rows: Rows) -> Result<()> {
        let work = self.work(transaction);
        let arrived = {
            let mut work = live(&work)?;
            let unsorted = work.unsorted.entry(table).or_default();
            unsorted.arrived_bytes += rows.bytes();
            unsorted.arrived.push(rows);
            if unsorted.arrived_bytes < ARRIVED_BYTES_MAX {
                return Ok(());
            }
            unsorted.arrived_bytes = 0;
            std::mem::take(&mut unsorted.arrived)
        };
        let copies = regroup(&arrived)?;
        live(&work)?.unsorted.entry(table).or_default().by_partition.extend(copies);
        Ok(())
    }

    /// Sorts what was appended to `table`. The rows become pending at once, except those whose keys
    /// this member guards as their primary: they wait for `lock`.
    pub fn sort(
        &self,
        transaction: TransactionId,
        statement: u32,
        table: TableId,
        is_primary: &(dyn Fn(&Table, PartitionId) -> bool + Sync),
    ) -> Result<()> {
        let (copies, work) = (self.table(table)?, self.work(transaction));
        let Unsorted { arrived, mut by_partition, .. } =
            live(&work)?.unsorted.remove(&table).unwrap_or_default();
        by_partition.extend(stretches_of(&arrived));
        drop(arrived);
        let bytes = by_partition.iter().map(|(_, chunk)| chunk.bytes()).sum();
        let groups = segment_groups(by_partition).into_iter();
        let mut sorted = parallel::map(groups, bytes, |(partition, chunks)| {
            let (segment, positions) = Segment::with_tags(&copies.table, chunks)?;
            let positions = positions.filter(|_| is_primary(&copies.table, partition));
            let repeat = positions.as_ref().map(|positions| first_repeat(&segment, positions)).transpose()?;
            Ok(Sorted {
                partition,
                statement,
                segment: Arc::new(segment),
                positions,
                repeat: repeat.flatten(),
            })
        })?;
        sorted.sort_by_key(|sorted| sorted.partition);
        for sorted in sorted {
            match sorted.positions {
                Some(_) => live(&work)?.unlocked.push_back(sorted),
                None => make_pending(transaction, &work, &copies, sorted)?,
            }
        }
        Ok(())
    }

    /// Checks the keys of the sorted rows and makes them pending. After a `Duplicate` the
    /// transaction can only be released.
    pub fn lock(&self, transaction: TransactionId) -> Result<LockOutcome> {
        let work = self.work(transaction);
        let mut earliest: Option<Duplicate> = None;
        loop {
            let Some(sorted) = live(&work)?.unlocked.pop_front() else {
                return Ok(earliest.map_or(LockOutcome::Locked, LockOutcome::Duplicate));
            };
            let copies = self.table(sorted.segment.table().id)?;
            let copy = copies.copy(sorted.partition)?;
            let _admission = copy.admission.lock();
            let contents = copy.contents.read();
            let committed = contents.committed.segments().map(|segment| (transaction, segment.clone()));
            let pending = contents.pending.iter().flat_map(|(&writer, layers)| {
                layers.segments().map(move |segment| (writer, segment.clone()))
            });
            let existing: Vec<_> = committed.chain(pending).collect();
            drop(contents);

            let (mut taken, mut blocker) = (Vec::from_iter(sorted.repeat), None);
            for (writer, segment) in existing {
                let shared = shared_keys(&sorted.segment, &segment)?;
                if writer == transaction {
                    taken.extend(shared);
                } else if !shared.is_empty() {
                    blocker = Some(writer);
                }
            }
            let positions = sorted.positions.as_deref().unwrap_or_default();
            if let Some((position, row)) = taken.into_iter().map(|row| (positions[row], row)).min() {
                if earliest.as_ref().is_none_or(|earliest| position < earliest.position) {
                    earliest = Some(Duplicate { position, row: sorted.segment.chunk().slice(row, 1) });
                }
            } else if earliest.is_none() {
                if let Some(blocker) = blocker {
                    live(&work)?.unlocked.push_front(sorted);
                    return Ok(LockOutcome::Blocked(blocker));
                }
                make_pending(transaction, &work, &copies, sorted)?;
            }
        }
    }

    /// Writes the transaction's pending rows of `table` to one file, and waits for the disk.
    pub fn stage(&self, transaction: TransactionId, table: TableId) -> Result<()> {
        let (copies, work) = (self.table(table)?, self.work(transaction));
        let segments = pending_segments(&copies, transaction);
        let chunks = segments.iter().map(|(partition, segment)| (*partition, segment.chunk()));
        let file = RowFile::write(&self.folder, staged_name(transaction, table), chunks)?;
        match live(&work) {
            Ok(mut work) => drop(work.staged.insert(table, file)),
            Err(ended) => {
                files::remove(&self.folder.join(file.name));
                return Err(ended);
            }
        }
        Ok(())
    }

    /// Applies the commit of rows that `stage` wrote: from memory, or from the file after a restart.
    pub fn commit_staged(
        &self,
        transaction: TransactionId,
        table: TableId,
        version: CommitVersion,
    ) -> Result<()> {
        let copies = self.table(table)?;
        let staged = self.work(transaction).lock().staged.remove(&table);
        let (file, segments) = match staged {
            Some(file) => (file, pending_segments(&copies, transaction)),
            None => {
                let file = RowFile::find(&self.folder, staged_name(transaction, table))?;
                let segments = file.read(&self.folder, &copies.table)?;
                (file, segments)
            }
        };
        self.ledger.lock().add_file(table, file);
        segments.into_iter().try_for_each(|(partition, segment)| copies.install(partition, segment, version))
    }

    /// Frees whatever a transaction still has here: its locks, its memory and its uncommitted files.
    pub fn release(&self, transaction: TransactionId) {
        let Some(work) = self.transactions.lock().get(&transaction).cloned() else { return };
        let work = std::mem::replace(&mut *work.lock(), Work { ended: true, ..Work::default() });
        for &(table, partition) in &work.pending {
            if let Ok(copies) = self.table(table)
                && let Ok(copy) = copies.copy(partition)
            {
                copy.contents.write().pending.remove(&transaction);
            }
        }
        for &table in &work.created {
            if self.table(table).is_ok_and(|copies| *copies.life.lock() == Life::Uncommitted) {
                self.tables.write().remove(&table);
            }
        }
        work.staged.values().for_each(|file| files::remove(&self.folder.join(&file.name)));
        self.transactions.lock().remove(&transaction);
        self.transaction_ended.notify_waiters();
    }

    /// The transactions that have something here.
    pub fn transactions(&self) -> Vec<TransactionId> {
        self.transactions.lock().keys().copied().collect()
    }

    /// Waits until `transaction` has nothing here.
    pub async fn released(&self, transaction: TransactionId) {
        loop {
            let ended = self.transaction_ended.notified();
            if !self.transactions.lock().contains_key(&transaction) {
                return;
            }
            ended.await;
        }
    }

    fn work(&self, transaction: TransactionId) -> Arc<Mutex<Work>> {
        self.transactions.lock().entry(transaction).or_default().clone()
    }
}

/// Locks a transaction's work, unless it was released while the caller was busy.
fn live(work: &Mutex<Work>) -> Result<MutexGuard<'_, Work>> {
    let work = work.lock();
    if work.ended {
        return Err(SqlError::new(
            SqlState::SERIALIZATION_FAILURE,
            "could not write in an aborted transaction",
        ));
    }
    Ok(work)
}

/// Copies rows into blocks that each hold only a few neighbouring partitions.
fn regroup(arrived: &[Rows]) -> Result<Vec<(PartitionId, Chunk)>> {
    let (mut copies, mut packed, mut bytes) = (Vec::new(), 0, 0);
    let mut groups = segment_groups(stretches_of(arrived)).into_iter().peekable();
    while let Some((partition, chunks)) = groups.next() {
        let copy = Chunk::concat(&chunks)?;
        bytes += copy.bytes();
        copies.push((partition, copy));
        if bytes >= BLOCK_BYTES || groups.peek().is_none() {
            pack(copies[packed..].iter_mut().map(|(_, copy)| copy));
            (packed, bytes) = (copies.len(), 0);
        }
    }
    Ok(copies)
}

fn stretches_of(sets: &[Rows]) -> impl Iterator<Item = (PartitionId, Chunk)> {
    sets.iter().flat_map(|rows| rows.by_partition(|_| true))
}

fn make_pending(
    transaction: TransactionId,
    work: &Mutex<Work>,
    copies: &TableCopies,
    sorted: Sorted,
) -> Result<()> {
    let mut work = live(work)?;
    work.pending.insert((copies.table.id, sorted.partition));
    let mut contents = copies.copy(sorted.partition)?.contents.write();
    contents.pending.entry(transaction).or_default().push(sorted.segment, sorted.statement.into())
}

fn pending_segments(copies: &TableCopies, transaction: TransactionId) -> Vec<(PartitionId, Arc<Segment>)> {
    let mut segments = Vec::new();
    for (&partition, copy) in &copies.copies {
        if let Some(layers) = copy.contents.read().pending.get(&transaction) {
            segments.extend(layers.segments().map(|segment| (partition, segment.clone())));
        }
    }
    segments
}

/// The row at which inserting the segment's rows in order of position would first repeat a key.
fn first_repeat(segment: &Segment, positions: &[u64]) -> Result<Option<usize>> {
    let ends = Keys::of(&segment.chunk().project(segment.table().key_columns()))?.run_ends();
    let starts = std::iter::once(&0).chain(&ends);
    let repeats = starts.zip(&ends).filter(|(start, end)| *end - *start > 1).map(|(&start, &end)| {
        let mut rows: Vec<usize> = (start as usize..end as usize).collect();
        *rows.select_nth_unstable_by_key(1, |&row| positions[row]).1
    });
    Ok(repeats.min_by_key(|&row| positions[row]))
}

fn staged_name(
    TransactionId { coordinator, incarnation, sequence }: TransactionId,
    table: TableId,
) -> String {
    format!("{:016x}-{:016x}-{incarnation}-{sequence}.rows", table.0, coordinator.0)
}
