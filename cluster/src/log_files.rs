//! The log's files: checksummed frames, written over zeros. `docs/storage.md` has the layout.
//!
//! A sync after an append must also save the file's length, which doubles its cost. So a file grows by
//! long stretches of zeros, and most syncs only overwrite. A power cut then leaves zeros in place of any
//! sectors that were not synced.
//!
//! Invariant: each frame says how much of its file was synced when it was made. A bad frame counts as
//! torn only if it shows such zeros and no later frame vouches for it. Any other is damage.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use kindred_catalog::Result;
use kindred_storage::files;
use serde::{Deserialize, Serialize};

const EXTENSION: &str = "wal";
const SECTOR_BYTES: usize = 512;
/// The file's heading has the first sector to itself.
const FIRST_FRAME: u32 = SECTOR_BYTES as u32;
const HEADER_BYTES: usize = 16;
/// Ends every frame, so that one which was cut short ends in a zero.
const END_MARK: u8 = b'\n';
const ZEROS_BYTES: u64 = 256 << 10;

/// Where a frame starts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) file: u32,
    offset: u32,
}

impl Place {
    fn bits(self) -> u64 {
        u64::from(self.file) << 32 | u64::from(self.offset)
    }
}

#[derive(Serialize, Deserialize)]
struct Heading {
    /// Keeps a user's row from passing for a frame.
    salt: u32,
    previous_end: u32,
    /// A frame's body that stands for all earlier files, which may be gone.
    summary: Vec<u8>,
}

struct Header {
    length: u32,
    synced: u32,
    body_checksum: u32,
}

impl Header {
    fn encode(&self, salt: u32, offset: usize) -> [u8; HEADER_BYTES] {
        let words = [self.length, self.synced, self.body_checksum, salt ^ offset as u32];
        let mut words = words.map(u32::to_le_bytes);
        words[3] = crc32fast::hash(words.as_flattened()).to_le_bytes();
        std::array::from_fn(|at| words[at / 4][at % 4])
    }

    /// `bytes` start at `offset` in their file.
    fn decode(bytes: &[u8], salt: u32, offset: usize) -> Option<Self> {
        let given = bytes.first_chunk::<HEADER_BYTES>()?;
        let word = |number: usize| u32::from_le_bytes(given.as_chunks().0[number]);
        let header = Self { length: word(0), synced: word(1), body_checksum: word(2) };
        (header.length > 0 && header.encode(salt, offset) == *given).then_some(header)
    }

    fn frame_bytes(&self) -> usize {
        HEADER_BYTES + self.length as usize + 1
    }

    fn body<'a>(&self, frame: &'a [u8]) -> Option<&'a [u8]> {
        let (&mark, body) = frame.get(HEADER_BYTES..self.frame_bytes())?.split_last()?;
        (mark == END_MARK && crc32fast::hash(body) == self.body_checksum).then_some(body)
    }
}

