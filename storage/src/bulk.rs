//! Large writes: appended as they come, sorted into one segment per partition, claimed a segment at
//! a time, and staged in a file before they commit.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::buffer::ScalarBuffer;
use kindred_catalog::{CommitVersion, PartitionId, Result, TableId, TransactionId};
use serde::{Deserialize, Serialize};

use crate::contents::{Checker, Contents};
use crate::layers::LATEST;
use crate::order::Keys;
use crate::packing::{BLOCK_BYTES, pack};
use crate::refill::Change;
use crate::row_file::{Part, RowFile};
use crate::segment::segment_groups;
use crate::{Chunk, Claim, Intent, Room, Rows, Segment, Store, files, parallel};

/// Rows are regrouped this much at a time, so that sorting frees their memory in 32 steps.
const ARRIVED_BYTES_MAX: usize = 32 * BLOCK_BYTES;

/// One large write within its transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LoadId(pub u32);

#[derive(Debug, Serialize, Deserialize)]
pub enum LoadOutcome {
    /// With whether any key has changed after the claim's snapshot.
    Claimed(bool),
    /// That transaction has one of the keys. Claim again once it has ended.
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

#[derive(Default)]
pub(crate) struct Load {
    unsorted: Unsorted,
    /// In partition order: statements that all claim in one order cannot deadlock each other.
    unclaimed: VecDeque<Sorted>,
    is_changed: bool,
}

#[derive(Default)]
struct Unsorted {
    arrived: Vec<Rows>,
    arrived_bytes: usize,
    /// Earlier arrivals. A few partitions share each block, which goes as soon as they are sorted.
    by_partition: Vec<(PartitionId, Chunk)>,
}

struct Sorted {
    partition: PartitionId,
    segment: Arc<Segment>,
    /// Where each row came in its statement, if it may repeat a key.
    positions: Option<ScalarBuffer<u64>>,
    /// The earliest row that repeats a key of the same segment.
    repeat: Option<usize>,
}

pub(crate) struct Staged {
    pub(crate) file: RowFile,
    parts: Vec<Part>,
}

impl Store {
    /// Takes some of a load's rows or keys. Rows to insert under a primary key are tagged with their
    /// positions in the statement.
    pub fn append(&self, claim: &Claim, load: LoadId, rows: Rows) -> Result<()> {
        let slot = self.slot(claim.transaction);
        let arrived = {
            let mut work = slot.open(claim.statement)?;
            let unsorted = &mut work.loads.entry(load).or_default().unsorted;
            unsorted.arrived_bytes += rows.bytes();
            unsorted.arrived.push(rows);
            if unsorted.arrived_bytes < ARRIVED_BYTES_MAX {
                return Ok(());
            }
            unsorted.arrived_bytes = 0;
            std::mem::take(&mut unsorted.arrived)
        };
        let copies = regroup(&arrived)?;
        slot.open(claim.statement)?.loads.entry(load).or_default().unsorted.by_partition.extend(copies);
        Ok(())
    }

    /// Sorts what was appended. It becomes pending at once, except where this member guards the keys
    /// as their primary: that waits for `claim_load`.
    pub fn sort(
        &self,
        claim: &Claim,
        load: LoadId,
        table: TableId,
        is_primary: &dyn Fn(PartitionId) -> bool,
    ) -> Result<()> {
        let (copies, slot) = (self.table(table)?, self.slot(claim.transaction));
        let Unsorted { arrived, mut by_partition, .. } =
            std::mem::take(&mut slot.open(claim.statement)?.loads.entry(load).or_default().unsorted);
        by_partition.extend(stretches_of(&arrived));
        drop(arrived);
        let bytes = by_partition.iter().map(|(_, chunk)| chunk.bytes()).sum();
        let groups = segment_groups(by_partition).into_iter();
        let mut sorted = parallel::map(groups, bytes, |(partition, chunks)| {
            let (segment, positions) = Segment::with_tags(copies.shapes.of(claim.intent), chunks)?;
            let repeat = positions.as_ref().map(|positions| first_repeat(&segment, positions)).transpose()?;
            Ok(Sorted { partition, segment: Arc::new(segment), positions, repeat: repeat.flatten() })
        })?;
        sorted.sort_by_key(|sorted| sorted.partition);
        for sorted in sorted {
            let mut work = slot.open(claim.statement)?;
            if is_primary(sorted.partition) {
                work.loads.entry(load).or_default().unclaimed.push_back(sorted);
            } else {
                work.pending.insert((table, sorted.partition));
                add(&mut copies.copy(sorted.partition)?.lock(), claim, sorted)?;
            }
        }
        Ok(())
    }

