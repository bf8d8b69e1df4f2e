//! The log on disk: openraft's storage traits over `raft-log`.
//!
//! Invariant: an entry or a vote is reported as stored only after it is synced. `raft-log` checksums
//! each record, drops a torn last one, and refuses any other damage.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kindred_catalog::Result;
use kindred_storage::{Disk, files};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::Mutex;
use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::codeq::{Decode, Encode};
use raft_log::{RaftLog, chunked_wal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::record::Types;

/// The log is purged a file at a time.
const CHUNK_BYTES_MAX: usize = 4 << 20;
const CACHE_BYTES: usize = 8 << 20;
/// Entries are sent to a follower about this much at a time.
pub(crate) const BATCH_BYTES: usize = 2 << 20;
/// No whole record ends with this many zeros.
const TORN_ZEROS_MIN: usize = 8;
/// What an entry costs besides its record.
const ENTRY_BYTES: usize = 96;

pub(crate) fn entry_bytes(entry: &EntryOf<Types>) -> usize {
    ENTRY_BYTES + if let EntryPayload::Normal(record) = &entry.payload { record.bytes() } else { 0 }
}

#[derive(Clone)]
pub(crate) struct LogStore {
    folder: Arc<PathBuf>,
    disk: Arc<Disk>,
    /// How much is kept for a member that is away.
    pub(crate) bytes_max: u64,
    /// `None` once closed.
    log: Arc<Mutex<Option<RaftLog<OnDisk>>>>,
}

impl LogStore {
    pub(crate) fn open(folder: &Path, disk: Arc<Disk>, bytes_max: u64) -> Result<Self> {
        files::create_folder(folder)?;
        let open = || {
            let name = folder.to_str().ok_or_else(|| io::Error::other("its path is not UTF-8"))?;
            let wal = chunked_wal::Config {
                chunk_max_size: Some(CHUNK_BYTES_MAX.min(bytes_max as usize / 4)),
                read_buffer_size: Some(CHUNK_BYTES_MAX),
                // Writes that arrive during one sync share the next, so there is no need to wait for more.
                flush_batch_wait: Some(Duration::ZERO),
                ..chunked_wal::Config::new(name)
            };
            let config =
                raft_log::Config { wal, log_cache_capacity: Some(CACHE_BYTES), log_cache_max_items: None };
            RaftLog::open(Arc::new(config))
        };
        let log = open().or_else(|error| without_zeros(folder, &error, open).ok_or(error));
        let log = log.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                files::damaged(&blamed_file(folder, &error.to_string()).unwrap_or(folder.to_owned()), error)
            }
            _ => files::io_error("open", folder, &error),
        })?;
        Ok(Self {
            folder: Arc::new(folder.to_owned()),
            disk,
            bytes_max,
            log: Arc::new(Mutex::new(Some(log))),
        })
    }

    pub(crate) fn close(&self) {
        self.log.lock().take();
    }

    /// The index of the last entry purged, and of the last entry.
    pub(crate) fn extent(&self) -> (Option<u64>, Option<u64>) {
        let state = self.state().unwrap_or_default();
        (state.last_purged_log_id.map(|id| id.index), state.last_log_id.map(|id| id.index))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.with(|log| Ok(log.on_disk_size())).unwrap_or(0)
    }

    /// Waits until everything appended so far is on disk.
    pub(crate) async fn sync(&self) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.with(|log| log.flush(true, Some(Flushed(Box::new(|result| drop(done.send(result)))))))?;
        synced.await.map_err(io::Error::other)?
    }

    fn state(&self) -> io::Result<LogState<Types>> {
        self.with(|log| {
            let last_purged_log_id = log.log_state().purged().map(|id| id.0);
            let last_log_id = log.log_state().last().map(|id| id.0).max(last_purged_log_id);
            Ok(LogState { last_purged_log_id, last_log_id })
        })
    }

    pub(crate) fn read(&self, start: u64, end: u64, bytes_max: usize) -> io::Result<Vec<EntryOf<Types>>> {
        self.with(|log| {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            for read in log.read(start, end.max(start)) {
                let (_, Coded(entry)) = read?;
                bytes += entry_bytes(&entry);
                entries.push(entry);
                if bytes >= bytes_max {
                    break;
                }
            }
            Ok(entries)
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut RaftLog<OnDisk>) -> io::Result<T>) -> io::Result<T> {
        let done = self.log.lock().as_mut().map_or_else(|| Err(io::Error::other("it is closed")), work);
        done.map_err(|error| io::Error::new(error.kind(), format!("\"{}\": {error}", self.folder.display())))
    }
}

