//! Applying the log to this member's state and store, and checkpointing the result.
//!
//! Invariant: `ClusterState` alone decides each record's outcome. If this member cannot carry an
//! outcome out, it stops; it never reaches another.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures::{Stream, TryStreamExt};
use kindred_catalog::{CommitVersion, MemberId, Result, SqlError, SqlState, TransactionId};
use kindred_storage::{Checkpoint, Manifest, Store, files};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::changes::Shared;
use crate::commit::Fate;
use crate::log_store::{LogStore, entry_bytes};
use crate::record::{Command, Commit, EVERY_ATTEMPT, Record, Types};
use crate::snapshot::Versions;
use crate::state::{Image, Tallies};
use crate::transport::{Peers, Source};
use crate::{ClusterState, offload};

/// Larger records are applied off the async threads.
const LIGHT_RECORD_BYTES_MAX: usize = 16 << 10;

/// A checkpoint without its rows, which is all that a newcomer needs: it holds no partition.
type Summary = SnapshotOf<Types, Image>;
type CheckpointFile = (SnapshotMetaOf<Types>, Image, Manifest);

/// A transaction of this member's that is in doubt, and who wants its outcome.
type Awaited = (Arc<Shared>, oneshot::Sender<Result<()>>);

/// The part of the state machine that the rest of the member reads.
pub(crate) struct Applier {
    me: MemberId,
    peers: Arc<Peers>,
    checkpoint_path: PathBuf,
    pub(crate) store: Arc<Store>,
    pub(crate) versions: Arc<Versions>,
    /// Why the member stopped, if it has.
    pub(crate) fault: watch::Sender<Option<SqlError>>,
    /// How much of the log the last checkpoint does not cover.
    pub(crate) unsaved_log_bytes: AtomicUsize,
    pub(crate) tallies: Mutex<Tallies>,
    awaited: Mutex<BTreeMap<TransactionId, Awaited>>,
    saved: Mutex<Option<Summary>>,
    /// Whether the folder has been given up. Held while a checkpoint is written.
    closed: Arc<tokio::sync::Mutex<bool>>,
}

impl Applier {
    /// Loads the last checkpoint, if there is one. It blocks.
    pub(crate) fn open(
        me: MemberId,
        peers: Arc<Peers>,
        store: Store,
        checkpoint_path: PathBuf,
    ) -> Result<Self> {
        let applier = Self {
            me,
            peers,
            checkpoint_path,
            store: Arc::new(store),
            versions: Arc::default(),
            fault: watch::Sender::default(),
            unsaved_log_bytes: AtomicUsize::new(0),
            tallies: Mutex::default(),
            awaited: Mutex::default(),
            saved: Mutex::default(),
            closed: Arc::default(),
        };
        if let Some(file) = files::load(&applier.checkpoint_path)? {
            applier.restore(file)?;
        }
        Ok(applier)
    }

    pub(crate) fn checkpointed(&self) -> CommitVersion {
        self.saved.lock().as_ref().map(|saved| version_of(&saved.meta)).unwrap_or_default()
    }

    pub(crate) fn await_outcome(&self, transaction: Arc<Shared>) -> oneshot::Receiver<Result<()>> {
        let (sender, receiver) = oneshot::channel();
        self.awaited.lock().insert(transaction.id, (transaction, sender));
        receiver
    }

    pub(crate) fn is_awaited(&self, transaction: TransactionId) -> bool {
        self.awaited.lock().contains_key(&transaction)
    }

    pub(crate) async fn close(&self) {
        *self.closed.lock().await = true;
        let awaited = std::mem::take(&mut *self.awaited.lock());
        drop(awaited);
    }

    /// Notes why the member must stop, and gives openraft an error that stops it.
    pub(crate) fn stop(&self, fault: SqlError) -> io::Error {
        self.fault.send_modify(|first| *first = first.take().or_else(|| Some(fault.clone())));
        io::Error::other(fault)
    }

