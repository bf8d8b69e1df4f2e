//! Runs `WITH RECURSIVE`: a seed, and then a step on the rows last found, until it finds none.
//!
//! The parts of the step that do not read those rows are the same in every round. They are placed like
//! any query and computed once. The rest runs on the coordinator, and keeps its hash tables of them.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, replace_children_if_necessary};
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, collect, execute_stream,
};
use futures::future::try_join_all;
use futures::{TryStreamExt, stream};

use crate::interrupt::{breathe, stoppable};
use crate::leaf::{self, Leaf, Plan};
use crate::planner::finish;

/// A recursive query as a table. Its seed, its step and `last_round` have the same columns.
#[derive(Debug)]
pub(crate) struct Recursion {
    pub seed: LogicalPlan,
    pub step: LogicalPlan,
    pub last_round: Arc<LastRound>,
    /// For `UNION` without `ALL`, the columns that tell rows apart.
    pub distinct_by: Option<Vec<usize>>,
}

/// The table that a step reads.
#[derive(Debug)]
pub(crate) struct LastRound {
    /// Nothing else in the statement has it.
    pub name: String,
    pub schema: SchemaRef,
}

fn chosen(schema: &SchemaRef, projection: Option<&Vec<usize>>) -> Vec<usize> {
    projection.cloned().unwrap_or_else(|| (0..schema.fields().len()).collect())
}

#[async_trait]
impl TableProvider for LastRound {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let columns = chosen(&self.schema, projection);
        let schema = Arc::new(self.schema.project(&columns)?);
        Ok(Held::plan(Source::Round(self.name.clone(), columns), schema, Vec::new()))
    }
}

#[async_trait]
impl TableProvider for Recursion {
    fn schema(&self) -> SchemaRef {
        self.last_round.schema()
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
    ) -> Result<Plan> {
        let (name, mut inputs) =
            (&self.last_round.name, vec![session.create_physical_plan(&self.seed).await?]);
        let step = session.create_physical_plan(&self.step).await?.transform_down(|part| {
            if reads_round(&part, name) {
                return Ok(Transformed::no(part));
            }
            let held = Held::plan(Source::Input(inputs.len()), part.schema(), Vec::new());
            inputs.push(part);
            Ok(Transformed::new(held, true, TreeNodeRecursion::Jump))
        })?;
        // Joins hash the side that never changes.
        let step = step.data.transform_up(|part| match part.downcast_ref::<HashJoinExec>() {
            Some(join) if reads_round(join.left(), name) => {
                join.swap_inputs(PartitionMode::CollectLeft).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(part)),
        })?;
        let columns = chosen(&self.schema(), projection);
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(self.schema().project(&columns)?)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Arc::new(RecursionExec {
            inputs,
            step: finish(step.data, &session.config().clone().with_target_partitions(1))?,
            last_round: self.last_round.clone(),
            distinct_by: self.distinct_by.clone(),
            columns,
            properties: Arc::new(properties),
        }))
    }
}

/// A leaf of a step, which is given its rows when the step runs.
#[derive(Debug)]
struct Held {
    source: Source,
    schema: SchemaRef,
    rows: Vec<RecordBatch>,
}

#[derive(Clone, Debug)]
enum Source {
    /// Some columns of the last round of the named recursion.
    Round(String, Vec<usize>),
    Input(usize),
}

impl Held {
    fn plan(source: Source, schema: SchemaRef, rows: Vec<RecordBatch>) -> Plan {
        Self { source, schema: schema.clone(), rows }.into_plan(schema, 1, None)
    }
}

impl Leaf for Held {
    const NAME: &'static str = "Held";

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = stream::iter(self.rows.clone().into_iter().map(Ok));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), rows)))
    }
}

fn reads_round(plan: &Plan, name: &str) -> bool {
    Held::of(plan).is_some_and(|held| matches!(&held.source, Source::Round(own, _) if own == name))
        || plan.children().into_iter().any(|input| reads_round(input, name))
}

#[derive(Clone, Debug)]
pub(crate) struct RecursionExec {
    /// The seed, then the parts of the step that never change.
    inputs: Vec<Plan>,
    step: Plan,
    last_round: Arc<LastRound>,
    distinct_by: Option<Vec<usize>>,
    columns: Vec<usize>,
    properties: Arc<PlanProperties>,
}

