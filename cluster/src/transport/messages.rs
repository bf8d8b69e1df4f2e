//! What members ask of each other, and who answers each request.

use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use kindred_catalog::{
    CommitVersion, MemberId, PartitionId, ReadView, Result, SqlError, TableId, TransactionId,
};
use kindred_storage::{LoadOutcome, LockName, Page, Progress, Row};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{EntryOf, SnapshotMetaOf, VoteOf};
use serde::{Deserialize, Serialize};

use crate::counters::{Counter, Turn};
use crate::holder::Write;
use crate::holdings::CopyAt;
use crate::leaving::was_removed;
use crate::liveness::Report;
use crate::record::{Record, Types};
use crate::state::Image;
use crate::waiting::Edge;
use crate::{Cluster, CopySize, Member, offload};

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Transfer(TransferLeaderRequest<Types>),
    InstallState(VoteOf<Types>, SnapshotMetaOf<Types>, Image),
    Ping {
        report: Report,
        measure_memory: bool,
    },

    // To the leader.
    Propose(Record),
    ReadIndex,
    Admit(Member),
    ChooseVoters,
    Turn(Counter, Turn),

    // To a holder.
    Write(Write),
    Get {
        view: ReadView,
        table: TableId,
        keys: Vec<Row>,
    },
    LockName {
        transaction: TransactionId,
        statement: u32,
        incarnation: u64,
        version: CommitVersion,
        name: LockName,
        is_exclusive: bool,
        patience: Duration,
    },
    RollBack {
        transaction: TransactionId,
        kept: u32,
        last: u32,
        keeps_locks: bool,
    },
    Stage {
        transaction: TransactionId,
        tables: Vec<TableId>,
        incarnation: u64,
    },
    Release(TransactionId),
    Sizes {
        view: ReadView,
        copies: Vec<(TableId, Vec<PartitionId>)>,
    },
    Weigh,

    // From a member that is catching up.
    Page {
        copy: CopyAt,
        start: Option<Bytes>,
        bytes_max: u64,
    },
    SetAside {
        member: MemberId,
        after: CommitVersion,
    },

    // To a coordinator.
    WaitOf(TransactionId),
    Sessions(crate::SessionRequest),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Appended(StreamAppendResult<Types>),
    Voted(VoteResponse<Types>),
    Transferred(TransferLeaderResponse<Types>),
    Weights(Vec<u64>),
    Installed(SnapshotResponse<Types>),
    Pong((Report, u64)),
    Version(CommitVersion),
    /// Ask again: at this address, if the leader is known.
    NotAdmitted(Option<String>),
    Value(i128),
    Progress(Progress),
    Open(bool),
    Load(LoadOutcome),
    Rows(Vec<Option<Bytes>>),
    Blocker(Option<TransactionId>),
    Sizes(Vec<CopySize>),
    Wait(Option<Edge>),
    Sessions(Vec<crate::Activity>),
    Page(Page),
    Entries(Vec<EntryOf<Types>>),
}

macro_rules! accessors {
    ($($name:ident: $variant:ident($inner:ty),)*) => {
        impl Reply {
            $(pub(crate) fn $name(self) -> Result<$inner> {
                match self {
                    Self::$variant(inner) => Ok(inner),
                    _ => Err(SqlError::internal("a member's reply does not fit the request")),
                }
            })*
        }
    };
}

accessors! {
    appended: Appended(StreamAppendResult<Types>),
    voted: Voted(VoteResponse<Types>),
    transferred: Transferred(TransferLeaderResponse<Types>),
    weights: Weights(Vec<u64>),
    installed: Installed(SnapshotResponse<Types>),
    pong: Pong((Report, u64)),
    version: Version(CommitVersion),
    value: Value(i128),
    progress: Progress(Progress),
    openness: Open(bool),
    load: Load(LoadOutcome),
    rows: Rows(Vec<Option<Bytes>>),
    blocker: Blocker(Option<TransactionId>),
    sizes: Sizes(Vec<CopySize>),
    wait: Wait(Option<Edge>),
    page: Page(Page),
    entries: Entries(Vec<EntryOf<Types>>),
}

