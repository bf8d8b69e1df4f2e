//! The log on disk: openraft's storage traits over `log_files`.
//!
//! Invariant: an entry or a vote is reported as stored only after it is synced. Every change is one
//! frame, and replaying the frames gives the same index again.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;

use kindred_catalog::Result;
use kindred_storage::{Disk, files};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::log_files::{LogFiles, Place};
use crate::record::Types;

/// The log is purged a file at a time.
const FILE_BYTES_MAX: u64 = 4 << 20;
const CACHE_BYTES: usize = 8 << 20;
/// Entries are sent to a follower about this much at a time.
pub(crate) const BATCH_BYTES: usize = 2 << 20;
/// What an entry costs besides its record.
const ENTRY_BYTES: usize = 96;

pub(crate) fn entry_bytes(entry: &EntryOf<Types>) -> usize {
    ENTRY_BYTES + if let EntryPayload::Normal(record) = &entry.payload { record.bytes() } else { 0 }
}

#[derive(Serialize, Deserialize)]
enum Change {
    Append(EntryOf<Types>),
    Mark(Marks),
    /// Drops the entries from this index on.
    Truncate(u64),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Marks {
    vote: Option<VoteOf<Types>>,
    purged: Option<LogIdOf<Types>>,
}

#[derive(Default)]
struct Index {
    marks: Marks,
    /// Consecutive entries.
    places: VecDeque<(LogIdOf<Types>, Place)>,
    /// The last of them, which include all that are not synced yet.
    recent: VecDeque<EntryOf<Types>>,
    recent_bytes: usize,
}

impl Index {
    fn last(&self) -> Option<LogIdOf<Types>> {
        self.places.back().map(|(id, _)| *id).or(self.marks.purged)
    }

    fn apply(&mut self, change: Change, place: Place) -> Result<(), String> {
        match change {
            Change::Append(entry) => {
                if self.places.back().is_some_and(|(last, _)| last.index + 1 != entry.log_id.index) {
                    return Err(format!("entry {} is out of order", entry.log_id.index));
                }
                self.places.push_back((entry.log_id, place));
                self.recent_bytes += entry_bytes(&entry);
                self.recent.push_back(entry);
            }
            Change::Mark(marks) => self.marks = marks,
            Change::Truncate(from) => {
                while self.places.pop_back_if(|(id, _)| id.index >= from).is_some() {
                    self.recent_bytes -= self.recent.pop_back().as_ref().map_or(0, entry_bytes);
                }
            }
        }
        let first_kept = self.first_kept();
        while self.places.pop_front_if(|(id, _)| id.index < first_kept).is_some() {}
        Ok(())
    }

    fn first_kept(&self) -> u64 {
        self.marks.purged.map_or(0, |purged| purged.index + 1)
    }

    fn trim_recent(&mut self, is_synced: impl Fn(Place) -> bool) {
        while self
            .places
            .len()
            .checked_sub(self.recent.len())
            .is_none_or(|oldest| self.recent_bytes > CACHE_BYTES && is_synced(self.places[oldest].1))
        {
            self.recent_bytes -= self.recent.pop_front().as_ref().map_or(0, entry_bytes);
        }
    }
}

struct Log {
    files: LogFiles,
    index: Index,
}

impl Log {
    fn change(&mut self, change: Change) -> io::Result<()> {
        let Self { files, index } = self;
        let summary = || postcard::to_stdvec(&Change::Mark(index.marks)).expect("marks are plain numbers");
        let place = files.append(&postcard::to_stdvec(&change).map_err(io::Error::other)?, summary);
        index.apply(change, place).map_err(io::Error::other)?;
        index.trim_recent(|place| files.is_synced(place));
        Ok(())
    }