impl DisplayAs for RecursionExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for RecursionExec {
    fn name(&self) -> &str {
        "Repeat the recursive step until it finds no rows"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&leaf::Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self { inputs, ..Self::clone(&self) }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let key = |&column: &usize| SortField::new(self.last_round.schema.field(column).data_type().clone());
        let rounds = Rounds {
            keys: RowConverter::new(self.distinct_by.iter().flatten().map(key).collect())?,
            running: execute_stream(self.inputs[0].clone(), context.clone())?,
            exec: self.clone(),
            context,
            step: None,
            found: Vec::new(),
            seen: HashSet::new(),
        };
        let batches = stream::try_unfold(rounds, |mut rounds| async move {
            rounds.next().await.map(|batch| batch.map(|batch| (batch, rounds)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

struct Rounds {
    exec: RecursionExec,
    context: Arc<TaskContext>,
    running: SendableRecordBatchStream,
    /// With the rows of its inputs, once a round has needed them.
    step: Option<Plan>,
    /// What this round has found so far.
    found: Vec<RecordBatch>,
    keys: RowConverter,
    seen: HashSet<Box<[u8]>>,
}

impl Rounds {
    /// A round starts only when its rows are asked for, so a `LIMIT` ends an endless recursion.
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            breathe().await;
            match self.running.try_next().await? {
                Some(batch) => {
                    let batch = self.unseen(batch)?;
                    if batch.num_rows() > 0 {
                        self.found.push(batch.clone());
                        return Ok(Some(batch.project(&self.exec.columns)?));
                    }
                }
                None if self.found.is_empty() => return Ok(None),
                None => self.start_round().await?,
            }
        }
    }

    fn unseen(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let batch = RecordBatch::try_new(self.exec.last_round.schema(), batch.columns().to_vec())?;
        let Some(columns) = &self.exec.distinct_by else { return Ok(batch) };
        let keys = self.keys.convert_columns(batch.project(columns)?.columns())?;
        let is_new: Vec<bool> = keys.iter().map(|key| self.seen.insert(key.data().into())).collect();
        Ok(filter_record_batch(&batch, &is_new.into())?)
    }

    async fn start_round(&mut self) -> Result<()> {
        let step = match self.step.clone() {
            Some(step) => step,
            None => {
                let inputs =
                    self.exec.inputs[1..].iter().map(|input| collect(input.clone(), self.context.clone()));
                let inputs = try_join_all(inputs).await?;
                let rows = |source: &Source| match source {
                    Source::Input(number) => Ok(Some(inputs[number - 1].clone())),
                    Source::Round(..) => Ok(None),
                };
                self.step.insert(stoppable(refilled(&self.exec.step, &rows, false)?, &self.context)?).clone()
            }
        };
        let found = std::mem::take(&mut self.found);
        let rows = |source: &Source| match source {
            Source::Round(_, columns) => {
                found.iter().map(|batch| Ok(batch.project(columns)?)).collect::<Result<_>>().map(Some)
            }
            Source::Input(_) => Ok(None),
        };
        self.running = execute_stream(refilled(&step, &rows, true)?, self.context.clone())?;
        Ok(())
    }
}

/// A plan that can run afresh, whose leaves have the `rows` given for them.
fn refilled(
    plan: &Plan,
    rows: &impl Fn(&Source) -> Result<Option<Vec<RecordBatch>>>,
    keeps_tables: bool,
) -> Result<Plan> {
    if let Some(Held { source, schema, .. }) = Held::of(plan) {
        return Ok(rows(source)?
            .map_or_else(|| plan.clone(), |rows| Held::plan(source.clone(), schema.clone(), rows)));
    }
    let inputs = plan.children().into_iter().map(|input| refilled(input, rows, keeps_tables));
    let fresh = replace_children_if_necessary(plan.clone(), inputs.collect::<Result<_>>()?)?;
    if keeps_tables && has_lasting_table(plan) { Ok(fresh) } else { fresh.reset_state() }
}

/// Whether the plan is a join whose hash table neither depends on a round nor remembers one.
fn has_lasting_table(plan: &Plan) -> bool {
    fn is_fixed(plan: &Plan) -> bool {
        match plan.children()[..] {
            [] => Held::of(plan).is_some_and(|held| matches!(held.source, Source::Input(_))),
            [input] => is_fixed(input),
            _ => false,
        }
    }
    plan.downcast_ref::<HashJoinExec>().is_some_and(|join| {
        use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
        *join.partition_mode() == PartitionMode::CollectLeft
            && matches!(join.join_type(), Inner | Right | RightSemi | RightAnti | RightMark)
            && is_fixed(join.left())
    })
}