struct Extent {
    number: u32,
    salt: u32,
    end: u32,
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

enum Job {
    Start(u32, Heading),
    Write(Vec<u8>),
    Then(Done),
}

pub(crate) struct LogFiles {
    folder: PathBuf,
    file_bytes_max: u32,
    /// Oldest first, and never none.
    extents: VecDeque<Extent>,
    /// The bits of the place up to which all is on disk.
    synced: Arc<AtomicU64>,
    writer: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl LogFiles {
    /// Hands `replay` the oldest file's summary and then every frame. It says why if one makes no sense.
    pub(crate) fn open(
        folder: &Path,
        file_bytes_max: u32,
        mut replay: impl FnMut(Place, &[u8]) -> Result<(), String>,
    ) -> Result<Self> {
        let (mut extents, numbers) = (VecDeque::<Extent>::new(), last_run_of_files(folder)?);
        for &number in &numbers {
            let path = path_of(folder, number);
            let heading: Heading =
                files::load(&path)?.ok_or_else(|| files::damaged(&path, "it has vanished"))?;
            let mut replay = |offset: usize, body: &[u8]| {
                replay(Place { file: number, offset: offset as u32 }, body)
                    .map_err(|why| files::damaged(&path, why))
            };
            match extents.back() {
                Some(previous) if previous.end != heading.previous_end => {
                    return Err(files::damaged(&path_of(folder, previous.number), "it ends too soon"));
                }
                None if !heading.summary.is_empty() => replay(0, &heading.summary)?,
                _ => {}
            }
            let bytes = fs::read(&path).map_err(|error| files::io_error("read", &path, &error))?;
            let (mut end, salt) = (FIRST_FRAME as usize, heading.salt);
            while let Some(rest) = bytes.get(end..)
                && let Some(header) = Header::decode(rest, salt, end)
                && let Some(body) = header.body(rest)
            {
                replay(end, body)?;
                end += header.frame_bytes();
            }
            if !is_torn(&bytes, salt, end) {
                return Err(files::damaged(&path, format_args!("a checksum does not match at byte {end}")));
            }
            extents.push_back(Extent { number, salt, end: end as u32 });
        }
        if extents.is_empty() {
            let heading = Heading { salt: rand::random(), previous_end: 0, summary: Vec::new() };
            files::save(&path_of(folder, 0), &heading)?;
            extents.push_back(Extent { number: 0, salt: heading.salt, end: FIRST_FRAME });
        }
        let last = &extents[extents.len() - 1];
        let end = Place { file: last.number, offset: last.end };
        let failed = |error| files::io_error("write", &path_of(folder, end.file), &error);
        let synced = Arc::new(AtomicU64::new(end.bits()));
        let writer = Writer::open(folder, end, file_bytes_max, synced.clone()).map_err(failed)?;
        let (jobs, queue) = mpsc::channel();
        let thread = thread::Builder::new().name("log".into()).spawn(|| writer.run(queue)).map_err(failed)?;
        Ok(Self { folder: folder.to_owned(), file_bytes_max, extents, synced, writer: Some((jobs, thread)) })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.extents.iter().map(|extent| u64::from(extent.end)).sum()
    }

    pub(crate) fn first_file(&self) -> u32 {
        self.extents[0].number
    }

    /// Where the next frame would go, were there room.
    pub(crate) fn end(&self) -> Place {
        Place { file: self.last().number, offset: self.last().end }
    }

    pub(crate) fn is_synced(&self, place: Place) -> bool {
        place.bits() < self.synced.load(Ordering::Acquire)
    }

    /// Queues a frame. `summary` is asked for if it starts a file.
    pub(crate) fn append(&mut self, body: &[u8], summary: impl FnOnce() -> Vec<u8>) -> Place {
        if self.last().end >= self.file_bytes_max {
            let (number, salt) = (self.last().number + 1, rand::random());
            self.send(Job::Start(
                number,
                Heading { salt, previous_end: self.last().end, summary: summary() },
            ));
            self.extents.push_back(Extent { number, salt, end: FIRST_FRAME });
        }
        let (place, synced) = (self.end(), self.synced.load(Ordering::Acquire));
        let synced = if synced >> 32 == u64::from(place.file) { synced as u32 } else { 0 };
        let header = Header { length: body.len() as u32, synced, body_checksum: crc32fast::hash(body) };
        let frame = [&header.encode(self.last().salt, place.offset as usize), body, &[END_MARK]].concat();
        self.extents.back_mut().into_iter().for_each(|last| last.end += frame.len() as u32);
        self.send(Job::Write(frame));
        place
    }

    /// Calls `done` once every frame queued so far is on disk.
    pub(crate) fn when_synced(&self, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        self.send(Job::Then(Box::new(done)));
    }

    /// The body of a synced frame.
    pub(crate) fn read(&self, place: Place) -> io::Result<Vec<u8>> {
        let path = path_of(&self.folder, place.file);
        let damaged = || io::Error::other(files::damaged(&path, "a checksum does not match").message.clone());
        let (file, salt) = (File::open(&path)?, self.extents[(place.file - self.first_file()) as usize].salt);
        let mut frame = vec![0; HEADER_BYTES];
        file.read_exact_at(&mut frame, place.offset.into())?;
        let header = Header::decode(&frame, salt, place.offset as usize).ok_or_else(damaged)?;
        frame.resize(header.frame_bytes(), 0);
        file.read_exact_at(&mut frame, place.offset.into())?;
        header.body(&frame).map(<[u8]>::to_vec).ok_or_else(damaged)
    }

    /// Deletes the files before `file`, once the frames that make them needless are on disk.
    pub(crate) fn remove_before(&mut self, file: u32) {
        self.extents.retain(|extent| extent.number >= file);
        let folder = self.folder.clone();
        self.when_synced(move |synced| {
            let paths = files::list(&folder).into_iter().flatten();
            let needless =
                paths.filter(|path| synced.is_ok() && number_of(path).is_some_and(|own| own < file));
            needless.for_each(|path| files::remove(&path));
        });
    }

    fn last(&self) -> &Extent {
        &self.extents[self.extents.len() - 1]
    }

    fn send(&self, job: Job) {
        // A writer that has panicked drops its callbacks, which their callers take for an error.
        self.writer.iter().zip([job]).for_each(|((jobs, _), job)| drop(jobs.send(job)));
    }
}

impl Drop for LogFiles {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.writer.take() {
            drop(jobs);
            drop(thread.join());
        }
    }
}

fn path_of(folder: &Path, number: u32) -> PathBuf {
    folder.join(format!("{number:010}.{EXTENSION}"))
}

fn number_of(path: &Path) -> Option<u32> {
    path.file_stem().filter(|_| path.extension() == Some(EXTENSION.as_ref()))?.to_str()?.parse().ok()
}

/// A power cut can bring back some purged files, so those before a gap are passed over.
fn last_run_of_files(folder: &Path) -> Result<Vec<u32>> {
    let mut numbers: Vec<u32> = files::list(folder)?.iter().filter_map(|path| number_of(path)).collect();
    numbers.sort_unstable();
    Ok(numbers.chunk_by(|one, next| one + 1 == *next).next_back().unwrap_or_default().to_vec())
}

/// Whether what follows the last good frame, which ends at `end`, can be a write that was never synced.
fn is_torn(file: &[u8], salt: u32, end: usize) -> bool {
    let header_at = |offset: usize| Header::decode(file.get(offset..)?, salt, offset);
    let Some(frame) = file.get(end..end + header_at(end).map_or(HEADER_BYTES, |header| header.frame_bytes()))
    else {
        return true;
    };
    let (head, rest) = frame.split_at((SECTOR_BYTES - end % SECTOR_BYTES).min(frame.len()));
    let is_blank = |sector: &[u8]| sector.iter().all(|&byte| byte == 0);
    (frame.ends_with(&[0]) || is_blank(head) || rest.chunks(SECTOR_BYTES).any(is_blank))
        && (end..file.len()).filter_map(header_at).all(|later| later.synced as usize <= end)
}

/// The thread that writes and syncs, so that a slow disk holds up nothing else.
struct Writer {
    folder: PathBuf,
    file_bytes_max: u32,
    file: File,
    /// With its zeros.
    file_bytes: u64,
    end: Place,
    unwritten: Vec<u8>,
    synced: Arc<AtomicU64>,
}

impl Writer {
    fn open(folder: &Path, end: Place, file_bytes_max: u32, synced: Arc<AtomicU64>) -> io::Result<Self> {
        let (file, file_bytes) =
            (File::options().write(true).open(path_of(folder, end.file))?, end.offset.into());
        // Drops a torn write, and saves whatever a killed process left in the cache.
        file.set_len(file_bytes)?;
        file.sync_all()?;
        File::open(folder)?.sync_all()?;
        let (folder, unwritten) = (folder.to_owned(), Vec::new());
        Ok(Self { folder, file_bytes_max, file, file_bytes, end, unwritten, synced })
    }

