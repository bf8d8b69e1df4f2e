//! A member's planner: takes a logical plan through every stage, and runs it on the query threads.

use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::combine_partial_final_agg::CombinePartialFinalAggregate;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_optimizer::limit_pushdown::LimitPushdown;
use datafusion::physical_optimizer::output_requirements::OutputRequirements;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::prelude::SessionConfig;
use datafusion_distributed::Worker;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kindred_catalog::SqlError;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::exchange::Tallying;
use crate::host::{Host, Layout};
use crate::interrupt::{self, Stop};
use crate::leaf::{Leaf, Plan};
use crate::placement::place;
use crate::runs::{RunsExec, fuse};
use crate::semantics::{self, to_sql_error};
use crate::statistics::Samples;
use crate::{exchange, explain};

/// A plan with no more expression nodes than this is placed in about a millisecond.
const SMALL_PLAN_NODES_MAX: usize = 200;
/// What a step counts for among them.
const STEP_NODES: usize = 10;

type Rule = Box<dyn PhysicalOptimizerRule + Send + Sync>;

/// DataFusion's rules that spread stock operators over a member's threads. Those that move filters
/// at run time, or answer from statistics, are left out.
static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    vec![
        Box::new(OutputRequirements::new_add_mode()),
        Box::new(EnsureRequirements::new()),
        Box::new(crate::sorts::RestoreSorts),
        Box::new(CombinePartialFinalAggregate::new()),
        Box::new(OutputRequirements::new_remove_mode()),
        Box::new(LimitPushdown::new()),
        Box::new(SanityCheckPlan::new()),
    ]
});

/// What operators need of the member that they run on. They find it in their task's context.
pub(crate) struct Member {
    pub host: Arc<dyn Host>,
    pub pool: Handle,
}

impl Member {
    pub fn of(context: &TaskContext) -> Result<Arc<Self>> {
        context
            .session_config()
            .get_extension()
            .ok_or_else(|| internal_datafusion_err!("the task has no member"))
    }
}

/// Makes a placed plan or fragment ready to run on this member.
pub(crate) fn finish(plan: Plan, config: &SessionConfig) -> Result<Plan> {
    let plan = fuse(plan, config.target_partitions())?;
    if RunsExec::of(&plan).is_some() && plan.children().is_empty() {
        return Ok(plan);
    }
    RULES.iter().try_fold(plan, |plan, rule| rule.optimize(plan, config.options()))
}

pub struct Planner {
    member: Arc<Member>,
    /// Shared by all statements, since a bound plan carries whatever its session set.
    state: SessionState,
    context: Arc<TaskContext>,
    worker: Arc<Worker>,
    samples: Samples,
}

pub struct PlacedPlan(Plan);

impl Planner {
    /// Queries will run on `pool`, which has `threads` threads.
    pub fn new(host: Arc<dyn Host>, pool: Handle, threads: usize) -> Self {
        let member = Arc::new(Member { host, pool });
        let config = SessionConfig::new().with_target_partitions(threads).with_extension(member.clone());
        // Placement chooses how each join is spread over threads.
        let config = config.with_round_robin_repartition(false).with_repartition_joins(false);
        // Physical rules wait until the plan is placed: see `finish`.
        let state =
            semantics::session(exchange::configure(config)).with_physical_optimizer_rules(Vec::new()).build();
        let context = state.task_ctx();
        let worker = Arc::new(exchange::worker(context.clone()));
        Self { member, context, state, worker, samples: Samples::default() }
    }

    /// The service that runs other coordinators' fragments here.
    pub fn worker(&self) -> Worker {
        Worker::clone(&self.worker)
    }

    pub async fn plan(&self, plan: &LogicalPlan, layout: &dyn Layout) -> Result<PlacedPlan, SqlError> {
        let placing = async {
            let plan = self.state.create_physical_plan(plan).await?;
            let placed = place(plan, layout, self.member.host.as_ref(), &self.samples)?;
            finish(placed, self.state.config())
        };
        // The caller's thread also answers pings, so it must hand its other work on before a long task.
        let placed = if is_large(plan) {
            block_in_place(|| Handle::current().block_on(placing))
        } else {
            placing.await
        };
        placed.map(PlacedPlan).map_err(to_sql_error)
    }

    /// Starts the plan on the query threads. Dropping the stream stops it, on every member.
    pub fn execute(&self, plan: &PlacedPlan) -> BoxStream<'static, Result<RecordBatch, SqlError>> {
        self.start(plan, self.state.config().clone())
    }

    /// Runs the plan, and counts the rows that members send each other. Returns how many it gave.
    pub async fn analyze(&self, plan: &PlacedPlan) -> Result<usize, SqlError> {
        let tallying = Arc::new(Tallying(watch::Sender::new(())));
        let batches = self.start(plan, self.state.config().clone().with_extension(tallying.clone()));
        let rows = batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await?;
        tallying.0.closed().await;
        Ok(rows)
    }

    fn start(
        &self,
        plan: &PlacedPlan,
        config: SessionConfig,
    ) -> BoxStream<'static, Result<RecordBatch, SqlError>> {
        let (demand, context) = Stop::context(config.with_extension(self.worker.clone()), &self.context);
        let (schema, plan) = (plan.0.schema(), plan.0.clone());
        let batches =
            exchange::on_pool(&self.member.pool, schema, demand, || interrupt::execute(plan, context));
        batches.map_err(to_sql_error).boxed()
    }

    /// The plan in words. Once it has run, each move also says how many rows were sent.
    pub fn explain(
        &self,
        plan: &PlacedPlan,
        layout: &dyn Layout,
        has_run: bool,
    ) -> Result<Vec<String>, SqlError> {
        let coordinator = layout.member_name(self.member.host.member_id());
        explain::lines(&plan.0, &coordinator, self.state.config(), has_run).map_err(to_sql_error)
    }
}

fn is_large(plan: &LogicalPlan) -> bool {
    let mut nodes = 0;
    let mut count = |weight: usize| {
        nodes += weight;
        Ok(if nodes > SMALL_PLAN_NODES_MAX { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    let _ = plan.apply(|step| {
        count(STEP_NODES)?.visit_children(|| step.apply_expressions(|expr| expr.apply(|_| count(1))))
    });
    nodes > SMALL_PLAN_NODES_MAX
}

impl PlacedPlan {
    /// Whether members finish its rows, in all of `partition_count` partitions. A plan that reads only
    /// some is likely to have few rows, which are inserted more cheaply through the coordinator.
    pub fn suits_sinks(&self, partition_count: u16) -> bool {
        exchange::Gather::at_head_of(&self.0, partition_count.into()).is_some()
    }

    /// A plan in which each member hands its rows to `Host::insert`. Its one column has their receipts.
    pub fn with_sinks(&self, ticket: &[u8]) -> Result<Self, SqlError> {
        let gather = exchange::Gather::at_head_of(&self.0, 0);
        gather
            .map(|gather| Self(gather.with_sinks(ticket)))
            .ok_or_else(|| SqlError::internal("the plan does not suit sinks"))
    }

    /// The rows that members sent each other, once the plan has been analyzed.
    pub fn rows_sent(&self) -> u64 {
        exchange::rows_sent(&self.0)
    }
}
