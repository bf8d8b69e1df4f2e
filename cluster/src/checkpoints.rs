//! Saving this member's state and rows, and purging the log that no member needs any more.
//!
//! A checkpoint that fails, as on a full disk, leaves the earlier one and the log after it in place.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use kindred_catalog::{CommitVersion, MemberId, Result, SqlError, SqlState};
use kindred_storage::{Checkpoint, Manifest, Room, files};
use openraft::RaftSnapshotBuilder;
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep};

use crate::log_store::LogStore;
use crate::machine::Applier;
use crate::record::Types;
use crate::roster::Absence;
use crate::state::Image;
use crate::{Cluster, offload};

pub(crate) const CHECKPOINT_FILE: &str = "checkpoint";
/// A checkpoint is taken after this much log, or after a quarter of the log's limit.
const LOG_BYTES_MAX: u64 = 16 << 20;
/// Or after this much, while any member's disk is nearly full.
const LOG_BYTES_MAX_WHEN_FULL: u64 = 64 << 10;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A checkpoint without its rows, which differ from member to member.
pub(crate) type Summary = SnapshotOf<Types, Image>;
type FolderGuard = OwnedMutexGuard<bool>;
type CheckpointFile = (SnapshotMetaOf<Types>, Image, Manifest);

pub(crate) fn version_of(meta: &SnapshotMetaOf<Types>) -> CommitVersion {
    CommitVersion(meta.last_log_id.map_or(0, |id| id.index))
}

pub(crate) struct Checkpoints {
    path: PathBuf,
    /// How much of the log has been applied since the last one began.
    pub(crate) unsaved_log_bytes: AtomicUsize,
    saved: Mutex<Option<Summary>>,
    begun: AtomicU64,
    ended: AtomicU64,
    /// If the last one failed, when and why.
    failure: Mutex<Option<(Instant, SqlError)>>,
    /// Whether the folder has been given up. Held from the start of a checkpoint to its end.
    closed: Arc<tokio::sync::Mutex<bool>>,
}

impl Checkpoints {
    pub(crate) fn new(data: &Path) -> Self {
        let (unsaved_log_bytes, saved, begun, ended, failure, closed) = Default::default();
        Self { path: data.join(CHECKPOINT_FILE), unsaved_log_bytes, saved, begun, ended, failure, closed }
    }

    pub(crate) fn load(&self) -> Result<Option<CheckpointFile>> {
        let file: Option<CheckpointFile> = files::load(&self.path)?;
        *self.saved.lock() =
            file.as_ref().map(|(meta, image, _)| Summary { meta: meta.clone(), snapshot: image.clone() });
        Ok(file)
    }

    pub(crate) fn saved(&self) -> Option<Summary> {
        self.saved.lock().clone()
    }

    pub(crate) fn version(&self) -> CommitVersion {
        self.saved.lock().as_ref().map(|saved| version_of(&saved.meta)).unwrap_or_default()
    }

    pub(crate) fn absences(&self) -> BTreeMap<MemberId, Absence> {
        self.saved
            .lock()
            .as_ref()
            .map(|saved| saved.snapshot.state.roster.absences.clone())
            .unwrap_or_default()
    }

    /// Keeps checkpoints, and the next owner of the folder, out.
    pub(crate) async fn lock_folder(&self) -> Result<FolderGuard> {
        let closed = self.closed.clone().lock_owned().await;
        if *closed {
            Err(SqlError::new(SqlState::ADMIN_SHUTDOWN, "the member is stopping"))
        } else {
            Ok(closed)
        }
    }

    pub(crate) async fn close(&self) {
        *self.closed.lock().await = true;
    }
}

/// One checkpoint on its way to disk.
pub(crate) struct Checkpointer {
    applier: Arc<Applier>,
    log: LogStore,
    summary: Summary,
    rows: Mutex<Option<Result<(FolderGuard, Checkpoint)>>>,
}

impl Checkpointer {
    /// Takes a picture of the member at `meta`, which is all that it has applied.
    pub(crate) async fn begin(applier: Arc<Applier>, log: LogStore, meta: SnapshotMetaOf<Types>) -> Self {
        let Applier { checkpoints, store, versions, tallies, .. } = &*applier;
        let folder = checkpoints.lock_folder().await;
        checkpoints.begun.fetch_add(1, SeqCst);
        checkpoints.unsaved_log_bytes.store(0, SeqCst);
        let (store, version) = (store.clone(), version_of(&meta));
        let rows = offload(true, move || Ok((folder?, store.checkpoint(version)?))).await;
        let snapshot = Image { state: versions.state(), tallies: tallies.lock().clone() };
        Self { applier, log, summary: Summary { meta, snapshot }, rows: Mutex::new(Some(rows)) }
    }

