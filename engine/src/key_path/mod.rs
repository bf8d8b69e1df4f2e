//! Reads and writes of one row by its key, which skip the optimizer and the query threads.
//!
//! Invariant: a statement comes here only after the binder has accepted it, and does just what its
//! general plan would: it finds the row in its snapshot, and changes it through `TableChange`. A
//! prepared statement keeps its plan for as long as the catalog and the settings stay the same.

mod key;
mod policies;
mod recognize;
mod value;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use datafusion::sql::sqlparser::ast::Statement as Sql;
use futures::StreamExt;
use kindred_catalog::{Catalog, Result, SqlType, Table};
use kindred_cluster::Wait;
use kindred_storage::{Chunk, LockMode};
use kindred_wire::{Outcome, Parameter, Rows};
use parking_lot::Mutex;

use self::key::Key;
use self::policies::Policies;
use self::value::{Inputs, Value};
use crate::context::Context;
use crate::dml::{TableChange, TableRules};
use crate::settings::Edition;

/// What a statement was last found to be.
#[derive(Default)]
pub struct Cache(Mutex<Option<Cached>>);

struct Cached {
    catalog: Arc<Catalog>,
    settings: Edition,
    plan: Option<Arc<KeyPlan>>,
}

pub struct KeyPlan {
    table: Arc<Table>,
    action: Action,
    /// What a row that it writes must pass.
    new_rows: Policies,
    /// The select list, or RETURNING.
    outputs: Option<Outputs>,
}

enum Action {
    /// With the lock that it takes, if any.
    Select(Lookup, Option<LockMode>),
    /// With a value for each visible column, or none for its default.
    Insert(Arc<TableRules>, Vec<Option<Value>>),
    Update(Lookup, Arc<TableRules>, Vec<(usize, Value)>),
    Delete(Lookup, Arc<TableRules>),
}

struct Lookup {
    key: Key,
    /// What a row must pass to be found, before anything else looks at it.
    policies: Policies,
    /// The whole condition, if it asks more than the key.
    condition: Option<Value>,
}

struct Outputs {
    columns: Vec<(String, SqlType)>,
    schema: SchemaRef,
    values: Vec<Value>,
}

impl Cache {
    /// `None` if the statement needs the planner.
    pub fn plan(&self, context: &Context<'_>, sql: &Sql, parameters: &[Parameter]) -> Option<Arc<KeyPlan>> {
        let (catalog, mut cached) = (context.statement.catalog(), self.0.lock());
        let is_current =
            |cached: &Cached| Arc::ptr_eq(&cached.catalog, catalog) && context.settings.is(&cached.settings);
        if !cached.as_ref().is_some_and(is_current) {
            let types: Vec<_> = parameters.iter().map(|parameter| parameter.sql_type).collect();
            let plan = recognize::plan(context, sql, &types).map(Arc::new);
            *cached = Some(Cached { catalog: catalog.clone(), settings: context.settings.edition(), plan });
        }
        cached.as_ref()?.plan.clone()
    }
}

impl KeyPlan {
    pub async fn run(&self, context: &Context<'_>, parameters: &[Parameter]) -> Result<Outcome> {
        let parameters: Vec<ArrayRef> = parameters.iter().map(|parameter| parameter.value.clone()).collect();
        let inputs = Inputs { parameters: &parameters, now: context.now };
        let (row, tag) = match &self.action {
            Action::Select(lookup, None) => (lookup.find(context, &self.table, inputs).await?, None),
            // The futures of writes are large, and would make every read pay for their room.
            _ => Box::pin(self.write(context, inputs)).await?,
        };
        let rows = usize::from(row.is_some());
        let Some(Outputs { columns, schema, values }) = &self.outputs else {
            return Ok(Outcome::Done(format!("{} {rows}", tag.unwrap_or_default())));
        };
        let batch = row.map(|row| {
            let values = values.iter().map(|value| value.of(&row, inputs)).collect::<Result<_>>()?;
            let one_row = RecordBatchOptions::new().with_row_count(Some(1));
            Ok(RecordBatch::try_new_with_options(schema.clone(), values, &one_row)?)
        });
        let tag = tag.map(|tag| format!("{tag} {rows}"));
        Ok(Outcome::Rows(Rows {
            columns: columns.clone(),
            batches: futures::stream::iter(batch).boxed(),
            tag,
        }))
    }

    /// The row that outputs are computed from, and the command's tag without its count.
    async fn write(
        &self,
        context: &Context<'_>,
        inputs: Inputs<'_>,
    ) -> Result<(Option<Chunk>, Option<&'static str>)> {
        let table = &self.table;
        match &self.action {
            Action::Select(lookup, mode) => {
                let row = lookup.find(context, table, inputs).await?;
                if let (Some(row), &Some(mode)) = (&row, mode) {
                    let key = Chunk { columns: row.project(&table.sort_columns()), rows: 1 };
                    if context.statement.lock(table, &key, mode, Wait::UntilFree, false).await?.is_changed {
                        return Err(context.statement.stale());
                    }
                }
                Ok((row, None))
            }
            Action::Insert(rules, values) => {
                let nothing = Chunk { columns: Vec::new(), rows: 1 };
                let given = values
                    .iter()
                    .map(|value| value.as_ref().map(|value| value.of(&nothing, inputs)).transpose());
                let new = rules.complete(context, given.collect::<Result<_>>()?, 1).await?;
                self.new_rows.admit(&new, inputs.now)?;
                let mut change = TableChange::new(context, rules);
                change.insert(new.clone(), None).await?;
                change.finish(context).await.map(|()| (Some(new), Some("INSERT 0")))
            }
            Action::Update(lookup, rules, assignments) => {
                let Some(old) = lookup.find(context, table, inputs).await? else {
                    return Ok((None, Some("UPDATE")));
                };
                let mut new = old.clone();
                for (column, value) in assignments {
                    new.columns[*column] = value.of(&old, inputs)?;
                }
                self.new_rows.admit(&new, inputs.now)?;
                let mut change = TableChange::new(context, rules);
                change.update(&old, new.clone()).await?;
                change.finish(context).await.map(|()| (Some(new), Some("UPDATE")))
            }
            Action::Delete(lookup, rules) => {
                let Some(old) = lookup.find(context, table, inputs).await? else {
                    return Ok((None, Some("DELETE")));
                };
                let mut change = TableChange::new(context, rules);
                change.delete(&old).await?;
                change.finish(context).await.map(|()| (Some(old), Some("DELETE")))
            }
        }
    }
}

impl Lookup {
    async fn find(
        &self,
        context: &Context<'_>,
        table: &Arc<Table>,
        inputs: Inputs<'_>,
    ) -> Result<Option<Chunk>> {
        let Some(row) = self.key.read(&context.statement, table, inputs.parameters).await? else {
            return Ok(None);
        };
        let passes = match &self.condition {
            _ if self.policies.complaint(&row, inputs.now)?.is_some() => false,
            Some(condition) => condition.of(&row, inputs)?.as_boolean().true_count() == 1,
            None => true,
        };
        Ok(passes.then_some(row))
    }
}
