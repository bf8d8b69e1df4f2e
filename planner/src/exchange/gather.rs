//! The coordinator's end: it hands out the parts, and reads one stream from each member of a stage.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use futures::{FutureExt, StreamExt, TryStreamExt};
use kindred_catalog::{MemberId, SqlError};
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use super::codec;
use super::link::{self, Handed, Output, Peer};
use super::part::{Fragment, Orders, Part, Started, Task};
use super::sink::Sink;
use super::stage::{Feed, Reason, Source, Stage};
use crate::interrupt::{Demand, Stop};
use crate::leaf::{Leaf, Plan, stream};
use crate::planner::Member;
use crate::semantics::{to_engine_error, to_sql_error};

/// Among a query's extensions, it has members report the rows that they received.
/// Each report that is still due holds a receiver of it.
pub struct Tallying(pub watch::Sender<()>);

#[derive(Debug)]
pub struct Gather {
    pub stage: Arc<Stage>,
    pub reason: Reason,
    /// All that `stage` receives, itself or through another of them.
    pub feeds: Arc<[Feed]>,
    pub coordinator_name: String,
    inputs: Vec<Plan>,
    rows_sent: Arc<AtomicU64>,
    /// The latest run, for each stream that has not joined it yet. Starting a stream again begins another.
    unjoined: Mutex<Vec<Option<Arc<Run>>>>,
}

struct Run {
    id: Uuid,
    own: Arc<Part>,
    /// Why a member could not play its part.
    failure: watch::Sender<Option<SqlError>>,
    _held: (Demand, Started),
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.id.fmt(f)
    }
}

impl Gather {
    pub fn plan(
        stage: Stage,
        reason: Reason,
        feeds: Vec<Feed>,
        inputs: Vec<Plan>,
        coordinator_name: String,
    ) -> Plan {
        let (stage, feeds, (rows_sent, unjoined)) = (Arc::new(stage), feeds.into(), Default::default());
        Self { stage, reason, feeds, coordinator_name, inputs, rows_sent, unjoined }.shown()
    }

    fn shown(self) -> Plan {
        let stage = self.stage.clone();
        let order = stage.whole.downcast_ref::<SortExec>().map(SortExec::expr);
        self.into_plan(stage.whole.schema(), stage.tasks.len(), order)
    }

    fn with(&self, stage: Arc<Stage>, inputs: Vec<Plan>) -> Plan {
        let (feeds, coordinator_name, rows_sent) =
            (self.feeds.clone(), self.coordinator_name.clone(), self.rows_sent.clone());
        Self {
            stage,
            reason: self.reason,
            feeds,
            coordinator_name,
            inputs,
            rows_sent,
            unjoined: Mutex::default(),
        }
        .shown()
    }

    /// The gather whose rows are all of `plan`'s, if its fragment runs on at least `partitions`.
    pub fn at_head_of(plan: &Plan, partitions: usize) -> Option<&Self> {
        if plan.is::<CoalescePartitionsExec>() && plan.fetch().is_none() {
            return Self::at_head_of(plan.children()[0], partitions);
        }
        Self::of(plan).filter(|gather| {
            matches!(gather.reason, Reason::Result) && gather.stage.partition_count >= partitions
        })
    }

    /// Gathers a receipt from each member instead, which inserts its rows under `ticket`.
    pub fn with_sinks(&self, ticket: &[u8]) -> Plan {
        let mut stage = Stage::clone(&self.stage);
        for fragment in stage.tasks.iter_mut().map(|(_, _, fragment)| fragment).chain([&mut stage.whole]) {
            *fragment = Sink::plan(fragment.clone(), ticket.to_vec());
        }
        self.with(Arc::new(stage), self.inputs.clone())
    }

    /// The rows of its own stage that other members have sent.
    pub fn rows_sent(&self) -> u64 {
        self.rows_sent.load(Ordering::Relaxed)
    }

