//! Applying the log to this member's state and store.
//!
//! Invariant: `ClusterState` alone decides each record's outcome. If this member cannot carry an
//! outcome out, it stops; it never reaches another.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::{Stream, TryStreamExt};
use kindred_catalog::{CommitVersion, MemberId, Result, SqlError, TransactionId};
use kindred_storage::{Manifest, Store};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, StoredMembershipOf};
use openraft::{EntryPayload, StoredMembership};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::absence::SetAside;
use crate::changes::Shared;
use crate::checkpoints::{Checkpointer, Checkpoints, Summary, version_of};
use crate::commit::Fate;
use crate::holdings::{Holdings, Role, new_roles};
use crate::log_store::{LogStore, entry_bytes};
use crate::record::{Command, Commit, EVERY_ATTEMPT, Record, Types};
use crate::roster::Change;
use crate::snapshot::Versions;
use crate::state::{Image, Tallies};
use crate::transport::{Peers, Source};
use crate::{ClusterState, offload};

/// Larger records are applied off the async threads.
const LIGHT_RECORD_BYTES_MAX: usize = 16 << 10;

/// A transaction of this member's that is in doubt, and who wants its outcome.
type Awaited = (Arc<Shared>, oneshot::Sender<Result<()>>);

/// The part of the state machine that the rest of the member reads.
pub(crate) struct Applier {
    pub(crate) me: MemberId,
    pub(crate) peers: Arc<Peers>,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) set_aside: SetAside,
    pub(crate) store: Arc<Store>,
    pub(crate) versions: Arc<Versions>,
    /// Why the member stopped, if it has.
    pub(crate) fault: watch::Sender<Option<SqlError>>,
    pub(crate) tallies: Mutex<Tallies>,
    awaited: Mutex<BTreeMap<TransactionId, Awaited>>,
    pub(crate) sessions: std::sync::OnceLock<Arc<dyn crate::Sessions>>,
}

impl Applier {
    /// Loads the last checkpoint, if there is one. It blocks.
    pub(crate) fn open(me: MemberId, peers: Arc<Peers>, store: Store, data: &Path) -> Result<Self> {
        let applier = Self {
            me,
            peers,
            checkpoints: Checkpoints::new(data),
            set_aside: SetAside::open(data)?,
            store: Arc::new(store),
            versions: Arc::default(),
            fault: watch::Sender::default(),
            tallies: Mutex::default(),
            awaited: Mutex::default(),
            sessions: Default::default(),
        };
        if let Some((meta, image, manifest)) = applier.checkpoints.load()? {
            applier.restore(version_of(&meta), image, Some(manifest))?;
        }
        Ok(applier)
    }

    /// Whether the log has been told not to wait for this member.
    pub(crate) fn is_absent(&self) -> bool {
        self.versions.applied.borrow().1.is_absent(self.me)
    }

    pub(crate) fn awaited(&self) -> Vec<TransactionId> {
        self.awaited.lock().keys().copied().collect()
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
        self.checkpoints.close().await;
        let awaited = std::mem::take(&mut *self.awaited.lock());
        drop(awaited);
    }

    /// Notes why the member must stop, and gives openraft an error that stops it.
    pub(crate) fn stop(&self, fault: SqlError) -> io::Error {
        self.fault.send_modify(|first| *first = first.take().or_else(|| Some(fault.clone())));
        io::Error::other(fault)
    }

    /// Jumps to `version`. Without a manifest, no copy that this member still holds has changed meanwhile.
    pub(crate) fn restore(
        &self,
        version: CommitVersion,
        Image { state, tallies }: Image,
        manifest: Option<Manifest>,
    ) -> Result<()> {
        for table in self.versions.state().catalog.tables().filter(|table| !state.has_table(table.id)) {
            self.store.drop_table(table.id, version)?;
        }
        for table in state.catalog.tables() {
            self.store.create_table(table, state.partitions(table).len());
        }
        for (table, partition, role) in new_roles(&self.versions.state().holdings, &state.holdings, self.me) {
            match role {
                None => self.store.retire(table, partition, version)?,
                // A manifest knows which incoming copies had been filled.
                Some(Role::Incoming(_)) if manifest.is_none() => {
                    self.store.fall_behind(table, partition, version)?
                }
                Some(_) => self.store.reopen(table, partition)?,
            }
        }
        self.store.restore(manifest.unwrap_or_default(), version)?;
        *self.tallies.lock() = tallies;
        self.sessions.get().inspect(|sessions| sessions.miss());
        self.learn_addresses(&state);
        self.publish(version, state);
        Ok(())
    }

