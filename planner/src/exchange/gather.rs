//! The coordinator's end: one stream of rows from each member that runs a fragment.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_distributed::{
    DistributedExec, DistributedExt, NetworkBoundary, NetworkCoalesceExec, RouteTasksEvent,
    RouteTasksEventResponse, Stage,
};
use futures::TryStreamExt;
use kindred_catalog::{MemberId, SqlError};
use uuid::Uuid;

use super::sink::Sink;
use super::url_of;
use super::worker::run_here;
use crate::leaf::{Leaf, Plan, estimated_rows};
use crate::planner::Member;
use crate::semantics::{carried, to_engine_error};
use crate::table_scan::TableScan;

/// Why rows travel.
#[derive(Clone, Copy, Debug)]
pub enum Reason {
    Result,
    PartialStates,
    SortedRows,
    TopRows(usize),
    Join,
    Step,
}

#[derive(Debug)]
pub struct Gather {
    /// The fragment, over the partitions of all its members.
    pub whole: Plan,
    /// Each member, its name, and the fragment narrowed to its partitions.
    pub tasks: Vec<(MemberId, String, Plan)>,
    pub reason: Reason,
    rows_sent: Arc<AtomicU64>,
}

impl Gather {
    pub fn plan(whole: &Plan, tasks: Vec<(MemberId, String, Plan)>, reason: Reason) -> Plan {
        let (order, streams) = (whole.downcast_ref::<SortExec>().map(SortExec::expr), tasks.len());
        Self { whole: whole.clone(), tasks, reason, rows_sent: Arc::default() }.into_plan(
            whole.schema(),
            streams,
            order,
        )
    }

    /// The gather whose rows are all of `plan`'s, if its fragment reads at least `partitions`.
    pub fn at_head_of(plan: &Plan, partitions: usize) -> Option<&Self> {
        if plan.is::<CooperativeExec>() || plan.is::<CoalescePartitionsExec>() && plan.fetch().is_none() {
            return Self::at_head_of(plan.children()[0], partitions);
        }
        let reads_enough =
            |step: &Plan| Ok(TableScan::of(step).is_some_and(|scan| scan.partitions.len() >= partitions));
        Self::of(plan).filter(|gather| {
            matches!(gather.reason, Reason::Result) && gather.whole.exists(reads_enough).unwrap_or(false)
        })
    }

    /// Gathers a receipt from each member instead, which inserts its rows under `ticket`.
    pub fn with_sinks(&self, ticket: &[u8]) -> Plan {
        let sink = |fragment: &Plan| Sink { fragment: fragment.clone(), ticket: ticket.to_vec() }.plan();
        let tasks = self.tasks.iter().map(|(member, name, fragment)| (*member, name.clone(), sink(fragment)));
        Self::plan(&sink(&self.whole), tasks.collect(), Reason::Result)
    }

    pub fn rows_sent(&self) -> u64 {
        self.rows_sent.load(Ordering::Relaxed)
    }
}

/// The rows that other members have sent to all the gathers of a plan.
pub fn rows_sent(plan: &Plan) -> u64 {
    Gather::of(plan).map_or_else(|| plan.children().into_iter().map(rows_sent).sum(), Gather::rows_sent)
}

impl Leaf for Gather {
    const NAME: &'static str = "Gather";

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (member, name, fragment) = self.tasks[stream].clone();
        if member == Member::of(&context)?.host.member_id() {
            return run_here(fragment, context);
        }
        let (schema, rows_sent) = (fragment.schema(), self.rows_sent.clone());
        let batches = run_on(member, fragment, &context)?
            .map_err(move |error| blame(&name, error))
            .inspect_ok(move |batch| {
                rows_sent.fetch_add(batch.num_rows() as u64, Ordering::Relaxed);
            });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }

    fn estimated_rows(&self) -> Option<usize> {
        estimated_rows(&self.whole)
    }
}

fn run_on(member: MemberId, mut fragment: Plan, context: &TaskContext) -> Result<SendableRecordBatchStream> {
    if fragment.output_partitioning().partition_count() > 1 {
        fragment = Arc::new(CoalescePartitionsExec::new(fragment));
    }
    let boundary = NetworkCoalesceExec::try_new(fragment, 1, 1)?;
    let Stage::Local(mut stage) = boundary.input_stage().clone() else {
        return internal_err!("a new stage is already remote");
    };
    stage.query_id = Uuid::new_v4();
    let boundary = boundary.with_input_stage(Stage::Local(stage))?;

    let url = url_of(member)?;
    let route = move |_: RouteTasksEvent| Some(Ok(RouteTasksEventResponse::new(vec![url.clone()])));
    let config = context.session_config().clone().with_distributed_route_tasks_handler(route);
    // Functions travel by name, so encoding needs none of them.
    let context = TaskContext::new(
        None,
        String::new(),
        config,
        Default::default(),
        Default::default(),
        Default::default(),
        Default::default(),
        context.runtime_env(),
    );
    DistributedExec::new(boundary).execute(0, Arc::new(context))
}

/// An error that the fragment raised passes as it is. Any other means that the member did not answer.
fn blame(member: &str, error: DataFusionError) -> DataFusionError {
    to_engine_error(
        carried(&error)
            .unwrap_or_else(|| SqlError::conflict(format!("Member \"{member}\" stopped sending rows."))),
    )
}
