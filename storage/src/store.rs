//! The store: every copy that this member holds, at every version that a reader may ask for.
//!
//! Invariant: a read at a version from the horizon up to the applied version sees exactly the
//! commits up to that version. Any other read is refused, never answered in part.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use bytes::Bytes;
use kindred_catalog::{
    CommitVersion, PartitionId, ReadView, Result, SqlError, SqlState, Table, TableId, TransactionId,
};
use parking_lot::{Mutex, RwLock};

use crate::checkpoint::Ledger;
use crate::contents::{Contents, Shapes};
use crate::layer::{Merger, Visible};
use crate::layers::LATEST;
use crate::named_locks::NamedLocks;
use crate::pending::Slot;
use crate::refill::Change;
use crate::{Disk, Row, files};

pub struct Store {
    pub(crate) folder: PathBuf,
    pub(crate) disk: Arc<Disk>,
    pub(crate) tables: RwLock<HashMap<TableId, Arc<TableCopies>>>,
    pub(crate) transactions: Mutex<BTreeMap<TransactionId, Arc<Slot>>>,
    pub(crate) named_locks: NamedLocks,
    pub(crate) ledger: Mutex<Ledger>,
    applied: AtomicU64,
    pub(crate) horizon: AtomicU64,
    /// Pending writes from before this version died with an earlier run of the member. Until
    /// recovery ends, that is true of every version.
    pub(crate) started: AtomicU64,
    compacting: Mutex<()>,
}

pub(crate) struct TableCopies {
    pub(crate) shapes: Shapes,
    /// One for each partition. Those held elsewhere are retired, and empty.
    pub(crate) copies: Vec<Mutex<Contents>>,
    pub(crate) life: Mutex<Life>,
    /// Whether compaction may find something to do.
    unsettled: AtomicBool,
    /// The memory of its committed rows, as compaction last saw it.
    bytes: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Life {
    Uncommitted,
    Committed,
    Dropped(CommitVersion),
}

impl TableCopies {
    pub(crate) fn copy(&self, partition: PartitionId) -> Result<&Mutex<Contents>> {
        self.copies.get(usize::from(partition.0)).ok_or_else(|| {
            let name = &self.shapes.rows.name;
            SqlError::internal(format_args!("\"{name}\" has no partition {partition}"))
        })
    }

    /// Changes the committed rows of one copy.
    pub(crate) fn change(
        &self,
        partition: PartitionId,
        change: impl FnOnce(&mut Contents) -> Result<()>,
    ) -> Result<()> {
        change(&mut self.copy(partition)?.lock())?;
        self.unsettled.store(true, SeqCst);
        Ok(())
    }

    pub(crate) fn commit(
        &self,
        partition: PartitionId,
        change: Change,
        version: CommitVersion,
        horizon: u64,
    ) -> Result<()> {
        self.change(partition, |contents| contents.commit(change, &self.shapes.rows, version.0, horizon))
    }

    /// Returns about how many bytes of rows it found dead.
    fn compact(&self, horizon: u64) -> Result<usize> {
        let (mut bytes, mut dead_bytes) = (0, 0);
        for copy in &self.copies {
            if !copy.lock().free_if_retired(horizon) {
                self.unsettled.store(true, SeqCst);
            }
            let merge = copy.lock().committed.start_merge(horizon);
            if let Some((places, inputs)) = merge {
                let merger = Merger::new(&inputs, LATEST, horizon)?;
                copy.lock().committed.finish_merge(places, merger);
                self.unsettled.store(true, SeqCst);
                for input in &inputs {
                    dead_bytes +=
                        input.segment.memory_bytes() / input.segment.rows() * input.dead_rows(horizon);
                }
            }
            let committed = &mut copy.lock().committed;
            if !committed.settle(horizon) {
                self.unsettled.store(true, SeqCst);
            }
            bytes += committed.memory_bytes();
        }
        self.bytes.store(bytes, SeqCst);
        Ok(dead_bytes)
    }
}

impl Store {
    /// An empty store that keeps its files in `folder`. `restore` fills it from a checkpoint.
    pub fn open(folder: &Path, disk: Arc<Disk>) -> Result<Self> {
        files::create_folder(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            disk,
            tables: RwLock::default(),
            transactions: Mutex::default(),
            named_locks: NamedLocks::default(),
            ledger: Mutex::default(),
            applied: AtomicU64::new(0),
            horizon: AtomicU64::new(0),
            started: AtomicU64::new(u64::MAX),
            compacting: Mutex::default(),
        })
    }

    /// Every row of one copy that `view` sees, in a few segments.
    ///
    /// Fails if this member has not applied the view's version yet (wait for it first), or does not
    /// have the copy at that version (40001).
    pub fn read(&self, table: TableId, partition: PartitionId, view: &ReadView) -> Result<Vec<Visible>> {
        self.look(table, view, |copies| {
            copies.copy(partition)?.lock().read(&copies.shapes, view, self.horizon())
        })
    }

    /// The row with a stored key that `view` sees, as `Row::values`. It fails as `read` does.
    pub fn get(&self, table: TableId, key: &Row, view: &ReadView) -> Result<Option<Bytes>> {
        self.look(table, view, |copies| copies.copy(key.partition)?.lock().get(&key.key, view))
    }

