//! Adds constraints to a draft, and tests a table's rows against them.

use std::sync::Arc;

use arrow::array::AsArray;
use kindred_catalog::access::Privileges;
use kindred_catalog::{
    Catalog, Check, ColumnId, ForeignKey, Object, Result, SqlError, SqlState, SqlType, Table,
};
use kindred_planner::sql::can_refer_to;

use super::Job;
use super::draft::{Draft, Key, Role, key_columns, keys_of, names_of, positions};
use super::expressions::{numbered, own_reference};
use super::naming::{made_up, relation_exists};
use super::syntax::{Constraint, References, Rule};
use super::temporary::is_temporary;
use crate::dml::Purpose;

pub(super) fn constraint_exists(table: &Table, name: &str) -> SqlError {
    let message = format!("constraint \"{name}\" for relation \"{}\" already exists", table.name);
    SqlError::new(SqlState::DUPLICATE_OBJECT, message)
}

pub(super) fn missing_constraint(table: &Table, name: &str) -> SqlError {
    let message = format!("constraint \"{name}\" of relation \"{}\" does not exist", table.name);
    SqlError::new(SqlState::UNDEFINED_OBJECT, message)
}

pub(super) fn contains_nulls(table: &Table, position: usize) -> SqlError {
    let message = format!(
        "column \"{}\" of relation \"{}\" contains null values",
        table.columns[position].name, table.name
    );
    SqlError::new(SqlState::NOT_NULL_VIOLATION, message).of_column(table, &table.columns[position].name)
}

impl Draft {
    pub fn add_key(
        &mut self,
        catalog: &Catalog,
        name: Option<&str>,
        columns: Vec<ColumnId>,
        role: Role,
    ) -> Result<()> {
        let is_taken = |name: &str| self.is_taken(catalog, name);
        let name = match (name, role) {
            (Some(name), _) if is_taken(name) => return Err(relation_exists(name)),
            (Some(name), _) => name.to_owned(),
            (None, Role::Primary) => made_up(&self.table.name, &[], "pkey", is_taken),
            (None, _) => {
                let label = if role == Role::Index { "idx" } else { "key" };
                made_up(&self.table.name, &names_of(&self.table, &columns), label, is_taken)
            }
        };
        self.keep_key(Key::new(name, columns, role))
    }

    fn keep_key(&mut self, key: Key) -> Result<()> {
        if key.role == Role::Primary {
            if self.primary_key().is_some() {
                let message =
                    format!("multiple primary keys for table \"{}\" are not allowed", self.table.name);
                return Err(SqlError::new(SqlState::INVALID_TABLE_DEFINITION, message));
            }
            positions(&self.table, &key.columns)
                .into_iter()
                .for_each(|at| self.table.columns[at].nullable = false);
        }
        if key.role != Role::Index && self.has_constraint(&key.name) {
            return Err(constraint_exists(&self.table, &key.name));
        }
        self.keys.push(key);
        Ok(())
    }

