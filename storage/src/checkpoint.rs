//! Checkpoints: moving rows that only the log holds into files, so that the log can be purged.
//!
//! Invariant: the files of the last saved manifest, with the log after it and the staged files that
//! the log names, hold every committed row once. A file goes only after a manifest without it is saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use kindred_catalog::{CommitVersion, PartitionId, Result, Table, TableId};
use serde::{Deserialize, Serialize};

use crate::files::{self, Frames};
use crate::layers::worth_merging;
use crate::segment::segment_groups;
use crate::store::TableCopies;
use crate::{Chunk, Segment, Store, parallel};

/// Larger files are never rewritten.
const MERGED_FILE_BYTES_MAX: u64 = 16 << 20;
/// The most that one checkpoint reads back of one table's files.
const MERGE_BYTES_MAX: u64 = 128 << 20;
/// A checkpoint is due after this many staged files, so that small ones get merged.
const NEW_FILES_MAX: usize = 64;
/// And after this many segments from the log, each of which is kept aside until then.
const UNSAVED_SEGMENTS_MAX: usize = 1 << 15;

/// A file of one table's rows, with a sorted segment in each frame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RowFile {
    pub(crate) name: String,
    bytes: u64,
}

impl RowFile {
    pub(crate) fn write<'a>(
        folder: &Path,
        name: String,
        sorted: impl Iterator<Item = (PartitionId, &'a Chunk)>,
    ) -> Result<Self> {
        let frames = sorted.map(|(partition, chunk)| {
            let mut frame = Vec::with_capacity(chunk.encoded_bytes_guess());
            frame.extend(partition.0.to_le_bytes());
            chunk.encode(&mut frame).map(|()| frame)
        });
        Ok(Self { bytes: files::write_frames(&folder.join(&name), frames)?, name })
    }

    pub(crate) fn find(folder: &Path, name: String) -> Result<Self> {
        let path = folder.join(&name);
        Ok(Self {
            bytes: path.metadata().map_err(|error| files::io_error("read", &path, &error))?.len(),
            name,
        })
    }

    pub(crate) fn read(&self, folder: &Path, table: &Arc<Table>) -> Result<Vec<(PartitionId, Arc<Segment>)>> {
        let path = folder.join(&self.name);
        parallel::map(Frames::open(&path)?, self.bytes as usize, |frame| {
            let frame = frame?;
            let (partition, stream) =
                frame.split_first_chunk().ok_or_else(|| files::damaged(&path, "a frame is too short"))?;
            let chunk = Chunk::decode(stream).map_err(|error| files::damaged(&path, error))?;
            let types = chunk.columns.iter().map(|column| column.data_type().clone());
            if !types.eq(table.columns.iter().map(|column| column.sql_type.arrow())) {
                return Err(files::damaged(&path, "its columns are not those of its table"));
            }
            Ok((PartitionId(u16::from_le_bytes(*partition)), Arc::new(Segment::from_sorted(table, chunk)?)))
        })
    }
}

/// The files that hold every row committed up to some version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest(BTreeMap<TableId, Vec<RowFile>>);

/// Where each committed row is on disk.
#[derive(Default)]
pub(crate) struct Ledger {
    tables: BTreeMap<TableId, OnDisk>,
    /// Files of dropped tables, which the saved manifest or the log still names.
    obsolete: Vec<RowFile>,
    new_files: usize,
    unsaved_segments: usize,
}

#[derive(Default)]
struct OnDisk {
    files: Vec<RowFile>,
    /// Rows that only the log holds.
    unsaved: Vec<(PartitionId, Chunk)>,
}

impl Ledger {
    pub(crate) fn add_table(&mut self, table: TableId) {
        self.tables.entry(table).or_default();
    }

    pub(crate) fn remove_table(&mut self, table: TableId) {
        self.obsolete.extend(self.tables.remove(&table).into_iter().flat_map(|on_disk| on_disk.files));
    }

    pub(crate) fn add_file(&mut self, table: TableId, file: RowFile) {
        self.new_files += 1;
        self.tables.entry(table).or_default().files.push(file);
    }

    pub(crate) fn add_unsaved(&mut self, table: TableId, partition: PartitionId, chunk: Chunk) {
        self.unsaved_segments += 1;
        self.tables.entry(table).or_default().unsaved.push((partition, chunk));
    }
}

/// The store at one version, on its way to disk. Only one may exist at a time, and if it is not
/// saved the member must stop: the store no longer tracks the rows that it took.
pub struct Checkpoint {
    store: Arc<Store>,
    version: CommitVersion,
    tables: Vec<(Arc<TableCopies>, OnDisk)>,
    obsolete: Vec<RowFile>,
}

