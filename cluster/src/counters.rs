//! Counters that every member draws from in one order: sequences, and blocks of row ids.
//!
//! The leader hands values out of a stretch that it has first reserved in the log. A new leader
//! starts after that stretch, so values may be skipped but never repeat or go back.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use kindred_catalog::{ObjectId, Result, SqlError};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::Cluster;
use crate::record::{Command, Record};
use crate::transport::Request;

/// How many values are reserved beyond those asked for.
const RESERVED_AHEAD: i128 = 1024;
const ROW_ID_BLOCK: i64 = 1 << 30;
const LEADER_TIMEOUT: Duration = Duration::from_secs(15);

/// A counter has no bounds. A sequence checks or wraps the values that it gets.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Counter {
    pub id: ObjectId,
    /// Its first value, if it has never been used or set.
    pub start: i64,
    pub step: i64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Turn {
    Take(u64),
    SetNext(i128),
}

#[derive(Default)]
pub(crate) struct Counters {
    stretches: Mutex<HashMap<ObjectId, Stretch>>,
    row_ids: Mutex<Range<i64>>,
}

/// Values that this member, as the leader of `term`, may hand out.
#[derive(Clone, Copy)]
struct Stretch {
    term: u64,
    next: i128,
    step: i64,
    /// What the log has as the counter's next value.
    end: i128,
}

impl Cluster {
    /// The first of `count` consecutive values. With a count of 0 it only looks.
    pub async fn take_values(&self, counter: Counter, count: u64) -> Result<i128> {
        self.turn(counter, Turn::Take(count)).await
    }

    pub async fn set_next_value(&self, counter: Counter, next: i128) -> Result<()> {
        self.turn(counter, Turn::SetNext(next)).await.map(drop)
    }

    async fn turn(&self, counter: Counter, turn: Turn) -> Result<i128> {
        self.while_majority(LEADER_TIMEOUT, self.insist(|| Request::Turn(counter, turn))).await?.value()
    }

    pub(crate) async fn row_ids(&self, count: usize) -> Result<Range<i64>> {
        let (mut unused, count) = (self.counters.row_ids.lock().await, count as i64);
        if unused.end - unused.start < count {
            let blocks = (count as u64).div_ceil(ROW_ID_BLOCK as u64);
            let start = self
                .take_values(Counter { id: ObjectId::ROW_IDS, start: 0, step: ROW_ID_BLOCK }, blocks)
                .await? as i64;
            *unused = start..start + blocks as i64 * ROW_ID_BLOCK;
        }
        unused.start += count;
        Ok(unused.start - count..unused.start)
    }

    pub(crate) async fn turn_as_leader(
        &self,
        Counter { id, start, step }: Counter,
        turn: Turn,
    ) -> Result<i128> {
        let mut stretches = self.counters.stretches.lock().await;
        let term = self.metrics(|metrics| metrics.current_term);
        self.applier.versions.reached(self.read_index_as_leader().await?).await;
        let logged = self.applier.tallies.lock().counters.get(&id).copied();
        let held = stretches.remove(&id).filter(|held| held.term == term && Some(held.end) == logged);
        let first = held.map_or(logged.unwrap_or(start.into()), |held| held.next);
        let (next, ahead) = match turn {
            Turn::Take(count) => (first + i128::from(step) * i128::from(count), RESERVED_AHEAD),
            Turn::SetNext(next) => (next, 0),
        };
        let end = match (held, turn) {
            (None, Turn::Take(0)) => return Ok(first),
            (Some(held), Turn::Take(_))
                if held.step == step && (held.end - next) * i128::from(step.signum()) >= 0 =>
            {
                held.end
            }
            _ => {
                let end = next + i128::from(step) * ahead;
                let record = Record::encode(&Command::Reserve { counter: id, expected: logged, next: end })?;
                let written = self.raft.client_write(record).await.map_err(SqlError::internal)?;
                if written.log_id.leader_id.term != term
                    || self.applier.tallies.lock().counters.get(&id) != Some(&end)
                {
                    return Err(SqlError::internal("another leader moved the counter"));
                }
                end
            }
        };
        stretches.insert(id, Stretch { term, next, step, end });
        Ok(first)
    }
}
