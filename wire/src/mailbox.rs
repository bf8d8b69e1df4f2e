//! Notifications on their way to one client.
//!
//! Invariants: posting never waits, and a client gets every notification in order or loses its
//! connection. So one that does not read holds up nobody, and never misses one unawares.

use std::sync::Arc;

use kindred_catalog::{Notification, SqlError, SqlState};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Interrupt;

const UNREAD_BYTES_MAX: usize = 64 << 20;

pub struct Mailbox {
    unread: Mutex<Unread>,
    posted: Notify,
    interrupt: Interrupt,
}

#[derive(Default)]
struct Unread {
    notifications: Vec<Arc<Notification>>,
    bytes: usize,
}

impl Mailbox {
    pub fn new(interrupt: Interrupt) -> Self {
        Self { unread: Mutex::default(), posted: Notify::new(), interrupt }
    }

    pub fn post(&self, notification: &Arc<Notification>) {
        let mut unread = self.unread.lock();
        unread.bytes = unread.bytes.saturating_add(notification.bytes());
        if unread.bytes <= UNREAD_BYTES_MAX {
            unread.notifications.push(notification.clone());
            return self.posted.notify_one();
        }
        drop(unread);
        self.lose(&format!("More than {} MiB of them were left unread.", UNREAD_BYTES_MAX >> 20));
    }

    /// Ends the connection, since some notifications will never reach it.
    pub fn lose(&self, cause: &str) {
        *self.unread.lock() = Unread { notifications: Vec::new(), bytes: usize::MAX };
        let message = "terminating connection because it has missed notifications";
        self.interrupt.end(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).detail(cause));
    }

    /// Drops what is unread on channels that the session has left.
    pub fn keep_only(&self, is_joined: impl Fn(&str) -> bool) {
        self.unread.lock().notifications.retain(|notification| is_joined(&notification.channel));
    }

    pub(crate) fn take(&self) -> Vec<Arc<Notification>> {
        let mut unread = self.unread.lock();
        if unread.bytes <= UNREAD_BYTES_MAX {
            unread.bytes = 0;
        }
        std::mem::take(&mut unread.notifications)
    }

    /// Resolves when there may be something to take.
    pub(crate) async fn posted(&self) {
        self.posted.notified().await;
    }
}
