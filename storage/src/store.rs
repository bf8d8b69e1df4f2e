//! The store: every copy that this member holds, at every version that a reader may ask for.
//!
//! Invariant: a read at a version from the horizon up to the applied version sees exactly the
//! commits up to that version. Any other read is refused, never answered in part.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use kindred_catalog::{
    CommitVersion, PartitionId, ReadView, Result, SqlError, SqlState, Table, TableId, TransactionId,
};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::checkpoint::Ledger;
use crate::layers::Layers;
use crate::pending::Work;
use crate::segment::segment_groups;
use crate::{Rows, Segment, files};

pub struct Store {
    pub(crate) folder: PathBuf,
    pub(crate) tables: RwLock<HashMap<TableId, Arc<TableCopies>>>,
    pub(crate) transactions: Mutex<HashMap<TransactionId, Arc<Mutex<Work>>>>,
    pub(crate) transaction_ended: Notify,
    pub(crate) ledger: Mutex<Ledger>,
    applied: AtomicU64,
    pub(crate) horizon: AtomicU64,
    /// Pending writes from before this version died with an earlier run of the member. Until
    /// recovery ends, that is true of every version.
    pub(crate) started: AtomicU64,
    compacting: Mutex<()>,
}

pub(crate) struct TableCopies {
    pub(crate) table: Arc<Table>,
    pub(crate) copies: BTreeMap<PartitionId, PartitionCopy>,
    pub(crate) life: Mutex<Life>,
    /// Whether compaction may find something to do.
    unsettled: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Life {
    Uncommitted,
    Committed,
    Dropped(CommitVersion),
}

#[derive(Default)]
pub(crate) struct PartitionCopy {
    pub(crate) contents: RwLock<Contents>,
    /// Held from checking a segment's keys until it is pending, so that no other slips between.
    pub(crate) admission: Mutex<()>,
}

#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) committed: Layers,
    pub(crate) pending: BTreeMap<TransactionId, Layers>,
}

impl TableCopies {
    pub(crate) fn copy(&self, partition: PartitionId) -> Result<&PartitionCopy> {
        self.copies.get(&partition).ok_or_else(|| {
            let name = &self.table.name;
            SqlError::internal(format_args!("this member has no copy of partition {partition} of \"{name}\""))
        })
    }

    pub(crate) fn install(
        &self,
        partition: PartitionId,
        segment: Arc<Segment>,
        at: CommitVersion,
    ) -> Result<()> {
        self.copy(partition)?.contents.write().committed.push(segment, at.0)?;
        self.unsettled.store(true, SeqCst);
        Ok(())
    }

    fn compact(&self, horizon: u64) -> Result<()> {
        for PartitionCopy { contents, .. } in self.copies.values() {
            if !contents.write().committed.settle(horizon) {
                self.unsettled.store(true, SeqCst);
            }
            loop {
                let inputs = contents.read().committed.due_for_merge(horizon);
                if inputs.is_empty() {
                    break;
                }
                let chunks = inputs.iter().map(|segment| segment.chunk().clone()).collect();
                let merged = Segment::from_rows(&self.table, chunks)?;
                contents.write().committed.replace(&inputs, merged, horizon);
            }
        }
        Ok(())
    }
}