    pub(crate) async fn save(&self) -> Result<()> {
        let saved = self.write().await;
        let checkpoints = &self.applier.checkpoints;
        *checkpoints.failure.lock() = saved.clone().err().map(|error| (Instant::now(), error));
        checkpoints.ended.fetch_add(1, SeqCst);
        saved
    }

    async fn write(&self) -> Result<()> {
        let rows = self.rows.lock().take();
        let (folder, rows) = rows.ok_or_else(|| SqlError::internal("a checkpoint was saved twice"))??;
        // An entry can be applied before it is on this disk. A checkpoint ahead of the log would
        // make openraft discard the log at the next start, though other members may need it.
        self.log.sync().await.map_err(SqlError::internal)?;
        let (applier, summary) = (self.applier.clone(), self.summary.clone());
        offload(true, move || {
            let (_until_done, checkpoints) = (folder, &applier.checkpoints);
            rows.save(|manifest| {
                files::save(&checkpoints.path, &(&summary.meta, &summary.snapshot, manifest))
            })?;
            *checkpoints.saved.lock() = Some(summary);
            Ok(())
        })
        .await
    }
}

impl RaftSnapshotBuilder<Types> for Checkpointer {
    type SnapshotData = Image;

    /// Any error would stop openraft, so after a failure it is given the earlier checkpoint again.
    async fn build_snapshot(&mut self) -> io::Result<Summary> {
        drop(self.save().await);
        let none = || Summary { meta: Default::default(), snapshot: self.summary.snapshot.clone() };
        Ok(self.applier.checkpoints.saved().unwrap_or_else(none))
    }
}

impl Cluster {
    /// Returns once a checkpoint that began after this call has ended.
    pub(crate) async fn checkpoint(&self) -> Result<()> {
        let checkpoints = &self.applier.checkpoints;
        let wanted = checkpoints.begun.load(SeqCst) + 1;
        while checkpoints.ended.load(SeqCst) < wanted {
            if checkpoints.begun.load(SeqCst) < wanted {
                self.raft.trigger().snapshot().await.map_err(SqlError::internal)?;
            }
            sleep(POLL_INTERVAL).await;
        }
        checkpoints.failure.lock().clone().map_or(Ok(()), |(_, error)| Err(error))
    }

    fn is_checkpoint_due(&self) -> bool {
        let checkpoints = &self.applier.checkpoints;
        if let Some((failed_at, _)) = *checkpoints.failure.lock() {
            return failed_at.elapsed() > RETRY_PAUSE;
        }
        // No member purges its log before all have checkpointed.
        let log_bytes_max = match self.check_room(Room::ForRows) {
            Ok(()) => LOG_BYTES_MAX.min(self.log.bytes_max / 4),
            Err(_) => LOG_BYTES_MAX_WHEN_FULL,
        };
        checkpoints.unsaved_log_bytes.load(SeqCst) as u64 >= log_bytes_max
            || self.store().wants_checkpoint()
            || self.state().roster.absences != checkpoints.absences()
    }

    /// The version up to which `member` does without this member's log.
    pub(crate) fn needless_to(&self, member: MemberId) -> CommitVersion {
        // By the checkpoint, not the present state: it is what the member will be sent instead of the log.
        let excused = self.applier.checkpoints.absences().get(&member).map(|absence| absence.through);
        self.report_of(member).map(|report| report.checkpointed).max(excused).unwrap_or_default()
    }

    pub(crate) async fn shorten_log(&self) -> Result<()> {
        if self.is_checkpoint_due() {
            self.checkpoint().await?;
        }
        let needless = self.nodes().into_iter().map(|(member, _)| self.needless_to(member)).min();
        let needless = needless.unwrap_or_default();
        self.set_aside_up_to(needless).await?;
        if needless.0 > self.log.extent().0.unwrap_or(0) {
            self.raft.trigger().purge_log(needless.0).await.map_err(SqlError::internal)?;
        }
        let failure = self.applier.checkpoints.failure.lock().clone();
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }
}