    fn look<T: Default>(
        &self,
        table: TableId,
        view: &ReadView,
        look: impl FnOnce(&TableCopies) -> Result<T>,
    ) -> Result<T> {
        let version = view.version;
        if version.0 > self.applied() {
            return Err(SqlError::internal(format_args!(
                "version {version} is not applied on this member yet"
            )));
        }
        let copies = self.tables.read().get(&table).cloned();
        let seen = copies.as_deref().map(look).transpose()?;
        self.check_horizon(version)?;
        match (seen, view.own_writes) {
            (_, Some(_)) if version.0 < self.started.load(SeqCst) => Err(too_old()),
            (None, None) => Err(SqlError::internal(format_args!("this member does not know table {table}"))),
            // A member hears of a table that the reader is creating only when it is sent rows.
            (seen, _) => Ok(seen.unwrap_or_default()),
        }
    }

    /// The horizon moves before anything is merged or freed, so it is checked after reading.
    pub(crate) fn check_horizon(&self, version: CommitVersion) -> Result<()> {
        if version.0 < self.horizon() { Err(too_old()) } else { Ok(()) }
    }

    pub(crate) fn applied(&self) -> u64 {
        self.applied.load(SeqCst)
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub(crate) fn horizon(&self) -> u64 {
        self.horizon.load(SeqCst)
    }

    /// The memory of all rows and keys, committed and pending.
    pub fn memory_bytes(&self) -> usize {
        let bytes_of = |copy: &Mutex<Contents>| {
            let contents = copy.lock();
            contents.committed.memory_bytes()
                + contents.pending.values().map(|pending| pending.memory_bytes()).sum::<usize>()
        };
        self.all_tables().iter().flat_map(|table| &table.copies).map(bytes_of).sum()
    }

    /// The memory of committed rows, as the last compaction saw it.
    pub fn table_bytes(&self) -> u64 {
        self.disk.table_bytes()
    }

    /// The memory of one copy's committed rows.
    pub fn copy_bytes(&self, table: TableId, partition: PartitionId) -> Result<u64> {
        Ok(self.table(table)?.copy(partition)?.lock().committed.memory_bytes() as u64)
    }

    /// Applies the creation of a table's storage. This member holds all its partitions until it retires some.
    pub fn create_table(&self, table: &Arc<Table>, partition_count: usize) {
        *self.table_or_new(table, partition_count).life.lock() = Life::Committed;
    }

    /// Applies the end of a table's storage. Its memory goes once the horizon reaches `version`,
    /// and its files at the next checkpoint.
    pub fn drop_table(&self, table: TableId, version: CommitVersion) -> Result<()> {
        let copies = self.table(table)?;
        *copies.life.lock() = Life::Dropped(version);
        if copies.copies.iter().any(|copy| !copy.lock().committed.is_empty())
            && self.ledger.lock().has_files()
        {
            self.ledger.lock().note_dropped_rows();
        }
        Ok(())
    }

    /// Applies rows or deleted keys that came inside a commit record, leaving out partitions held elsewhere.
    pub fn commit_rows(
        &self,
        table: TableId,
        rows: &[Row],
        is_deleted: bool,
        version: CommitVersion,
    ) -> Result<()> {
        let copies = self.table(table)?;
        rows.iter().try_for_each(|row| {
            let change =
                if is_deleted { Change::Delete(row.key.clone()) } else { Change::Insert(row.clone()) };
            copies.commit(row.partition, change, version, self.horizon())
        })
    }

    /// Lets reads ask for `version`, once every commit up to it is applied.
    pub fn set_applied(&self, version: CommitVersion) {
        self.applied.store(version.0, SeqCst);
    }

    /// Merges large segments, and frees dead rows and dropped tables, given that no reader is older
    /// than `horizon`.
    pub fn compact(&self, horizon: CommitVersion) -> Result<()> {
        let _alone = self.compacting.lock();
        let horizon = horizon.0.min(self.applied());
        let horizon = self.horizon.fetch_max(horizon, SeqCst).max(horizon);
        let mut table_bytes = 0;
        for copies in self.all_tables() {
            let life = *copies.life.lock();
            match life {
                Life::Dropped(at) if at.0 <= horizon => {
                    drop(self.tables.write().remove(&copies.shapes.rows.id))
                }
                Life::Committed if copies.unsettled.swap(false, SeqCst) => {
                    let dead_bytes = copies.compact(horizon)?;
                    self.ledger.lock().add_waste(dead_bytes);
                }
                _ => {}
            }
            table_bytes += if life == Life::Committed { copies.bytes.load(SeqCst) } else { 0 };
        }
        self.disk.set_table_bytes(table_bytes);
        Ok(())
    }

    pub(crate) fn table(&self, table: TableId) -> Result<Arc<TableCopies>> {
        let copies = self.tables.read().get(&table).cloned();
        copies.ok_or_else(|| SqlError::conflict("The table was dropped or rewritten meanwhile."))
    }

    pub(crate) fn table_or_new(&self, table: &Arc<Table>, partition_count: usize) -> Arc<TableCopies> {
        let new = || {
            Arc::new(TableCopies {
                shapes: Shapes { rows: table.clone(), keys: Arc::new(table.key_shape()) },
                copies: (0..partition_count).map(|_| Mutex::default()).collect(),
                life: Mutex::new(Life::Uncommitted),
                unsettled: AtomicBool::new(false),
                bytes: AtomicUsize::new(0),
            })
        };
        self.tables.write().entry(table.id).or_insert_with(new).clone()
    }

    pub(crate) fn all_tables(&self) -> Vec<Arc<TableCopies>> {
        self.tables.read().values().cloned().collect()
    }
}

fn too_old() -> SqlError {
    SqlError::new(SqlState::SERIALIZATION_FAILURE, "could not read a snapshot that is too old")
        .detail("A member restarted or was out of reach while the statement ran.")
}
