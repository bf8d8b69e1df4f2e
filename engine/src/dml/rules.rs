//! What a table's definition asks of each change, prepared once.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use kindred_catalog::access::Privileges;
use kindred_catalog::codec::Zone;
use kindred_catalog::{
    Catalog, Column, ColumnDefault, ColumnId, ForeignKey, ObjectId, Result, SqlError, SqlState, SqlType,
    Table, bad_label,
};
use kindred_cluster::{Statement, violations};
use kindred_planner::sql::writes::{Purpose, RowExpression};
use kindred_storage::Chunk;
use serde::{Deserialize, Serialize};

use super::delegated::Source;
use super::whole_tables::keep_definition;
use crate::context::Context;

pub struct TableRules {
    pub table: Arc<Table>,
    /// The positions of the stored key.
    pub(super) stored_key: Vec<usize>,
    defaults: Vec<DefaultValue>,
    pub(super) row_tests: RowTests,
    pub(super) unique_keys: Vec<UniqueRule>,
    /// Its own foreign keys.
    pub(super) references: Vec<Link>,
    /// The foreign keys that refer to it.
    pub(super) referrers: Vec<Link>,
}

enum DefaultValue {
    Null,
    Expression(RowExpression),
    Sequence(ObjectId),
}

pub(super) struct UniqueRule {
    pub columns: Vec<usize>,
    /// Under the names that messages give: those of the table and its columns.
    pub hidden: Arc<Table>,
}

/// One end of a foreign key.
pub(super) struct Link {
    pub child: ObjectId,
    pub key: Arc<ForeignKey>,
    /// The positions of its columns at this end.
    pub columns: Vec<usize>,
}

impl TableRules {
    pub fn new(context: &Context<'_>, table: &Arc<Table>) -> Result<Arc<Self>> {
        let catalog = context.statement.catalog();
        let compile = |sql, purpose| {
            context.in_scope(context, |scope| RowExpression::stored(scope, table, sql, purpose))
        };
        let mut defaults = Vec::new();
        for column in table.visible_columns() {
            defaults.push(match &column.default {
                None => DefaultValue::Null,
                Some(ColumnDefault::Sequence(sequence, _)) => DefaultValue::Sequence(*sequence),
                Some(ColumnDefault::Expression(sql)) => {
                    DefaultValue::Expression(compile(sql, Purpose::Assignment(column))?)
                }
            });
        }
        let mut checks = Vec::new();
        for check in &table.checks {
            checks.push((check.name.clone(), compile(&check.condition, Purpose::Condition("CHECK"))?));
        }
        checks.sort_by(|first, second| first.0.cmp(&second.0));
        let unique_keys = table.unique_keys.iter().map(|key| {
            let (columns, hidden) = (positions(table, &key.columns)?, existing(catalog, key.hidden_table)?);
            let mut hidden = Table { name: table.name.clone(), ..Table::clone(hidden) };
            for (copy, &original) in hidden.columns.iter_mut().zip(&columns) {
                copy.name.clone_from(&table.columns[original].name);
            }
            Ok(UniqueRule { columns, hidden: Arc::new(hidden) })
        });
        let link = |child: &Table, key: &ForeignKey, columns| {
            Ok(Link { child: child.object, key: Arc::new(key.clone()), columns: positions(table, columns)? })
        };
        let all_keys =
            catalog.tables().flat_map(|child| child.foreign_keys.iter().map(move |key| (child, key)));
        let labels = table.columns.iter().enumerate().filter_map(|(at, column)| {
            let found = catalog.enumeration(column.sql_type)?;
            Some((at, found.name.clone(), found.labels.iter().cloned().collect()))
        });
        Ok(Arc::new(Self {
            table: table.clone(),
            stored_key: table.sort_columns(),
            defaults,
            row_tests: RowTests { labels: labels.collect(), checks },
            unique_keys: unique_keys.collect::<Result<_>>()?,
            references: table
                .foreign_keys
                .iter()
                .map(|key| link(table, key, &key.columns))
                .collect::<Result<_>>()?,
            referrers: all_keys
                .filter(|(_, key)| key.parent == table.object)
                .map(|(child, key)| link(child, key, &key.parent_columns))
                .collect::<Result<_>>()?,
        }))
    }

    /// Whether they serve the session's later statements too, while the catalog and the settings last.
    pub fn are_reusable(&self) -> bool {
        let defaults = self.defaults.iter().filter_map(|default| match default {
            DefaultValue::Expression(value) => Some(value),
            DefaultValue::Null | DefaultValue::Sequence(_) => None,
        });
        defaults
            .chain(self.row_tests.checks.iter().map(|(_, condition)| condition))
            .all(RowExpression::is_reusable)
    }

    /// Where each column's values come from, if rows with the `given` ones need neither the session nor
    /// other rows, so that any member can finish them.
    pub(super) fn sources_elsewhere(&self, given: Vec<Option<usize>>) -> Option<Vec<Source>> {
        let is_self_contained = self.row_tests.checks.iter().all(|(_, condition)| condition.is_reusable())
            && self.unique_keys.is_empty()
            && self.references.is_empty();
        let source = |(given, default): (Option<usize>, &DefaultValue)| match (given, default) {
            (Some(position), _) => Some(Source::Given(position)),
            (None, DefaultValue::Null) => Some(Source::Null),
            (None, DefaultValue::Expression(value)) => {
                value.is_reusable().then(|| Source::Default(value.clone()))
            }
            (None, DefaultValue::Sequence(_)) => None,
        };
        is_self_contained.then(|| given.into_iter().zip(&self.defaults).map(source).collect())?
    }

