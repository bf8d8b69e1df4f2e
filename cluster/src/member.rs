//! One running member: what the rest of Kindred sees of the cluster.
//!
//! `Cluster::start`, `create` and `exists` are in `startup.rs`.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures::future::join_all;
use kindred_catalog::{
    CommitVersion, MemberId, PartitionId, ReadView, Result, SqlError, SqlState, Table, TableId,
};
use kindred_storage::Store;
use kindred_storage::files::FolderLock;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::transport::Channel;

use crate::commit_queue::CommitQueue;
use crate::counters::Counters;
use crate::liveness::Liveness;
use crate::log_store::LogStore;
use crate::machine::Applier;
use crate::record::Raft;
use crate::transport::{Peers, Request};
use crate::waiting::Coordinator;
use crate::{ClientId, ClusterState, Member, Snapshot, Transaction};

/// How long a member that is in touch with the others may take to catch up with them.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long requests under way get to finish at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

pub struct Cluster {
    pub(crate) me: Member,
    pub(crate) raft: Raft,
    pub(crate) log: LogStore,
    pub(crate) applier: Arc<Applier>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) coordinator: Coordinator,
    pub(crate) commits: CommitQueue,
    pub(crate) counters: Counters,
    /// Whether this run's start is in the log and applied here.
    pub(crate) ready: watch::Sender<bool>,
    pub(crate) is_stepping_aside: AtomicBool,
    pub(crate) removed: watch::Sender<bool>,
    pub(crate) memory_bytes_max: u64,
    pub(crate) rebuild_after: Duration,
    /// Lets the leader admit or promote one member at a time.
    pub(crate) admitting: tokio::sync::Mutex<()>,
    pub(crate) runtime: Handle,
    pub(crate) stopping: watch::Sender<bool>,
    pub(crate) tasks: Mutex<JoinSet<()>>,
    pub(crate) folder_lock: Mutex<Option<FolderLock>>,
}

#[derive(Clone, Debug)]
pub struct MemberStatus {
    pub member: Member,
    /// Whether it answers, and the log has it as up too.
    pub is_up: bool,
    pub is_leader: bool,
    pub is_voter: bool,
    /// For good, or only until it is started again.
    pub is_leaving: bool,
    /// The memory of its segments, if it answers.
    pub memory_bytes: Option<u64>,
    /// How many more bytes of copies it would take on.
    pub spare_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopySize {
    pub table: TableId,
    pub partition: PartitionId,
    pub member: MemberId,
    pub rows: u64,
    pub bytes: u64,
}

impl Cluster {
    pub fn member_id(&self) -> MemberId {
        self.me.id
    }

    /// Where other members reach this one.
    pub fn address(&self) -> &str {
        &self.me.address
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.applier.store
    }

    /// The latest state applied here, which may lag the cluster's.
    pub fn state(&self) -> Arc<ClusterState> {
        self.applier.versions.state()
    }

    /// A snapshot that includes every commit acknowledged so far, through any member.
    ///
    /// Fails with 58000 if no majority of the members can be reached.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let snapshot = self.applier.versions.pin_latest();
        // A lone member has applied all that it acknowledged, and applies a join before the joiner serves.
        if matches!(&snapshot.state.members[..], [lone] if lone.id == self.me.id) {
            return Ok(snapshot);
        }
        self.wait_applied(Box::pin(self.read_index()).await?).await?;
        Ok(self.applier.versions.pin_latest())
    }

    /// Waits until this member's store can serve `version`.
    pub async fn wait_applied(&self, version: CommitVersion) -> Result<()> {
        if self.applier.versions.latest() >= version {
            return Ok(());
        }
        Box::pin(self.while_majority(CATCH_UP_TIMEOUT, self.applier.versions.reached(version))).await
    }

    pub(crate) async fn wait_ready(&self) -> Result<()> {
        let mut ready = self.ready.subscribe();
        self.while_majority(CATCH_UP_TIMEOUT, async { drop(ready.wait_for(|ready| *ready).await) }).await
    }

