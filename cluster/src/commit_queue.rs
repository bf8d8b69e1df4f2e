//! Group commit: the commits that wait while one record is logged all share the next, and its fsync.
//!
//! Left alone, busy clients fall into two groups that take turns, since those just answered come back
//! a moment after the next record has left. Where records are slow, it pays to wait that moment.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::commit::RECORD_BYTES_MAX;
use crate::record::Commit;

/// The shortest wait that the timer can give. It is worth risking only after a slower record.
const LINGER: Duration = Duration::from_millis(1);
const SLOW_RECORD: Duration = Duration::from_micros(1500);
/// After a wait in vain, this many records leave at once.
const HASTY_RECORDS: u32 = 16;

#[derive(Default)]
pub(crate) struct CommitQueue {
    state: Mutex<State>,
    is_ready: Notify,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Commit>,
    /// How many commits the proposer wants to be woken for.
    wanted: usize,
    hasty_records: u32,
}

impl CommitQueue {
    pub(crate) fn add(&self, commit: Commit) {
        let mut state = self.state.lock();
        state.waiting.push_back(commit);
        if state.waiting.len() == state.wanted {
            self.is_ready.notify_one();
        }
    }

    /// Enough for one record, and about its size.
    pub(crate) async fn take(&self) -> (Vec<Commit>, usize) {
        self.reaches(1).await;
        let (mut state, mut commits, mut bytes) = (self.state.lock(), Vec::new(), 0);
        while let Some(commit) = state.waiting.pop_front_if(|_| bytes < RECORD_BYTES_MAX) {
            bytes += commit.row_bytes();
            commits.push(commit);
        }
        (commits, bytes)
    }

    /// Gives the clients of a record that `took` so long a moment to commit again.
    pub(crate) async fn linger(&self, answered: usize, took: Duration) {
        let expected = {
            let mut state = self.state.lock();
            state.hasty_records = state.hasty_records.saturating_sub(1);
            if took < SLOW_RECORD || state.hasty_records > 0 {
                return;
            }
            state.waiting.len() + answered
        };
        if expected > 1 && timeout(LINGER, self.reaches(expected)).await.is_err() {
            let mut state = self.state.lock();
            if 2 * (expected - state.waiting.len().min(expected)) > answered {
                state.hasty_records = HASTY_RECORDS;
            }
        }
    }

    async fn reaches(&self, count: usize) {
        loop {
            {
                let mut state = self.state.lock();
                if state.waiting.len() >= count {
                    state.wanted = 0;
                    return;
                }
                state.wanted = count;
            }
            self.is_ready.notified().await;
        }
    }
}
