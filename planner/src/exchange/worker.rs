//! The receiving end: runs a fragment that another member sent.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_distributed::{
    DistributedExt, Worker, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext,
};
use futures::TryStreamExt;

use super::on_pool;
use crate::leaf::{Leaf, Plan};
use crate::planner::{Member, finish};
use crate::semantics::{to_engine_error, to_sql_error};

pub fn worker(member: Arc<Member>) -> Worker {
    Worker::from_session_builder(move |mut task: WorkerQueryContext| {
        let config = task.builder.config().take().unwrap_or_default();
        std::future::ready(Ok(member.session(config.with_distributed_worker_plan_rewrite_handler(wrap))))
    })
}

fn wrap(event: WorkerPlanRewriteEvent) -> Result<WorkerPlanRewriteEventResponse> {
    let schema = event.plan.schema();
    Ok(WorkerPlanRewriteEventResponse::new(Task(event.plan).into_plan(schema, 1, None)))
}

#[derive(Debug)]
struct Task(Plan);

impl Leaf for Task {
    const NAME: &'static str = "Task";

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let fragment = self.0.clone();
        let batches =
            on_pool(&Member::of(&context)?.pool, fragment.schema(), move || run_here(fragment, context));
        // Every error leaves as one of ours, which tells it from a failure of the connection.
        let batches = batches.map_err(|error| to_engine_error(to_sql_error(error)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.0.schema(), batches)))
    }

    fn estimated_rows(&self) -> Option<usize> {
        None
    }
}

/// All of a fragment's rows as one stream, in order if it ends with a sort.
pub fn run_here(fragment: Plan, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
    execute_stream(finish(fragment, context.session_config())?, context)
}
