//! `statement_timeout` and `transaction_timeout`.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_wire::Interrupt;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout_at};

use crate::calls::SessionState;
use crate::context::Batches;

#[derive(Clone, Copy, Default)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.map(|timeout| Instant::now() + timeout))
    }

    pub async fn bound<T>(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(deadline) = self.0 else { return work.await };
        let expired =
            || SqlError::new(SqlState::QUERY_CANCELED, "canceling statement due to statement timeout");
        // A timeout lets through whatever is ready at once, as a long result always may be.
        if Instant::now() >= deadline {
            return Err(expired());
        }
        timeout_at(deadline, work).await.map_err(|_| expired())?
    }
}

impl SessionState {
    /// Holds rows to the deadline of whichever statement asks for them, which may be a later FETCH.
    pub fn bound_rows(self: &Arc<Self>, batches: Batches) -> Batches {
        let next = async |(session, mut batches): (Arc<Self>, Batches)| {
            let deadline = *session.deadline.lock();
            Ok(deadline.bound(batches.try_next()).await?.map(|batch| (batch, (session, batches))))
        };
        futures::stream::try_unfold((self.clone(), batches), next).boxed()
    }
}

/// Ends a session whose transaction takes too long. Dropping it stops the clock.
#[derive(Default)]
pub struct TransactionTimer(Option<(Duration, AbortHandle)>);

impl TransactionTimer {
    /// Starts again if the limit has changed.
    pub fn follow(&mut self, limit: Option<Duration>, interrupt: &Interrupt) {
        if self.0.as_ref().map(|(limit, _)| *limit) == limit {
            return;
        }
        *self = Self(limit.map(|limit| {
            let interrupt = interrupt.clone();
            let timer = tokio::spawn(async move {
                sleep(limit).await;
                let message = "terminating connection due to transaction timeout";
                interrupt.end(SqlError::new(SqlState::TRANSACTION_TIMEOUT, message));
            });
            (limit, timer.abort_handle())
        }));
    }
}

impl Drop for TransactionTimer {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, timer)| timer.abort());
    }
}
