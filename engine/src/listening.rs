//! LISTEN and NOTIFY on one member. The log carries notifications to every member, in commit order.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use kindred_catalog::{Notification, ObjectId, Result, SqlError, SqlState};
use kindred_wire::{Interrupt, Mailbox};
use parking_lot::Mutex;

use crate::calls::SessionState;

const CHANNEL_BYTES_MAX: usize = 63;
const PAYLOAD_BYTES_MAX: usize = 7999;
/// For each session, with the changes that its transaction has asked for.
const CHANNELS_MAX: usize = 100_000;

pub fn notification(
    session: &SessionState,
    database: ObjectId,
    channel: &str,
    payload: &str,
) -> Result<Notification> {
    let fault = match (channel.len(), payload.len()) {
        (0, _) => "channel name cannot be empty",
        (1..=CHANNEL_BYTES_MAX, ..=PAYLOAD_BYTES_MAX) => {
            let (channel, payload) = (channel.to_owned(), payload.to_owned());
            return Ok(Notification { database, channel, payload, process_id: session.process_id });
        }
        (..=CHANNEL_BYTES_MAX, _) => "payload string too long",
        _ => "channel name too long",
    };
    Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, fault))
}

/// The mailboxes on one channel, by their sessions' process ids.
type Audience = HashMap<i32, Arc<Mailbox>>;

/// Who listens to what on this member.
#[derive(Default)]
pub struct Channels(Mutex<HashMap<(ObjectId, String), Audience>>);

impl Channels {
    pub fn deliver(&self, notifications: &[Notification]) {
        for notification in notifications {
            if let Some(audience) = self.0.lock().get(&(notification.database, notification.channel.clone()))
            {
                let shared = Arc::new(notification.clone());
                audience.values().for_each(|mailbox| mailbox.post(&shared));
            }
        }
    }

    pub fn lose_all(&self) {
        for mailbox in self.0.lock().values().flat_map(HashMap::values) {
            mailbox.lose("Its member fell too far behind the others.");
        }
    }
}

#[derive(Clone)]
pub enum Change {
    Join(String),
    Leave(String),
    LeaveAll,
}

/// One session's channels. Changes take effect when their transaction commits.
pub struct Listener {
    channels: Arc<Channels>,
    database: ObjectId,
    process_id: i32,
    interrupt: Interrupt,
    pub mailbox: Option<Arc<Mailbox>>,
    joined: HashSet<String>,
    pub changes: Vec<Change>,
    /// Channels joined for a commit whose outcome is still to come.
    on_trial: Vec<String>,
}

impl Listener {
    pub fn new(channels: Arc<Channels>, database: ObjectId, session: &SessionState) -> Self {
        Self {
            channels,
            database,
            process_id: session.process_id,
            interrupt: session.interrupt.clone(),
            mailbox: None,
            joined: HashSet::new(),
            changes: Vec::new(),
            on_trial: Vec::new(),
        }
    }

    pub fn ask(&mut self, change: Change) -> Result<()> {
        let joined = if let Change::Join(_) = change { self.joined.len() } else { 0 };
        if joined + self.changes.len() >= CHANNELS_MAX {
            let message = format!("a session cannot listen to more than {CHANNELS_MAX} channels");
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        self.changes.push(change);
        Ok(())
    }

    /// Joins ahead of the commit, so as to miss nothing that comes with it or after it.
    pub fn before_commit(&mut self) {
        for change in self.changes.clone() {
            if let Change::Join(channel) = change
                && self.join(&channel)
            {
                self.on_trial.push(channel);
            }
        }
    }

    pub fn commit(&mut self) {
        if self.changes.is_empty() {
            return;
        }
        self.on_trial.clear();
        // Only the last change to a channel counts, so that one which stays has no gap.
        let mut settled = HashSet::new();
        for change in std::mem::take(&mut self.changes).into_iter().rev() {
            match change {
                Change::Join(channel) => _ = settled.insert(channel),
                Change::Leave(channel) if settled.contains(&channel) => {}
                Change::Leave(channel) => self.leave(&channel),
                Change::LeaveAll => {
                    self.leave_all_but(&settled);
                    break;
                }
            }
        }
        self.drop_unwanted();
    }

    pub fn roll_back(&mut self) {
        self.changes.clear();
        if !self.on_trial.is_empty() {
            std::mem::take(&mut self.on_trial).iter().for_each(|channel| self.leave(channel));
            self.drop_unwanted();
        }
    }

    fn drop_unwanted(&self) {
        self.mailbox.iter().for_each(|mailbox| mailbox.keep_only(|channel| self.joined.contains(channel)));
    }

    /// Says whether the channel is new to it.
    fn join(&mut self, channel: &str) -> bool {
        let mailbox = self.mailbox.get_or_insert_with(|| Arc::new(Mailbox::new(self.interrupt.clone())));
        let mut channels = self.channels.0.lock();
        channels
            .entry((self.database, channel.to_owned()))
            .or_default()
            .insert(self.process_id, mailbox.clone());
        self.joined.insert(channel.to_owned())
    }

    fn leave(&mut self, channel: &str) {
        let Some(channel) = self.joined.take(channel) else { return };
        let (mut channels, key) = (self.channels.0.lock(), (self.database, channel));
        let audience = channels.entry(key.clone()).or_default();
        audience.remove(&self.process_id);
        if audience.is_empty() {
            channels.remove(&key);
        }
    }

    fn leave_all_but(&mut self, kept: &HashSet<String>) {
        (&self.joined - kept).iter().for_each(|channel| self.leave(channel));
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.leave_all_but(&HashSet::new());
    }
}
