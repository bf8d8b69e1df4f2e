//! INSERT, with ON CONFLICT.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{self, ConflictTarget, OnConflictAction, OnInsert, TableObject};
use kindred_catalog::{Column, Identity, Result, SqlError, SqlState, Table};

use super::spelling::Marker;
use super::target::{
    Others, Target, column_named, declared, generated_always, identity_of, is_default, relation, split_marker,
};
use super::{Assigned, Derived, Slot, Work, Write};
use crate::sql::binder::{Binder, Clause, Rows};
use crate::sql::names::{Named, Names};
use crate::sql::parse::{qualified_name, syntax_error};
use crate::sql::values::plain_values;
use crate::sql::{BoundQuery, identifier, plans};

pub struct InsertSource {
    pub query: BoundQuery,
    pub assigned: Vec<Assigned>,
    /// Columns with DEFAULT in only some rows of a constant VALUES list, and those rows.
    pub gaps: Vec<(usize, BooleanBuffer)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arbiter {
    /// A primary key that includes the affinity.
    StoredKey,
    /// One of the table's `unique_keys`, by position.
    UniqueKey(usize),
}

pub struct Conflict {
    /// For DO UPDATE there is just one.
    pub arbiters: Vec<Arbiter>,
    /// For DO UPDATE. The slot takes each whole row that is in the way, the visible columns of the one
    /// proposed, and a `BIGINT`. For those to change, the query starts with the whole row and that number.
    pub update: Option<(Arc<Slot>, Derived, Vec<Assigned>)>,
}

/// The columns that an INSERT gives values to.
pub(super) struct Listed {
    positions: Vec<usize>,
    is_explicit: bool,
    overriding: Option<Marker>,
}

impl Listed {
    pub fn new(table: &Table, names: &[ast::ObjectName]) -> Result<Self> {
        let ((overriding, names), mut positions) = (split_marker(names), Vec::new());
        for name in names {
            let position = column_named(table, name)?;
            if positions.contains(&position) {
                let message = format!("column \"{}\" specified more than once", table.columns[position].name);
                return Err(SqlError::new(SqlState::DUPLICATE_COLUMN, message));
            }
            positions.push(position);
        }
        if names.is_empty() {
            positions.extend(0..table.visible_columns().len());
        }
        Ok(Self { positions, is_explicit: !names.is_empty(), overriding })
    }

    fn check_width(&self, width: usize) -> Result<()> {
        if width > self.positions.len() {
            return Err(syntax_error("INSERT has more expressions than target columns"));
        }
        if self.is_explicit && width < self.positions.len() {
            return Err(syntax_error("INSERT has more target columns than expressions"));
        }
        Ok(())
    }

    /// Whether a value that is given for `column` is stored.
    fn accepts(&self, column: &Column) -> Result<bool> {
        match (identity_of(column), self.overriding) {
            (Some(_), Some(Marker::UserValue)) => Ok(false),
            (Some(Identity::Always), None) => {
                let message = format!("cannot insert a non-DEFAULT value into column \"{}\"", column.name);
                Err(generated_always(column, message).hint("Use OVERRIDING SYSTEM VALUE to override."))
            }
            _ => Ok(true),
        }
    }
}

fn is_foreign(insert: &ast::Insert) -> bool {
    !insert.into
        || insert.ignore
        || insert.overwrite
        || insert.replace_into
        || insert.has_table_keyword
        || insert.or.is_some()
        || insert.partitioned.is_some()
        || insert.output.is_some()
        || insert.priority.is_some()
        || matches!(insert.on, Some(OnInsert::DuplicateKeyUpdate(_)))
}

impl<'a> Binder<'a> {
    pub(super) fn insert(&mut self, insert: &'a ast::Insert) -> Result<(Write, Vec<Named>)> {
        let target = match &insert.table {
            TableObject::TableName(name) if !is_foreign(insert) => {
                self.target(name, insert.table_alias.as_ref().map(|alias| &alias.alias))?
            }
            _ => return Err(syntax_error("syntax error in INSERT")),
        };
        let listed = Listed::new(&target.table, &insert.columns)?;
        let sources = match &insert.source {
            Some(query) => self.insert_sources(&target.table, &listed, query)?,
            None => vec![self.row_source(&target.table, &listed, &[])?],
        };
        let conflict = match &insert.on {
            Some(OnInsert::OnConflict(conflict)) => Some(Box::new(self.conflict(&target, conflict)?)),
            _ => None,
        };
        let (returning, columns) =
            self.returning(&target, &Others::default(), insert.returning.as_deref())?;
        Ok((
            Write {
                table: target.table,
                work: Work::Insert(sources, conflict),
                returning,
                tests: Default::default(),
            },
            columns,
        ))
    }

