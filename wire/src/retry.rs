//! Runs a statement again when a conflict has aborted a transaction that held nothing else.
//!
//! Invariant: a client sees the messages of one try only. 40001 means that nothing was committed, so
//! nothing is committed twice.

use std::time::Duration;

use kindred_catalog::SqlState;

use crate::connection::Connection;
use crate::outbox::{Mark, Outbox};
use crate::{Flow, Stop};

const RETRIES_MAX: u32 = 100;
/// Each retry may pause a millisecond longer than the last, up to this.
const PAUSE_MILLISECONDS_MAX: u32 = 50;

pub(crate) struct Tries {
    start: Mark,
    retries: u32,
}

impl Tries {
    pub fn new(outbox: &Outbox) -> Self {
        Self { start: outbox.mark(), retries: 0 }
    }
}

impl Connection<'_> {
    /// Returns if the statement is to be run again, and otherwise passes `stop` on.
    pub async fn retry_after(&mut self, stop: Stop, tries: &mut Tries) -> Flow {
        let is_conflict = matches!(&stop, Stop::Error(error)
            if [SqlState::SERIALIZATION_FAILURE, SqlState::STALE_STATEMENT].contains(&error.state));
        let may_retry = is_conflict && tries.retries < RETRIES_MAX && self.outbox.can_rewind(tries.start);
        if !may_retry || !self.session.prepare_retry().await {
            return Err(stop);
        }
        self.outbox.rewind(tries.start);
        let pause = rand::random_range(0..=tries.retries.min(PAUSE_MILLISECONDS_MAX));
        tries.retries += 1;
        if pause > 0 {
            // Rivals that all came back at once would only meet again.
            tokio::time::sleep(Duration::from_millis(pause.into())).await;
        }
        Ok(())
    }
}
