//! The views of schema `kindred`. Each asks the members when a query reads it.

mod advice;
mod balance;
mod members;
mod skew;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;
use kindred_catalog::{Object, ObjectId, Result, SqlType, Table};
use kindred_cluster::{Cluster, Statement};
use kindred_planner::semantics::to_engine_error;

pub use self::skew::tell_of_skew;
use crate::context::Context;
use crate::copy_in::KeptContext;
use crate::names::shown_name;

type Row = Vec<ScalarValue>;
type ReadRows = for<'a> fn(&'a View) -> BoxFuture<'a, Result<Vec<Row>>>;

struct Definition {
    name: &'static str,
    /// In groups, which some views share.
    columns: &'static [&'static [(&'static str, SqlType)]],
    rows: ReadRows,
}

static VIEWS: [&Definition; 5] =
    [&members::MEMBERS, &members::HEALTH, &balance::PARTITIONS, &balance::BALANCE, &balance::CLUSTER_BALANCE];

pub fn find(name: &str, context: &Context) -> Option<Arc<dyn TableProvider>> {
    let definition = VIEWS.into_iter().find(|view| view.name == name)?;
    Some(provider(definition, context, None))
}

/// What a table's values are like is as private as the values.
pub fn advice(context: &Context, subject: Option<Arc<Table>>) -> Result<Arc<dyn TableProvider>> {
    match subject.as_ref().filter(|table| !context.sees_all_of(table)) {
        Some(table) => Err(context
            .statement
            .catalog()
            .denial(table.object)
            .detail("Advice takes the right to read every row.")),
        None => Ok(provider(&advice::ADVICE, context, subject)),
    }
}

fn provider(
    definition: &'static Definition,
    context: &Context,
    subject: Option<Arc<Table>>,
) -> Arc<dyn TableProvider> {
    let fields: Vec<_> = definition.columns.concat().iter().map(|(name, of)| of.field(name, true)).collect();
    let schema = Arc::new(Schema::new(fields));
    let (cluster, statement) = (context.engine.cluster.clone(), context.statement.clone());
    let (database, context) = (context.database, KeptContext::new(context));
    Arc::new(View { definition, schema, cluster, statement, database, context, subject })
}

/// The name and columns of each.
pub fn shapes() -> impl Iterator<Item = (&'static str, Vec<(&'static str, SqlType)>)> {
    VIEWS.into_iter().map(|view| (view.name, view.columns.concat()))
}

fn text(value: &str) -> ScalarValue {
    ScalarValue::Utf8(Some(value.to_owned()))
}

fn integer(value: usize) -> ScalarValue {
    ScalarValue::Int32(Some(value as i32))
}

fn bigint(value: impl Into<Option<u64>>) -> ScalarValue {
    ScalarValue::Int64(value.into().map(|value| value as i64))
}

struct View {
    definition: &'static Definition,
    schema: SchemaRef,
    cluster: Arc<Cluster>,
    statement: Statement,
    database: ObjectId,
    context: KeptContext,
    /// The table that a function was asked about.
    subject: Option<Arc<Table>>,
}

impl View {
    /// Those whose size the role may know.
    fn tables(&self) -> impl Iterator<Item = (String, &Arc<Table>)> {
        let (catalog, rights) = (self.statement.catalog(), self.context.get().rights);
        self.all_tables().filter(|(_, table)| {
            rights.acts_as(ObjectId::MONITOR)
                || rights.owns(catalog, table.object)
                || rights.sees_all_of(catalog, table.object)
        })
    }

    /// Users' tables in the current database, each with its `table_name`.
    fn all_tables(&self) -> impl Iterator<Item = (String, &Arc<Table>)> {
        let catalog = self.statement.catalog();
        let objects = catalog.children(self.database).flat_map(|schema| catalog.children(schema.id()));
        let tables = objects.filter_map(Object::as_table).filter(|table| table.owner.is_none());
        tables.map(|table| (shown_name(catalog, table.schema, &table.name), table))
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.definition.name)
    }
}

#[async_trait]
impl TableProvider for View {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let rows = (self.definition.rows)(self).await.map_err(to_engine_error)?;
        let mut batches = Vec::new();
        if !rows.is_empty() {
            let column = |at: usize| ScalarValue::iter_to_array(rows.iter().map(|row| row[at].clone()));
            let columns = (0..self.schema.fields().len()).map(column).collect::<Result<_, _>>()?;
            batches.push(RecordBatch::try_new(self.schema.clone(), columns)?);
        }
        Ok(MemorySourceConfig::try_new_exec(&[batches], self.schema.clone(), projection.cloned())?)
    }
}
