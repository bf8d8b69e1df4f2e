//! Checkpoints: a picture of the committed rows, so that the log before it can be purged.
//!
//! A checkpoint writes the segments that no file holds yet, and lists every segment with its deleted
//! rows. A restart reads them back as they were, and sorts and replays nothing.
//!
//! Invariant: the files of the last saved manifest, with the log after it and the staged files that
//! the log names, hold every committed row. A file goes only after a manifest without it is saved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use arrow::buffer::BooleanBuffer;
use bytes::Bytes;
use kindred_catalog::{CommitVersion, PartitionId, Result, SqlError, SqlState, TableId};
use serde::{Deserialize, Serialize};

use crate::layer::{Layer, Visible};
use crate::row_file::{Home, Part, RowFile};
use crate::store::Life;
use crate::{Room, Store, files};

/// A checkpoint is due after this many staged files, so that small ones get merged.
const NEW_FILES_MAX: usize = 64;
/// And after this many bytes of dead rows, or of staged files if those also outweigh the older files.
const WASTED_BYTES_MAX: usize = 16 << 20;

/// Every segment at some version. Those of one copy come oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    entries: Vec<Entry>,
    behind: Vec<(TableId, PartitionId)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    file: Arc<str>,
    frame: usize,
    /// A bit for each row that has not been deleted, if any has.
    live: Option<Bytes>,
}

/// The files that the saved manifest or the log names.
#[derive(Default)]
pub(crate) struct Ledger {
    /// With their sizes.
    files: BTreeMap<Arc<str>, u64>,
    new_files: usize,
    new_bytes: u64,
    wasted_bytes: usize,
}

impl Ledger {
    pub(crate) fn add_file(&mut self, RowFile { name, bytes }: RowFile) {
        self.new_files += 1;
        self.new_bytes += bytes;
        self.files.insert(name, bytes);
    }

    pub(crate) fn has_files(&self) -> bool {
        !self.files.is_empty()
    }

    pub(crate) fn add_waste(&mut self, bytes: usize) {
        self.wasted_bytes += bytes;
    }

    /// The rows of a dropped table or a retired copy should leave the disk soon, however few they are.
    pub(crate) fn note_dropped_rows(&mut self) {
        self.add_waste(WASTED_BYTES_MAX);
    }
}

/// The store at one version, on its way to disk. Only one may be saved at a time.
pub struct Checkpoint {
    store: Arc<Store>,
    version: CommitVersion,
    segments: Vec<(TableId, PartitionId, Visible)>,
    behind: Vec<(TableId, PartitionId)>,
    files: BTreeMap<Arc<str>, u64>,
}

fn home_of(rows: &Visible) -> Option<Home> {
    rows.segment.home.lock().clone()
}

impl Checkpoint {
    /// Writes one file, has `save_manifest` make the list durable, and removes the files it replaces.
    /// After an error the earlier checkpoint still stands, and another is due.
    pub fn save(self, save_manifest: impl FnOnce(Manifest) -> Result<()>) -> Result<()> {
        self.try_save(save_manifest).inspect_err(|_| self.store.ledger.lock().add_waste(WASTED_BYTES_MAX))
    }

    fn try_save(&self, save_manifest: impl FnOnce(Manifest) -> Result<()>) -> Result<()> {
        // A file that is mostly waste gives up its last segments, so files take under twice what rows do.
        let kept = match self.write_all_but(|used, bytes| 2 * used > bytes) {
            Err(error) if error.state == SqlState::DISK_FULL => self.write_all_but(|_, _| true),
            kept => kept,
        }?;
        let entry = |(.., rows): &(_, _, Visible)| {
            let home = home_of(rows).ok_or_else(|| SqlError::internal("a segment was not written"))?;
            Ok(Entry {
                file: home.file,
                frame: home.frame,
                live: rows.live.as_ref().map(|live| live.sliced().to_vec().into()),
            })
        };
        let entries = self.segments.iter().map(entry).collect::<Result<_>>()?;
        save_manifest(Manifest { entries, behind: self.behind.clone() })?;

        for name in self.files.keys().filter(|name| !kept.contains(*name)) {
            self.store.ledger.lock().files.remove(name);
            files::remove(&self.store.folder.join(&**name));
        }
        Ok(())
    }

    /// Keeps the files that pass a test of their used and total bytes, and writes all other segments.
    fn write_all_but(&self, is_kept: fn(u64, u64) -> bool) -> Result<BTreeSet<Arc<str>>> {
        let mut used: BTreeMap<Arc<str>, u64> = BTreeMap::new();
        for home in self.segments.iter().filter_map(|(.., rows)| home_of(rows)) {
            *used.entry(home.file).or_default() += home.bytes;
        }
        used.retain(|name, used| self.files.get(name).is_some_and(|&bytes| is_kept(*used, bytes)));
        let homeless = self
            .segments
            .iter()
            .filter(|(.., rows)| home_of(rows).is_none_or(|home| !used.contains_key(&home.file)));
        let part = |&(table, partition, ref rows): &(_, _, Visible)| Part {
            table,
            partition,
            is_deleted: false,
            segment: rows.segment.clone(),
        };
        let parts: Vec<Part> = homeless.map(part).collect();
        if !parts.is_empty() {
            let file = RowFile::write(&self.store, self.unused_name(), &parts, Room::ForDeletes)?;
            self.store.ledger.lock().files.insert(file.name, file.bytes);
        }
        Ok(used.into_keys().collect())
    }