    /// Locks the definitions that inserts rely on, so that none can prove stale later.
    pub async fn keep_definitions(&self, statement: &Statement) -> Result<()> {
        keep_definition(statement, &self.table).await?;
        for link in &self.references {
            keep_definition(statement, existing(statement.catalog(), link.key.parent)?).await?;
        }
        Ok(())
    }

    /// `rows` default values of a column.
    pub async fn default(&self, context: &Context<'_>, column: usize, rows: usize) -> Result<ArrayRef> {
        match &self.defaults[column] {
            DefaultValue::Expression(value) if rows > 0 => {
                value.evaluate(&Chunk { columns: Vec::new(), rows }, &[], context.now)
            }
            DefaultValue::Sequence(sequence) if rows > 0 => {
                // An identity's sequence is part of its table.
                if matches!(self.table.columns[column].default, Some(ColumnDefault::Sequence(_, None))) {
                    context.require(*sequence, Privileges::USAGE | Privileges::UPDATE)?;
                }
                let (column, values) =
                    (&self.table.columns[column], context.next_values(*sequence, rows).await?);
                from_sequence(context, Arc::new(values), column)
            }
            _ => Ok(new_null_array(&self.table.columns[column].sql_type.arrow(), rows)),
        }
    }

    /// New rows from values for some of the visible columns, by position, and defaults for the rest.
    pub async fn complete(
        &self,
        context: &Context<'_>,
        given: Vec<Option<ArrayRef>>,
        rows: usize,
    ) -> Result<Chunk> {
        let mut columns = Vec::with_capacity(self.table.columns.len());
        for (column, values) in given.into_iter().enumerate() {
            columns.push(match values {
                Some(values) => values,
                None => self.default(context, column, rows).await?,
            });
        }
        Ok(Chunk { columns, rows })
    }

    pub(super) fn check(&self, rows: &Chunk, lines: Option<&[u64]>, zone: &Zone, now: i64) -> Result<()> {
        self.row_tests.check(&self.table, rows, lines, zone, now)
    }
}

/// What a row must pass by itself.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RowTests {
    /// The position of each enum column, its type's name and its labels.
    labels: Vec<(usize, String, HashSet<String>)>,
    /// In order of name, as PostgreSQL tests them.
    checks: Vec<(String, RowExpression)>,
}

impl RowTests {
    /// COPY and the key path read an enum's values as plain text.
    fn check_labels(&self, table: &Table, rows: &Chunk, lines: Option<&[u64]>) -> Result<()> {
        for (at, name, labels) in &self.labels {
            let column = &rows.columns[*at];
            let arrays = column.as_list_opt::<i32>();
            let texts = arrays.map_or(column, |arrays| arrays.values()).as_string::<i32>();
            for row in (0..column.len()).filter(|&row| column.is_valid(row)) {
                let [start, end] =
                    [row, row + 1].map(|at| arrays.map_or(at, |arrays| arrays.offsets()[at] as usize));
                let mut held = (start..end).filter(|&at| texts.is_valid(at)).map(|at| texts.value(at));
                if let Some(text) = held.find(|text| !labels.contains(*text)) {
                    return Err(violations::at_line(
                        bad_label(name, text),
                        table,
                        lines.map(|lines| lines[row]),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Reports the first row that fails a CHECK, or an earlier one that fails NOT NULL.
    pub(super) fn check(
        &self,
        table: &Table,
        rows: &Chunk,
        lines: Option<&[u64]>,
        zone: &Zone,
        now: i64,
    ) -> Result<()> {
        self.check_labels(table, rows, lines)?;
        let mut first: Option<(usize, &str)> = None;
        for (name, condition) in &self.checks {
            let earlier = first.map_or_else(|| rows.clone(), |(row, _)| rows.slice(0, row));
            let verdicts = condition.evaluate(&earlier, &[], now)?;
            if verdicts.as_boolean().false_count() > 0 {
                let row = verdicts.as_boolean().iter().position(|verdict| verdict == Some(false));
                first = row.map(|row| (row, name.as_str()));
            }
        }
        let Some((row, name)) = first else { return Ok(()) };
        violations::check_rows(table, &rows.slice(0, row + 1), lines.map(|lines| &lines[..=row]), zone)?;
        let message = format!("new row for relation \"{}\" violates check constraint \"{name}\"", table.name);
        let error = SqlError::new(SqlState::CHECK_VIOLATION, message).of_constraint(table, name);
        let error = error.detail(violations::failing_row(table, &rows.slice(row, 1), zone)?);
        Err(violations::at_line(error, table, lines.map(|lines| lines[row])))
    }
}

fn from_sequence(context: &Context<'_>, values: ArrayRef, column: &Column) -> Result<ArrayRef> {
    let to = column.sql_type.arrow();
    if to.is_integer() {
        let narrowed = arrow::compute::cast(&values, &to)?;
        if narrowed.null_count() == 0 {
            return Ok(narrowed);
        }
    }
    let cast = context.in_scope(context, |scope| RowExpression::assigned(scope, SqlType::BigInt, column))?;
    cast.evaluate(&Chunk { columns: Vec::new(), rows: values.len() }, &[values], context.now)
}

pub(super) fn positions(table: &Table, columns: &[ColumnId]) -> Result<Vec<usize>> {
    let missing =
        || SqlError::internal(format_args!("a constraint names a lost column of \"{}\"", table.name));
    columns.iter().map(|&column| table.position_of(column).ok_or_else(missing)).collect()
}

pub(super) fn existing(catalog: &Catalog, table: ObjectId) -> Result<&Arc<Table>> {
    catalog
        .table(table)
        .ok_or_else(|| SqlError::internal(format_args!("a constraint names lost table {table}")))
}
