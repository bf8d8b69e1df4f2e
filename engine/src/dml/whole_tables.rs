//! TRUNCATE and LOCK TABLE.

use std::sync::Arc;

use arrow::array::new_empty_array;
use datafusion::sql::sqlparser::ast::{self, CascadeOption, LockTableMode, TruncateIdentityOption};
use kindred_catalog::access::Privileges;
use kindred_catalog::{Catalog, Object, ObjectId, Result, Sequence, SqlError, SqlState, Table, TableId};
use kindred_cluster::{Statement, Wait, fresh_id};
use kindred_storage::{Chunk, LockMode};
use kindred_wire::Outcome;

use crate::block::needs_block;
use crate::context::Context;
use crate::names::syntax_error;

/// Gives each table new, empty storage. Older snapshots go on seeing the rows.
pub async fn truncate(context: &Context<'_>, truncate: &ast::Truncate) -> Result<Outcome> {
    if truncate.if_exists || truncate.partitions.is_some() || truncate.on_cluster.is_some() {
        return Err(syntax_error("syntax error in TRUNCATE"));
    }
    let catalog = context.statement.catalog();
    let tables = truncate.table_names.iter().map(|target| context.table(&target.name));
    let mut tables = with_children(
        catalog,
        tables.collect::<Result<_>>()?,
        truncate.cascade == Some(CascadeOption::Cascade),
    )?;
    for table in &tables {
        context.require(table.object, Privileges::TRUNCATE)?;
    }
    // Two such statements then take their locks in one order.
    tables.sort_by_key(|table| table.object);
    tables.dedup_by_key(|table| table.object);
    tables.iter().try_for_each(|table| super::refuse_waiting_checks(context, "TRUNCATE", table))?;
    let mut statement = context.statement.clone();
    for table in &tables {
        statement = statement.lock_table(table).await?;
    }
    let (catalog, is_emptied) =
        (statement.catalog().clone(), |id| tables.iter().any(|table| table.object == id));
    for object in catalog.objects() {
        match object {
            Object::Table(table) if is_emptied(table.owner.unwrap_or(table.object)) => {
                statement
                    .put(Object::Table(Arc::new(Table { id: TableId(fresh_id()), ..Table::clone(table) })))?;
            }
            // It gained the key while this statement waited.
            Object::Table(table) if table.foreign_keys.iter().any(|key| is_emptied(key.parent)) => {
                return Err(statement.stale());
            }
            Object::Sequence(sequence)
                if truncate.identity == Some(TruncateIdentityOption::Restart)
                    && sequence.owner.is_some_and(|(table, _)| is_emptied(table)) =>
            {
                context.require_owner(sequence.object)?;
                let restarted = Sequence {
                    counter: ObjectId(fresh_id()),
                    first: sequence.start,
                    ..Sequence::clone(sequence)
                };
                statement.put(Object::Sequence(Arc::new(restarted)))?;
            }
            _ => {}
        }
    }
    Ok(Outcome::Done("TRUNCATE TABLE".to_owned()))
}

/// Adds the tables that refer to `tables`, which only CASCADE may.
fn with_children(catalog: &Catalog, mut tables: Vec<Arc<Table>>, cascades: bool) -> Result<Vec<Arc<Table>>> {
    let mut next = 0;
    while let Some(parent) = tables.get(next).cloned() {
        next += 1;
        for child in
            catalog.tables().filter(|child| child.foreign_keys.iter().any(|key| key.parent == parent.object))
        {
            if tables.iter().any(|table| table.object == child.object) {
                continue;
            }
            if !cascades {
                let message = "cannot truncate a table referenced in a foreign key constraint";
                return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
                    .detail(format!("Table \"{}\" references \"{}\".", child.name, parent.name))
                    .hint(format!(
                        "Truncate table \"{}\" at the same time, or use TRUNCATE ... CASCADE.",
                        child.name
                    )));
            }
            tables.push(child.clone());
        }
    }
    Ok(tables)
}

pub async fn lock(context: &Context<'_>, lock: &ast::Lock) -> Result<Outcome> {
    use LockTableMode::{AccessShare, RowExclusive, RowShare, ShareUpdateExclusive};
    if !context.is_in_block {
        return Err(needs_block("LOCK TABLE"));
    }
    let admits_writers =
        matches!(lock.lock_mode, Some(AccessShare | RowShare | RowExclusive | ShareUpdateExclusive));
    let wait = if lock.nowait { Wait::Never } else { Wait::UntilFree };
    let any_privilege = Privileges::MAINTAIN | Privileges::UPDATE | Privileges::DELETE | Privileges::TRUNCATE;
    let any_privilege = match lock.lock_mode {
        Some(AccessShare) => any_privilege | Privileges::INSERT | Privileges::SELECT,
        Some(RowShare | RowExclusive) => any_privilege | Privileges::INSERT,
        _ => any_privilege,
    };
    for target in &lock.tables {
        let table = context.table(&target.name)?;
        context.require(table.object, any_privilege)?;
        match context.statement.lock_table_name(&table, !admits_writers, wait).await {
            Err(error) if error.state == SqlState::LOCK_NOT_AVAILABLE && lock.nowait => {
                let message = format!("could not obtain lock on relation \"{}\"", table.name);
                return Err(SqlError::new(error.state, message));
            }
            locked => locked?,
        }
    }
    Ok(Outcome::Done("LOCK TABLE".to_owned()))
}

/// Keeps a table's definition as it is until the transaction ends.
pub async fn keep_definition(statement: &Statement, table: &Arc<Table>) -> Result<()> {
    let empty = |&column: &usize| new_empty_array(&table.columns[column].sql_type.arrow());
    let no_keys = Chunk { columns: table.sort_columns().iter().map(empty).collect(), rows: 0 };
    statement.lock(table, &no_keys, LockMode::KeyShare, Wait::UntilFree, false).await.map(drop)
}
