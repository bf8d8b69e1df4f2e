//! One member's part in one run of a gather: its tasks, and the rows that wait for other members.
//!
//! Invariant: all its work is owned by a stream that the coordinator reads. So it ends when the
//! query does, when that is cancelled, and when the coordinator is lost.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::common::runtime::JoinSet;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execute_stream_partitioned;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use futures::{StreamExt, TryStreamExt};
use kindred_catalog::MemberId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::codec::{self, PARCEL, pack};
use super::link::{self, Batches, Output, Peer};
use super::on_pool;
use super::outbox::{Outbox, Outlet};
use super::receive::Receive;
use super::stage::{Route, Targets};
use crate::interrupt::{self, Stop};
use crate::leaf::{Plan, stream};
use crate::planner::{Member, finish};

#[derive(Clone, Serialize, Deserialize)]
pub enum Fragment {
    Encoded(Vec<u8>),
    #[serde(skip)]
    Placed(Plan),
    #[serde(skip)]
    Finished(Plan),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub feed: usize,
    pub fragment: Fragment,
    pub route: Route,
    pub targets: Targets,
}

/// What the coordinator tells a member.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub run: u128,
    /// All who take part.
    pub peers: Vec<Peer>,
    pub tasks: Vec<Task>,
    /// Its share of the gathered stage.
    pub gathered: Option<Fragment>,
}

pub struct Part {
    run: Uuid,
    here: MemberId,
    peers: Vec<Peer>,
    /// Where the functions of an encoded fragment are found.
    session: Arc<TaskContext>,
    gathered: Mutex<Option<Fragment>>,
    unstarted: Mutex<Vec<(Fragment, Outbox)>>,
    /// By feed and receiver.
    outlets: Mutex<HashMap<(usize, MemberId), Outlet>>,
    /// By feed, the rows that have come from other members.
    received: Mutex<HashMap<usize, u64>>,
}

/// A part's tasks, which run until this is dropped.
pub struct Started {
    part: Arc<Part>,
    _tasks: JoinSet<()>,
}

impl Drop for Started {
    fn drop(&mut self) {
        // datafusion-distributed forgets the part only some time later.
        self.part.outlets.lock().clear();
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "part of {}", self.run)
    }
}

impl Part {
    pub fn new(orders: Orders, session: Arc<TaskContext>) -> Result<Arc<Self>> {
        let here = Member::of(&session)?.host.member_id();
        let (mut unstarted, mut outlets) = (Vec::new(), HashMap::new());
        for Task { feed, fragment, route, targets } in orders.tasks {
            let receivers = targets.members.clone();
            let (outbox, ends) = Outbox::new(route, targets, here);
            outlets.extend(receivers.into_iter().map(|receiver| (feed, receiver)).zip(ends));
            unstarted.push((fragment, outbox));
        }
        Ok(Arc::new(Self {
            run: Uuid::from_u128(orders.run),
            here,
            peers: orders.peers,
            session,
            gathered: Mutex::new(orders.gathered),
            unstarted: Mutex::new(unstarted),
            outlets: Mutex::new(outlets),
            received: Mutex::default(),
        }))
    }

    /// What another member has asked for, in parcels.
    pub fn serve(self: &Arc<Self>, output: Output) -> Result<SendableRecordBatchStream> {
        let context = || Stop::context(self.session.session_config().clone(), &self.session);
        let parcels = match output {
            Output::Gathered => {
                let (part, (demand, context)) = (self.clone(), context());
                return Ok(on_pool(&Member::of(&context)?.pool, PARCEL.clone(), demand, move || {
                    Ok(stream(PARCEL.clone(), part.gathered(context)?.map(|batch| pack(&batch?))))
                }));
            }
            Output::Work => {
                let (demand, context) = context();
                let held = (demand, self.start(&context)?);
                futures::stream::pending().inspect(move |_| _ = &held).boxed()
            }
            Output::Tally => {
                let (feeds, rows) =
                    self.received().into_iter().map(|(feed, rows)| (feed as u64, rows)).unzip();
                let columns =
                    [feeds, rows].map(|values: Vec<u64>| Arc::new(UInt64Array::from(values)) as ArrayRef);
                let tally = RecordBatch::try_from_iter(["feed", "rows"].into_iter().zip(columns))?;
                futures::stream::iter([pack(&tally)]).boxed()
            }
            Output::Feed { feed, receiver } => self.outlet(feed, self.peers[receiver].id)?,
        };
        Ok(stream(PARCEL.clone(), parcels))
    }

    pub fn received(&self) -> HashMap<usize, u64> {
        self.received.lock().clone()
    }

    /// Its rows of the gathered stage as one stream, in order if that ends with a sort.
    pub fn gathered(self: &Arc<Self>, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let fragment = self.gathered.lock().take().ok_or_else(taken)?;
        interrupt::execute(self.prepare(fragment, &context)?, context)
    }

    pub fn start(self: &Arc<Self>, context: &Arc<TaskContext>) -> Result<Started> {
        let (mut tasks, member) = (JoinSet::new(), Member::of(context)?);
        for (fragment, outbox) in std::mem::take(&mut *self.unstarted.lock()) {
            let (part, outbox, context) = (self.clone(), Arc::new(outbox), context.clone());
            let task = async move { outbox.close(part.produce(fragment, &outbox, context).await) };
            tasks.spawn_on(task, &member.pool);
        }
        Ok(Started { part: self.clone(), _tasks: tasks })
    }

    async fn produce(
        self: Arc<Self>,
        fragment: Fragment,
        outbox: &Arc<Outbox>,
        context: Arc<TaskContext>,
    ) -> Result<()> {
        let plan = match fragment {
            Fragment::Finished(plan) => plan,
            _ => interrupt::stoppable(self.prepare(fragment, &context)?, &context)?,
        };
        let mut streams = JoinSet::new();
        for batches in execute_stream_partitioned(plan, context)? {
            let outbox = outbox.clone();
            streams.spawn(async move { outbox.fill(batches).await });
        }
        while let Some(ended) = streams.join_next().await {
            ended.map_err(|error| internal_datafusion_err!("{error}"))??;
        }
        Ok(())
    }

    fn prepare(self: &Arc<Self>, fragment: Fragment, context: &TaskContext) -> Result<Plan> {
        let placed = match fragment {
            Fragment::Encoded(bytes) => codec::decode(&bytes, &self.session)?,
            // An earlier run of the gather may have left its hash tables there.
            Fragment::Placed(plan) => reset_plan_states(plan)?,
            Fragment::Finished(plan) => return Ok(plan),
        };
        finish(Receive::connect(placed, self)?, context.session_config())
    }

    /// The rows of `feed` that `sender` has for this member.
    pub fn receive(
        self: &Arc<Self>,
        feed: usize,
        sender: MemberId,
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        if sender == self.here {
            return self.outlet(feed, sender);
        }
        let position = |member| self.peers.iter().position(|peer| peer.id == member).ok_or_else(taken);
        let output = Output::Feed { feed, receiver: position(self.here)? };
        let part = self.clone();
        let count = move |batch: &RecordBatch| {
            *part.received.lock().entry(feed).or_default() += batch.num_rows() as u64
        };
        Ok(link::read(self.run, self.peers[position(sender)?].clone(), output, context)
            .inspect_ok(count)
            .boxed())
    }

    fn outlet(&self, feed: usize, receiver: MemberId) -> Result<Batches> {
        self.outlets.lock().remove(&(feed, receiver)).map(Outlet::batches).ok_or_else(taken)
    }
}

fn taken() -> datafusion::common::DataFusionError {
    internal_datafusion_err!("the rows of a stage are no longer there")
}
