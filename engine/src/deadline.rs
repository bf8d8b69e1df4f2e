//! `statement_timeout`.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use kindred_catalog::{Result, SqlError, SqlState};
use tokio::time::{Instant, timeout_at};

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

    pub fn bound_stream(self, batches: Batches) -> Batches {
        if self.0.is_none() {
            return batches;
        }
        let next = move |mut batches: Batches| async move {
            Ok(self.bound(batches.try_next()).await?.map(|batch| (batch, batches)))
        };
        futures::stream::try_unfold(batches, next).boxed()
    }
}