    fn run(mut self, queue: mpsc::Receiver<Job>) {
        // Nothing is written after a failure, since a later sync may succeed without the lost pages.
        let mut health = Ok(());
        while let Ok(first) = queue.recv() {
            let mut waiting = Vec::new();
            for job in std::iter::once(first).chain(queue.try_iter()) {
                match job {
                    Job::Start(number, heading) => {
                        health = health.and_then(|()| self.start(number, &heading))
                    }
                    Job::Write(frame) => self.unwritten.extend(frame),
                    Job::Then(done) => waiting.push(done),
                }
            }
            health = health.and_then(|()| self.sync());
            for done in waiting {
                done(health.clone().map_err(|error| io::Error::other(error.message.clone())));
            }
        }
    }

    fn start(&mut self, number: u32, heading: &Heading) -> Result<()> {
        self.sync()?;
        let path = path_of(&self.folder, number);
        files::save(&path, heading)?;
        let file = File::options().write(true).open(&path);
        self.file = file.map_err(|error| files::io_error("open", &path, &error))?;
        (self.end, self.file_bytes) = (Place { file: number, offset: FIRST_FRAME }, 0);
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let (mut bytes, start) = (std::mem::take(&mut self.unwritten), u64::from(self.end.offset));
        let end = start + bytes.len() as u64;
        if end > self.file_bytes {
            self.file_bytes = end.next_multiple_of(ZEROS_BYTES).min(self.file_bytes_max.into()).max(end);
            bytes.resize((self.file_bytes - start) as usize, 0);
        }
        let written = self.file.write_all_at(&bytes, start).and_then(|()| self.file.sync_data());
        written.map_err(|error| files::io_error("write", &path_of(&self.folder, self.end.file), &error))?;
        self.end.offset = end as u32;
        self.synced.store(self.end.bits(), Ordering::Release);
        Ok(())
    }
}