    fn insert_sources(
        &mut self,
        table: &Table,
        listed: &Listed,
        query: &'a ast::Query,
    ) -> Result<Vec<InsertSource>> {
        let columns: Vec<_> = listed.positions.iter().map(|&at| table.columns[at].clone()).collect();
        let list = plain_values(query);
        let query = match list {
            Some(list) => self.values_statement(list, Some(&columns))?,
            None => self.query(query).and_then(|rows| self.finish(rows, Some(&columns)))?,
        };
        listed.check_width(query.columns.len())?;
        let (rows, mut assigned, mut gaps) =
            (list.map_or(&[][..], |list| &list.rows), Vec::new(), Vec::new());
        for (value, &column) in listed.positions[..query.columns.len()].iter().enumerate() {
            let defaults: BooleanBuffer = rows.iter().map(|row| is_default(&row.content[value])).collect();
            let is_given = list.is_none() || defaults.count_set_bits() < rows.len();
            if is_given && listed.accepts(&table.columns[column])? {
                assigned.push(Assigned { column, value: Some(value) });
                gaps.extend((defaults.count_set_bits() > 0).then_some((column, defaults)));
            }
        }
        if gaps.is_empty() || query.rows.is_some() {
            return Ok(vec![InsertSource { query, assigned, gaps }]);
        }
        // A plan may give its rows in any order, which would lose track of the gaps.
        rows.iter().map(|row| self.row_source(table, listed, &row.content)).collect()
    }

    fn row_source(&mut self, table: &Table, listed: &Listed, row: &'a [ast::Expr]) -> Result<InsertSource> {
        let bind = |binder: &mut Self| {
            let mut values = Vec::new();
            let assigned = binder.inserted_row(table, listed, row, &mut values)?;
            Ok(InsertSource {
                query: binder.step_query(plans::one_row(), values)?,
                assigned,
                gaps: Vec::new(),
            })
        };
        Ok(self.in_level(Names::default(), Clause::Other("VALUES"), bind)?.0)
    }

    /// Binds one row of VALUES in the current level, and appends its values to `values`.
    pub(super) fn inserted_row(
        &mut self,
        table: &Table,
        listed: &Listed,
        row: &'a [ast::Expr],
        values: &mut Vec<Expr>,
    ) -> Result<Vec<Assigned>> {
        listed.check_width(row.len())?;
        let mut assigned = Vec::new();
        for (item, &column) in row.iter().zip(&listed.positions).filter(|(item, _)| !is_default(item)) {
            let value = self.expression(item)?;
            let given = self.assigned(table, column, Some(value), values)?;
            assigned.extend(listed.accepts(&table.columns[column])?.then_some(given));
        }
        Ok(assigned)
    }

