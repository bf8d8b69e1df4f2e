//! What stops a statement from outside its connection: a cancel request, or a shutdown.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use kindred_catalog::{Result, SqlError, SqlState};
use tokio::sync::Notify;

const CANCELED: u8 = 1;
const STOPPING: u8 = 2;

/// One connection's. Looking at it costs one atomic load, and waiting touches nothing shared.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<Signal>);

#[derive(Debug, Default)]
struct Signal {
    reasons: AtomicU8,
    raised: Notify,
}

impl Interrupt {
    /// Runs `work` until it ends or is interrupted.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.unless(CANCELED | STOPPING, work).await?
    }

    pub(crate) async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.unless(STOPPING, work).await
    }

    pub(crate) async fn unless_raised<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.unless(CANCELED | STOPPING, work).await
    }

    async fn unless<T>(&self, reasons: u8, work: impl Future<Output = T>) -> Result<T> {
        // Work that is always ready, as a long result may be, never gets as far as the wait.
        self.check(reasons)?;
        let raised = async {
            loop {
                let next = self.0.raised.notified();
                self.check(reasons)?;
                next.await;
            }
        };
        tokio::select! {
            biased;
            output = work => Ok(output),
            error = raised => error,
        }
    }

    fn check(&self, reasons: u8) -> Result<()> {
        match self.0.reasons.load(Ordering::SeqCst) & reasons {
            0 => Ok(()),
            CANCELED => {
                Err(SqlError::new(SqlState::QUERY_CANCELED, "canceling statement due to user request"))
            }
            _ => Err(shutting_down()),
        }
    }

    pub(crate) fn cancel(&self) {
        self.raise(CANCELED);
    }

    pub(crate) fn stop(&self) {
        self.raise(STOPPING);
    }

    fn raise(&self, reason: u8) {
        self.0.reasons.fetch_or(reason, Ordering::SeqCst);
        self.0.raised.notify_waiters();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.check(STOPPING).is_err()
    }

    pub(crate) fn forget_cancel(&self) {
        self.0.reasons.fetch_and(!CANCELED, Ordering::SeqCst);
    }
}

pub(crate) fn shutting_down() -> SqlError {
    SqlError::new(SqlState::ADMIN_SHUTDOWN, "terminating connection due to administrator command")
}
