//! Stops the work of a query that nobody reads any more.
//!
//! A task can be ended only where it yields. So steps that make rows yield every few milliseconds.
//! DataFusion's joins do not yield while no pair meets their condition, so that condition fails instead.

use std::cell::Cell;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, exec_err, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::prelude::SessionConfig;
use futures::StreamExt;
use tokio::sync::watch;

use crate::leaf::{Expr, Leaf, Plan};
use crate::runs::RunsExec;

/// How long a task may keep its thread.
const TURN: Duration = Duration::from_millis(5);

/// Work goes on for as long as this is held.
pub type Demand = watch::Sender<()>;

/// Tells whether a `Demand` has been dropped.
#[derive(Clone, Debug)]
pub struct Stop(watch::Receiver<()>);

impl Stop {
    pub fn new() -> (Demand, Self) {
        let (demand, stop) = watch::channel(());
        (demand, Self(stop))
    }

    pub fn of(context: &TaskContext) -> Result<Self> {
        let stop = context.session_config().get_extension::<Self>();
        stop.as_deref().cloned().ok_or_else(|| internal_datafusion_err!("the task cannot be stopped"))
    }

    pub async fn reached(mut self) {
        let _ = self.0.changed().await;
    }

    /// A context for work that lasts as long as the demand. A running plan looks up no function.
    pub fn context(config: SessionConfig, base: &TaskContext) -> (Demand, Arc<TaskContext>) {
        let (demand, stop) = Self::new();
        let (config, runtime) = (config.with_extension(Arc::new(stop)), base.runtime_env());
        let (scalar, higher_order, aggregate, window) = Default::default();
        let context =
            TaskContext::new(None, String::new(), config, scalar, higher_order, aggregate, window, runtime);
        (demand, Arc::new(context))
    }
}

/// Lets other tasks have the thread, if this one's turn is over.
pub async fn breathe() {
    thread_local!(static TURN_START: Cell<Instant> = Cell::new(Instant::now()));
    if TURN_START.get().elapsed() >= TURN {
        TURN_START.set(Instant::now());
        tokio::task::yield_now().await;
    }
}

/// All of a finished plan's rows, as one stream.
pub fn execute(plan: Plan, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
    execute_stream(stoppable(plan, &context)?, context)
}

pub fn stoppable(plan: Plan, context: &TaskContext) -> Result<Plan> {
    let stop = Stop::of(context)?;
    let watched = |filter: &JoinFilter| {
        let condition = Arc::new(Watched { condition: filter.expression().clone(), stop: stop.clone() });
        JoinFilter::new(condition, filter.column_indices().to_vec(), filter.schema().clone())
    };
    let rewrite = |step: Plan| {
        let step = if let Some(join) = step.downcast_ref::<HashJoinExec>() {
            join.builder().with_filter(join.filter().map(watched)).build_exec()?
        } else if let Some(join) = step.downcast_ref::<NestedLoopJoinExec>() {
            let (left, right) = (join.left().clone(), join.right().clone());
            let (filter, columns) = (join.filter().map(watched), join.projection().as_deref().map(Vec::from));
            Arc::new(NestedLoopJoinExec::try_new(left, right, filter, join.join_type(), columns)?)
        } else if step.is::<CrossJoinExec>()
            || step.is::<UnnestExec>()
            || step.is::<SortExec>()
            || step.is::<AggregateExec>()
            || step.children().is_empty() && RunsExec::of(&step).is_none()
        {
            step
        } else {
            return Ok(Transformed::no(step));
        };
        Ok(Transformed::yes(Breathing::plan(step)))
    };
    plan.transform_up(rewrite).data()
}

#[derive(Debug)]
struct Breathing([Plan; 1]);

impl Breathing {
    fn plan(input: Plan) -> Plan {
        let properties = input.properties().clone();
        Self([input]).with_properties(properties)
    }
}

impl Leaf for Breathing {
    const NAME: &'static str = "Breathing";

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.0[0].execute(stream, context)?.then(async |batch| {
            breathe().await;
            batch
        });
        Ok(crate::leaf::stream(self.0[0].schema(), batches))
    }

    fn inputs(&self) -> &[Plan] {
        &self.0
    }

    fn over(&self, mut inputs: Vec<Plan>) -> Option<Plan> {
        inputs.pop().map(Self::plan)
    }
}

/// A condition that fails once the query has been stopped.
#[derive(Debug)]
struct Watched {
    condition: Expr,
    stop: Stop,
}

impl PartialEq for Watched {
    fn eq(&self, other: &Self) -> bool {
        self.condition.eq(&other.condition)
    }
}

impl Eq for Watched {}

impl Hash for Watched {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.condition.hash(state);
    }
}

impl fmt::Display for Watched {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.fmt_sql(f)
    }
}

impl PhysicalExpr for Watched {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        if self.stop.0.has_changed().is_err() {
            return exec_err!("the query was stopped");
        }
        self.condition.evaluate(batch)
    }

    fn return_field(&self, input: &Schema) -> Result<FieldRef> {
        self.condition.return_field(input)
    }

    fn children(&self) -> Vec<&Expr> {
        vec![&self.condition]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Expr>) -> Result<Expr> {
        Ok(Arc::new(Self { condition: children.remove(0), stop: self.stop.clone() }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.condition.fmt_sql(f)
    }
}
