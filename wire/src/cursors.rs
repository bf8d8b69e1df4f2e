//! The rows of a cursor that DECLARE made, and its place among them.
//!
//! A plain cursor computes rows as they are fetched. One that scrolls or outlasts its transaction
//! computes them all at once, and keeps them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch, UInt64Array};
use arrow::compute::take_record_batch;
use futures::stream::{self, BoxStream, Fuse, StreamExt, TryStreamExt};
use kindred_catalog::{Result, SqlError, SqlState};
use tokio::sync::Mutex;

/// For all the cursors of one connection.
const KEPT_BYTES_MAX: usize = 2 << 30;

type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone, Copy, Debug, Default)]
pub struct CursorOptions {
    pub is_binary: bool,
    pub is_scrollable: bool,
    pub is_held: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    /// So many rows, backward if negative. The extremes stand for all.
    Rows(i64),
    /// The row of this number, from the end if negative.
    Absolute(i64),
    /// The row so far from the current one.
    Relative(i64),
}

pub(crate) enum Source {
    Streamed(Arc<Mutex<Streamed>>),
    Kept(Kept),
}

pub(crate) struct Streamed {
    batches: Fuse<Batches>,
    rest: Option<RecordBatch>,
    /// How many rows have been passed.
    passed: i64,
    is_past_end: bool,
    /// A fetch that never ends has failed, and may have dropped rows.
    is_fetching: bool,
}

pub(crate) struct Kept {
    batches: Vec<RecordBatch>,
    /// How many rows there are up to the end of each batch.
    ends: Vec<i64>,
    /// The number of the current row: 0 before the first, and one more than the last after it.
    position: i64,
    bytes: usize,
    is_scrollable: bool,
}

impl Source {
    /// `kept_bytes` is what the connection's other cursors hold.
    pub async fn open(mut batches: Batches, options: CursorOptions, kept_bytes: usize) -> Result<Self> {
        if !options.is_held && !options.is_scrollable {
            let batches = batches.fuse();
            let streamed =
                Streamed { batches, rest: None, passed: 0, is_past_end: false, is_fetching: false };
            return Ok(Self::Streamed(Arc::new(Mutex::new(streamed))));
        }
        let is_scrollable = options.is_scrollable;
        let mut kept = Kept { batches: Vec::new(), ends: Vec::new(), position: 0, bytes: 0, is_scrollable };
        while let Some(batch) = batches.try_next().await? {
            for column in batch.columns() {
                kept.bytes += column.to_data().get_slice_memory_size()?;
            }
            if kept_bytes + kept.bytes > KEPT_BYTES_MAX {
                let message =
                    format!("a connection's cursors cannot keep more than {} GiB", KEPT_BYTES_MAX >> 30);
                return Err(SqlError::new(SqlState::OUT_OF_MEMORY, message)
                    .hint("A cursor without SCROLL and WITH HOLD keeps no rows."));
            }
            kept.ends.push(kept.count() + batch.num_rows() as i64);
            kept.batches.push(batch);
            tokio::task::consume_budget().await;
        }
        Ok(Self::Kept(kept))
    }

    pub fn kept_bytes(&self) -> usize {
        if let Self::Kept(kept) = self { kept.bytes } else { 0 }
    }

    /// Whether it stands on a row, which is all that `MOVE 0` asks.
    pub async fn is_on_row(&self) -> bool {
        match self {
            Self::Kept(kept) => (1..=kept.count()).contains(&kept.position),
            Self::Streamed(shared) => {
                let streamed = shared.lock().await;
                streamed.passed > 0 && !streamed.is_past_end
            }
        }
    }

    pub async fn fetch(&mut self, name: &str, direction: Direction) -> Result<Batches> {
        let shared = match self {
            Self::Kept(kept) => return kept.fetch(direction),
            Self::Streamed(shared) => shared.clone(),
        };
        let wanted = shared.lock().await.start(name, direction)?;
        let next = async |(shared, wanted): (Arc<Mutex<Streamed>>, Range<i64>)| {
            let batch = shared.lock().await.next(&wanted).await?;
            Ok(batch.map(|batch| (batch, (shared, wanted))))
        };
        Ok(stream::try_unfold((shared, wanted), next).boxed())
    }
}

