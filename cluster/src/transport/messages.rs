//! What members ask of each other, and who answers each request.

use std::sync::Arc;

use futures::future::BoxFuture;
use kindred_catalog::{
    CommitVersion, MemberId, PartitionId, ReadView, Result, SqlError, TableId, TransactionId,
};
use kindred_storage::LockOutcome;
use openraft::raft::{AppendEntriesRequest, SnapshotResponse, StreamAppendResult, VoteRequest, VoteResponse};
use openraft::type_config::alias::{SnapshotMetaOf, VoteOf};
use serde::{Deserialize, Serialize};

use crate::holder::Write;
use crate::liveness::Report;
use crate::record::{Record, Types};
use crate::{Cluster, ClusterState, CopySize, Member, offload};

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    InstallState(VoteOf<Types>, SnapshotMetaOf<Types>, Arc<ClusterState>),
    Ping { report: Report, measure_memory: bool },

    // To the leader.
    Propose(Record),
    ReadIndex,
    Admit(Member),
    Promote(MemberId),

    // To a holder.
    Write(Write),
    Stage { transaction: TransactionId, table: TableId, incarnation: u64 },
    Release(TransactionId),
    Sizes { view: ReadView, copies: Vec<(TableId, Vec<PartitionId>)> },

    // To a coordinator.
    Awaited(TransactionId),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Appended(StreamAppendResult<Types>),
    Voted(VoteResponse<Types>),
    Installed(SnapshotResponse<Types>),
    Pong((Report, u64)),
    Version(CommitVersion),
    /// Ask again: at this address, if the leader is known.
    NotAdmitted(Option<String>),
    Lock(LockOutcome),
    Sizes(Vec<CopySize>),
    Awaited(Option<TransactionId>),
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
    installed: Installed(SnapshotResponse<Types>),
    pong: Pong((Report, u64)),
    version: Version(CommitVersion),
    lock: Lock(LockOutcome),
    sizes: Sizes(Vec<CopySize>),
    awaited: Awaited(Option<TransactionId>),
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
            reply.unwrap_or_else(|| Err(self.unreachable(member)))
        })
    }

    pub(crate) async fn answer(&self, request: Request) -> Result<Reply> {
        let raft = &self.raft;
        Ok(match request {
            Request::Append(append) => {
                let appended = raft.append_entries(append).await.map_err(SqlError::internal)?;
                Reply::Appended(appended.map_err(Into::into))
            }
            Request::Vote(vote) => Reply::Voted(raft.vote(vote).await.map_err(SqlError::internal)?),
            Request::PreVote(vote) => Reply::Voted(raft.pre_vote(vote).await.map_err(SqlError::internal)?),
            Request::InstallState(vote, meta, snapshot) => {
                let installed = raft.install_full_snapshot(vote, openraft::Snapshot { meta, snapshot }).await;
                Reply::Installed(installed.map_err(SqlError::internal)?)
            }
            Request::Ping { report, measure_memory } => {
                self.hear(report);
                Reply::Pong((
                    self.report(),
                    if measure_memory { self.store().memory_bytes() as u64 } else { 0 },
                ))
            }
            Request::Propose(record) => Reply::Version(self.append_as_leader(record).await?),
            Request::ReadIndex => Reply::Version(self.read_index_as_leader().await?),
            Request::Admit(member) => self.admit(member).await?,
            Request::Promote(member) => self.promote(member).await.map(|()| Reply::Done)?,
            Request::Write(write) => self.write(write).await?,
            Request::Stage { transaction, table, incarnation } => {
                self.check_incarnation(incarnation)?;
                let store = self.store().clone();
                offload(true, move || store.stage(transaction, table).map(|()| Reply::Done)).await?
            }
            Request::Release(transaction) => self.release(transaction).await.map(|()| Reply::Done)?,
            Request::Sizes { view, copies } => Reply::Sizes(self.sizes(view, copies).await?),
            Request::Awaited(transaction) => {
                let is_current = transaction.incarnation == self.me.incarnation;
                Reply::Awaited(self.coordinator.awaited(transaction.sequence).filter(|_| is_current))
            }
        })
    }
}