impl Cluster {
    /// Has any member, this one included, answer a request. Gives up once that member is unreachable.
    /// The future is boxed, or every caller's would contain every handler's.
    pub(crate) fn ask(&self, member: MemberId, request: Request) -> BoxFuture<'_, Result<Reply>> {
        if member == self.me.id {
            return Box::pin(self.answer(request));
        }
        Box::pin(async move {
            let reply = tokio::select! {
                biased;
                reply = self.peers.call(member, request) => reply,
                () = self.liveness.lost(member) => None,
            };
            reply.unwrap_or_else(|| Err(self.no_answer(member)))
        })
    }

    /// The log's futures are large, and are boxed so that a read by key does not pay for their room.
    pub(crate) async fn answer(&self, request: Request) -> Result<Reply> {
        let raft = &self.raft;
        Ok(match request {
            Request::Append(append) => {
                let appended = Box::pin(raft.append_entries(append)).await.map_err(SqlError::internal)?;
                Reply::Appended(appended.map_err(Into::into))
            }
            Request::Vote(vote) => Reply::Voted(Box::pin(raft.vote(vote)).await.map_err(SqlError::internal)?),
            Request::PreVote(vote) => {
                Reply::Voted(Box::pin(raft.pre_vote(vote)).await.map_err(SqlError::internal)?)
            }
            Request::Transfer(transfer) => Reply::Transferred(
                Box::pin(raft.handle_transfer_leader(transfer)).await.map_err(SqlError::internal)?,
            ),
            Request::InstallState(vote, meta, snapshot) => {
                let installed =
                    Box::pin(raft.install_full_snapshot(vote, openraft::Snapshot { meta, snapshot })).await;
                Reply::Installed(installed.map_err(SqlError::internal)?)
            }
            Request::Ping { report, .. } if self.state().is_removed(report.member.id) => {
                return Err(was_removed());
            }
            Request::Ping { report, measure_memory } => {
                self.hear(report);
                Reply::Pong((
                    self.report(),
                    if measure_memory { self.store().memory_bytes() as u64 } else { 0 },
                ))
            }
            Request::Propose(record) => Reply::Version(Box::pin(self.append_as_leader(record)).await?),
            Request::ReadIndex => Reply::Version(Box::pin(self.read_index_as_leader()).await?),
            Request::Admit(member) => Box::pin(self.admit(member)).await?,
            Request::ChooseVoters => Box::pin(self.choose_voters()).await.map(|()| Reply::Done)?,
            Request::Write(write) => self.write(write).await?,
            Request::Turn(counter, turn) => Reply::Value(Box::pin(self.turn_as_leader(counter, turn)).await?),
            Request::Get { view, table, keys } => Reply::Rows(self.get(view, table, keys).await?),
            Request::LockName {
                transaction,
                statement,
                incarnation,
                version,
                name,
                is_exclusive,
                patience,
            } => {
                self.admit_claim(incarnation, version).await?;
                Reply::Blocker(self.lock_name(transaction, statement, (name, is_exclusive), patience).await?)
            }
            Request::RollBack { transaction, kept, last, keeps_locks } => {
                let store = self.store().clone();
                let is_heavy = store.is_large(transaction);
                offload(is_heavy, move || {
                    store.roll_back(transaction, kept, last, keeps_locks).map(|()| Reply::Done)
                })
                .await?
            }
            Request::Stage { transaction, tables, incarnation } => {
                self.check_incarnation(incarnation)?;
                let store = self.store().clone();
                offload(true, move || store.stage(transaction, &tables).map(|()| Reply::Done)).await?
            }
            Request::Release(transaction) => self.release(transaction).await.map(|()| Reply::Done)?,
            Request::Sizes { view, copies } => Reply::Sizes(self.sizes(view, copies).await?),
            Request::Weigh => Reply::Weights(self.primary_bytes()),
            Request::Page { copy, start, bytes_max } => {
                Reply::Page(Box::pin(self.page(copy, start, bytes_max)).await?)
            }
            Request::SetAside { member, after } => {
                Reply::Entries(Box::pin(self.entries_for(member, after)).await?)
            }
            Request::Sessions(request) => self.answer_for_sessions(&request),
            Request::WaitOf(transaction) => {
                let is_current = transaction.incarnation == self.me.incarnation;
                Reply::Wait(self.coordinator.wait_of(transaction.sequence).filter(|_| is_current))
            }
        })
    }
}