    fn orders(&self, run: Uuid, here: MemberId) -> Result<BTreeMap<MemberId, Orders>> {
        let mut names = BTreeMap::from([(here, &self.coordinator_name)]);
        let fed = self.feeds.iter().filter_map(|feed| match &feed.source {
            Source::Members(stage) => Some(stage),
            Source::Input(_) => None,
        });
        names.extend(
            fed.chain([&*self.stage]).flat_map(|stage| &stage.tasks).map(|(id, name, _)| (*id, name)),
        );
        let peers: Vec<Peer> = names.into_iter().map(|(id, name)| Peer { id, name: name.clone() }).collect();
        let blank = || Orders { run: run.as_u128(), peers: peers.clone(), tasks: Vec::new(), gathered: None };
        let mut orders = BTreeMap::from([(here, blank())]);
        let fragments = |stage: &Stage| -> Result<Vec<(MemberId, Fragment)>> {
            let pair = |(member, _, plan): &(MemberId, String, Plan)| match *member == here {
                true => Ok((here, Fragment::Placed(plan.clone()))),
                false => Ok((*member, Fragment::Encoded(codec::encode(plan.clone())?))),
            };
            stage.tasks.iter().map(pair).collect()
        };
        for (member, fragment) in fragments(&self.stage)? {
            orders.entry(member).or_insert_with(blank).gathered = Some(fragment);
        }
        for feed in self.feeds.iter() {
            let senders = match &feed.source {
                Source::Members(stage) => fragments(stage)?,
                Source::Input(input) => vec![(here, Fragment::Finished(self.inputs[*input].clone()))],
            };
            for (member, fragment) in senders {
                let task = Task {
                    feed: feed.number,
                    fragment,
                    route: feed.route.clone(),
                    targets: feed.targets.clone(),
                };
                orders.entry(member).or_insert_with(blank).tasks.push(task);
            }
        }
        Ok(orders)
    }

    fn launch(&self, context: &Arc<TaskContext>) -> Result<Run> {
        let (id, member) = (Uuid::new_v4(), Member::of(context)?);
        let (here, (demand, ended), failure) =
            (member.host.member_id(), Stop::new(), watch::Sender::new(None));
        let mut all = self.orders(id, here)?;
        let attend = |peer: Peer, handed, has_tasks| -> Result<()> {
            let (feeds, context, failure) = (self.feeds.clone(), context.clone(), failure.clone());
            let (run_ended, query_ended) = (ended.clone().reached(), Stop::of(&context)?.reached());
            let ended = futures::future::select(run_ended.boxed(), query_ended.boxed()).map(drop);
            let tallying = context.session_config().get_extension::<Tallying>().filter(|_| !feeds.is_empty());
            let report = tallying.map(|tallying| tallying.0.subscribe());
            member.pool.spawn(
                Attendant { run: id, peer, feeds, context, failure, report }.attend(handed, has_tasks, ended),
            );
            Ok(())
        };
        let peer = |orders: &Orders, member| orders.peers.iter().find(|peer| peer.id == member).cloned();
        let own = all.remove(&here).ok_or_else(|| codec::malformed("the coordinator has no part"))?;
        for (member, orders) in &all {
            let handed = Handed::of_orders(orders)?;
            peer(orders, *member).map(|peer| attend(peer, handed, !orders.tasks.is_empty())).transpose()?;
        }
        let (own_peer, own) =
            (peer(&own, here).filter(|_| !self.feeds.is_empty()), Part::new(own, context.clone())?);
        own_peer.map(|peer| attend(peer, Handed::Here(own.clone()), false)).transpose()?;
        Ok(Run { id, _held: (demand, own.start(context)?), own, failure })
    }

    fn join(&self, stream: usize, context: &Arc<TaskContext>) -> Result<Arc<Run>> {
        let mut unjoined = self.unjoined.lock();
        if let Some(run) = unjoined.get_mut(stream).and_then(Option::take) {
            return Ok(run);
        }
        let run = Arc::new(self.launch(context)?);
        *unjoined = (0..self.stage.tasks.len()).map(|other| (other != stream).then(|| run.clone())).collect();
        Ok(run)
    }
}