    /// Makes the store follow a change of holdings.
    fn take_roles(&self, before: &Arc<Holdings>, state: &ClusterState, version: CommitVersion) -> Result<()> {
        if Arc::ptr_eq(before, &state.holdings) {
            return Ok(());
        }
        new_roles(before, &state.holdings, self.me).into_iter().try_for_each(|(table, partition, role)| {
            match role {
                None => self.store.retire(table, partition, version),
                Some(Role::Incoming(_)) => self.store.fall_behind(table, partition, version),
                Some(_) if !self.store.is_whole(table, partition) => Err(SqlError::internal(format_args!(
                    "the log counts on a copy of partition {partition} that this member does not have"
                ))),
                Some(Role::Primary) => self.store.reopen(table, partition),
                Some(Role::Backup) => Ok(()),
            }
        })
    }

    fn learn_addresses(&self, state: &ClusterState) {
        for member in &state.members {
            self.peers.learn(member.id, &member.address, Source::Incarnation(member.incarnation));
        }
    }

    pub(crate) async fn apply_record(self: &Arc<Self>, record: Record, version: CommitVersion) -> Result<()> {
        let is_large = record.bytes() > LIGHT_RECORD_BYTES_MAX;
        let command = offload(is_large, move || record.decode()).await?;
        let is_slow = match &command {
            Command::Commits(commits) => commits.iter().any(|commit| !commit.staged.on.is_empty()),
            command => matches!(command, Command::Change(_)),
        };
        let applier = self.clone();
        offload(is_large || is_slow, move || applier.apply(command, version)).await
    }

    fn apply(&self, command: Command, version: CommitVersion) -> Result<()> {
        let mut state = self.versions.state();
        let mut notified = Vec::new();
        let mut decided = Vec::new();
        match command {
            Command::Found { founder, partition_count, verifier } => {
                Arc::make_mut(&mut state).found(founder, partition_count, verifier);
            }
            Command::Change(change) => {
                let (before, is_start) = (state.holdings.clone(), matches!(change, Change::Start(_)));
                Arc::make_mut(&mut state).change(change, version);
                self.take_roles(&before, &state, version)?;
                if is_start {
                    self.learn_addresses(&state);
                }
            }
            Command::Reserve { counter, expected, next } => {
                self.tallies.lock().reserve(counter, expected, next)
            }
            Command::Void { transactions, attempt } => {
                for transaction in transactions {
                    Arc::make_mut(&mut state).void(transaction, attempt);
                    if attempt == EVERY_ATTEMPT {
                        decided.push((
                            transaction,
                            Err(SqlError::conflict("The members lost touch during the commit.")),
                        ));
                    }
                }
            }
            Command::Commits(commits) => {
                for commit in commits.iter() {
                    if state.is_superseded(commit) {
                        continue;
                    }
                    let before = state.holdings.clone();
                    let outcome = state.commit(commit, version, &mut self.tallies.lock());
                    if outcome.is_ok() {
                        self.carry_out(commit, &before, &state, version)?;
                        notified.extend_from_slice(&commit.notifications);
                    }
                    decided.push((commit.transaction, outcome));
                }
            }
        }
        // Whoever gets a lock that is freed below must find this version applied.
        self.publish(version, state);
        // So must a listener that queries at once.
        self.sessions.get().inspect(|sessions| sessions.hear(&notified));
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

    fn carry_out(
        &self,
        commit: &Commit,
        before: &Arc<Holdings>,
        state: &ClusterState,
        version: CommitVersion,
    ) -> Result<()> {
        for table in commit.created() {
            self.store.create_table(table, state.partitions(table).len());
        }
        // This comes first, so that a copy which got only some of the rows takes none.
        self.take_roles(before, state, version)?;
        for written in &commit.rows {
            self.store.commit_rows(written.table, &written.rows, written.is_deleted, version)?;
        }
        if commit.staged.on.contains(&self.me) {
            self.store.commit_staged(commit.transaction, version)?;
        }
        commit.dropped().try_for_each(|table| self.store.drop_table(table.id, version))
    }

    pub(crate) fn publish(&self, version: CommitVersion, state: Arc<ClusterState>) {
        self.store.set_applied(version);
        self.versions.applied.send_replace((version, state));
    }
}

pub(crate) struct Machine {
    applier: Arc<Applier>,
    log: LogStore,
    /// The last entry applied, and the membership at that entry.
    position: SnapshotMetaOf<Types>,
}

impl Machine {
    pub(crate) fn new(applier: Arc<Applier>, log: LogStore) -> Self {
        let position = applier.checkpoints.saved().map(|saved| saved.meta).unwrap_or_default();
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
            applier.checkpoints.unsaved_log_bytes.fetch_add(entry_bytes(&entry), SeqCst);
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
        Checkpointer::begin(self.applier.clone(), self.log.clone(), self.position.clone()).await
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, image: Image) -> io::Result<()> {
        self.applier.jump_to(meta, image).await.map_err(|fault| self.applier.stop(fault))?;
        self.position = meta.clone();
        let checkpointer = self.get_snapshot_builder().await;
        checkpointer.save().await.map_err(|fault| self.applier.stop(fault))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Summary>> {
        Ok(self.applier.checkpoints.saved())
    }
}
