//! Copies that come and go: filling one from another member's, and retiring it.
//!
//! Invariant: a copy that has missed a commit holds no rows and serves no reads. While rows are fetched
//! at some version, it keeps the commits that arrive, and then applies those after that version.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use kindred_catalog::{CommitVersion, PartitionId, ReadView, Result, SqlError, Table, TableId};
use serde::{Deserialize, Serialize};

use crate::contents::Contents;
use crate::layer::{Layer, Visible};
use crate::layers::{Cursor, Layers};
use crate::segment::segment_groups;
use crate::{Chunk, Row, Segment, Store};

/// About how much of each segment one page takes.
const PAGE_BYTES: usize = 4 << 20;

/// What a commit does to one copy.
pub(crate) enum Change {
    Insert(Row),
    Delete(Bytes),
    InsertAll(Arc<Segment>),
    DeleteAll(Arc<Segment>),
}

impl Change {
    fn apply(self, rows: &mut Layers, shape: &Arc<Table>, version: u64, horizon: u64) -> Result<()> {
        match self {
            Self::Insert(row) => rows.insert(shape, row, version, horizon)?,
            Self::Delete(key) => rows.delete(&key, version, &mut Cursor::default()),
            Self::InsertAll(segment) => rows.push(Layer::new(segment, version, None), horizon)?,
            Self::DeleteAll(keys) => rows.delete_all(&keys, version),
        }
        Ok(())
    }
}

pub(crate) enum Standing {
    /// It can serve this version and later ones.
    WholeSince(u64),
    /// It has missed commits, of which this is the last.
    Behind(u64),
    /// As well, it has the commits since.
    Refilling(u64, Vec<(u64, Change)>),
    /// It belongs to other members now. It takes no commits, and serves only these versions.
    Retired(Range<u64>),
}

impl Default for Standing {
    fn default() -> Self {
        Self::WholeSince(0)
    }
}

impl Contents {
    pub(crate) fn commit(
        &mut self,
        change: Change,
        shape: &Arc<Table>,
        version: u64,
        horizon: u64,
    ) -> Result<()> {
        match &mut self.standing {
            Standing::WholeSince(_) => change.apply(&mut self.committed, shape, version, horizon)?,
            Standing::Behind(missed) => *missed = version,
            Standing::Refilling(_, backlog) => backlog.push((version, change)),
            Standing::Retired(_) => {}
        }
        Ok(())
    }

    pub(crate) fn is_whole(&self) -> bool {
        matches!(self.standing, Standing::WholeSince(_))
    }

    pub(crate) fn is_retired(&self) -> bool {
        matches!(self.standing, Standing::Retired(_))
    }

    /// Says whether that is done with, which it is not while a reader may want the rows.
    pub(crate) fn free_if_retired(&mut self, horizon: u64) -> bool {
        match &self.standing {
            Standing::Retired(versions) if versions.end > horizon => return false,
            Standing::Retired(_) => {
                (self.committed, self.standing) = (Layers::default(), Standing::Retired(0..0))
            }
            _ => {}
        }
        true
    }

    pub(crate) fn serves(&self, version: CommitVersion) -> Result<()> {
        match &self.standing {
            Standing::WholeSince(since) if *since <= version.0 => Ok(()),
            Standing::Retired(versions) if versions.contains(&version.0) => Ok(()),
            _ => Err(SqlError::conflict("A partition moved to another member meanwhile.")),
        }
    }
}

/// The rows of a copy within some range of keys.
#[derive(Serialize, Deserialize)]
pub struct Page {
    pub chunks: Vec<Chunk>,
    /// The last key of the range, unless it has no end.
    pub end: Option<Bytes>,
    /// The memory that the whole copy takes.
    pub copy_bytes: u64,
}

/// One copy's fetching of rows. Dropping it leaves the copy behind.
pub struct Refill {
    store: Arc<Store>,
    table: TableId,
    partition: PartitionId,
    /// The rows must be fetched at this version or a later one.
    pub missed: CommitVersion,
}

