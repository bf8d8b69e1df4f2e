//! Statements that change or lock rows, and the constraints that they must keep.
//!
//! Invariant: a statement has done all its writing when `run` returns, and all of it can be taken
//! back. So one that proves stale is simply run again.

mod change;
mod chunks;
mod conflicts;
mod deferred;
mod delegated;
mod foreign_keys;
mod row_locks;
mod rules;
mod whole_tables;
mod write;

use std::collections::HashMap;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast::Statement as Sql;
use futures::{StreamExt, TryStreamExt};
use kindred_catalog::{ObjectId, Result, SqlType};
use kindred_planner::sql::Parameters;
use kindred_planner::sql::writes::{self, BoundWrite, Derived, Step, bind_write};
use kindred_storage::Chunk;
use kindred_wire::{Outcome, Rows};

pub use change::TableChange;
pub use chunks::{filter, of_batch};
pub use deferred::{Deferred, SetConstraints, check_deferred, refuse_waiting_checks, set_constraints};
pub use delegated::insert_delegated;
pub use kindred_planner::sql::writes::{Purpose, RowExpression};
pub use rules::TableRules;

use self::chunks::KeySet;
use crate::context::Context;

/// The name of the command, if the statement is one for `run`.
pub fn command(sql: &Sql) -> Option<&'static str> {
    match sql {
        Sql::Truncate(_) => Some("TRUNCATE TABLE"),
        Sql::Lock(_) => Some("LOCK TABLE"),
        _ => writes::command(sql),
    }
}

/// Infers the types of the parameters, and returns the columns of the result if there is one.
pub fn describe(
    context: &Context<'_>,
    sql: &Sql,
    parameters: &mut Parameters,
) -> Result<Option<Vec<(String, SqlType)>>> {
    match sql {
        Sql::Truncate(_) | Sql::Lock(_) => Ok(None),
        _ => Ok(bind(context, sql, parameters)?.columns()),
    }
}

fn bind(context: &Context<'_>, sql: &Sql, parameters: &mut Parameters) -> Result<BoundWrite> {
    context.in_scope(context, |scope| bind_write(sql, scope, &|name| context.table(name), parameters))
}

pub async fn run(context: &Context<'_>, sql: &Sql, parameters: &mut Parameters) -> Result<Outcome> {
    let bound = match sql {
        Sql::Truncate(truncate) => return whole_tables::truncate(context, truncate).await,
        Sql::Lock(lock) => return whole_tables::lock(context, lock).await,
        _ => bind(context, sql, parameters)?,
    };
    let count = run_steps(context, &bound.steps).await?;
    let tag = bound.tag.map(|tag| format!("{tag} {count}"));
    let Some(answer) = &bound.answer else { return Ok(Outcome::Done(tag.unwrap_or_default())) };
    let columns = answer.query.columns.clone();
    let fields = columns.iter().map(|(name, sql_type)| sql_type.field(name, true));
    let schema = std::sync::Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let batch = move |Chunk { columns, rows }| {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
    };
    let batches = futures::stream::iter(derive(context, answer).await?).map(batch).boxed();
    Ok(Outcome::Rows(Rows { columns, batches, tag }))
}

/// Returns the number of rows that the last write wrote.
async fn run_steps(context: &Context<'_>, steps: &[Step]) -> Result<usize> {
    // No row changes twice in one statement, so a table that may be met twice has its keys remembered.
    let (mut written, mut touched) = (Vec::new(), HashMap::<ObjectId, KeySet>::new());
    for step in steps {
        if let Step::Write(write) = step {
            if write::may_repeat(write) || written.contains(&write.table.object) {
                touched.entry(write.table.object).or_default();
            }
            written.push(write.table.object);
        }
    }
    let (mut count, mut duties) = (0, Vec::new());
    for step in steps {
        match step {
            Step::Lock(lock) => row_locks::run(context, lock).await?,
            Step::Write(write) => {
                let (rows, more) = write::run(context, write, touched.get_mut(&write.table.object)).await?;
                count = rows;
                duties.extend(more);
            }
        }
    }
    Box::pin(foreign_keys::settle(context, duties, written.len() == 1)).await?;
    Ok(count)
}

async fn derive(context: &Context<'_>, derived: &Derived) -> Result<Vec<Chunk>> {
    match derived.rows_at_once()? {
        Some(rows) => Ok(rows),
        None => Box::pin(context.run(&derived.query)).await?.map_ok(chunks::of_batch).try_collect().await,
    }
}
