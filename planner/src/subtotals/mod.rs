//! The first step of a grouping off the affinity: each stream reduces its rows to partial states.
//!
//! It stands in for DataFusion's partial aggregate, whose accumulators and states it shares. It finds
//! groups by short codes where it can, and adds up fixed-scale numbers as 64-bit integers.

mod groups;
mod sums;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{ColumnarValue, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::TryStreamExt;

use self::groups::Groups;
use self::sums::{Program, Sums};
use crate::leaf::{Expr, Leaf, Plan, stream};

/// Grouping is given up after this many rows, unless they have made clearly fewer groups.
const TRIAL_ROWS: usize = 200_000;
const USEFUL_GROUP_SHARE: f64 = 0.9;
/// Up to this many groups, a batch is first reduced on its own.
const FEW_GROUPS_MAX: usize = 128;
const BATCH_ROWS: usize = 8192;

#[derive(Debug)]
pub struct Subtotals {
    /// The stock step that this stands for.
    pub original: Arc<AggregateExec>,
    input: [Plan; 1],
}

impl Subtotals {
    /// `None` where DataFusion's step is as good, or does something that this one does not.
    pub fn instead_of(step: &AggregateExec) -> Option<Plan> {
        let is_plain = |function: &Arc<AggregateFunctionExpr>| {
            matches!(function.fun().name(), "sum" | "count" | "min" | "max" | "any_value")
                && !function.is_distinct()
                && function.order_bys().is_empty()
                && function.groups_accumulator_supported()
        };
        let functions = step.aggr_expr();
        let has_exact_sum = || {
            functions
                .iter()
                .any(|function| Program::default().add(function, &step.input().schema()).is_some())
        };
        let suits = *step.mode() == AggregateMode::Partial
            && functions.iter().all(is_plain)
            && if step.group_expr().is_true_no_grouping() {
                has_exact_sum()
            } else {
                step.group_expr().is_single()
            };
        suits.then(|| Self::plan(Arc::new(step.clone()), step.input().clone()))
    }

    fn plan(original: Arc<AggregateExec>, input: Plan) -> Plan {
        let (schema, streams) = (original.schema(), input.output_partitioning().partition_count());
        Self { original, input: [input] }.into_plan(schema, streams, None)
    }
}

impl Leaf for Subtotals {
    const NAME: &'static str = "Subtotals";

    fn execute(&self, position: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (step, batches) = (self.original.clone(), self.input[0].execute(position, context)?);
        let schema = step.schema();
        let states =
            futures::stream::try_unfold((Some(batches), TRIAL_ROWS), move |(batches, trial_rows)| {
                let step = step.clone();
                async move {
                    let Some(mut batches) = batches else { return Ok(None) };
                    let mut table = Table::new(step)?;
                    while let Some(batch) = batches.try_next().await? {
                        table.add(&batch)?;
                        if table.rows >= trial_rows
                            && table.groups.count() as f64 > USEFUL_GROUP_SHARE * table.rows as f64
                        {
                            return Ok(Some((table.states()?, (Some(batches), BATCH_ROWS))));
                        }
                    }
                    Ok::<_, DataFusionError>(Some((table.states()?, (None, 0))))
                }
            });
        Ok(stream(
            schema,
            states.map_ok(|states| futures::stream::iter(states.into_iter().map(Ok))).try_flatten(),
        ))
    }

    fn inputs(&self) -> &[Plan] {
        &self.input
    }

    fn over(&self, mut inputs: Vec<Plan>) -> Option<Plan> {
        Some(Self::plan(self.original.clone(), inputs.pop()?))
    }
}

struct Table {
    step: Arc<AggregateExec>,
    keys: Vec<Expr>,
    groups: Groups,
    program: Program,
    functions: Vec<Function>,
    rows: usize,
}

struct Function {
    arguments: Vec<Expr>,
    filter: Option<Expr>,
    accumulator: Box<dyn GroupsAccumulator>,
    is_count: bool,
    /// What the program has added up so far. The accumulator has the rest.
    sums: Option<Sums>,
}

impl Table {
    fn new(step: Arc<AggregateExec>) -> Result<Self> {
        let (mut program, schema, keys) =
            (Program::default(), step.input().schema(), step.group_expr().input_exprs());
        let function = |(function, filter): (&Arc<AggregateFunctionExpr>, &Option<Expr>)| {
            Ok(Function {
                arguments: function.expressions(),
                filter: filter.clone(),
                accumulator: function.create_groups_accumulator()?,
                is_count: function.fun().name() == "count" && function.expressions().len() == 1,
                sums: filter.is_none().then(|| program.add(function, &schema)).flatten(),
            })
        };
        let functions =
            step.aggr_expr().iter().zip(step.filter_expr()).map(function).collect::<Result<_>>()?;
        let groups = Groups::new(step.group_expr().group_schema(&schema)?)?;
        Ok(Self { step, keys, groups, program, functions, rows: 0 })
    }

    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let rows = batch.num_rows();
        if rows == 0 {
            return Ok(());
        }
        self.rows += rows;
        let array = |expr: &Expr| expr.evaluate(batch)?.into_array(rows);
        let (groups, count) =
            self.groups.number(&self.keys.iter().map(array).collect::<Result<Vec<_>>>()?, rows)?;
        let (computed, mut sizes) = (self.program.run(batch)?, None);
        for Function { arguments, filter, accumulator, is_count, sums } in &mut self.functions {
            if sums.as_mut().is_some_and(|sums| sums.add(&computed, groups, count)) {
                continue;
            }
            let values =
                arguments.iter().map(|argument| argument.evaluate(batch)).collect::<Result<Vec<_>>>()?;
            if *is_count && filter.is_none() && count <= FEW_GROUPS_MAX && has_no_null(&values[0]) {
                let sizes: &ArrayRef = sizes.get_or_insert_with(|| {
                    Arc::new(Int64Array::from(sums::by_few_groups(groups, count, |_| 1))) as ArrayRef
                });
                accumulator.merge_batch(std::slice::from_ref(sizes), &Vec::from_iter(0..count), count)?;
                continue;
            }
            let values =
                values.into_iter().map(|values| values.into_array(rows)).collect::<Result<Vec<_>>>()?;
            let passed = filter.as_ref().map(array).transpose()?;
            accumulator.update_batch(&values, groups, passed.as_ref().map(AsArray::as_boolean), count)?;
        }
        Ok(())
    }

    fn states(mut self) -> Result<Vec<RecordBatch>> {
        if self.rows == 0 {
            return Ok(Vec::new());
        }
        let count = self.groups.count();
        let mut columns = self.groups.values()?;
        for Function { mut accumulator, sums, .. } in self.functions {
            match sums {
                Some(sums) if sums.has_all_rows() => columns.push(sums.states(count)),
                sums => {
                    let merge = |sums: Sums| {
                        accumulator.merge_batch(&[sums.states(count)], &Vec::from_iter(0..count), count)
                    };
                    sums.map(merge).transpose()?;
                    columns.extend(accumulator.state(EmitTo::All)?);
                }
            }
        }
        let all = RecordBatch::try_new(self.step.schema(), columns)?;
        Ok((0..count)
            .step_by(BATCH_ROWS)
            .map(|start| all.slice(start, BATCH_ROWS.min(count - start)))
            .collect())
    }
}

fn has_no_null(values: &ColumnarValue) -> bool {
    match values {
        ColumnarValue::Array(values) => values.logical_null_count() == 0,
        ColumnarValue::Scalar(value) => !value.is_null(),
    }
}