    fn conflict(
        &mut self,
        Target { table, alias }: &Target,
        conflict: &'a ast::OnConflict,
    ) -> Result<Conflict> {
        let arbiters = self.arbiters(table, conflict.conflict_target.as_ref())?;
        let OnConflictAction::DoUpdate(update) = &conflict.action else {
            return Ok(Conflict { arbiters, update: None });
        };
        if conflict.conflict_target.is_none() {
            return Err(syntax_error(
                "ON CONFLICT DO UPDATE requires inference specification or constraint name",
            )
            .hint("For example, ON CONFLICT (column_name)."));
        }
        if alias == "excluded" {
            return Err(
                SqlError::unsupported("DO UPDATE on a table named \"excluded\"").hint("Give it an alias.")
            );
        }
        let columns = [&table.columns, table.visible_columns(), &[Column::row_id()]].map(declared).concat();
        let slot = Slot::new(&columns);
        let Rows { mut plan, columns } = self.read_slot(&slot, columns)?;
        let (whole, rest) = columns.split_at(table.columns.len());
        let (proposed, number) = rest.split_at(table.visible_columns().len());
        let [existing, proposed] = &[&whole[..proposed.len()], proposed].map(|columns| {
            let mut columns = columns.to_vec();
            self.hide_columns(table.object, &mut columns, true);
            columns
        });
        let names = Names {
            relations: vec![relation(alias, existing), relation("excluded", proposed)],
            columns: [&existing[..], proposed].concat(),
            schema: plan.schema().clone(),
        };
        let ((query, assigned), _) = self.in_level(names, Clause::Other("UPDATE"), |binder| {
            if let Some(condition) = &update.selection {
                let condition = binder.condition(condition, "WHERE")?;
                plan = binder.filter(plan, condition)?;
            }
            let mut values = whole.iter().chain(number).map(|column| column.value.expr.clone()).collect();
            let (plan, assigned) = binder.assignments(table, plan, &update.assignments, &mut values)?;
            Ok((binder.step_query(plan, values)?, assigned))
        })?;
        Ok(Conflict { arbiters, update: Some((slot, Derived::new(query)?, assigned)) })
    }

    fn arbiters(&self, table: &Table, target: Option<&ConflictTarget>) -> Result<Vec<Arbiter>> {
        // Each key with its columns and, if it is a constraint, its name.
        let mut keys: Vec<(Arbiter, BTreeSet<usize>, Option<&str>)> = Vec::new();
        if let Some(key) =
            table.primary_key.as_ref().filter(|key| table.sort_columns().len() == key.columns.len())
        {
            keys.push((Arbiter::StoredKey, key.columns.iter().copied().collect(), Some(&key.name)));
        }
        for (at, key) in table.unique_keys.iter().enumerate() {
            let hidden = self.scope.relations.catalog().table(key.hidden_table).filter(|_| !key.is_index);
            let columns = key.columns.iter().filter_map(|&column| table.position_of(column)).collect();
            keys.push((Arbiter::UniqueKey(at), columns, hidden.map(|hidden| hidden.name.as_str())));
        }
        let (found, missing) = match target {
            None => return Ok(keys.iter().map(|key| key.0).collect()),
            Some(ConflictTarget::Columns(names)) => {
                let position = |name: String| {
                    let message = format!("column \"{name}\" does not exist");
                    table.position(&name).ok_or_else(|| SqlError::new(SqlState::UNDEFINED_COLUMN, message))
                };
                let columns = names.iter().map(identifier).map(position).collect::<Result<BTreeSet<_>>>()?;
                let message =
                    "there is no unique or exclusion constraint matching the ON CONFLICT specification";
                (
                    keys.iter().find(|key| key.1 == columns),
                    SqlError::new(SqlState::INVALID_COLUMN_REFERENCE, message),
                )
            }
            Some(ConflictTarget::OnConstraint(name)) => {
                let name = qualified_name(name)?.1;
                let is_other = table.checks.iter().any(|check| check.name == name)
                    || table.foreign_keys.iter().any(|key| key.name == name);
                let missing = if is_other {
                    let message = "constraint in ON CONFLICT clause has no associated index";
                    SqlError::new(SqlState::WRONG_OBJECT_TYPE, message)
                } else {
                    let message =
                        format!("constraint \"{name}\" for table \"{}\" does not exist", table.name);
                    SqlError::new(SqlState::UNDEFINED_OBJECT, message)
                };
                (keys.iter().find(|key| key.2 == Some(&name)), missing)
            }
        };
        found.map(|key| vec![key.0]).ok_or(missing)
    }
}