impl Refill {
    /// Takes all the copy's rows at `version`, which has been applied here.
    pub fn finish(self, chunks: Vec<Chunk>, CommitVersion(version): CommitVersion) -> Result<()> {
        let copies = self.store.table(self.table)?;
        let (shape, mut rows) = (&copies.shapes.rows, Layers::default());
        for (_, group) in segment_groups(chunks.into_iter().map(|chunk| (self.partition, chunk))) {
            Change::InsertAll(Arc::new(Segment::with_tags(shape, group)?.0))
                .apply(&mut rows, shape, version, version)?;
        }
        copies.change(self.partition, |contents| match &mut contents.standing {
            Standing::Refilling(missed, backlog) if *missed <= version => {
                *missed = backlog.last().map_or(*missed, |last| last.0);
                for (committed, change) in std::mem::take(backlog).into_iter().filter(|kept| kept.0 > version)
                {
                    change.apply(&mut rows, shape, committed, version)?;
                }
                (contents.committed, contents.standing) = (rows, Standing::WholeSince(version));
                Ok(())
            }
            _ => Err(SqlError::conflict("The copy missed more writes meanwhile.")),
        })
    }
}

impl Drop for Refill {
    fn drop(&mut self) {
        let Ok(copies) = self.store.table(self.table) else { return };
        let Ok(mut contents) = copies.copy(self.partition).map(|copy| copy.lock()) else { return };
        if let Standing::Refilling(missed, backlog) = &contents.standing {
            contents.standing = Standing::Behind(backlog.last().map_or(*missed, |last| last.0));
        }
    }
}

impl Store {
    /// Empties a copy, which is to be filled with the rows of `version` or a later one.
    pub fn fall_behind(&self, table: TableId, partition: PartitionId, version: CommitVersion) -> Result<()> {
        self.table(table)?.change(partition, |contents| {
            (contents.committed, contents.standing) = (Layers::default(), Standing::Behind(version.0));
            Ok(())
        })
    }

    /// Gives a copy up from `version` on. Its memory goes once the horizon gets there, and its files at
    /// the next checkpoint.
    pub fn retire(&self, table: TableId, partition: PartitionId, version: CommitVersion) -> Result<()> {
        let mut had_rows = false;
        self.table(table)?.change(partition, |contents| {
            had_rows = !contents.committed.is_empty();
            contents.standing = Standing::Retired(match &contents.standing {
                Standing::WholeSince(since) => *since..version.0,
                Standing::Retired(versions) => versions.clone(),
                Standing::Behind(_) | Standing::Refilling(..) => 0..0,
            });
            Ok(())
        })?;
        if had_rows {
            self.ledger.lock().note_dropped_rows();
        }
        Ok(())
    }

    /// Whether a copy has every commit, and takes those to come.
    pub fn is_whole(&self, table: TableId, partition: PartitionId) -> bool {
        self.table(table).is_ok_and(|copies| copies.copy(partition).is_ok_and(|copy| copy.lock().is_whole()))
    }

    /// Fails unless the copy is behind, and nothing else is refilling it.
    pub fn refill(self: &Arc<Self>, table: TableId, partition: PartitionId) -> Result<Refill> {
        let copies = self.table(table)?;
        let mut contents = copies.copy(partition)?.lock();
        let Standing::Behind(missed) = contents.standing else {
            return Err(SqlError::conflict("The copy needs no refill any more."));
        };
        contents.standing = Standing::Refilling(missed, Vec::new());
        Ok(Refill { store: self.clone(), table, partition, missed: CommitVersion(missed) })
    }

    /// Some rows with keys after `start`. Pages go by key because segments may merge in between.
    pub fn page(
        &self,
        table: TableId,
        partition: PartitionId,
        version: CommitVersion,
        start: Option<&[u8]>,
    ) -> Result<Page> {
        let all = self.read(table, partition, &ReadView { version, own_writes: None })?;
        let rows_up_to = |rows: &Visible, key| rows.segment.rows_up_to(key, None);
        let first_row = |rows: &Visible| start.map_or(0, |start| rows_up_to(rows, start));
        let last_key = |rows: &Visible| {
            let segment = &rows.segment;
            let last = first_row(rows) + PAGE_BYTES / segment.memory_bytes().div_ceil(segment.rows()).max(1);
            (last < segment.rows()).then(|| Bytes::copy_from_slice(segment.key(last, &mut Vec::new())))
        };
        let (end, mut chunks) = (all.iter().filter_map(last_key).min(), Vec::new());
        for rows in &all {
            let first = first_row(rows);
            let count = end.as_deref().map_or(rows.segment.rows(), |end| rows_up_to(rows, end)) - first;
            let live = rows.live.as_ref().map(|live| live.slice(first, count));
            chunks.push(rows.segment.chunk().slice(first, count).filter(live)?);
        }
        chunks.retain(|chunk| chunk.rows > 0);
        let copy_bytes = all.iter().map(|rows| rows.segment.memory_bytes() as u64).sum();
        Ok(Page { chunks, end, copy_bytes })
    }
}