impl Streamed {
    /// The rows to fetch, counted from 0.
    fn start(&mut self, name: &str, direction: Direction) -> Result<Range<i64>> {
        if self.is_fetching {
            return Err(cannot_run(name));
        }
        let (passed, one) = (self.passed, |number: i64| number - 1..number);
        let wanted = match direction {
            Direction::Rows(count @ 1..) => passed..passed.saturating_add(count),
            Direction::Relative(count @ 1..) => one(passed.saturating_add(count)),
            Direction::Absolute(number) if number > passed => one(number),
            Direction::Absolute(0) if passed == 0 => 0..0,
            Direction::Rows(0) | Direction::Relative(0) if passed == 0 || self.is_past_end => 0..0,
            _ => return Err(forward_only()),
        };
        self.is_fetching = true;
        Ok(wanted)
    }

    async fn next(&mut self, wanted: &Range<i64>) -> Result<Option<RecordBatch>> {
        while self.passed < wanted.end {
            let next = match self.rest.take() {
                Some(rest) => Some(rest),
                None => self.batches.try_next().await?,
            };
            let Some(batch) = next else {
                self.is_past_end = true;
                break;
            };
            let is_skipped = self.passed < wanted.start;
            let goal = if is_skipped { wanted.start } else { wanted.end };
            let rows = batch.num_rows().min((goal - self.passed) as usize);
            self.rest = (rows < batch.num_rows()).then(|| batch.slice(rows, batch.num_rows() - rows));
            self.passed += rows as i64;
            if !is_skipped {
                self.is_fetching = self.passed < wanted.end;
                return Ok(Some(batch.slice(0, rows)));
            }
            tokio::task::consume_budget().await;
        }
        self.is_fetching = false;
        Ok(None)
    }
}

impl Kept {
    fn count(&self) -> i64 {
        self.ends.last().copied().unwrap_or(0)
    }

    fn fetch(&mut self, direction: Direction) -> Result<Batches> {
        let (from, count) = (self.position, self.count());
        let to = match direction {
            Direction::Rows(rows) | Direction::Relative(rows) => from.saturating_add(rows),
            Direction::Absolute(number @ 0..) => number,
            Direction::Absolute(number) => count + 1 + number,
        };
        let to = to.clamp(0, count + 1);
        let (first, last) = match direction {
            Direction::Rows(1..) => (from + 1, to),
            Direction::Rows(..=-1) => (to, from - 1),
            _ => (to, to),
        };
        let wanted = first.max(1) - 1..last.min(count);
        if !self.is_scrollable && (to < from || to == from && !wanted.is_empty()) {
            return Err(forward_only());
        }
        self.position = to;
        let mut slices = Vec::new();
        for at in self.ends.partition_point(|&end| end <= wanted.start)..self.ends.len() {
            let (batch, end) = (&self.batches[at], self.ends[at]);
            let start = end - batch.num_rows() as i64;
            if start >= wanted.end || wanted.is_empty() {
                break;
            }
            let part = wanted.start.max(start)..wanted.end.min(end);
            slices.push(batch.slice((part.start - start) as usize, (part.end - part.start) as usize));
        }
        if to >= from {
            return Ok(stream::iter(slices).map(Ok).boxed());
        }
        let reversed = |batch: RecordBatch| {
            Ok(take_record_batch(&batch, &UInt64Array::from_iter_values((0..batch.num_rows() as u64).rev()))?)
        };
        Ok(stream::iter(slices.into_iter().rev()).map(reversed).boxed())
    }
}

fn forward_only() -> SqlError {
    SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, "cursor can only scan forward")
        .hint("Declare it with SCROLL to move backward.")
}

pub(crate) fn cannot_run(name: &str) -> SqlError {
    SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, format!("portal \"{name}\" cannot be run"))
}
