//! Purging the log while a member is away, without losing what only that member would keep.
//!
//! Once the log outgrows its limit, the member is excused. From that record on it holds only the copies
//! for which nobody can stand in, and no commit changes those. The entries up to that record are set aside
//! in files, by every member that purges them. When it returns it applies those, which completes its
//! copies, and jumps to the leader's checkpoint.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kindred_catalog::{CommitVersion, MemberId, Result, SqlError, SqlState};
use kindred_storage::files;
use openraft::EntryPayload;
use openraft::type_config::alias::{EntryOf, SnapshotMetaOf};
use tokio::time::{sleep, timeout};

use crate::checkpoints::version_of;
use crate::log_store::BATCH_BYTES;
use crate::machine::Applier;
use crate::record::{Command, EVERY_ATTEMPT, Record, Types};
use crate::roster::Change;
use crate::state::Image;
use crate::transport::{Request, SILENCE_MAX, Source};
use crate::{Cluster, offload};

const FOLDER: &str = "set-aside";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Stretches of the log, each in a file named by the member that lacks it and by its last index.
pub(crate) struct SetAside {
    folder: PathBuf,
}

impl SetAside {
    pub(crate) fn open(data: &Path) -> Result<Self> {
        let folder = data.join(FOLDER);
        files::create_folder(&folder).map(|()| Self { folder })
    }

    fn path(&self, member: MemberId, last: u64) -> PathBuf {
        self.folder.join(format!("{member}-{last}"))
    }

    /// Each file's member and last index, ascending.
    fn list(&self) -> Result<Vec<(MemberId, u64)>> {
        let parse = |path: &PathBuf| {
            let (member, last) = path.file_name()?.to_str()?.split_once('-')?;
            Some((MemberId(member.parse().ok()?), last.parse().ok()?))
        };
        let mut stretches: Vec<_> = files::list(&self.folder)?.iter().filter_map(parse).collect();
        stretches.sort_unstable();
        Ok(stretches)
    }
}

impl Cluster {
    /// Lets the log be purged past the members that do not answer, once it has outgrown its limit.
    pub(crate) async fn excuse_laggards(&self) -> Result<()> {
        let (checkpoints, purged) = (&self.applier.checkpoints, self.log.extent().0.unwrap_or(0));
        if self.log.bytes() <= self.log.bytes_max || self.state().roster.absences != checkpoints.absences() {
            return Ok(());
        }
        for (member, node) in self.nodes() {
            if self.liveness.unanswered_for(member).is_some() && self.needless_to(member).0 <= purged {
                tracing::warn!(member = node.name, "the log is too long to keep for a member that is away");
                drop(timeout(SILENCE_MAX, self.log_change(Change::Excuse(member))).await);
            }
        }
        Ok(())
    }

    /// Logs that this member is back, if it was excused.
    pub(crate) async fn end_absence(&self) -> Result<()> {
        if !self.applier.is_absent() {
            return Ok(());
        }
        // Commits that were refused in the part of the log that this member skipped have no outcome here.
        let transactions = self.applier.awaited();
        if !transactions.is_empty() {
            self.propose_until_applied(Record::encode(&Command::Void {
                transactions,
                attempt: EVERY_ATTEMPT,
            })?)
            .await;
        }
        self.checkpoint().await?;
        self.log_change(Change::Back(self.me.id, self.applier.checkpoints.version())).await
    }

