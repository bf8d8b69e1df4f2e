//! Statements that change tables: CREATE TABLE, DROP TABLE and INSERT.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::sql::sqlparser::ast::{CreateTable, Insert, ObjectName, TableObject};
use futures::TryStreamExt;
use kindred_catalog::{Column, Object, Result, SqlError, SqlState, Table};
use kindred_cluster::TableWriter;
use kindred_storage::{Chunk, Intent};
use kindred_planner::sql::{BoundQuery, Parameters};
use kindred_wire::Notice;

use crate::context::{Batches, Context};
use crate::definition::define;
use crate::names::{find_table, listed_columns, parts, require_table, syntax_error, table_name};

/// Takes rows that have some of a table's columns, in any order, and fills the others with NULL.
struct Loader {
    writer: TableWriter,
    schema: SchemaRef,
    /// For each column of the table, where the incoming rows have it.
    sources: Vec<Option<usize>>,
}

impl Loader {
    async fn new(context: &Context<'_>,
        table: &Arc<Table>,
        listed: &[usize],
    ) -> Result<Self> {
        // The writer checks for NULLs, and names the row.
        let fields =
            table.visible_columns().iter().map(|column| Field::new(&column.name, column.sql_type.arrow(), true));
        Ok(Self {
            writer: context.statement.writer(table, Intent::Insert, context.settings.zone()).await?,
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            sources: (0..table.columns.len())
                .map(|column| listed.iter().position(|&at| at == column))
                .collect(),
        })
    }

    async fn write(&mut self, given: &[ArrayRef], rows: usize) -> Result<()> {
        let column =
            |(field, source): (&Arc<Field>, &Option<usize>)| match source.and_then(|at| given.get(at)) {
                Some(column) => column.clone(),
                None => new_null_array(field.data_type(), rows),
            };
        let columns = self.schema.fields().iter().zip(&self.sources).map(column).collect();
        self.writer.write(Chunk { columns, rows }, None).await
    }

    /// Returns the number of rows.
    async fn load(mut self, mut batches: Batches) -> Result<u64> {
        while let Some(batch) = batches.try_next().await? {
            self.write(batch.columns(), batch.num_rows()).await?;
        }
        self.writer.finish().await
    }
}

pub struct BoundInsert {
    table: Arc<Table>,
    listed: Vec<usize>,
    /// `None` for DEFAULT VALUES.
    source: Option<BoundQuery>,
}

impl BoundInsert {
    pub fn new(context: &Context, insert: &Insert, parameters: &mut Parameters) -> Result<Self> {
        if insert.on.is_some() {
            return Err(SqlError::unsupported("ON CONFLICT"));
        }
        if insert.returning.is_some() {
            return Err(SqlError::unsupported("RETURNING"));
        }
        let is_foreign =
            !insert.into || insert.ignore || insert.overwrite || insert.replace_into || insert.or.is_some();
        let has_foreign_clause =
            insert.partitioned.is_some() || insert.output.is_some() || insert.priority.is_some();
        let name = match &insert.table {
            TableObject::TableName(name) if !is_foreign && !has_foreign_clause => table_name(name)?,
            _ => return Err(syntax_error("syntax error in INSERT")),
        };
        let table = require_table(context.statement.catalog(), &name)?.clone();
        let names = insert.columns.iter().map(|name| Ok(parts(name)?.join(".")));
        let listed = listed_columns(&table, &names.collect::<Result<Vec<_>>>()?)?;
        let target: Vec<Column> = listed.iter().map(|&column| table.columns[column].clone()).collect();
        let source =
            insert.source.as_ref().map(|query| context.bind(query, parameters, Some(&target))).transpose()?;
        if source.as_ref().map_or(0, |source| source.columns.len()) < insert.columns.len() {
            return Err(syntax_error("INSERT has more target columns than expressions"));
        }
        Ok(Self { table, listed, source })
    }

    pub async fn run(self, context: &Context<'_>) -> Result<String> {
        let mut loader = Loader::new(context, &self.table, &self.listed).await?;
        let rows = match &self.source {
            Some(source) => loader.load(context.run(source).await?).await?,
            None => {
                loader.write(&[], 1).await?;
                loader.writer.finish().await?
            }
        };
        Ok(format!("INSERT 0 {rows}"))
    }
}

pub async fn create_table(
    context: &mut Context<'_>,
    create: &CreateTable,
    parameters: &mut Parameters,
    notices: &mut Vec<Notice>,
) -> Result<String> {
    let source = create.query.as_ref().map(|query| context.bind(query, parameters, None)).transpose()?;
    let selected = source.as_ref().map(|source| source.columns.as_slice());
    let table =
        define(create, selected, context.settings.get("kindred.default_affinity").unwrap_or_default())?;
    if create.if_not_exists && find_table(context.statement.catalog(), &table.name).is_some() {
        let message = format!("relation \"{}\" already exists, skipping", table.name);
        notices.push(Notice::Notice(SqlError::new(SqlState::DUPLICATE_TABLE, message)));
        return Ok(if source.is_some() { "CREATE TABLE AS" } else { "CREATE TABLE" }.to_owned());
    }
    let table = Arc::new(table);
    context.statement.put(Object::Table(table.clone()))?;
    let Some(source) = source else { return Ok("CREATE TABLE".to_owned()) };
    let loader = Loader::new(context, &table, &listed_columns(&table, &[])?).await?;
    Ok(format!("SELECT {}", loader.load(context.run(&source).await?).await?))
}

pub async fn drop_tables(
    context: &mut Context<'_>,
    names: &[ObjectName],
    if_exists: bool,
    notices: &mut Vec<Notice>,
) -> Result<String> {
    let names = names.iter().map(table_name).collect::<Result<Vec<_>>>()?;
    let mut dropped = std::collections::HashSet::new();
    for name in names.iter().filter(|name| dropped.insert(*name)) {
        let missing = format!("table \"{name}\" does not exist");
        match find_table(context.statement.catalog(), name).cloned() {
            Some(table) => {
                context.statement.lock_table(&table).await?;
                context.statement.remove(table.object);
            }
            None if if_exists => {
                notices.push(Notice::Notice(SqlError::new(
                    SqlState::SUCCESSFUL_COMPLETION,
                    missing + ", skipping",
                )));
            }
            None => return Err(SqlError::new(SqlState::UNDEFINED_TABLE, missing)),
        }
    }
    Ok("DROP TABLE".to_owned())
}
