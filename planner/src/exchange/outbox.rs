//! Divides a stage's rows among the members that receive them.
//!
//! Invariant: rows are made for as long as any receiver is short of them. Waiting for the slowest
//! instead would deadlock, since it may itself be waiting for another member.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt};
use kindred_catalog::affinity::partitions_of;
use kindred_catalog::{MemberId, SqlError};
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::codec::pack;
use super::link::Batches;
use super::stage::{Route, Targets};
use crate::semantics::{to_engine_error, to_sql_error};

/// A receiver with this many batches waiting is not short.
const WAITING_BATCHES_MAX: usize = 4;

/// `None` marks the end, so that a sender that was stopped never passes for a finished one.
type Message = Option<Result<RecordBatch, SqlError>>;

#[derive(Debug)]
pub struct Outbox {
    route: Route,
    targets: Targets,
    here: MemberId,
    /// For each target, its queue and how many batches wait in it.
    queues: Vec<(UnboundedSender<Message>, Arc<AtomicUsize>)>,
    taken: Arc<Notify>,
    batches_dealt: AtomicUsize,
}

/// One receiver's end. It has parcels if that is another member, and plain batches if not.
#[derive(Debug)]
pub struct Outlet {
    queue: UnboundedReceiver<Message>,
    waiting: Arc<AtomicUsize>,
    taken: Arc<Notify>,
}

impl Outbox {
    /// With an outlet for each of the targets.
    pub fn new(route: Route, targets: Targets, here: MemberId) -> (Self, Vec<Outlet>) {
        let taken = Arc::new(Notify::new());
        let ends = |_| {
            let ((sender, queue), waiting) = (unbounded_channel(), Arc::new(AtomicUsize::new(0)));
            ((sender, waiting.clone()), Outlet { queue, waiting, taken: taken.clone() })
        };
        let (queues, outlets) = targets.members.iter().map(ends).unzip();
        (Self { route, targets, here, queues, taken, batches_dealt: AtomicUsize::new(0) }, outlets)
    }

    /// Sends the rows of one of the stage's streams.
    pub async fn fill(&self, mut batches: SendableRecordBatchStream) -> Result<()> {
        while self.is_wanted().await
            && let Some(batch) = batches.try_next().await?
        {
            self.divide(batch)?;
        }
        Ok(())
    }

    pub fn close(&self, outcome: Result<()>) {
        let last = outcome.err().map(|error| Err(to_sql_error(error)));
        self.queues.iter().for_each(|(queue, _)| _ = queue.send(last.clone()));
    }

    /// Waits until a receiver is short of rows, or all have gone.
    async fn is_wanted(&self) -> bool {
        loop {
            let taken = self.taken.notified();
            let open = self.queues.iter().filter(|(queue, _)| !queue.is_closed());
            match open.map(|(_, waiting)| waiting.load(Ordering::SeqCst)).min() {
                Some(fewest) if fewest >= WAITING_BATCHES_MAX => taken.await,
                fewest => return fewest.is_some(),
            }
        }
    }

    fn divide(&self, batch: RecordBatch) -> Result<()> {
        let targets = self.queues.len();
        match &self.route {
            Route::Broadcast => self.send(0..targets, batch),
            Route::Deal => self.send([self.batches_dealt.fetch_add(1, Ordering::Relaxed) % targets], batch),
            Route::Shuffle(columns) => {
                let keys: Vec<_> = columns.iter().map(|&column| batch.column(column).clone()).collect();
                let partitions =
                    partitions_of(&keys, self.targets.readers.len() as u16).map_err(to_engine_error)?;
                let mut rows = vec![Vec::new(); targets];
                for (partition, row) in partitions.into_iter().zip(0_u32..) {
                    if let Some(target) = self.targets.readers[usize::from(partition.0)] {
                        rows[usize::from(target)].push(row);
                    }
                }
                rows.into_iter().enumerate().try_for_each(|(target, rows)| {
                    self.send([target], take_record_batch(&batch, &UInt32Array::from(rows))?)
                })
            }
        }
    }

    fn send(&self, targets: impl IntoIterator<Item = usize>, batch: RecordBatch) -> Result<()> {
        let mut parcel = None;
        for target in targets.into_iter().filter(|_| batch.num_rows() > 0) {
            let sent = match &parcel {
                _ if self.targets.members[target] == self.here => &batch,
                Some(parcel) => parcel,
                None => parcel.insert(pack(&batch)?),
            };
            let (queue, waiting) = &self.queues[target];
            waiting.fetch_add(1, Ordering::SeqCst);
            let _ = queue.send(Some(Ok(sent.clone())));
        }
        Ok(())
    }
}

impl Outlet {
    pub fn batches(self) -> Batches {
        let next = async |mut outlet: Self| {
            let stopped = || SqlError::conflict("A member stopped its part of the query.");
            let message = outlet.queue.recv().await.ok_or_else(stopped)?;
            let Some(batch) = message.transpose()? else { return Ok(None) };
            outlet.waiting.fetch_sub(1, Ordering::SeqCst);
            outlet.taken.notify_waiters();
            Ok(Some((batch, outlet)))
        };
        futures::stream::try_unfold(self, next).map_err(to_engine_error).boxed()
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.queue.close();
        self.taken.notify_waiters();
    }
}