    /// Saves what excused members need of the log up to `needless`, and removes what none does.
    pub(crate) async fn set_aside_up_to(&self, needless: CommitVersion) -> Result<()> {
        let (applier, log) = (self.applier.clone(), self.log.clone());
        let folder = applier.checkpoints.lock_folder().await?;
        offload(true, move || {
            let (_until_done, set_aside) = (folder, &applier.set_aside);
            let (absences, stretches) = (applier.checkpoints.absences(), set_aside.list()?);
            for &(member, last) in stretches.iter().filter(|(member, _)| !absences.contains_key(member)) {
                files::remove(&set_aside.path(member, last));
            }
            for (member, absence) in absences.into_iter().filter(|(member, _)| *member != applier.me) {
                let saved = stretches.iter().rfind(|stretch| stretch.0 == member).map(|stretch| stretch.1);
                let mut next = saved.max(log.extent().0).map_or(0, |last| last + 1);
                loop {
                    let entries = log
                        .read(next, needless.min(absence.since).0 + 1, BATCH_BYTES)
                        .map_err(SqlError::internal)?;
                    let Some(last) = entries.last().map(|entry| entry.log_id.index) else { break };
                    applier
                        .store
                        .disk()
                        .with_room(BATCH_BYTES, || files::save(&set_aside.path(member, last), &entries))?;
                    next = last + 1;
                }
            }
            Ok(())
        })
        .await
    }

    /// Some committed entries that follow `after`, if this member has them.
    pub(crate) async fn entries_for(
        &self,
        member: MemberId,
        CommitVersion(after): CommitVersion,
    ) -> Result<Vec<EntryOf<Types>>> {
        let (applier, log) = (self.applier.clone(), self.log.clone());
        offload(true, move || {
            let set_aside = &applier.set_aside;
            let mut entries =
                match set_aside.list()?.into_iter().find(|&(owner, last)| owner == member && last > after) {
                    Some((_, last)) => files::load(&set_aside.path(member, last))?.unwrap_or_default(),
                    None => log
                        .read(after + 1, applier.versions.latest().0 + 1, BATCH_BYTES)
                        .map_err(SqlError::internal)?,
                };
            entries.retain(|entry| entry.log_id.index > after);
            Ok(entries)
        })
        .await
    }
}

impl Applier {
    /// Takes the leader's state in place of a stretch of the log.
    pub(crate) async fn jump_to(self: &Arc<Self>, meta: &SnapshotMetaOf<Types>, image: Image) -> Result<()> {
        let state = &image.state;
        // A newcomer jumps before it becomes a member, and so holds nothing.
        if state.member(self.me).is_some() {
            let Some(absence) = state.roster.absences.get(&self.me) else {
                let message = "cannot catch up: the data folder is older than the cluster's log";
                return Err(SqlError::new(SqlState::DATA_CORRUPTED, message));
            };
            tracing::info!("catching up on what was set aside while this member was away");
            while self.versions.latest() < absence.since {
                self.apply_set_aside(&image, absence.since).await?;
            }
        }
        let (applier, version) = (self.clone(), version_of(meta));
        offload(true, move || applier.restore(version, image, None)).await
    }

    /// Applies the next stretch, from any member that has it.
    async fn apply_set_aside(self: &Arc<Self>, image: &Image, end: CommitVersion) -> Result<()> {
        let after = self.versions.latest();
        for other in image.state.members.iter().filter(|other| other.id != self.me) {
            self.peers.learn(other.id, &other.address, Source::Incarnation(other.incarnation));
            let entries = match self.peers.call(other.id, Request::SetAside { member: self.me, after }).await
            {
                Some(Ok(reply)) => reply.entries()?,
                Some(Err(error)) => {
                    tracing::warn!(member = other.name, "could not get what was set aside: {error}");
                    continue;
                }
                None => continue,
            };
            if entries.first().is_none_or(|first| first.log_id.index != after.0 + 1) {
                continue;
            }
            for entry in entries.into_iter().take_while(|entry| entry.log_id.index <= end.0) {
                let version = CommitVersion(entry.log_id.index);
                match entry.payload {
                    EntryPayload::Normal(record) => self.apply_record(record, version).await?,
                    EntryPayload::Blank | EntryPayload::Membership(_) => {
                        self.publish(version, self.versions.state())
                    }
                }
                tokio::task::consume_budget().await;
            }
            return Ok(());
        }
        tracing::warn!("waiting for a member that has what was set aside for this one");
        sleep(RETRY_PAUSE).await;
        self.checkpoints.lock_folder().await.map(drop)
    }
}
