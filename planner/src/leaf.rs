//! One adapter that shows our own operators to DataFusion, as steps that it cannot look into.

use std::fmt::{self, Debug};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::Stream;

pub type Plan = Arc<dyn ExecutionPlan>;
pub type Expr = Arc<dyn PhysicalExpr>;

pub trait Leaf: Debug + Send + Sync + Sized + 'static {
    const NAME: &'static str;

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream>;

    /// The few that have inputs show them, so that DataFusion's rules reach the steps below.
    fn inputs(&self) -> &[Plan] {
        &[]
    }

    /// The same step over other inputs, if it has any.
    fn over(&self, _inputs: Vec<Plan>) -> Option<Plan> {
        None
    }

    /// A leaf never claims DataFusion's hash partitioning, so no rule can take ours for it.
    fn into_plan(self, schema: SchemaRef, streams: usize, order: Option<&LexOrdering>) -> Plan {
        let properties = PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, order.cloned()),
            Partitioning::UnknownPartitioning(streams),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        self.with_properties(Arc::new(properties))
    }

    fn with_properties(self, properties: Arc<PlanProperties>) -> Plan {
        Arc::new(LeafExec { leaf: self, properties })
    }

    fn of(plan: &Plan) -> Option<&Self> {
        plan.downcast_ref::<LeafExec<Self>>().map(|exec| &exec.leaf)
    }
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
        self.leaf.inputs().iter().collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(self.leaf.over(inputs).unwrap_or(self))
    }

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.leaf.execute(stream, context)
    }
}

pub fn stream(
    schema: SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> SendableRecordBatchStream {
    Box::pin(RecordBatchStreamAdapter::new(schema, batches))
}
