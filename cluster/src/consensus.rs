//! This member's dealings with openraft: its settings, its network, and requests to the leader.

use std::sync::Arc;
use std::time::Duration;

use kindred_catalog::{CommitVersion, MemberId, Result, SqlError, SqlState};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{LinearizerOption, RaftMetrics, RaftNetworkFactory, RaftNetworkV2, SnapshotPolicy};
use tokio::time::{Instant, sleep};

use crate::record::{Command, Node, Record, Types};
use crate::roster::Change;
use crate::state::{Image, name_taken};
use crate::transport::{self, Peers, Reply, Request, SILENCE_MAX, Source};
use crate::{Cluster, Member};

/// A leader answers reads alone for this long after a majority last answered it. Followers refuse
/// to replace it for twice as long, which leaves room for clocks that run at different rates.
const READ_LEASE: Duration = Duration::from_millis(500);
const ELECTION_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than any election takes.
const ONE_WAY_SILENCE: Duration = Duration::from_secs(6);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAJORITY_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A follower waits out the leader's lease, which is the longest election timeout, and then an
/// election timeout. So a dead leader is replaced in about 2 s, and a busy one is left in peace.
pub(crate) fn raft_config() -> Result<Arc<openraft::Config>> {
    let config = openraft::Config {
        cluster_name: "kindred".to_owned(),
        heartbeat_interval: 200,
        election_timeout_min: 600,
        election_timeout_max: 1000,
        install_snapshot_timeout: 10_000,
        enable_pre_vote: Some(true),
        enable_local_lease_read: Some(true),
        // Checkpoints and purges are driven from `maintenance.rs`.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX / 2,
        ..openraft::Config::default()
    };
    config.validate().map(Arc::new).map_err(SqlError::internal)
}

impl Cluster {
    /// The leader, as far as this member knows.
    pub fn leader(&self) -> Option<MemberId> {
        self.metrics(|metrics| metrics.current_leader.map(MemberId))
    }

    pub(crate) fn metrics<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    /// Everyone who receives the log, including those who have not finished joining.
    pub(crate) fn nodes(&self) -> Vec<(MemberId, Node)> {
        let stored = self.metrics(|metrics| metrics.membership_config.clone());
        stored.membership().nodes().map(|(&id, node)| (MemberId(id), node.clone())).collect()
    }

    /// Runs `work` until it ends, `limit` passes, this member stops, or a majority is out of reach.
    pub(crate) async fn while_majority<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T> {
        let give_up = async {
            let started = Instant::now();
            loop {
                sleep(MAJORITY_CHECK_INTERVAL).await;
                let voters: Vec<_> = self.raft.voter_ids().map(MemberId).collect();
                let is_lost = |&&voter: &&MemberId| {
                    self.liveness.lost_for(voter).is_some()
                        || self.liveness.unanswered_for(voter) > Some(SILENCE_MAX)
                };
                let lost = voters.iter().filter(is_lost).count();
                if *self.stopping.borrow() {
                    return SqlError::new(SqlState::ADMIN_SHUTDOWN, "the member is stopping");
                } else if lost > 0 && 2 * lost >= voters.len() {
                    return SqlError::new(
                        SqlState::SYSTEM_ERROR,
                        "could not reach a majority of the members",
                    )
                    .detail(format!("{lost} of the {} that vote do not answer.", voters.len()));
                } else if started.elapsed() > limit
                    || started.elapsed() > ONE_WAY_SILENCE && self.is_cut_from_leader()
                {
                    return SqlError::new(
                        SqlState::SYSTEM_ERROR,
                        "could not get an answer from the leader in time",
                    );
                }
            }
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            error = give_up => Err(error),
        }
    }

    /// Whether the leader cannot reach this member, though this member may reach it.
    fn is_cut_from_leader(&self) -> bool {
        let contact = self.metrics(|metrics| metrics.last_leader_contact);
        contact.is_some_and(|at| openraft::Instant::elapsed(&*at) > ONE_WAY_SILENCE)
            && self.leader().is_some_and(|leader| self.liveness.unanswered_for(leader).is_none())
    }

    /// A version at or after every commit acknowledged before this call.
    pub(crate) async fn read_index(&self) -> Result<CommitVersion> {
        self.while_majority(ELECTION_TIMEOUT, self.insist(|| Request::ReadIndex)).await?.version()
    }

    /// Sends a record to the leader. After an error it may be in the log, or get there later.
    pub(crate) async fn propose_once(&self, record: Record) -> Result<Reply> {
        self.ask_leader(Request::Propose(record)).await
    }

    /// Logs a record that may safely be logged twice, however long that takes.
    pub(crate) async fn propose_until_applied(&self, record: Record) {
        if let Reply::Version(version) = self.insist(|| Request::Propose(record.clone())).await {
            self.applier.versions.reached(version).await;
        }
    }

