//! Copies that have missed commits, and filling them again from another member's.
//!
//! Invariant: a copy that has missed a commit holds no rows and serves no reads. While rows are fetched
//! at some version, it keeps the commits that arrive, and then applies those after that version.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use kindred_catalog::{CommitVersion, PartitionId, ReadView, Result, SqlError, Table, TableId};
use serde::{Deserialize, Serialize};

use crate::contents::Contents;
use crate::layer::{Layer, Visible};
use crate::layers::{Cursor, Layers};
use crate::segment::segment_groups;
use crate::store::Life;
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
        }
        Ok(())
    }

    pub(crate) fn is_whole(&self) -> bool {
        matches!(self.standing, Standing::WholeSince(_))
    }

    pub(crate) fn serves(&self, version: CommitVersion) -> Result<()> {
        match self.standing {
            Standing::WholeSince(since) if since <= version.0 => Ok(()),
            _ => Err(SqlError::conflict("A member missed some writes, and had not caught up.")),
        }
    }
}

/// The rows of a copy within some range of keys.
#[derive(Serialize, Deserialize)]
pub struct Page {
    pub chunks: Vec<Chunk>,
    /// The last key of the range, unless it has no end.
    pub end: Option<Bytes>,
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
    /// Applies a commit whose changes to one copy did not reach this member.
    pub fn fall_behind(&self, table: TableId, partition: PartitionId, version: CommitVersion) -> Result<()> {
        self.table(table)?.change(partition, |contents| {
            (contents.committed, contents.standing) = (Layers::default(), Standing::Behind(version.0));
            Ok(())
        })?;
        self.setbacks.fetch_add(1, SeqCst);
        Ok(())
    }

    /// How many times a copy has fallen behind.
    pub fn setbacks(&self) -> u64 {
        self.setbacks.load(SeqCst)
    }

    pub fn copies_behind(&self) -> Vec<(TableId, PartitionId)> {
        let mut behind = Vec::new();
        for copies in self.all_tables().iter().filter(|copies| *copies.life.lock() == Life::Committed) {
            let lacking = copies.copies.iter().filter(|(_, copy)| !copy.lock().is_whole());
            behind.extend(lacking.map(|(&partition, _)| (copies.shapes.rows.id, partition)));
        }
        behind
    }

    /// Fails unless the copy is behind, and nothing else is refilling it.
    pub fn refill(self: &Arc<Self>, table: TableId, partition: PartitionId) -> Result<Refill> {
        let copies = self.table(table)?;
        let mut contents = copies.copy(partition)?.lock();
        let Standing::Behind(missed) = contents.standing else {
            return Err(SqlError::internal("the copy needs no refill"));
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
        Ok(Page { chunks, end })
    }
}