    /// Checks the keys of a sorted load and makes it pending. After a `Duplicate` the statement can
    /// only be taken back.
    pub fn claim_load(&self, claim: &Claim, load: LoadId, table: TableId) -> Result<LoadOutcome> {
        let (copies, slot) = (self.table(table)?, self.slot(claim.transaction));
        let mut earliest: Option<Duplicate> = None;
        loop {
            let work = &mut *slot.open(claim.statement)?;
            let Load { unclaimed, is_changed, .. } = work.loads.entry(load).or_default();
            let Some(sorted) = unclaimed.pop_front() else {
                claim.since.map_or(Ok(()), |since| self.check_horizon(since))?;
                return Ok(earliest.map_or(LoadOutcome::Claimed(*is_changed), LoadOutcome::Duplicate));
            };
            let mut contents = copies.copy(sorted.partition)?.lock();
            let (duplicate, blocker) =
                check(contents.checker(claim, self.applied(), true)?, claim, &sorted, is_changed);
            if let Some((position, row)) = duplicate {
                if earliest.as_ref().is_none_or(|earliest| position < earliest.position) {
                    earliest = Some(Duplicate { position, row: sorted.segment.chunk().slice(row, 1) });
                }
            } else if earliest.is_none() {
                if let Some(blocker) = blocker {
                    unclaimed.push_front(sorted);
                    return Ok(LoadOutcome::Blocked(blocker));
                }
                work.pending.insert((table, sorted.partition));
                add(&mut contents, claim, sorted)?;
            }
        }
    }

    /// Writes what the transaction has done to `tables` to one file, and waits for the disk.
    pub fn stage(&self, transaction: TransactionId, tables: &[TableId]) -> Result<()> {
        let slot = self.slot(transaction);
        let pending = slot.open(u32::MAX)?.pending.clone();
        let mut parts = Vec::new();
        for (table, partition) in pending.into_iter().filter(|(table, _)| tables.contains(table)) {
            let copies = self.table(table)?;
            let (mut deleted, mut inserted) = (Vec::new(), Vec::new());
            if let Some(pending) = copies.copy(partition)?.lock().pending.get_mut(&transaction) {
                pending.deleted.read(&copies.shapes.keys, LATEST, 0, &mut deleted)?;
                pending.inserted.read(&copies.shapes.rows, LATEST, 0, &mut inserted)?;
            }
            for (is_deleted, all) in [(true, deleted), (false, inserted)] {
                for rows in all {
                    parts.push(Part { table, partition, is_deleted, segment: rows.packed()? });
                }
            }
        }
        let needed = if parts.iter().all(|part| part.is_deleted) { Room::ForDeletes } else { Room::ForRows };
        let file = RowFile::write(self, staged_name(transaction), &parts, needed)?;
        match slot.open(u32::MAX) {
            Ok(mut work) => work.staged = Some(Staged { file, parts }),
            Err(ended) => {
                files::remove(&self.folder.join(&*file.name));
                return Err(ended);
            }
        }
        Ok(())
    }

    /// Applies the commit of what `stage` wrote: from memory, or from the file after a restart.
    pub fn commit_staged(&self, transaction: TransactionId, version: CommitVersion) -> Result<()> {
        let staged = self.slot(transaction).open(u32::MAX).ok().and_then(|mut work| work.staged.take());
        let (file, parts) = match staged {
            Some(Staged { file, parts }) => (file, parts),
            None => {
                let (file, parts) = RowFile::read(self, staged_name(transaction), |_| true)?;
                (file, parts.into_values().collect())
            }
        };
        self.ledger.lock().add_file(file);
        for Part { table, partition, is_deleted, segment } in parts {
            let change = if is_deleted { Change::DeleteAll(segment) } else { Change::InsertAll(segment) };
            self.table(table)?.commit(partition, change, version, self.horizon())?;
        }
        Ok(())
    }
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

fn add(contents: &mut Contents, claim: &Claim, sorted: Sorted) -> Result<()> {
    contents.pending.entry(claim.transaction).or_default().add_segment(claim, sorted.segment)
}

/// The position and number of the earliest row whose key is taken, and a transaction that is in the way.
fn check(
    mut checker: Checker,
    claim: &Claim,
    Sorted { segment, positions, repeat, .. }: &Sorted,
    is_changed: &mut bool,
) -> (Option<(u64, usize)>, Option<TransactionId>) {
    let positioned = |row: usize| positions.as_ref().map(|positions| (positions[row], row));
    let (mut duplicate, mut blocker, mut key) = (repeat.and_then(positioned), None, Vec::new());
    // A new row id is never taken, and an old one comes back only to the transaction that deleted it.
    if checker.finds_nothing() || claim.intent == Intent::Insert && positions.is_none() {
        return (duplicate, blocker);
    }
    for row in 0..segment.rows() {
        checker.since = checker.since.filter(|_| !*is_changed);
        match checker.check(segment.key(row, &mut key), false) {
            Ok(found) => {
                *is_changed |= found.is_changed;
                duplicate = duplicate.into_iter().chain(found.row.and_then(|_| positioned(row))).min();
            }
            Err(other) => blocker = Some(other),
        }
    }
    (duplicate, blocker)
}

/// The row at which inserting the segment's rows in order of position would first repeat a key.
fn first_repeat(segment: &Segment, positions: &[u64]) -> Result<Option<usize>> {
    let ends = Keys::of(&segment.chunk().project(&segment.table().sort_columns()))?.run_ends();
    let starts = std::iter::once(&0).chain(&ends);
    let repeats = starts.zip(&ends).filter(|(start, end)| *end - *start > 1).map(|(&start, &end)| {
        let mut rows: Vec<usize> = (start as usize..end as usize).collect();
        *rows.select_nth_unstable_by_key(1, |&row| positions[row]).1
    });
    Ok(repeats.min_by_key(|&row| positions[row]))
}

fn staged_name(TransactionId { coordinator, incarnation, sequence }: TransactionId) -> Arc<str> {
    format!("{:016x}-{incarnation}-{sequence}.rows", coordinator.0).into()
}
