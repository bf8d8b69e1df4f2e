//! How much room the data folder's disk has, and the reserve that keeps a full member working.
//!
//! The log cannot survive a failed write, so everything else stops well before the disk is full.
//! Other programs may fill it all the same. For that, a file holds some blocks, and gives them up.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use kindred_catalog::{Result, SqlError, SqlState};
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::files;

const RESERVE_FILE: &str = "reserve";
/// On a small disk the reserve is a sixteenth of it.
const RESERVE_BYTES_MAX: u64 = 16 << 20;
/// New rows stop this many reserves early, since other members take a moment to hear of it.
const HEADROOM_RESERVES: u64 = 3;
const MEASUREMENT_LIFE: Duration = Duration::from_millis(2);

/// What a disk has room for, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Room {
    /// Elections, restarts and changes to the catalog.
    ForLog,
    /// And checkpoints, which with deletes give room back.
    ForDeletes,
    ForRows,
}

pub struct Disk {
    folder: PathBuf,
    space: Mutex<Space>,
    changed: Notify,
}

#[derive(Default)]
struct Space {
    measured_at: Option<Instant>,
    free_bytes: u64,
    reserve_bytes: u64,
    has_reserve: bool,
    room: Option<Room>,
    /// To files that are being written.
    promised_bytes: u64,
    /// The most that a checkpoint may have to write.
    table_bytes: u64,
}

impl Space {
    fn room_after(&self, promised_bytes: u64, bytes: u64) -> Room {
        let left = self.free_bytes.saturating_sub(promised_bytes + bytes);
        if self.has_reserve && left >= HEADROOM_RESERVES * self.reserve_bytes + self.table_bytes + bytes {
            Room::ForRows
        } else if left >= self.reserve_bytes / 4 {
            Room::ForDeletes
        } else {
            Room::ForLog
        }
    }
}

/// Room for one file, until this is dropped.
pub(crate) struct Promise<'a>(&'a Disk, u64);

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        let mut space = self.0.space.lock();
        space.promised_bytes -= self.1;
        space.measured_at = None;
    }
}

impl Disk {
    /// Call it before writing to `folder`: on a full disk it frees the reserve.
    pub fn open(folder: &Path) -> Self {
        files::remove(&folder.join(RESERVE_FILE));
        let disk = Self { folder: folder.to_owned(), space: Mutex::default(), changed: Notify::new() };
        disk.room();
        disk
    }

    /// Frees the reserve if it is needed, so call it before each write to the log too.
    pub fn room(&self) -> Room {
        let mut space = self.measured();
        // A file under way may be counted twice, and has left room for deletes in any case.
        let room =
            space.room_after(space.promised_bytes, 0).max(space.room_after(0, 0).min(Room::ForDeletes));
        if space.room.replace(room).is_some_and(|earlier| earlier != room) {
            self.changed.notify_one();
        }
        room
    }

    /// Resolves once `room` has given another answer.
    pub async fn room_changed(&self) {
        self.changed.notified().await;
    }

    /// Fails with 53100 unless there would be `needed` room after a file of `bytes`.
    pub(crate) fn promise(&self, bytes: u64, needed: Room) -> Result<Promise<'_>> {
        let mut space = self.measured();
        if needed < Room::ForRows && space.room_after(space.promised_bytes, bytes) < needed {
            self.free_reserve(&mut space);
        }
        if space.room_after(space.promised_bytes, bytes) < needed {
            return Err(Self::full(format_args!("\"{}\"", self.folder.display())));
        }
        space.promised_bytes += bytes;
        Ok(Promise(self, bytes))
    }

    /// Writes a file of about `bytes` that lets others go, unless that would leave the log no room.
    pub fn with_room(&self, bytes: usize, write: impl FnOnce() -> Result<()>) -> Result<()> {
        let _room = self.promise(bytes as u64, Room::ForDeletes)?;
        write()
    }

    pub fn full(owner: impl std::fmt::Display) -> SqlError {
        SqlError::new(SqlState::DISK_FULL, format!("could not write: the disk of {owner} is nearly full"))
            .detail(
                "A member keeps as much disk free as its tables take in memory, so that it can save them.",
            )
            .hint("Delete rows, drop tables or make room on that disk.")
    }

    /// How many more bytes of tables there would be room for, with new rows still welcome.
    pub fn spare_bytes(&self) -> u64 {
        let space = self.measured();
        let kept = HEADROOM_RESERVES * space.reserve_bytes + space.table_bytes + space.promised_bytes;
        // They take their files, and as much again for a checkpoint.
        space.free_bytes.saturating_sub(kept) / 2
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        self.space.lock().table_bytes
    }

    pub(crate) fn set_table_bytes(&self, bytes: usize) {
        self.space.lock().table_bytes = bytes as u64;
    }

    fn measured(&self) -> MutexGuard<'_, Space> {
        let mut space = self.space.lock();
        if space.measured_at.is_some_and(|at| at.elapsed() < MEASUREMENT_LIFE) {
            return space;
        }
        space.measured_at = Some(Instant::now());
        let Some(disk) = statvfs(&self.folder).ok().filter(|disk| disk.f_blocks > 0) else {
            // Writes to a file system that does not tell its size find out for themselves.
            (space.free_bytes, space.has_reserve) = (u64::MAX, true);
            return space;
        };
        space.free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        space.reserve_bytes = (disk.f_blocks.saturating_mul(disk.f_frsize) / 16).min(RESERVE_BYTES_MAX);
        if space.free_bytes < space.reserve_bytes / 2 {
            self.free_reserve(&mut space);
        } else if !space.has_reserve
            && space.promised_bytes == 0
            && space.free_bytes > HEADROOM_RESERVES * space.reserve_bytes
        {
            space.has_reserve = self.take_reserve(space.reserve_bytes);
            space.free_bytes -= space.reserve_bytes;
        }
        space
    }

    /// Says whether the reserve is as good as this file system can make it.
    fn take_reserve(&self, bytes: u64) -> bool {
        // With a length of 0 the file costs nothing to copy or archive.
        #[cfg(target_os = "linux")]
        let flags = FallocateFlags::KEEP_SIZE;
        #[cfg(not(target_os = "linux"))]
        let flags = FallocateFlags::empty();
        File::create(self.folder.join(RESERVE_FILE))
            .is_ok_and(|file| !matches!(fallocate(&file, flags, 0, bytes), Err(Errno::NOSPC | Errno::DQUOT)))
    }

    fn free_reserve(&self, space: &mut Space) {
        if std::mem::take(&mut space.has_reserve) {
            tracing::warn!("the disk of \"{}\" is nearly full", self.folder.display());
            files::remove(&self.folder.join(RESERVE_FILE));
            space.free_bytes += space.reserve_bytes;
        }
    }
}