    fn adopt_index(&mut self, catalog: &Catalog, name: Option<&str>, index: &str, role: Role) -> Result<()> {
        let Some(at) = self.keys.iter().position(|key| key.name == index) else {
            return Err(match self.has_index(index) {
                true => {
                    SqlError::new(SqlState::WRONG_OBJECT_TYPE, format!("\"{index}\" is not a unique index"))
                }
                false => {
                    SqlError::new(SqlState::UNDEFINED_OBJECT, format!("index \"{index}\" does not exist"))
                }
            });
        };
        let (key, name) = (self.keys.remove(at), name.unwrap_or(index).to_owned());
        if key.role != Role::Index {
            let message = format!("index \"{index}\" is already associated with a constraint");
            return Err(SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        if self.is_taken(catalog, &name) {
            return Err(relation_exists(&name));
        }
        self.keep_key(Key { name, role, ..key })
    }

    /// The name of a new check or foreign key. One that is made up is new to the whole schema.
    fn constraint_name(
        &self,
        catalog: &Catalog,
        given: Option<&str>,
        columns: &[&str],
        label: &str,
    ) -> Result<String> {
        let others = || {
            catalog
                .children(self.table.schema)
                .filter_map(Object::as_table)
                .filter(|other| other.object != self.table.object)
        };
        let is_taken = |name: &str| {
            self.has_constraint(name)
                || others().any(|other| {
                    other.checks.iter().any(|check| check.name == name)
                        || other.foreign_keys.iter().any(|key| key.name == name)
                })
        };
        match given {
            Some(name) if self.has_constraint(name) => Err(constraint_exists(&self.table, name)),
            Some(name) => Ok(name.to_owned()),
            None => Ok(made_up(&self.table.name, columns, label, is_taken)),
        }
    }
}

impl Job<'_, '_> {
    /// Keys go first, since a foreign key may refer to one of them.
    pub(super) fn add_constraints(&self, draft: &mut Draft, mut constraints: Vec<&Constraint>) -> Result<()> {
        constraints.sort_by_key(|constraint| match constraint.rule {
            Rule::Key { is_primary: true, .. } => 0,
            Rule::References(_) => 2,
            _ => 1,
        });
        constraints.into_iter().try_for_each(|constraint| self.add_constraint(draft, constraint))
    }

    fn add_constraint(&self, draft: &mut Draft, constraint: &Constraint) -> Result<()> {
        let (catalog, given) = (&self.catalog(), constraint.name.as_deref());
        let role = |is_primary: &bool| if *is_primary { Role::Primary } else { Role::Constraint };
        let is_validated = constraint.is_verified || draft.old.is_none();
        let name = match &constraint.rule {
            Rule::NotNull(column) => return draft.column(column).map(|column| column.nullable = false),
            Rule::KeyUsingIndex { is_primary, index } => {
                return draft.adopt_index(catalog, given, index, role(is_primary));
            }
            Rule::Key { is_primary, columns } => {
                let columns = key_columns(
                    &draft.table,
                    columns,
                    if *is_primary { "primary key" } else { "unique key" },
                )?;
                // Of two alike in one CREATE TABLE, PostgreSQL keeps the first.
                if !is_primary
                    && given.is_none()
                    && draft.old.is_none()
                    && draft.keys.iter().any(|key| key.columns == columns)
                {
                    return Ok(());
                }
                return draft.add_key(catalog, given, columns, role(is_primary));
            }
            Rule::Check(expr) => {
                let condition = self.stored_expression(&draft.table, expr, Purpose::Condition("CHECK"))?;
                let only = if let [(column, _)] = condition.columns.as_slice() {
                    vec![column.as_str()]
                } else {
                    Vec::new()
                };
                let name = draft.constraint_name(catalog, given, &only, "check")?;
                draft.table.checks.push(Check { name: name.clone(), condition, is_validated });
                name
            }
            Rule::References(references) => {
                let columns: Vec<&str> = references.columns.iter().map(String::as_str).collect();
                let name = draft.constraint_name(catalog, given, &columns, "fkey")?;
                let key = self.foreign_key(draft, name.clone(), references)?;
                draft.table.foreign_keys.push(ForeignKey { is_validated, ..key });
                name
            }
        };
        draft.unverified.extend(constraint.is_verified.then_some(name));
        Ok(())
    }

    /// The table that a foreign key names, or `None` if that is the draft's own.
    fn parent(&self, draft: &Draft, references: &References) -> Result<Option<Arc<Table>>> {
        let (schema, name) = self.context.split(&references.parent)?;
        let catalog = self.catalog();
        let has_it = |&schema: &_| {
            (schema, &name) == (draft.table.schema, &draft.table.name)
                || catalog.find(schema, &name).is_some()
        };
        if name == draft.table.name
            && self.context.searched(schema.as_deref()).into_iter().find(has_it) == Some(draft.table.schema)
        {
            return Ok(None);
        }
        let Object::Table(parent) = self.context.relation(schema.as_deref(), &name)? else {
            return Err(SqlError::new(
                SqlState::WRONG_OBJECT_TYPE,
                format!("referenced relation \"{name}\" is not a table"),
            ));
        };
        let [own, other] = [draft.table.schema, parent.schema].map(|schema| is_temporary(&catalog, schema));
        if own != other {
            let kind = if own { "temporary" } else { "permanent" };
            let message = format!("constraints on {kind} tables may reference only {kind} tables");
            return Err(SqlError::new(SqlState::INVALID_TABLE_DEFINITION, message));
        }
        Ok(Some(parent))
    }

    fn foreign_key(&self, draft: &Draft, name: String, references: &References) -> Result<ForeignKey> {
        let other = self.parent(draft, references)?;
        let (parent, keys) = match &other {
            Some(other) => (&**other, keys_of(other)),
            None => (&draft.table, draft.keys.clone()),
        };
        let invalid = |message: String| SqlError::new(SqlState::INVALID_FOREIGN_KEY, message);
        let columns = key_columns(&draft.table, &references.columns, "foreign key")?;
        let parent_columns = match references.parent_columns.as_slice() {
            [] => keys
                .iter()
                .find(|key| key.role == Role::Primary)
                .map(|key| key.columns.clone())
                .ok_or_else(|| {
                    let message = format!("there is no primary key for referenced table \"{}\"", parent.name);
                    SqlError::new(SqlState::UNDEFINED_OBJECT, message)
                })?,
            names => key_columns(parent, names, "referenced")?,
        };
        if other.is_some() {
            let catalog = self.context.statement.catalog();
            self.context.rights.require_on_columns(
                catalog,
                parent.object,
                Privileges::REFERENCES,
                &parent_columns,
            )?;
        }
        if !keys.iter().any(|key| key.is_on(&parent_columns)) {
            return Err(invalid(format!(
                "there is no unique constraint matching given keys for referenced table \"{}\"",
                parent.name
            )));
        }
        if columns.len() != parent_columns.len() {
            return Err(invalid(
                "number of referencing and referenced columns for foreign key disagree".to_owned(),
            ));
        }
        let References { match_full, on_delete, on_update, deferral, .. } = *references;
        let key = ForeignKey {
            name,
            columns,
            parent: parent.object,
            parent_columns,
            match_full,
            on_delete,
            on_update,
            deferral,
            is_validated: true,
        };
        check_types(&draft.table, &key, parent).map(|()| key)
    }

    pub(super) async fn verify_not_null(&self, table: &Arc<Table>, position: usize) -> Result<()> {
        let reference = own_reference("t", table, &numbered([table.columns[position].id]));
        let found =
            self.first_row("SELECT 1 FROM pg_own.t WHERE c0 IS NULL".to_owned(), vec![reference]).await?;
        found.map_or(Ok(()), |_| Err(contains_nulls(table, position)))
    }

    pub(super) async fn verify_check(
        &self,
        table: &Arc<Table>,
        Check { name, condition, .. }: &Check,
    ) -> Result<()> {
        let references =
            [condition.references.clone(), vec![own_reference("t", table, &condition.columns)]].concat();
        let found = self
            .first_row(format!("SELECT 1 FROM pg_own.t WHERE NOT ({})", condition.text), references)
            .await?;
        let message =
            format!("check constraint \"{name}\" of relation \"{}\" is violated by some row", table.name);
        found.map_or(Ok(()), |_| {
            Err(SqlError::new(SqlState::CHECK_VIOLATION, message).of_constraint(table, name))
        })
    }

    pub(super) async fn verify_foreign_key(&self, table: &Arc<Table>, key: &ForeignKey) -> Result<()> {
        let catalog = self.catalog();
        let parent = catalog.table(key.parent).ok_or_else(|| self.context.statement.stale())?;
        check_types(table, key, parent)?;
        let each = |term: &str, between: &str| {
            (0..key.columns.len())
                .map(|at| term.replace('#', &at.to_string()))
                .collect::<Vec<_>>()
                .join(between)
        };
        let text = format!(
            "SELECT concat_ws(', ', {}), {} FROM pg_own.t WHERE ({}) AND NOT EXISTS (SELECT 1 FROM pg_own.p WHERE {})",
            each("t.c#", ", "),
            each("t.c# IS NULL", " OR "),
            each("t.c# IS NOT NULL", if key.match_full { " OR " } else { " AND " }),
            each("p.c# = t.c#", " AND "),
        );
        let references = vec![
            own_reference("t", table, &numbered(key.columns.iter().copied())),
            own_reference("p", parent, &numbered(key.parent_columns.iter().copied())),
        ];
        let Some(row) = self.first_row(text, references).await? else { return Ok(()) };
        let (names, values) =
            (names_of(table, &key.columns).join(", "), row.column(0).as_string::<i32>().value(0));
        let message = format!(
            "insert or update on table \"{}\" violates foreign key constraint \"{}\"",
            table.name, key.name
        );
        Err(SqlError::new(SqlState::FOREIGN_KEY_VIOLATION, message).of_constraint(table, &key.name).detail(
            match row.column(1).as_boolean().value(0) {
                true => "With MATCH FULL, a key's values must be all null or all not null.".to_owned(),
                false => format!("Key ({names})=({values}) is not present in table \"{}\".", parent.name),
            },
        ))
    }
}

fn check_types(table: &Table, key: &ForeignKey, parent: &Table) -> Result<()> {
    for (own, other) in positions(table, &key.columns).into_iter().zip(positions(parent, &key.parent_columns))
    {
        let (own, other) = (&table.columns[own], &parent.columns[other]);
        if !can_refer_to(own.sql_type, other.sql_type) {
            let (from, to) = (SqlType::name(own.sql_type), SqlType::name(other.sql_type));
            let message = format!("foreign key constraint \"{}\" cannot be implemented", key.name);
            return Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message).detail(format!(
                "Column \"{}\" is of type {from}, and \"{}\" of type {to}.",
                own.name, other.name
            )));
        }
    }
    Ok(())
}