    fn restore(&self, (meta, image, manifest): CheckpointFile) -> Result<()> {
        let Image { state, tallies } = image.clone();
        *self.tallies.lock() = tallies;
        let version = version_of(&meta);
        for table in self.versions.state().catalog.tables().filter(|table| !state.has_table(table.id)) {
            self.store.drop_table(table.id, version)?;
        }
        for table in state.catalog.tables() {
            self.store.create_table(table, &state.held_by(table, self.me));
        }
        self.store.restore(manifest, version)?;
        self.learn_addresses(&state);
        self.publish(version, state);
        *self.saved.lock() = Some(Summary { meta, snapshot: image });
        Ok(())
    }

    fn learn_addresses(&self, state: &ClusterState) {
        for member in &state.members {
            self.peers.learn(member.id, &member.address, Source::Incarnation(member.incarnation));
        }
    }

    async fn apply_record(self: &Arc<Self>, record: Record, version: CommitVersion) -> Result<()> {
        let is_large = record.bytes() > LIGHT_RECORD_BYTES_MAX;
        let command = offload(is_large, move || record.decode()).await?;
        let is_staged = matches!(&command, Command::Commits(commits) if commits.iter().any(|commit| !commit.staged_on.is_empty()));
        let applier = self.clone();
        offload(is_large || is_staged, move || applier.apply(command, version)).await
    }

    fn apply(&self, command: Command, version: CommitVersion) -> Result<()> {
        let mut state = self.versions.state();
        let mut decided = Vec::new();
        match command {
            Command::Found { founder, partition_count, verifier } => {
                Arc::make_mut(&mut state).found(founder, partition_count, verifier);
            }
            Command::Start(member) => {
                Arc::make_mut(&mut state).start(member);
                self.learn_addresses(&state);
            }
            Command::Reserve { counter, expected, next } => self.tallies.lock().reserve(counter, expected, next),
            Command::Void { transactions, attempt } => {
                for transaction in transactions {
                    Arc::make_mut(&mut state).void(transaction, attempt);
                    if attempt == EVERY_ATTEMPT {
                        decided.push((transaction, Err(SqlError::conflict("The members lost touch during the commit."))));
                    }
                }
            }
            Command::Commits(commits) => {
                for commit in commits.iter() {
                    if state.is_superseded(commit) {
                        continue;
                    }
                    let outcome = state.commit(commit, version, &mut self.tallies.lock());
                    if outcome.is_ok() {
                        self.carry_out(commit, &state, version)?;
                    }
                    decided.push((commit.transaction, outcome));
                }
            }
        }
        // Whoever gets a lock that is freed below must find this version applied.
        self.publish(version, state);
        for (transaction, outcome) in decided {
            self.store.release(transaction);
            let awaited = self.awaited.lock().remove(&transaction);
            if let Some((shared, waiter)) = awaited {
                shared.changes.lock().fate = Fate::Decided;
                // The client may have gone.
                let _ = waiter.send(outcome);
            }
        }
        Ok(())
    }

    fn carry_out(&self, commit: &Commit, state: &ClusterState, version: CommitVersion) -> Result<()> {
        for table in commit.created() {
            self.store.create_table(table, &state.held_by(table, self.me));
        }
        for written in &commit.rows {
            self.store.commit_rows(written.table, &written.rows, written.is_deleted, version)?;
        }
        if commit.staged_on.contains(&self.me) {
            self.store.commit_staged(commit.transaction, version)?;
        }
        commit.dropped().try_for_each(|table| self.store.drop_table(table.id, version))
    }

    fn publish(&self, version: CommitVersion, state: Arc<ClusterState>) {
        self.store.set_applied(version);
        self.versions.applied.send_replace((version, state));
    }
}

fn version_of(meta: &SnapshotMetaOf<Types>) -> CommitVersion {
    CommitVersion(meta.last_log_id.map_or(0, |id| id.index))
}

