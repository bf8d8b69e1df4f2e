//! What the sessions of different members tell each other.
//!
//! Notifications ride in their transaction's commit record. So they are sent only if it commits, and
//! every member hears them in the order of the log.

use std::collections::HashSet;
use std::sync::Arc;

use futures::future::join_all;
use kindred_catalog::{Notification, ObjectId, Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};

use crate::changes::Shared;
use crate::transport::{Reply, Request};
use crate::{Cluster, Member, Statement};

/// For each transaction.
const NOTIFIED_BYTES_MAX: usize = 16 << 20;

/// One member's sessions. No method may wait, since the log is applied on the same thread.
pub trait Sessions: Send + Sync {
    /// The sessions that the request is about.
    fn answer(&self, request: &SessionRequest) -> Vec<Activity>;

    fn hear(&self, notifications: &[Notification]);

    /// The member has jumped over a part of the log, and over any notifications in it.
    fn miss(&self);
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SessionRequest {
    List,
    Find {
        process_id: i32,
    },
    /// Cancels a statement. A client's own request must quote the secret.
    Cancel {
        process_id: i32,
        secret: Option<i32>,
    },
    End {
        process_id: i32,
    },
}

/// What a session is doing. Times are in microseconds since 1970.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub process_id: i32,
    /// The role that signed in.
    pub role: ObjectId,
    pub database: ObjectId,
    pub application: String,
    pub client: Option<std::net::SocketAddr>,
    pub state: SessionStatus,
    pub query: Arc<str>,
    pub connected_at: i64,
    pub transaction_began_at: Option<i64>,
    pub query_began_at: Option<i64>,
    pub state_changed_at: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionStatus {
    #[default]
    Idle,
    Active,
    IdleInTransaction,
    IdleInFailedTransaction,
}

/// A transaction's notifications, without repeats.
#[derive(Default)]
pub(crate) struct Notified {
    /// Each with the number of its statement.
    list: Vec<(u32, Arc<Notification>)>,
    seen: HashSet<Arc<Notification>>,
    bytes: usize,
}

impl Notified {
    fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(crate) fn take_back(&mut self, kept: u32) {
        while let Some((_, last)) = self.list.pop_if(|(statement, _)| *statement > kept) {
            self.bytes -= last.bytes();
            self.seen.remove(&last);
        }
    }

    pub(crate) fn take(&mut self) -> Vec<Notification> {
        let Self { list, .. } = std::mem::take(self);
        list.into_iter().map(|(_, notification)| Arc::unwrap_or_clone(notification)).collect()
    }
}

impl Shared {
    pub(crate) fn needs_record(&self) -> bool {
        let changes = self.changes.lock();
        changes.has_changes() || !changes.notified.is_empty()
    }
}

impl Statement {
    /// Sends it when the transaction commits.
    pub fn notify(&self, notification: Notification) -> Result<()> {
        let changes = &mut *self.transaction.changes.lock();
        let (notified, notification) = (&mut changes.notified, Arc::new(notification));
        if notified.bytes + notification.bytes() > NOTIFIED_BYTES_MAX {
            let message = format!("a transaction cannot notify more than {} MiB", NOTIFIED_BYTES_MAX >> 20);
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        if notified.seen.insert(notification.clone()) {
            notified.bytes += notification.bytes();
            notified.list.push((changes.statement, notification));
        }
        Ok(())
    }
}

impl Cluster {
    /// Only the first call counts.
    pub fn attach_sessions(&self, sessions: Arc<dyn Sessions>) {
        self.applier.sessions.get_or_init(|| sessions);
    }

    /// Puts the request to every member that can be reached.
    pub async fn ask_sessions(&self, request: SessionRequest) -> Vec<Activity> {
        let ask = async |member: &Member| match self.ask(member.id, Request::Sessions(request.clone())).await
        {
            Ok(Reply::Sessions(found)) => found,
            _ => Vec::new(),
        };
        join_all(self.state().members.iter().map(ask)).await.concat()
    }

    pub(crate) fn answer_for_sessions(&self, request: &SessionRequest) -> Reply {
        Reply::Sessions(
            self.applier.sessions.get().map(|sessions| sessions.answer(request)).unwrap_or_default(),
        )
    }
}
