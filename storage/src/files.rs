//! The framing that every file shares, and the lock on a data folder. `docs/storage.md` has the layout.
//!
//! Invariant: a file is named by the log or by a checkpoint only after all of it is on disk. So a
//! named file that is short or fails a checksum is damaged, never merely torn, and is not served.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use kindred_catalog::{Result, SqlError, SqlState};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: [u8; 8] = *b"KINDRED\n";
const FORMAT_VERSION: u32 = 2;
/// A long file is synced as it grows, so that the log's syncs never queue behind much of it.
const SYNC_INTERVAL_BYTES: u64 = 32 << 20;

/// Keeps other processes out of a data folder until it is dropped or this process ends.
pub struct FolderLock {
    _file: File,
}

impl FolderLock {
    pub fn acquire(folder: &Path) -> Result<Self> {
        create_folder(folder)?;
        let path = folder.join("lock");
        let file = OpenOptions::new().create(true).append(true).open(&path);
        let file = file.map_err(|error| io_error("open", &path, &error))?;
        match file.try_lock() {
            Ok(()) => Ok(Self { _file: file }),
            Err(TryLockError::WouldBlock) => {
                let message = format!("data folder \"{}\" is locked by another process", folder.display());
                Err(SqlError::new(SqlState::SYSTEM_ERROR, message)
                    .hint("Give each member a folder of its own."))
            }
            Err(TryLockError::Error(error)) => Err(io_error("lock", &path, &error)),
        }
    }
}

/// Creates a folder, if need be, that only its owner can enter and that outlives a power cut.
pub fn create_folder(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.and_then(|()| sync_parent(folder)).map_err(|error| io_error("create", folder, &error))
}

/// Replaces the file at `path` with one that holds `value`. A crash leaves the old or the new.
pub fn save<T: Serialize>(path: &Path, value: &T) -> Result<()> {
    let draft = path.with_extension("new");
    write_frames(&draft, [postcard::to_stdvec(value).map_err(SqlError::internal)].into_iter())?;
    fs::rename(&draft, path).and_then(|()| sync_parent(path)).map_err(|error| io_error("write", path, &error))
}

/// What `save` wrote at `path`, if it ever did.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    if !path.try_exists().map_err(|error| io_error("read", path, &error))? {
        return Ok(None);
    }
    let bytes = Frames::open(path)?.collect::<Result<Vec<_>>>()?.concat();
    postcard::from_bytes(&bytes).map(Some).map_err(|error| damaged(path, error))
}

/// Writes a whole file durably and returns its size, or leaves none. No frame may be empty.
pub(crate) fn write_frames(path: &Path, frames: impl Iterator<Item = Result<Vec<u8>>>) -> Result<u64> {
    let failed = |error| io_error("write", path, &error);
    let write = || {
        let file = File::create(path).map_err(failed)?;
        let bytes = std::thread::scope(|scope| {
            // The disk syncs one stretch while the next is written.
            let (request_sync, requests) = mpsc::sync_channel(0);
            let syncer = scope.spawn(|| requests.into_iter().try_for_each(|()| file.sync_data()));
            let mut out = BufWriter::new(&file);
            out.write_all(&[&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat()).map_err(failed)?;
            let (mut bytes, mut synced_bytes) = (0, 0);
            for frame in frames.chain([Ok(Vec::new())]) {
                let frame = frame?;
                let length = (frame.len() as u64).to_le_bytes();
                for part in [&length[..], &checksum(length, &frame), &frame] {
                    out.write_all(part).map_err(failed)?;
                    bytes += part.len() as u64;
                }
                if bytes - synced_bytes > SYNC_INTERVAL_BYTES {
                    synced_bytes = bytes;
                    if request_sync.send(()).is_err() {
                        break;
                    }
                }
            }
            drop(request_sync);
            let synced = syncer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            synced.and_then(|()| out.flush()).map(|()| bytes).map_err(failed)
        })?;
        file.sync_all().and_then(|()| sync_parent(path)).map(|()| bytes).map_err(failed)
    };
    write().inspect_err(|_| remove(path))
}

/// The checked frames of a file. It ends after the first error.
pub(crate) struct Frames {
    path: PathBuf,
    input: BufReader<File>,
    bytes_left: u64,
    done: bool,
}

impl Frames {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let failed = |error| io_error("read", path, &error);
        let file = File::open(path).map_err(failed)?;
        let bytes_left = file.metadata().map_err(failed)?.len();
        let mut frames = Self { path: path.to_owned(), input: BufReader::new(file), bytes_left, done: false };
        if frames.read_array()? != MAGIC {
            return Err(damaged(path, "it does not begin as Kindred's files do"));
        }
        match u32::from_le_bytes(frames.read_array()?) {
            FORMAT_VERSION => Ok(frames),
            other => Err(damaged(path, format_args!("its format version is {other}, not {FORMAT_VERSION}"))),
        }
    }

    fn read(&mut self, length: u64) -> Result<Vec<u8>> {
        let left = self.bytes_left.checked_sub(length);
        self.bytes_left = left.ok_or_else(|| damaged(&self.path, "it ends too soon"))?;
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes).map_err(|error| io_error("read", &self.path, &error))?;
        Ok(bytes)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.read(N as u64).map(|bytes| std::array::from_fn(|index| bytes[index]))
    }

    fn read_frame(&mut self) -> Result<Option<Vec<u8>>> {
        let (length, expected) = (self.read_array()?, self.read_array()?);
        let frame = self.read(u64::from_le_bytes(length))?;
        if checksum(length, &frame) != expected {
            return Err(damaged(&self.path, "a checksum does not match"));
        }
        Ok(Some(frame).filter(|frame| !frame.is_empty()))
    }
}

impl Iterator for Frames {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.done {
            return None;
        }
        let frame = self.read_frame().transpose();
        self.done = !matches!(frame, Some(Ok(_)));
        frame
    }
}

/// The files in a folder.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.map_err(|error| io_error("read", folder, &error))
}

/// Covers the length too, so that a stretch of zeros cannot pass for the closing empty frame.
fn checksum(length: [u8; 8], frame: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&length);
    hasher.update(frame);
    hasher.finalize().to_le_bytes()
}

/// Removes a file that nothing names. If that fails, the next start tries again.
pub fn remove(path: &Path) {
    if let Err(error) = fs::remove_file(path)
        && error.kind() != ErrorKind::NotFound
    {
        tracing::warn!("{}", io_error("remove", path, &error));
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

pub fn io_error(verb: &str, path: &Path, error: &io::Error) -> SqlError {
    let full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let state = if full { SqlState::DISK_FULL } else { SqlState::IO_ERROR };
    SqlError::new(state, format!("could not {verb} \"{}\": {error}", path.display()))
}

pub fn damaged(path: &Path, reason: impl Display) -> SqlError {
    SqlError::new(SqlState::DATA_CORRUPTED, format!("\"{}\" is damaged: {reason}", path.display()))
}
