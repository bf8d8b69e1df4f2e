//! What stops a statement from outside its connection: a cancel request, or the end of its session.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use kindred_catalog::{Result, SqlError, SqlState};
use tokio::sync::Notify;

const CANCELED: u8 = 1;
const STOPPING: u8 = 2;

/// One connection's. Looking at it costs one atomic load, and waiting touches nothing shared.
#[derive(Clone, Debug)]
pub struct Interrupt(Arc<Signal>);

#[derive(Debug)]
struct Signal {
    reasons: AtomicU8,
    raised: Notify,
    ending: OnceLock<SqlError>,
    secret: i32,
}

impl Default for Interrupt {
    fn default() -> Self {
        let secret = rand::random();
        Self(Arc::new(Signal { reasons: 0.into(), raised: Notify::new(), ending: OnceLock::new(), secret }))
    }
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
            _ => Err(self.ending()),
        }
    }

    /// What a client's cancel request must quote.
    pub fn secret(&self) -> i32 {
        self.0.secret
    }

    pub fn cancel(&self) {
        self.raise(CANCELED);
    }

    /// Ends the connection as an administrator would.
    pub fn stop(&self) {
        self.end(shutting_down());
    }

    /// Ends the connection, and tells the client why.
    pub fn end(&self, reason: SqlError) {
        self.0.ending.get_or_init(|| reason);
        self.raise(STOPPING);
    }

    fn raise(&self, reason: u8) {
        self.0.reasons.fetch_or(reason, Ordering::SeqCst);
        self.0.raised.notify_waiters();
    }

    pub(crate) fn ending(&self) -> SqlError {
        self.0.ending.get().cloned().unwrap_or_else(shutting_down)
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