    /// One version may be saved more than once.
    fn unused_name(&self) -> Arc<str> {
        let (ledger, mut number) = (self.store.ledger.lock(), 0);
        loop {
            let name = format!("checkpoint-{}-{number}.rows", self.version).into();
            if !ledger.files.contains_key(&name) {
                return name;
            }
            number += 1;
        }
    }
}

impl Store {
    /// Whether a checkpoint would free files.
    pub fn wants_checkpoint(&self) -> bool {
        let ledger = self.ledger.lock();
        let older_bytes = ledger.files.values().sum::<u64>().saturating_sub(ledger.new_bytes);
        ledger.new_files >= NEW_FILES_MAX
            || ledger.new_bytes >= older_bytes.max(WASTED_BYTES_MAX as u64)
            || ledger.wasted_bytes >= WASTED_BYTES_MAX
            || ledger.wasted_bytes > 0 && self.disk.room() < Room::ForRows
    }

    /// Starts a checkpoint of the applied `version`. No commit may be applied meanwhile.
    pub fn checkpoint(self: &Arc<Self>, version: CommitVersion) -> Result<Checkpoint> {
        let files = {
            let mut ledger = self.ledger.lock();
            (ledger.new_files, ledger.new_bytes, ledger.wasted_bytes) = (0, 0, 0);
            ledger.files.clone()
        };
        let (mut segments, mut behind) = (Vec::new(), Vec::new());
        for copies in self.all_tables().iter().filter(|copies| *copies.life.lock() == Life::Committed) {
            for (partition, copy) in (0..).map(PartitionId).zip(&copies.copies) {
                let (mut contents, mut all) = (copy.lock(), Vec::new());
                if contents.is_retired() {
                    continue;
                }
                if !contents.is_whole() {
                    behind.push((copies.shapes.rows.id, partition));
                }
                contents.committed.read(&copies.shapes.rows, version.0, self.horizon(), &mut all)?;
                segments.extend(all.into_iter().map(|rows| (copies.shapes.rows.id, partition, rows)));
            }
        }
        Ok(Checkpoint { store: self.clone(), version, segments, behind, files })
    }

    /// Loads the checkpoint taken at `version`, whose tables must have been created again.
    pub fn restore(&self, Manifest { entries, behind }: Manifest, version: CommitVersion) -> Result<()> {
        let mut wanted: BTreeMap<&Arc<str>, BTreeSet<usize>> = BTreeMap::new();
        for entry in &entries {
            wanted.entry(&entry.file).or_default().insert(entry.frame);
        }
        let mut parts = BTreeMap::new();
        for (name, frames) in wanted {
            let (file, read) = RowFile::read(self, name.clone(), |frame| frames.contains(&frame))?;
            self.ledger.lock().files.insert(file.name, file.bytes);
            parts.insert(name, read);
        }
        for Entry { file, frame, live } in &entries {
            let fits = |part: &Part| live.as_ref().is_none_or(|live| 8 * live.len() >= part.segment.rows());
            let part = parts.get_mut(file).and_then(|parts| parts.remove(frame)).filter(fits);
            let Part { table, partition, segment, .. } = part.ok_or_else(|| {
                files::damaged(&self.folder.join(&**file), "it is not the file that the checkpoint names")
            })?;
            let live = live.as_ref().map(|live| BooleanBuffer::new(live.to_vec().into(), 0, segment.rows()));
            let layer = Layer::restored(Visible { segment, live }, version.0);
            self.table(table)?.change(partition, |contents| contents.committed.push(layer, version.0))?;
        }
        behind.into_iter().try_for_each(|(table, partition)| self.fall_behind(table, partition, version))?;
        self.horizon.store(version.0, SeqCst);
        self.set_applied(version);
        Ok(())
    }

    /// Ends recovery at `version`, after which nothing staged by an earlier run can commit, and
    /// removes the files that such runs left behind. Call it before any write, and not during a checkpoint.
    pub fn finish_recovery(&self, version: CommitVersion) -> Result<()> {
        self.started.store(version.0, SeqCst);
        let named: BTreeSet<_> =
            self.ledger.lock().files.keys().map(|name| self.folder.join(&**name)).collect();
        for path in files::list(&self.folder)? {
            if path.extension().is_some_and(|extension| extension == "rows") && !named.contains(&path) {
                files::remove(&path);
            }
        }
        Ok(())
    }
}