/// The rows that members have sent each other for all the gathers of a plan.
pub fn rows_sent(plan: &Plan) -> u64 {
    let own = |gather: &Gather| gather.rows_sent() + gather.feeds.iter().map(Feed::rows_sent).sum::<u64>();
    Gather::of(plan).map_or(0, own) + plan.children().into_iter().map(rows_sent).sum::<u64>()
}

impl Leaf for Gather {
    const NAME: &'static str = "Gather";

    fn execute(&self, position: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let ((id, name, fragment), run) =
            (self.stage.tasks[position].clone(), self.join(position, &context)?);
        let batches = if id == Member::of(&context)?.host.member_id() {
            run.own.gathered(context)?.boxed()
        } else {
            let rows_sent = self.rows_sent.clone();
            let count = move |batch: &RecordBatch| {
                _ = rows_sent.fetch_add(batch.num_rows() as u64, Ordering::Relaxed)
            };
            link::read(run.id, Peer { id, name }, Output::Gathered, context).inspect_ok(count).boxed()
        };
        let failure = run.failure.subscribe();
        let batches =
            futures::stream::try_unfold((batches, failure, run), async |(mut batches, mut failure, run)| {
                let failed = failure.wait_for(Option::is_some).map(|failure| failure.ok()?.clone());
                let batch = tokio::select! {
                    biased;
                    batch = batches.try_next() => batch?,
                    Some(error) = failed => return Err(to_engine_error(error)),
                };
                Ok(batch.map(|batch| (batch, (batches, failure, run))))
            });
        Ok(stream(fragment.schema(), batches))
    }

    fn inputs(&self) -> &[Plan] {
        &self.inputs
    }

    fn over(&self, inputs: Vec<Plan>) -> Option<Plan> {
        Some(self.with(self.stage.clone(), inputs))
    }
}

/// Keeps one member at its part until the run ends.
struct Attendant {
    run: Uuid,
    peer: Peer,
    feeds: Arc<[Feed]>,
    context: Arc<TaskContext>,
    failure: watch::Sender<Option<SqlError>>,
    report: Option<watch::Receiver<()>>,
}

impl Attendant {
    async fn attend(self, handed: Handed, has_tasks: bool, ended: impl Future<Output = ()>) {
        let own = if let Handed::Here(part) = &handed { Some(part.clone()) } else { None };
        let work = async {
            if has_tasks {
                self.read(Output::Work).try_next().await?;
            }
            Ok(())
        };
        let tally = async {
            ended.await;
            self.tally(own).await
        };
        let outcome = tokio::select! {
            Err(error) = handed.lend(self.run, &self.peer, &self.context) => Err(error),
            Err(error) = work => Err(error),
            tallied = tally => tallied,
        };
        if let Err(error) = outcome {
            self.failure.send_replace(Some(to_sql_error(error)));
        }
    }

    fn read(&self, output: Output) -> link::Batches {
        link::read(self.run, self.peer.clone(), output, self.context.clone())
    }

    async fn tally(&self, own: Option<Arc<Part>>) -> Result<()> {
        if self.report.is_none() {
            return Ok(());
        }
        let received = match own {
            Some(part) => part.received(),
            None => {
                let tally =
                    self.read(Output::Tally).try_next().await?.ok_or_else(|| codec::malformed("no tally"))?;
                let [feeds, rows] =
                    [0, 1].map(|column| tally.column(column).as_primitive::<UInt64Type>().values());
                feeds.iter().zip(rows).map(|(&feed, &rows)| (feed as usize, rows)).collect()
            }
        };
        for feed in self.feeds.iter() {
            feed.rows_sent.fetch_add(received.get(&feed.number).copied().unwrap_or(0), Ordering::Relaxed);
        }
        Ok(())
    }
}
