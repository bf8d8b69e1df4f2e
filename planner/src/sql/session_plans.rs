//! Shapes plans so that functions of the session run as often as in PostgreSQL, and in its order.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::concat;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::{Column, DFSchema};
use datafusion::execution::context::ExecutionProps;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use kindred_catalog::Result;

use super::binder::{Binder, Rows};
use super::names::Named;
use super::plans;
use super::session_calls::calls_session;

fn column_of(expr: &Expr) -> Expr {
    let (relation, name) = expr.qualified_name();
    Expr::Column(Column::new(relation, name))
}

/// Moves calls above the sort, unless it sorts by them. `nextval` then numbers rows in their order,
/// and a LIMIT spares the calls of the rows that it drops.
pub(super) fn after_sorting(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Sort(sort) = &plan else { return Ok(plan) };
    let LogicalPlan::Projection(projection) = &*sort.input else { return Ok(plan) };
    let is_key =
        |expr: &Expr| sort.expr.iter().any(|key| plans::contains(&key.expr, |node| *node == column_of(expr)));
    let is_late = |expr: &Expr| calls_session(expr) && !is_key(expr);
    let (late, mut early): (Vec<_>, Vec<_>) = projection.expr.iter().cloned().partition(is_late);
    if late.is_empty() {
        return Ok(plan);
    }
    let mut kept: HashSet<_> = early.iter().map(column_of).collect();
    let arguments = late.iter().flat_map(Expr::column_refs).cloned().map(Expr::Column);
    early.extend(arguments.filter(|column| kept.insert(column.clone())));
    let sorted =
        plans::sort(plans::project(LogicalPlan::clone(&projection.input), early)?, sort.expr.clone());
    let output = |expr: &Expr| if is_late(expr) { expr.clone() } else { column_of(expr) };
    plans::project(sorted, projection.expr.iter().map(output).collect())
}

/// Makes a subquery read the results of its calls, which the optimizer would drop if nothing else did.
pub(super) fn keeping_calls(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut below = &plan;
    while let (LogicalPlan::Limit(_) | LogicalPlan::Sort(_), [input]) = (below, below.inputs().as_slice()) {
        below = input;
    }
    let LogicalPlan::Projection(projection) = below else { return Ok(plan) };
    let results = projection.expr.iter().filter(|expr| calls_session(expr)).map(column_of);
    let always_true = results.map(|result| result.clone().is_null().or(result.is_not_null())).collect();
    plans::filter(plan, always_true)
}

/// A `VALUES` list that is computed when the query runs, row by row.
#[derive(Debug)]
struct List {
    schema: SchemaRef,
    columns: Arc<Vec<Vec<Expr>>>,
}

impl Binder<'_> {
    /// The rows of a list, given by column. `None` if a cell reads a subquery or an outer query.
    pub fn list_with_calls(&mut self, cells: Vec<Vec<Expr>>, columns: &[Named]) -> Result<Option<Rows>> {
        if cells.iter().flatten().any(|cell| cell.any_column_refs() || cell.contains_outer()) {
            return Ok(None);
        }
        let fields =
            columns.iter().map(|column| column.value.sql_type.field(&self.fresh(&column.name).name, true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let list = Arc::new(List { schema: schema.clone(), columns: Arc::new(cells) });
        let table = plans::built(StreamingTable::try_new(schema, vec![list]))?;
        let (plan, mut columns) =
            (plans::scan(self.fresh_qualifier("values"), Arc::new(table))?, columns.to_vec());
        columns
            .iter_mut()
            .zip(plans::columns_of(&plan))
            .for_each(|(column, scanned)| column.value.expr = scanned);
        Ok(Some(Rows { plan, columns }))
    }
}

impl PartitionStream for List {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (schema, columns) = (self.schema.clone(), self.columns.clone());
        let batch = async move { Ok(RecordBatch::try_new(schema, compute(&columns)?)?) };
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::once(batch)))
    }
}

fn compute(columns: &[Vec<Expr>]) -> datafusion::common::Result<Vec<ArrayRef>> {
    let row_count = columns.first().map_or(0, Vec::len);
    // A lone column of calls has no other to take turns with, so its equal neighbours share a request.
    let is_lone = columns.iter().filter(|cells| cells.iter().any(calls_session)).count() == 1;
    let mut pieces = vec![Vec::new(); columns.len()];
    for row in 0..row_count {
        for (cells, pieces) in columns.iter().zip(&mut pieces) {
            if !is_lone {
                pieces.push(repeated(&cells[row], 1)?);
            } else if row == 0 || cells[row] != cells[row - 1] {
                pieces.push(repeated(
                    &cells[row],
                    cells[row..].iter().take_while(|cell| **cell == cells[row]).count(),
                )?);
            }
        }
    }
    let whole =
        |pieces: &Vec<ArrayRef>| Ok(concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?);
    pieces.iter().map(whole).collect()
}

fn repeated(cell: &Expr, rows: usize) -> datafusion::common::Result<ArrayRef> {
    if let Some(value) = cell.as_literal() {
        return value.to_array_of_size(rows);
    }
    let schema = DFSchema::empty();
    let physical =
        create_physical_expr(cell, &schema, &ExecutionProps::new(), &PhysicalPlanningContext::default())?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    physical
        .evaluate(&RecordBatch::try_new_with_options(schema.inner().clone(), Vec::new(), &options)?)?
        .into_array(rows)
}
