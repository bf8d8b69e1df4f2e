//! The sessions of this member, as other sessions and other members see and stop them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use kindred_catalog::access::{Rights, permission_denied};
use kindred_catalog::{Catalog, Notification, ObjectId, Result, SqlError, SqlState};
use kindred_cluster::{Activity, Cluster, SessionRequest, SessionStatus, Sessions};
use kindred_wire::Interrupt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::context::Context;
use crate::listening::Channels;

/// A process id is the member's place in the cluster, and then this many bits of a count.
const COUNT_BITS: u32 = 22;
/// How long a database's sessions get to end before it is called in use, as in PostgreSQL.
const LEAVING_PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

pub struct Directory {
    entries: Mutex<HashMap<i32, Arc<Entry>>>,
    count: AtomicU32,
    pub channels: Arc<Channels>,
}

struct Entry {
    activity: Mutex<Activity>,
    interrupt: Interrupt,
}

/// Keeps a session in the directory until it is dropped.
pub struct Presence {
    directory: Arc<Directory>,
    entry: Arc<Entry>,
}

impl Directory {
    pub fn new() -> Self {
        // So that a restarted member does not hand out the ids that clients still hold.
        Self { entries: Mutex::default(), count: (now() as u32).into(), channels: Arc::default() }
    }

    pub fn next_process_id(&self, cluster: &Cluster) -> i32 {
        let place = cluster.state().members.iter().position(|member| member.id == cluster.member_id());
        let prefix = (place.unwrap_or_default() as u32 % (i32::MAX as u32 >> COUNT_BITS) + 1) << COUNT_BITS;
        let entries = self.entries.lock();
        loop {
            let id = (prefix | (self.count.fetch_add(1, Ordering::Relaxed) % (1 << COUNT_BITS))) as i32;
            if !entries.contains_key(&id) {
                return id;
            }
        }
    }

    pub fn enter(self: &Arc<Self>, activity: Activity, interrupt: Interrupt) -> Presence {
        let (process_id, at) = (activity.process_id, now());
        let activity = Activity { connected_at: at, state_changed_at: at, ..activity }.into();
        let entry = Arc::new(Entry { activity, interrupt });
        self.entries.lock().insert(process_id, entry.clone());
        Presence { directory: self.clone(), entry }
    }
}

impl Sessions for Directory {
    fn answer(&self, request: &SessionRequest) -> Vec<Activity> {
        let (entries, activity) = (self.entries.lock(), |entry: &Arc<Entry>| entry.activity.lock().clone());
        let found = match *request {
            SessionRequest::List => return entries.values().map(activity).collect(),
            SessionRequest::Find { process_id } => entries.get(&process_id),
            SessionRequest::End { process_id } => {
                entries.get(&process_id).inspect(|entry| entry.interrupt.stop())
            }
            SessionRequest::Cancel { process_id, secret } => entries
                .get(&process_id)
                .filter(|entry| secret.is_none_or(|secret| secret == entry.interrupt.secret()))
                .inspect(|entry| entry.interrupt.cancel()),
        };
        Vec::from_iter(found.map(activity))
    }

    fn hear(&self, notifications: &[Notification]) {
        self.channels.deliver(notifications);
    }

    fn miss(&self) {
        self.channels.lose_all();
    }
}

impl Presence {
    /// An empty text leaves the last query on show.
    pub fn work(&self, query: &Arc<str>, transaction_began_at: Option<i64>) {
        let (mut activity, at) = (self.entry.activity.lock(), now());
        if !query.is_empty() {
            (activity.query, activity.query_began_at) = (query.clone(), Some(at));
        }
        (activity.state, activity.state_changed_at) = (SessionStatus::Active, at);
        activity.transaction_began_at = transaction_began_at;
    }

    pub fn rest(&self, state: SessionStatus) {
        let mut activity = self.entry.activity.lock();
        (activity.state, activity.state_changed_at) = (state, now());
        activity.transaction_began_at.take_if(|_| state != SessionStatus::IdleInTransaction);
    }

    pub fn rename(&self, application: &str) {
        application.clone_into(&mut self.entry.activity.lock().application);
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let process_id = self.entry.activity.lock().process_id;
        self.directory.entries.lock().remove(&process_id);
    }
}

/// Whether a role may see what a session does.
pub fn may_see(rights: &Rights, session: &Activity) -> bool {
    rights.acts_as(session.role) || rights.acts_as(ObjectId::MONITOR)
}

fn may_stop(rights: &Rights, catalog: &Catalog, session: &Activity) -> bool {
    let is_ordinary = catalog.role(session.role).is_some_and(|role| !role.is_superuser);
    rights.acts_as(session.role) && (rights.is_superuser || is_ordinary)
}

/// Cancels a session's statement, or ends the session. Says whether there is such a session.
pub async fn signal(
    cluster: &Cluster,
    rights: &Rights,
    catalog: &Catalog,
    process_id: i32,
    ends: bool,
) -> Result<bool> {
    let found = cluster.ask_sessions(SessionRequest::Find { process_id }).await;
    if !found.iter().all(|session| may_stop(rights, catalog, session)) {
        let action = if ends { "terminate process" } else { "cancel query" };
        return Err(permission_denied(format!("permission denied to {action}")).detail(
            "Only a superuser can stop a superuser's session, or one of a role that is not their own.",
        ));
    }
    let request = if ends {
        SessionRequest::End { process_id }
    } else {
        SessionRequest::Cancel { process_id, secret: None }
    };
    Ok(!found.is_empty() && !cluster.ask_sessions(request).await.is_empty())
}

/// Waits until no session is `awaited`, and returns how many are left when patience runs out.
pub async fn await_leaving(
    cluster: &Cluster,
    patience: Duration,
    awaited: impl Fn(&Activity) -> bool,
) -> usize {
    let start = Instant::now();
    loop {
        let left = cluster.ask_sessions(SessionRequest::List).await.iter().filter(|one| awaited(one)).count();
        if left == 0 || start.elapsed() >= patience {
            return left;
        }
        sleep(POLL_INTERVAL).await;
    }
}

impl Context<'_> {
    /// Fails while other sessions use the database, unless it `forces` them out.
    pub async fn require_unused(&self, database: ObjectId, forces: bool) -> Result<()> {
        let (cluster, catalog) = (&self.engine.cluster, self.statement.catalog());
        let uses = |session: &Activity| session.database == database;
        if forces {
            for session in cluster.ask_sessions(SessionRequest::List).await.iter().filter(|one| uses(one)) {
                signal(cluster, self.rights, catalog, session.process_id, true).await?;
            }
        }
        let others = match await_leaving(cluster, LEAVING_PATIENCE, uses).await {
            0 => return Ok(()),
            1 => "is 1 other session".to_owned(),
            count => format!("are {count} other sessions"),
        };
        let name = catalog.get(database).map_or("", |database| database.name());
        Err(SqlError::new(
            SqlState::OBJECT_IN_USE,
            format!("database \"{name}\" is being accessed by other users"),
        )
        .detail(format!("There {others} using the database.")))
    }
}