/// A power cut can leave part of a record and then zeros, which `raft-log` takes for damage. Tries `open`
/// with the zeros cut off, and puts them back if that was not the trouble.
fn without_zeros<T>(folder: &Path, error: &io::Error, open: impl Fn() -> io::Result<T>) -> Option<T> {
    let path = blamed_file(folder, &error.to_string())?;
    let (bytes, file) = (fs::read(&path).ok()?, File::options().write(true).open(&path).ok()?);
    let zeros = bytes.iter().rev().take_while(|&&byte| byte == 0).count();
    if zeros < TORN_ZEROS_MIN {
        return None;
    }
    file.set_len((bytes.len() - zeros) as u64).ok()?;
    open().inspect_err(|_| drop(file.set_len(bytes.len() as u64))).ok()
}

/// The file that one of `raft-log`'s errors is about. It gives only the number in the file's name.
fn blamed_file(folder: &Path, error: &str) -> Option<PathBuf> {
    folder.read_dir().ok()?.flatten().map(|entry| entry.path()).find(|path| {
        let number = path.file_stem().and_then(|stem| stem.to_str()?.strip_prefix("r-"));
        number.is_some_and(|number| error.contains(&format!("ChunkId({number})")))
    })
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last + 1,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start, end, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start, end, BATCH_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.with(|log| Ok(log.log_state().vote().map(|vote| vote.0)))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.state()
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.disk.room();
        self.with(|log| log.save_vote(Coded(*vote)))?;
        self.sync().await
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
    {
        self.disk.room();
        self.with(|log| {
            log.append(entries.into_iter().map(|entry| (Coded(entry.log_id), Coded(entry))))?;
            log.flush(true, Some(Flushed(Box::new(|result| flushed.io_completed(result)))))
        })
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.with(|log| log.truncate(last.map_or(0, |last| last.index + 1)).map(drop))
    }

    async fn purge(&mut self, through: LogIdOf<Types>) -> io::Result<()> {
        self.with(|log| log.purge(Coded(through)).and_then(|_| log.flush(true, None)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct OnDisk;

impl raft_log::Types for OnDisk {
    type LogId = Coded<LogIdOf<Types>>;
    type LogPayload = Coded<EntryOf<Types>>;
    type Vote = Coded<VoteOf<Types>>;
    type Callback = Flushed;
    type UserData = Coded<()>;

    fn log_index(id: &Self::LogId) -> u64 {
        id.0.index
    }

    fn payload_size(entry: &Self::LogPayload) -> u64 {
        entry_bytes(&entry.0) as u64
    }
}

struct Flushed(Box<dyn FnOnce(io::Result<()>) + Send>);

impl raft_log::Callback for Flushed {
    fn send(self, result: io::Result<()>) {
        (self.0)(result);
    }
}

/// A value as postcard, after its length and the length's complement. Without that check a damaged
/// length would pass for a torn last write, and the entries after it would be dropped in silence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Coded<T>(T);

impl<T: Serialize> Encode for Coded<T> {
    fn encode<W: io::Write>(&self, mut out: W) -> io::Result<usize> {
        let bytes = postcard::to_stdvec(&self.0).map_err(io::Error::other)?;
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let header = length.encode(&mut out)? + (!length).encode(&mut out)?;
        out.write_all(&bytes).map(|()| header + bytes.len())
    }
}

impl<T: DeserializeOwned> Decode for Coded<T> {
    fn decode<R: io::Read>(mut input: R) -> io::Result<Self> {
        let length = u32::decode(&mut input)?;
        if u32::decode(&mut input)? != !length {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a length fails its check"));
        }
        let mut bytes = vec![0; length as usize];
        input.read_exact(&mut bytes)?;
        postcard::from_bytes(&bytes)
            .map(Self)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}
