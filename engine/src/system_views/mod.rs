//! The views of schema `kindred`. Each asks the members when a query reads it.

mod balance;
mod members;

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

use crate::context::Context;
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
    let fields: Vec<_> = definition.columns.concat().iter().map(|(name, of)| of.field(name, true)).collect();
    let schema = Arc::new(Schema::new(fields));
    let (cluster, statement) = (context.engine.cluster.clone(), context.statement.clone());
    Some(Arc::new(View { definition, schema, cluster, statement, database: context.database }))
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
}

impl View {
    /// Users' tables in the current database, each with its `table_name`.
    fn tables(&self) -> impl Iterator<Item = (String, &Arc<Table>)> {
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
