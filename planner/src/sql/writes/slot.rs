//! Rows that one step of a statement hands to the next.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter;
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use kindred_catalog::{Result, SqlError};
use kindred_storage::Chunk;
use parking_lot::Mutex;

use super::row_expression::{Input, RowExpression};
use crate::leaf::Plan;
use crate::semantics::to_engine_error;
use crate::sql::binder::{Binder, Rows};
use crate::sql::names::Named;
use crate::sql::{BoundQuery, plans};

/// A table on the coordinator, to be filled before any plan that reads it is placed.
#[derive(Debug)]
pub struct Slot {
    schema: SchemaRef,
    /// `None` for a write with no RETURNING.
    rows: Mutex<Option<Vec<Chunk>>>,
}

impl Slot {
    /// For those of `columns` that have a type. The others are constants.
    pub(super) fn new(columns: &[Named]) -> Arc<Self> {
        let typed = columns.iter().filter(|column| !column.value.is_unknown()).enumerate();
        let fields =
            typed.map(|(at, column)| column.value.sql_type.field(&format!("{}#{at}", column.name), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Arc::new(Self { schema, rows: Mutex::new(Some(Vec::new())) })
    }

    pub(super) fn unreadable() -> Arc<Self> {
        Arc::new(Self { schema: Arc::new(Schema::empty()), rows: Mutex::new(None) })
    }

    pub fn width(&self) -> usize {
        self.schema.fields().len()
    }

    pub fn fill(&self, rows: Vec<Chunk>) {
        *self.rows.lock() = Some(rows);
    }

    fn rows(&self) -> Result<Vec<Chunk>> {
        self.rows
            .lock()
            .clone()
            .ok_or_else(|| SqlError::unsupported("reading a WITH query that has no RETURNING"))
    }
}

#[async_trait]
impl TableProvider for Slot {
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
    ) -> datafusion::common::Result<Plan> {
        let batch = |Chunk { columns, rows }| {
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            RecordBatch::try_new_with_options(self.schema(), columns, &options)
        };
        let batches =
            self.rows().map_err(to_engine_error)?.into_iter().map(batch).collect::<Result<_, _>>()?;
        Ok(MemorySourceConfig::try_new_exec(&[batches], self.schema(), projection.cloned())?)
    }
}

/// A query over slots. One that only filters and computes rows keeps their order, and needs no plan.
pub struct Derived {
    pub query: BoundQuery,
    shortcut: Option<(Arc<Slot>, Vec<Stage>)>,
}

enum Stage {
    Keep(RowExpression),
    Compute(Vec<RowExpression>),
}

impl Derived {
    pub(super) fn new(query: BoundQuery) -> Result<Self> {
        Ok(Self { shortcut: stages(&query.plan)?, query })
    }

    /// `None` if the query needs a plan.
    pub fn rows_at_once(&self) -> Result<Option<Vec<Chunk>>> {
        let Some((slot, stages)) = &self.shortcut else { return Ok(None) };
        let apply = |rows: Chunk, stage: &Stage| match stage {
            Stage::Compute(values) => {
                let columns = values.iter().map(|value| value.evaluate(&rows, &[], 0));
                Ok::<_, SqlError>(Chunk { columns: columns.collect::<Result<_>>()?, rows: rows.rows })
            }
            Stage::Keep(condition) => {
                let kept = condition.evaluate(&rows, &[], 0)?;
                let columns = rows.columns.iter().map(|column| filter(column, kept.as_boolean()));
                Ok(Chunk {
                    columns: columns.collect::<Result<_, _>>()?,
                    rows: kept.as_boolean().true_count(),
                })
            }
        };
        // A constant that fails must not do so where there is no row.
        let apply = |rows: Option<Chunk>, stage| {
            rows.filter(|rows| rows.rows > 0).map(|rows| apply(rows, stage)).transpose()
        };
        let results = slot.rows()?.into_iter().map(|rows| stages.iter().try_fold(Some(rows), apply));
        results.filter_map(Result::transpose).collect::<Result<_>>().map(Some)
    }
}

fn stages(plan: &LogicalPlan) -> Result<Option<(Arc<Slot>, Vec<Stage>)>> {
    let input = match plan {
        LogicalPlan::TableScan(scan) => {
            let provider: Arc<dyn std::any::Any + Send + Sync> =
                plans::built(source_as_provider(&scan.source))?;
            return Ok(provider.downcast().ok().map(|slot| (slot, Vec::new())));
        }
        LogicalPlan::Filter(filter) => &filter.input,
        LogicalPlan::Projection(projection) => &projection.input,
        _ => return Ok(None),
    };
    let Some((slot, mut earlier)) = stages(input)? else { return Ok(None) };
    let compile = |expr| RowExpression::compile(expr, input.schema(), Input::Column);
    earlier.push(match plan {
        LogicalPlan::Filter(filter) => Stage::Keep(compile(filter.predicate.clone())?),
        _ => Stage::Compute(plan.expressions().into_iter().map(compile).collect::<Result<_>>()?),
    });
    Ok(Some((slot, earlier)))
}

impl Binder<'_> {
    /// Scans a slot that was made for `columns`.
    pub(super) fn read_slot(&mut self, slot: &Arc<Slot>, mut columns: Vec<Named>) -> Result<Rows> {
        let plan = plans::scan(self.fresh_qualifier("rows"), slot.clone())?;
        let typed = columns.iter_mut().filter(|column| !column.value.is_unknown());
        typed.zip(plans::columns_of(&plan)).for_each(|(column, scanned)| column.value.expr = scanned);
        Ok(Rows { plan, columns })
    }

    /// A query for the engine, which knows its columns by position.
    pub(super) fn step_query(&mut self, plan: LogicalPlan, values: Vec<Expr>) -> Result<BoundQuery> {
        let plan = if self.levels.is_empty() { plan } else { self.attach_subqueries(plan, &values)? };
        let values = values.into_iter().map(|value| plans::named(value, &self.fresh("value"))).collect();
        Ok(BoundQuery { plan: plans::project(plan, values)?, columns: Vec::new(), rows: None })
    }
}