pub(crate) struct Machine {
    applier: Arc<Applier>,
    log: LogStore,
    /// The last entry applied, and the membership at that entry.
    position: SnapshotMetaOf<Types>,
}

impl Machine {
    pub(crate) fn new(applier: Arc<Applier>, log: LogStore) -> Self {
        let position = applier.saved.lock().as_ref().map(|saved| saved.meta.clone()).unwrap_or_default();
        Self { applier, log, position }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Image;
    type SnapshotBuilder = Checkpointer;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.position.last_log_id, self.position.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let applier = &self.applier;
        while let Some((entry, responder)) = entries.try_next().await? {
            let version = CommitVersion(entry.log_id.index);
            applier.unsaved_log_bytes.fetch_add(entry_bytes(&entry), SeqCst);
            match entry.payload {
                EntryPayload::Normal(record) => {
                    applier.apply_record(record, version).await.map_err(|fault| applier.stop(fault))?;
                }
                EntryPayload::Membership(membership) => {
                    self.position.last_membership = StoredMembership::new(Some(entry.log_id), membership);
                    applier.publish(version, applier.versions.state());
                }
                EntryPayload::Blank => applier.publish(version, applier.versions.state()),
            }
            self.position.last_log_id = Some(entry.log_id);
            if let Some(responder) = responder {
                responder.send(());
            }
            // A long replay must not keep pings and heartbeats from this thread.
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Checkpointer {
        let (applier, version) = (self.applier.clone(), version_of(&self.position));
        applier.unsaved_log_bytes.store(0, SeqCst);
        let summary = Summary { meta: self.position.clone(), snapshot: Image { state: applier.versions.state(), tallies: applier.tallies.lock().clone() } };
        let rows = (version > applier.checkpointed()).then(|| applier.store.checkpoint(version));
        Checkpointer { applier, log: self.log.clone(), summary, rows }
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        image: Image,
    ) -> io::Result<()> {
        let applier = self.applier.clone();
        let state = &image.state;
        // The log is purged only past every member's checkpoint, so only a newcomer can lack it.
        if state.catalog.tables().any(|table| !state.held_by(table, applier.me).is_empty()) {
            let message = "cannot catch up: the data folder is older than the cluster's log";
            return Err(applier.stop(SqlError::new(SqlState::DATA_CORRUPTED, message)));
        }
        let file = (meta.clone(), image, Manifest::default());
        let install =
            move || files::save(&applier.checkpoint_path, &file).and_then(|()| applier.restore(file));
        offload(true, install).await.map_err(|fault| self.applier.stop(fault))?;
        self.position = meta.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Summary>> {
        Ok(self.applier.saved.lock().clone())
    }
}

pub(crate) struct Checkpointer {
    applier: Arc<Applier>,
    log: LogStore,
    summary: Summary,
    /// `None` if nothing has been applied since the last checkpoint.
    rows: Option<Result<Checkpoint>>,
}

impl RaftSnapshotBuilder<Types> for Checkpointer {
    type SnapshotData = Image;

    async fn build_snapshot(&mut self) -> io::Result<Summary> {
        let Some(rows) = self.rows.take() else { return Ok(self.summary.clone()) };
        // An entry can be applied before it is on this disk. A checkpoint ahead of the log would
        // make openraft discard the log at the next start, though other members may need it.
        self.log.sync().await?;
        let closed = self.applier.closed.clone().lock_owned().await;
        if *closed {
            return Err(io::Error::other("the member has stopped"));
        }
        let (applier, Summary { meta, snapshot: image }) = (self.applier.clone(), self.summary.clone());
        let save = move || {
            let _folder_in_use = closed;
            rows?.save(|manifest| {
                files::save::<CheckpointFile>(&applier.checkpoint_path, &(meta, image, manifest))
            })
        };
        offload(true, save).await.map_err(|fault| self.applier.stop(fault))?;
        *self.applier.saved.lock() = Some(self.summary.clone());
        Ok(self.summary.clone())
    }
}
