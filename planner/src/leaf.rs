//! One adapter that shows our own operators to DataFusion, as leaves that it cannot look into.

use std::fmt::{self, Debug};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs, StatisticsContext,
};

pub type Plan = Arc<dyn ExecutionPlan>;
pub type Expr = Arc<dyn PhysicalExpr>;

pub trait Leaf: Debug + Send + Sync + Sized + 'static {
    const NAME: &'static str;

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream>;

    /// A guess, which only chooses the sides of a join.
    fn estimated_rows(&self) -> Option<usize>;

    /// A leaf never claims DataFusion's hash partitioning, so no rule can take ours for it.
    fn into_plan(self, schema: SchemaRef, streams: usize, order: Option<&LexOrdering>) -> Plan {
        let properties = PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, order.cloned()),
            Partitioning::UnknownPartitioning(streams),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(LeafExec { leaf: self, properties: Arc::new(properties) })
    }

    fn of(plan: &Plan) -> Option<&Self> {
        plan.downcast_ref::<LeafExec<Self>>().map(|exec| &exec.leaf)
    }
}

pub fn estimated_rows(plan: &Plan) -> Option<usize> {
    let statistics = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new()).ok()?;
    statistics.num_rows.get_value().copied()
}

#[derive(Debug)]
struct LeafExec<L> {
    leaf: L,
    properties: Arc<PlanProperties>,
}

impl<L: Leaf> DisplayAs for LeafExec<L> {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(L::NAME)
    }
}

impl<L: Leaf> ExecutionPlan for LeafExec<L> {
    fn name(&self) -> &str {
        L::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.leaf.execute(stream, context)
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        // Never exact: DataFusion would answer from exact figures without reading.
        let rows = self.leaf.estimated_rows().map_or(Precision::Absent, Precision::Inexact);
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