    /// Resolves once `shutdown` has been called.
    pub(crate) fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut stopping = self.stopping.subscribe();
        async move { drop(stopping.wait_for(|stopping| *stopping).await) }
    }

    /// Starts a transaction. It costs nothing until it writes.
    pub fn begin(self: &Arc<Self>, client: ClientId) -> Transaction {
        Transaction::new(self.clone(), client)
    }

    /// A cached channel to a member, for the routes given to `start`. Its connections prove the
    /// cluster secret, and its calls fail within 3 s of the member falling silent.
    pub fn channel(&self, member: MemberId) -> Result<Channel> {
        self.peers.channel(member).ok_or_else(|| self.no_answer(member))
    }

    /// The error for something that cannot be done without `member`.
    pub fn unreachable(&self, member: MemberId) -> SqlError {
        let message = format!("could not reach member \"{}\"", self.state().name_of(member));
        SqlError::new(SqlState::SYSTEM_ERROR, message).hint("Start that member again, then retry.")
    }

    /// The error for something that another member may soon be able to do in its place.
    pub(crate) fn no_answer(&self, member: MemberId) -> SqlError {
        SqlError::conflict(format!("Member \"{}\" did not answer.", self.state().name_of(member)))
    }

    /// Asks every member how it is, which also brings `is_up` up to date. It takes at most 2 s.
    pub async fn members(&self) -> Vec<MemberStatus> {
        let status_of = async |member: &Member| {
            let memory_bytes = self.probe(member.id).await;
            let (state, report) = (self.state(), self.report_of(member.id));
            MemberStatus {
                member: member.clone(),
                is_up: memory_bytes.is_some() && state.is_up(member.id),
                is_leader: self.leader() == Some(member.id),
                is_voter: self.raft.voter_ids().any(|voter| voter == member.id.0),
                is_leaving: state.is_leaving(member.id)
                    || report.as_ref().is_some_and(|report| report.is_stopping),
                memory_bytes,
                spare_bytes: report.map_or(0, |report| report.spare_bytes),
            }
        };
        join_all(self.state().members.iter().map(status_of)).await
    }

    /// The size of every copy of `tables` at `view`, empty ones too. Copies on members that cannot
    /// be reached are left out.
    pub async fn copy_sizes(
        &self,
        state: &ClusterState,
        tables: &[Arc<Table>],
        view: ReadView,
    ) -> Result<Vec<CopySize>> {
        let sizes_on = async |member: &Member| {
            let copies = tables.iter().map(|table| (table.id, state.held_by(table, member.id))).collect();
            match self.ask(member.id, Request::Sizes { view, copies }).await {
                Err(_) if self.probe(member.id).await.is_none() => Ok(Vec::new()),
                reply => reply?.sizes(),
            }
        };
        let sizes = join_all(state.members.iter().map(sizes_on)).await;
        Ok(sizes.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Resolves if damage or a failing disk stops this member. The process should then exit.
    pub async fn failed(&self) -> SqlError {
        let raft = self.raft.wait(None);
        let stopped = raft.metrics(|metrics| metrics.running_state.is_err(), "a fault");
        let mut fault = self.applier.fault.subscribe();
        tokio::select! {
            _ = fault.wait_for(Option::is_some) => {}
            _ = stopped => {}
        }
        if *self.stopping.borrow() {
            std::future::pending::<()>().await;
        }
        let fault = self.applier.fault.borrow().clone();
        fault.unwrap_or_else(|| {
            let why = self.metrics(|metrics| metrics.running_state.as_ref().err().map(ToString::to_string));
            SqlError::new(SqlState::IO_ERROR, format!("the log stopped: {}", why.unwrap_or_default()))
        })
    }

    /// Stops serving and lets go of the data folder. Everything acknowledged is on disk already.
    pub async fn shutdown(&self) {
        self.stopping.send_replace(true);
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!("could not stop the log cleanly: {error}");
        }
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        let _ =
            tokio::time::timeout(SHUTDOWN_GRACE, async { while tasks.join_next().await.is_some() {} }).await;
        tasks.shutdown().await;
        self.applier.close().await;
        self.log.close();
        self.folder_lock.lock().take();
    }
}