impl Store {
    /// An empty store that keeps its files in `folder`. `restore` fills it from a checkpoint.
    pub fn open(folder: &Path) -> Result<Self> {
        files::create_folder(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            tables: RwLock::default(),
            transactions: Mutex::default(),
            transaction_ended: Notify::new(),
            ledger: Mutex::default(),
            applied: AtomicU64::new(0),
            horizon: AtomicU64::new(0),
            started: AtomicU64::new(u64::MAX),
            compacting: Mutex::default(),
        })
    }

    /// Every row of one copy that `view` sees, in a few segments, none of them empty.
    ///
    /// Fails if this member has no such copy, has not applied the view's version yet (wait for it
    /// first), or no longer has that version (40001).
    pub fn read(&self, table: TableId, partition: PartitionId, view: &ReadView) -> Result<Vec<Arc<Segment>>> {
        let version = view.version.0;
        if version > self.applied.load(SeqCst) {
            return Err(SqlError::internal(format_args!(
                "version {version} is not applied on this member yet"
            )));
        }
        let mut segments = Vec::new();
        let copies = self.tables.read().get(&table).cloned();
        if let Some(copies) = &copies {
            let contents = copies.copy(partition)?.contents.read();
            contents.committed.read(version, &mut segments)?;
            if let Some((transaction, statement @ 1..)) = view.own_writes
                && let Some(pending) = contents.pending.get(&transaction)
            {
                pending.read(u64::from(statement) - 1, &mut segments)?;
            }
        }
        // The horizon moves before anything is merged or freed, so it is checked after reading.
        let lost_own_writes = view.own_writes.is_some() && version < self.started.load(SeqCst);
        if version < self.horizon.load(SeqCst) || lost_own_writes {
            return Err(SqlError::new(
                SqlState::SERIALIZATION_FAILURE,
                "could not read a snapshot that is too old",
            )
            .detail("A member restarted or was out of reach while the statement ran."));
        }
        // A member hears of a table that the reader is creating only when it is sent rows.
        if copies.is_none() && view.own_writes.is_none() {
            return Err(SqlError::internal(format_args!("this member does not know table {table}")));
        }
        Ok(segments)
    }

    /// The memory of all segments, committed and pending.
    pub fn memory_bytes(&self) -> usize {
        let bytes_of = |copy: &PartitionCopy| {
            let contents = copy.contents.read();
            let layers = contents.pending.values().chain([&contents.committed]);
            layers.flat_map(Layers::segments).map(|segment| segment.memory_bytes()).sum::<usize>()
        };
        self.all_tables().iter().flat_map(|table| table.copies.values()).map(bytes_of).sum()
    }

    /// Applies a committed `CREATE TABLE`, of which this member holds the partitions `held`.
    pub fn create_table(&self, table: &Arc<Table>, held: &[PartitionId]) {
        *self.table_or_new(table, held).life.lock() = Life::Committed;
        self.ledger.lock().add_table(table.id);
    }

    /// Applies a committed `DROP TABLE`. Its memory goes once the horizon reaches `version`, and
    /// its files at the next checkpoint.
    pub fn drop_table(&self, table: TableId, version: CommitVersion) -> Result<()> {
        *self.table(table)?.life.lock() = Life::Dropped(version);
        self.ledger.lock().remove_table(table);
        Ok(())
    }

    /// Applies rows that came inside a commit record, leaving out partitions held elsewhere.
    pub fn commit_rows(&self, table: TableId, rows: &Rows, version: CommitVersion) -> Result<()> {
        let copies = self.table(table)?;
        let held = rows.by_partition(|partition| copies.copies.contains_key(&partition));
        for (partition, chunks) in segment_groups(held) {
            let segment = Arc::new(Segment::from_rows(&copies.table, chunks)?);
            self.ledger.lock().add_unsaved(table, partition, segment.chunk().clone());
            copies.install(partition, segment, version)?;
        }
        Ok(())
    }

    /// Lets reads ask for `version`, once every commit up to it is applied.
    pub fn set_applied(&self, version: CommitVersion) {
        self.applied.store(version.0, SeqCst);
    }

    /// Merges large segments and frees dropped tables, given that no reader is older than `horizon`.
    pub fn compact(&self, horizon: CommitVersion) -> Result<()> {
        let _alone = self.compacting.lock();
        let horizon = horizon.0.min(self.applied.load(SeqCst));
        let horizon = self.horizon.fetch_max(horizon, SeqCst).max(horizon);
        for copies in self.all_tables() {
            let life = *copies.life.lock();
            match life {
                Life::Dropped(at) if at.0 <= horizon => drop(self.tables.write().remove(&copies.table.id)),
                Life::Committed if copies.unsettled.swap(false, SeqCst) => copies.compact(horizon)?,
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn table(&self, table: TableId) -> Result<Arc<TableCopies>> {
        self.tables.read().get(&table).cloned().ok_or_else(|| {
            SqlError::new(
                SqlState::SERIALIZATION_FAILURE,
                "could not write to a table that was dropped meanwhile",
            )
        })
    }

    pub(crate) fn table_or_new(&self, table: &Arc<Table>, held: &[PartitionId]) -> Arc<TableCopies> {
        let new = || {
            Arc::new(TableCopies {
                table: table.clone(),
                copies: held.iter().map(|&partition| (partition, PartitionCopy::default())).collect(),
                life: Mutex::new(Life::Uncommitted),
                unsettled: AtomicBool::new(false),
            })
        };
        self.tables.write().entry(table.id).or_insert_with(new).clone()
    }

    fn all_tables(&self) -> Vec<Arc<TableCopies>> {
        self.tables.read().values().cloned().collect()
    }
}