    pub(crate) async fn log_change(&self, change: Change) -> Result<()> {
        self.propose_until_applied(Record::encode(&Command::Change(change))?).await;
        Ok(())
    }

    /// Repeats a request until a leader grants it.
    pub(crate) async fn insist(&self, request: impl Fn() -> Request) -> Reply {
        loop {
            match self.ask_leader(request()).await {
                Ok(reply) => return reply,
                Err(error) => tracing::debug!("the leader did not grant a request: {error}"),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Gives up as soon as there is another leader, since a frozen one would not say so.
    async fn ask_leader(&self, request: Request) -> Result<Reply> {
        let leader = self.await_leader().await;
        let replaced = async {
            while self.leader().is_none_or(|now| now == leader) {
                sleep(2 * RETRY_PAUSE).await;
            }
        };
        tokio::select! {
            biased;
            reply = self.ask(leader, request) => reply,
            () = replaced, if leader != self.me.id => Err(self.no_answer(leader)),
        }
    }

    async fn await_leader(&self) -> MemberId {
        loop {
            match self.leader() {
                Some(leader) => return leader,
                None => sleep(RETRY_PAUSE / 10).await,
            }
        }
    }

    pub(crate) async fn append_as_leader(&self, record: Record) -> Result<CommitVersion> {
        let written = self.raft.client_write(record).await.map_err(SqlError::internal)?;
        Ok(CommitVersion(written.log_id.index))
    }

    pub(crate) async fn read_index_as_leader(&self) -> Result<CommitVersion> {
        let linearizer =
            self.raft.get_local_read_linearizer(LinearizerOption::new(Some(READ_LEASE), true)).await;
        Ok(CommitVersion(linearizer.map_err(SqlError::internal)?.read_log_id().index()))
    }

    /// Starts sending the log to a newcomer. An error is final; `NotAdmitted` invites another try.
    pub(crate) async fn admit(&self, Member { id, name, address, .. }: Member) -> Result<Reply> {
        let _one_at_a_time = self.admitting.lock().await;
        match self.leader() {
            Some(leader) if leader == self.me.id && *self.ready.borrow() => {}
            leader => {
                let other = leader.filter(|&leader| leader != self.me.id);
                return Ok(Reply::NotAdmitted(other.and_then(|leader| self.peers.address(leader))));
            }
        }
        let state = self.state();
        for (other, node) in self.nodes() {
            let known =
                state.member(other).map_or((&node.name, &node.address), |now| (&now.name, &now.address));
            // At the same address it is that member with an empty folder, as the ping below shows.
            if other != id && !state.is_removed(other) && *known.0 == name && *known.1 != address {
                return Err(name_taken(&name));
            }
        }
        let ping = Request::Ping { report: self.report(), measure_memory: false };
        if transport::call(self.peers.dial(&address, Some(id)), ping).await.is_err() {
            let message = format!("the cluster could not reach this member at \"{address}\"");
            return Err(SqlError::new(SqlState::SYSTEM_ERROR, message)
                .hint("Give --advertise an address by which the other members can reach this one."));
        }
        Ok(match self.raft.add_learner(id.0, Node { name, address }, false).await {
            Ok(_) => Reply::Done,
            Err(_) => Reply::NotAdmitted(None),
        })
    }
}

pub(crate) struct Network(pub(crate) Arc<Peers>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, node: &Node) -> Link {
        self.0.learn(MemberId(target), &node.address, Source::Admission);
        Link { peers: self.0.clone(), target: MemberId(target) }
    }
}

/// Calls have no deadline of their own: keepalive ends those to a silent member, and a slow disk
/// is better waited for.
pub(crate) struct Link {
    peers: Arc<Peers>,
    target: MemberId,
}

impl Link {
    async fn call<T>(&self, request: Request, open: fn(Reply) -> Result<T>) -> Result<T, Unreachable<Types>> {
        let no_answer = || Err(SqlError::new(SqlState::CONNECTION_FAILURE, "the member did not answer"));
        let reply = self.peers.call(self.target, request).await.unwrap_or_else(no_answer);
        reply.and_then(open).map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Image;

    async fn append_entries(
        &mut self,
        append: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.call(Request::Append(append), Reply::appended).await?.map_err(Into::into))
    }

    async fn vote(
        &mut self,
        vote: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Request::Vote(vote), Reply::voted).await?)
    }

    async fn pre_vote(
        &mut self,
        vote: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Request::PreVote(vote), Reply::voted).await?)
    }

    async fn transfer_leader(
        &mut self,
        transfer: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Request::Transfer(transfer), Reply::transferred).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Self::SnapshotData>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let request = Request::InstallState(vote, snapshot.meta, snapshot.snapshot);
        tokio::select! {
            installed = self.call(request, Reply::installed) => Ok(installed?),
            closed = cancelled => Err(closed.into()),
        }
    }
}
