//! Parts as tasks of datafusion-distributed's workers: handing one over, and reading its outputs.

use std::convert::Infallible;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DistributedConfig, DistributedExt, ExecuteTaskRequest, MaybeEncoded, ProducerHead, SetPlanRequest,
    TaskKey, Worker, WorkerChannel, WorkerQueryContext, grpc,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use kindred_catalog::{MemberId, SqlError};
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

use super::codec::{PARCEL, malformed, unpack};
use super::part::{Orders, Part};
use crate::interrupt::Stop;
use crate::leaf::{Leaf, Plan, stream};
use crate::planner::Member;
use crate::semantics::{carried, to_engine_error, to_sql_error};

/// How much of one stream a receiver takes off the network before it reads any.
const BUFFER_BYTES: usize = 4 << 20;
/// An output's number has a receiver's position in its low bits.
const RECEIVER_BITS: u32 = 16;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    pub id: MemberId,
    pub name: String,
}

#[derive(Clone, Copy)]
pub enum Output {
    /// Its share of the gathered stage.
    Gathered,
    /// Nothing. The part's other stages run for as long as this is read.
    Work,
    /// How many rows of each feed it has received from other members.
    Tally,
    /// The rows for the peer at this position.
    Feed { feed: usize, receiver: usize },
}

impl Output {
    fn number(self) -> usize {
        match self {
            Self::Gathered => 0,
            Self::Work => 1,
            Self::Tally => 2,
            Self::Feed { feed, receiver } => (feed + 1) << RECEIVER_BITS | receiver,
        }
    }

    fn numbered(number: usize) -> Self {
        match number {
            0 => Self::Gathered,
            1 => Self::Work,
            2 => Self::Tally,
            _ => Self::Feed { feed: (number >> RECEIVER_BITS) - 1, receiver: number % (1 << RECEIVER_BITS) },
        }
    }
}

pub fn configure(config: SessionConfig) -> SessionConfig {
    let mut settings = DistributedConfig::default();
    // Compressing rows costs more time than it saves between members of one site.
    settings.compression = "none".to_owned();
    settings.worker_connection_buffer_budget_bytes = BUFFER_BYTES;
    config.with_distributed_option_extension(settings).with_distributed_user_codec(OrdersCodec)
}

/// The service that runs other coordinators' orders here. All its tasks share `session`.
pub fn worker(session: Arc<TaskContext>) -> Worker {
    let config = session.session_config().clone().with_extension(session);
    let state =
        SessionStateBuilder::new().with_config(config).with_physical_optimizer_rules(Vec::new()).build();
    Worker::from_session_builder(move |_: WorkerQueryContext| std::future::ready(Ok(state.clone())))
}

/// A part, as a worker's task.
#[derive(Debug)]
pub enum Handed {
    Encoded(Vec<u8>),
    Here(Arc<Part>),
}

impl Handed {
    pub fn of_orders(orders: &Orders) -> Result<Self> {
        postcard::to_stdvec(orders).map(Self::Encoded).map_err(malformed)
    }

    fn plan(self) -> Plan {
        self.into_plan(PARCEL.clone(), usize::MAX, None)
    }

    /// Leaves the part with `peer`'s worker for as long as this runs.
    pub async fn lend(self, run: Uuid, peer: &Peer, context: &Arc<TaskContext>) -> Result<Infallible> {
        let here = matches!(self, Self::Here(_));
        let request = SetPlanRequest {
            task_key: key(run),
            task_count: 1,
            plan: MaybeEncoded::Decoded(self.plan()),
            work_unit_feed_declarations: Vec::new(),
            target_worker_url: Url::parse(&format!("member:{}", peer.id)).map_err(malformed)?,
            query_start_time_ns: 0,
        };
        // The worker forgets the task when these messages end.
        let (_lent, returned) = Stop::new();
        let messages = returned.reached().into_stream().filter_map(async |()| None).boxed();
        let lend = async {
            let mut replies = match context.session_config().get_extension::<Worker>().filter(|_| here) {
                Some(worker) => {
                    worker.coordinator_channel(Default::default(), request, messages.map(Ok).boxed()).await?
                }
                None => {
                    let (mut client, metrics) = (client(peer, context)?, ExecutionPlanMetricsSet::new());
                    client
                        .coordinator_channel(Default::default(), request, messages, metrics, context)
                        .await?
                }
            };
            while replies.try_next().await?.is_some() {}
            std::future::pending::<Result<Infallible>>().await
        };
        lend.await.map_err(|error| blame(peer, error))
    }
}

impl Leaf for Handed {
    const NAME: &'static str = "Part";

    fn execute(&self, output: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let Self::Here(part) = self else { return Err(malformed("orders were not decoded")) };
        // Every error leaves as one of ours, which tells it from a failure of the connection.
        let parcels = futures::stream::iter([part.serve(Output::numbered(output))]).try_flatten();
        Ok(stream(
            PARCEL.clone(),
            parcels.map_err(|error: DataFusionError| to_engine_error(to_sql_error(error))),
        ))
    }
}

/// One output of `peer`'s part. It is asked for when it is first read.
pub fn read(run: Uuid, peer: Peer, output: Output, context: Arc<TaskContext>) -> Batches {
    let request = ExecuteTaskRequest {
        task_key: key(run),
        target_partition_start: output.number(),
        target_partition_end: output.number() + 1,
        producer_head: ProducerHead::None,
    };
    let client = client(&peer, &context);
    let parcels = async move {
        let metrics = ExecutionPlanMetricsSet::new();
        let outputs = client?.execute_task(Default::default(), request, metrics, &context).await?;
        Ok(futures::stream::iter(outputs).flatten())
    };
    parcels
        .try_flatten_stream()
        .map(move |parcel| unpack(&parcel.map_err(|error| blame(&peer, error))?))
        .boxed()
}

fn key(run: Uuid) -> TaskKey {
    TaskKey { query_id: run, stage_id: 0, task_number: 0 }
}

fn client(peer: &Peer, context: &TaskContext) -> Result<Box<dyn WorkerChannel>> {
    Ok(grpc::create_worker_client(Member::of(context)?.host.channel(peer.id).map_err(to_engine_error)?))
}

/// An error that a fragment raised passes as it is. Any other means that the member did not answer.
fn blame(peer: &Peer, error: DataFusionError) -> DataFusionError {
    to_engine_error(
        carried(&error)
            .unwrap_or_else(|| SqlError::conflict(format!("Member \"{}\" stopped sending rows.", peer.name))),
    )
}

#[derive(Debug)]
struct OrdersCodec;

impl PhysicalExtensionCodec for OrdersCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Plan],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let session =
            context.session_config().get_extension().ok_or_else(|| malformed("there is no session"))?;
        Ok(Handed::Here(Part::new(postcard::from_bytes(bytes).map_err(malformed)?, session)?).plan())
    }

    fn try_encode(
        &self,
        plan: Plan,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(Handed::Encoded(orders)) = Handed::of(&plan) else {
            return Err(malformed("these are no orders"));
        };
        bytes.extend_from_slice(orders);
        Ok(())
    }
}
