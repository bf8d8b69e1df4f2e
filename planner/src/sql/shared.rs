//! Rows that a statement reads more than once, and that could differ if they were computed twice.
//!
//! Each reader gets a plan of its own. The first to start runs it and keeps the rows on the
//! coordinator, and the others never run theirs.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::TableType;
use datafusion::error::{DataFusionError, Result as EngineResult};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, collect};
use futures::{TryStreamExt, stream};
use kindred_catalog::{Result, SqlError};
use tokio::sync::OnceCell;

use super::binder::Binder;
use super::plans;
use crate::leaf::{self, Plan};

type Kept = Arc<OnceCell<Vec<RecordBatch>>>;

#[derive(Debug)]
pub(super) struct Shared {
    plan: LogicalPlan,
    rows: Kept,
}

/// The plan whose rows a scan reads, if they are shared.
pub(super) fn source_of(scan: &LogicalPlan) -> Option<&LogicalPlan> {
    Some(&plans::provider::<Shared>(scan)?.plan)
}

impl Binder<'_> {
    /// A table of the values `exprs` of each row. The plan must not read an outer query.
    pub fn share(&mut self, plan: LogicalPlan, exprs: Vec<Expr>) -> Result<Arc<Shared>> {
        let exprs = exprs.into_iter().map(|expr| plans::named(expr, &self.fresh("shared"))).collect();
        Ok(Arc::new(Shared { plan: plans::project(plan, exprs)?, rows: Kept::default() }))
    }

    /// A plan with the same columns whose copies all give the same rows, as far as that can be had.
    pub fn repeatable(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        if plans::is_repeatable(&plan) {
            return Ok(plan);
        }
        if plans::reads_outer_query(&plan) {
            return if plans::has_volatile(&plan) { Err(volatile_twice()) } else { Ok(plan) };
        }
        let (columns, exprs) = (plan.schema().columns(), plans::columns_of(&plan));
        let table = self.share(plan, exprs)?;
        let scan = plans::scan(self.fresh_qualifier("shared"), table)?;
        let renamed = plans::columns_of(&scan).into_iter().zip(&columns);
        plans::project(scan, renamed.map(|(expr, column)| plans::named(expr, column)).collect())
    }
}

pub(super) fn volatile_twice() -> SqlError {
    SqlError::unsupported("reading volatile rows twice inside a correlated subquery")
}

#[async_trait]
impl TableProvider for Shared {
    fn schema(&self) -> SchemaRef {
        self.plan.schema().inner().clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> EngineResult<Plan> {
        let input = session.create_physical_plan(&self.plan).await?;
        let columns = projection.cloned().unwrap_or_else(|| (0..input.schema().fields().len()).collect());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(self.schema().project(&columns)?)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Ok(Arc::new(SharedExec { input, columns, rows: self.rows.clone(), properties: Arc::new(properties) }))
    }
}

#[derive(Clone, Debug)]
struct SharedExec {
    input: Plan,
    columns: Vec<usize>,
    rows: Kept,
    properties: Arc<PlanProperties>,
}

impl DisplayAs for SharedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for SharedExec {
    fn name(&self) -> &str {
        "Compute once for all readers"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&leaf::Expr) -> EngineResult<TreeNodeRecursion>,
    ) -> EngineResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> EngineResult<Plan> {
        Ok(Arc::new(Self { input: children.remove(0), ..Self::clone(&self) }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> EngineResult<SendableRecordBatchStream> {
        let (this, schema) = (self.clone(), self.schema());
        let batches = async move {
            let kept = this.rows.get_or_try_init(|| collect(this.input.clone(), context)).await?.clone();
            let read = move |batch: RecordBatch| Ok(batch.project(&this.columns)?);
            Ok::<_, DataFusionError>(stream::iter(kept.into_iter().map(read)))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, stream::once(batches).try_flatten())))
    }
}
