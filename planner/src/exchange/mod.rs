//! Sends fragments of a plan to the members that hold their rows, through datafusion-distributed.
//!
//! A fragment travels as DataFusion first planned it. Each member then finishes it for its own
//! threads, so of our operators only the table scan and the sink need encoding.

mod codec;
mod gather;
mod sink;
mod worker;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{ChannelResolver, DistributedConfig, DistributedExt, WorkerChannel, grpc};
use futures::StreamExt;
use kindred_catalog::MemberId;
use tokio::runtime::Handle;
use url::Url;

pub use self::gather::{Gather, Reason, rows_sent};
pub use self::worker::worker;
use crate::host::Host;
use crate::planner::Member;
use crate::semantics::to_engine_error;

/// How many batches a query may run ahead of its reader.
const BATCHES_AHEAD: usize = 2;

pub fn configure(config: SessionConfig, member: &Member) -> SessionConfig {
    let mut settings = DistributedConfig::default();
    settings.collect_metrics = false;
    // Results are mostly small, and compressing them costs more time than it saves.
    settings.compression = "none".to_owned();
    config
        .with_distributed_option_extension(settings)
        .with_distributed_user_codec(codec::LeafCodec)
        .with_distributed_channel_resolver(Channels(member.host.clone()))
}

/// Runs a stream on the query threads, so that it cannot starve the log or new connections.
pub fn on_pool(
    pool: &Handle,
    schema: SchemaRef,
    start: impl FnOnce() -> Result<SendableRecordBatchStream> + Send + 'static,
) -> SendableRecordBatchStream {
    let mut builder = RecordBatchReceiverStreamBuilder::new(schema, BATCHES_AHEAD);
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
    builder.build()
}

/// datafusion-distributed names workers by URL. Ours holds the member's id.
fn url_of(member: MemberId) -> Result<Url> {
    Url::parse(&format!("member:{member}")).map_err(|error| internal_datafusion_err!("{error}"))
}

struct Channels(Arc<dyn Host>);

#[async_trait]
impl ChannelResolver for Channels {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let member = url.path().parse().map_err(|_| internal_datafusion_err!("{url} names no member"))?;
        Ok(grpc::create_worker_client(self.0.channel(MemberId(member)).map_err(to_engine_error)?))
    }
}