impl Checkpoint {
    /// Writes the files, has `save_manifest` make their list durable, and removes those it replaces.
    pub fn save(mut self, save_manifest: impl FnOnce(Manifest) -> Result<()>) -> Result<()> {
        let folder = &self.store.folder;
        let (mut manifest, mut changes) = (Manifest::default(), Vec::new());
        for (copies, OnDisk { mut files, unsaved }) in self.tables {
            let table = &copies.table;
            let inputs = files_to_merge(&files);
            if !unsaved.is_empty() || !inputs.is_empty() {
                let name = format!("{:016x}-{}.rows", table.id.0, self.version);
                let output = merge(folder, name, table, &inputs, unsaved)?;
                files.retain(|file| !inputs.contains(file));
                files.push(output.clone());
                changes.push((table.id, inputs, output));
            }
            manifest.0.insert(table.id, files);
        }
        save_manifest(manifest)?;

        let mut ledger = self.store.ledger.lock();
        for (table, inputs, output) in changes {
            match ledger.tables.get_mut(&table) {
                Some(OnDisk { files, .. }) => {
                    files.retain(|file| !inputs.contains(file));
                    files.push(output);
                }
                None => ledger.obsolete.push(output),
            }
            self.obsolete.extend(inputs);
        }
        drop(ledger);
        self.obsolete.iter().for_each(|file| files::remove(&folder.join(&file.name)));
        Ok(())
    }
}

fn files_to_merge(files: &[RowFile]) -> Vec<RowFile> {
    let small = files.iter().filter(|file| file.bytes <= MERGED_FILE_BYTES_MAX).cloned().collect();
    let mut chosen = worth_merging(small, |file| file.bytes as usize, 0);
    let mut bytes = 0;
    chosen.retain(|file| {
        bytes += file.bytes;
        bytes <= MERGE_BYTES_MAX
    });
    chosen
}

fn merge(
    folder: &Path,
    name: String,
    table: &Arc<Table>,
    inputs: &[RowFile],
    mut chunks: Vec<(PartitionId, Chunk)>,
) -> Result<RowFile> {
    for input in inputs {
        let segments = input.read(folder, table)?;
        chunks.extend(segments.into_iter().map(|(partition, segment)| (partition, segment.chunk().clone())));
    }
    let mut segments = Vec::new();
    for (partition, group) in segment_groups(chunks) {
        segments.push((partition, Segment::from_rows(table, group)?));
    }
    RowFile::write(folder, name, segments.iter().map(|(partition, segment)| (*partition, segment.chunk())))
}

impl Store {
    /// Whether a checkpoint would free files or much memory.
    pub fn wants_checkpoint(&self) -> bool {
        let ledger = self.ledger.lock();
        !ledger.obsolete.is_empty()
            || ledger.new_files >= NEW_FILES_MAX
            || ledger.unsaved_segments >= UNSAVED_SEGMENTS_MAX
    }

    /// Starts a checkpoint. Call it between commits, at a later `version` than any earlier checkpoint's.
    pub fn checkpoint(self: &Arc<Self>, version: CommitVersion) -> Result<Checkpoint> {
        let mut ledger = self.ledger.lock();
        (ledger.new_files, ledger.unsaved_segments) = (0, 0);
        let capture = |(&table, OnDisk { files, unsaved }): (&TableId, &mut OnDisk)| {
            Ok((self.table(table)?, OnDisk { files: files.clone(), unsaved: std::mem::take(unsaved) }))
        };
        let tables = ledger.tables.iter_mut().map(capture).collect::<Result<_>>()?;
        Ok(Checkpoint {
            store: self.clone(),
            version,
            tables,
            obsolete: std::mem::take(&mut ledger.obsolete),
        })
    }

    /// Loads the checkpoint taken at `version`, whose tables must have been created again.
    pub fn restore(&self, manifest: Manifest, version: CommitVersion) -> Result<()> {
        for (table, files) in manifest.0 {
            let copies = self.table(table)?;
            for file in files {
                for (partition, segment) in file.read(&self.folder, &copies.table)? {
                    copies.install(partition, segment, version)?;
                }
                self.ledger.lock().add_file(table, file);
            }
        }
        self.horizon.store(version.0, SeqCst);
        self.set_applied(version);
        Ok(())
    }

    /// Ends recovery at `version`, after which nothing staged by an earlier run can commit, and
    /// removes the files that such runs left behind. Call it before any write or checkpoint.
    pub fn finish_recovery(&self, version: CommitVersion) -> Result<()> {
        self.started.store(version.0, SeqCst);
        let ledger = self.ledger.lock();
        let named = ledger.tables.values().flat_map(|on_disk| &on_disk.files).chain(&ledger.obsolete);
        let named: BTreeSet<_> = named.map(|file| self.folder.join(&file.name)).collect();
        drop(ledger);
        let failed = |error| files::io_error("read", &self.folder, &error);
        for entry in self.folder.read_dir().map_err(failed)? {
            let path = entry.map_err(failed)?.path();
            if path.extension().is_some_and(|extension| extension == "rows") && !named.contains(&path) {
                files::remove(&path);
            }
        }
        Ok(())
    }
}