    /// The entry at a position of `places`.
    fn entry(&self, position: usize) -> io::Result<EntryOf<Types>> {
        let Index { places, recent, .. } = &self.index;
        if let Some(cached) = (position + recent.len()).checked_sub(places.len()) {
            return Ok(recent[cached].clone());
        }
        match postcard::from_bytes(&self.files.read(places[position].1)?) {
            Ok(Change::Append(entry)) => Ok(entry),
            _ => Err(io::Error::other("a frame of the log is not the entry that it was")),
        }
    }
}

#[derive(Clone)]
pub(crate) struct LogStore {
    disk: Arc<Disk>,
    /// How much is kept for a member that is away.
    pub(crate) bytes_max: u64,
    /// `None` once closed.
    log: Arc<Mutex<Option<Log>>>,
}

impl LogStore {
    pub(crate) fn open(folder: &Path, disk: Arc<Disk>, bytes_max: u64) -> Result<Self> {
        files::create_folder(folder)?;
        let mut index = Index::default();
        let files = LogFiles::open(folder, FILE_BYTES_MAX.min(bytes_max / 4) as u32, |place, body| {
            index.apply(postcard::from_bytes(body).map_err(|error| error.to_string())?, place)?;
            index.trim_recent(|_| true);
            Ok(())
        })?;
        if index.places.front().is_some_and(|(first, _)| first.index != index.first_kept()) {
            return Err(files::damaged(
                folder,
                format_args!("file {} is missing", files.first_file().max(1) - 1),
            ));
        }
        Ok(Self { disk, bytes_max, log: Arc::new(Mutex::new(Some(Log { files, index }))) })
    }

    pub(crate) fn close(&self) {
        let log = self.log.lock().take();
        drop(log);
    }

    /// The index of the last entry purged, and of the last entry.
    pub(crate) fn extent(&self) -> (Option<u64>, Option<u64>) {
        let state = self.state().unwrap_or_default();
        (state.last_purged_log_id.map(|id| id.index), state.last_log_id.map(|id| id.index))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.with(|log| Ok(log.files.bytes())).unwrap_or(0)
    }

    /// Waits until everything appended so far is on disk.
    pub(crate) async fn sync(&self) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.with(|log| {
            log.files.when_synced(|result| drop(done.send(result)));
            Ok(())
        })?;
        synced.await.map_err(io::Error::other)?
    }

    fn state(&self) -> io::Result<LogState<Types>> {
        self.with(|Log { index, .. }| {
            Ok(LogState { last_purged_log_id: index.marks.purged, last_log_id: index.last() })
        })
    }

    pub(crate) fn read(&self, start: u64, end: u64, bytes_max: usize) -> io::Result<Vec<EntryOf<Types>>> {
        self.with(|log| {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            let position = |index| log.index.places.partition_point(|(id, _)| id.index < index);
            for position in position(start)..position(end) {
                let entry = log.entry(position)?;
                bytes += entry_bytes(&entry);
                entries.push(entry);
                if bytes >= bytes_max {
                    break;
                }
            }
            Ok(entries)
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Log) -> io::Result<T>) -> io::Result<T> {
        self.log.lock().as_mut().map_or_else(|| Err(io::Error::other("the log is closed")), work)
    }

    fn write(&self, work: impl FnOnce(&mut Log) -> io::Result<()>) -> io::Result<()> {
        self.disk.room();
        self.with(work)
    }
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
        self.with(|log| Ok(log.index.marks.vote))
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
        self.write(|log| log.change(Change::Mark(Marks { vote: Some(*vote), ..log.index.marks })))?;
        self.sync().await
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
    {
        self.write(|log| {
            entries.into_iter().try_for_each(|entry| log.change(Change::Append(entry)))?;
            log.files.when_synced(|result| flushed.io_completed(result));
            Ok(())
        })
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write(|log| log.change(Change::Truncate(last.map_or(0, |last| last.index + 1))))
    }

    async fn purge(&mut self, through: LogIdOf<Types>) -> io::Result<()> {
        self.write(|log| {
            let purged =
                log.index.marks.purged.filter(|earlier| earlier.index > through.index).or(Some(through));
            log.change(Change::Mark(Marks { purged, ..log.index.marks }))?;
            let oldest = log.index.places.front().map_or(log.files.end(), |(_, place)| *place);
            log.files.remove_before(oldest.file);
            Ok(())
        })
    }
}
