//! Sends fragments of a plan to the members that hold their rows, and moves rows between them.
//!
//! A gather runs its own fragment and all the stages that feed it. Each member gets its part of
//! them as one datafusion-distributed task, whose outputs the other members then read:
//!
//! ```text
//! coordinator      Gather
//! members            Join(Receive 0, Scan orders)       the gathered stage
//! members                 Scan customer                 stage 0, shuffled or broadcast
//! ```
//!
//! A fragment travels as it was placed, and each member finishes it for its own threads.

mod codec;
mod gather;
mod link;
mod outbox;
mod part;
mod receive;
mod sink;
mod stage;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::StreamExt;
use tokio::runtime::Handle;

pub use self::gather::{Gather, Tallying, rows_sent};
pub use self::link::{configure, worker};
pub use self::receive::Receive;
pub use self::stage::{Feed, Reason, Route, Source, Stage, Targets};

/// How many batches a query may run ahead of its reader.
const BATCHES_AHEAD: usize = 2;

/// Runs a stream on the query threads, so that it cannot starve the log or new connections.
/// `held` is dropped along with the stream, and so without waiting for one of those threads.
pub fn on_pool(
    pool: &Handle,
    schema: SchemaRef,
    held: impl Send + 'static,
    start: impl FnOnce() -> Result<SendableRecordBatchStream> + Send + 'static,
) -> SendableRecordBatchStream {
    let mut builder = RecordBatchReceiverStreamBuilder::new(schema.clone(), BATCHES_AHEAD);
    let sender = builder.tx();
    let forward = async move {
        let mut batches = start()?;
        while let Some(batch) = batches.next().await {
            if sender.send(Ok(batch?)).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    builder.spawn_on(forward, pool);
    crate::leaf::stream(schema, builder.build().inspect(move |_| _ = &held))
}
