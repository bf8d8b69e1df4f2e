//! A table's definition while a statement changes it.
//!
//! A draft names columns by id, so they can come and go. `build` settles their positions, the
//! placement and the hidden tables.

use std::sync::Arc;

use kindred_catalog::keys::KeyBytes;
use kindred_catalog::{
    Catalog, Column, ColumnId, IndexDefinition, ObjectId, Placement, PrimaryKey, Result, SqlError, SqlState,
    SqlType, Table, TableId, UniqueKey,
};
use kindred_cluster::fresh_id;

use super::dependents::Part;
use super::naming::{index_names, is_taken};
use super::placement::{BACKUPS_DEFAULT, Wanted};
use crate::dml::RowExpression;
use crate::names::{missing_column, repeated_column};

const COLUMNS_MAX: usize = 1600;
const KEY_COLUMNS_MAX: usize = 32;

pub(super) struct Draft {
    pub old: Option<Arc<Table>>,
    /// With no row id, keys or placement.
    pub table: Table,
    pub keys: Vec<Key>,
    pub placement: Wanted,
    /// How to get a retyped column's values from an old row.
    pub conversions: Vec<(ColumnId, RowExpression)>,
    /// New columns as they were added, with the defaults that the old rows get.
    pub added: Vec<Column>,
    /// The checks and foreign keys that the rows must yet be tested against.
    pub unverified: Vec<String>,
    /// The index names that the table had, which stay its own to use.
    old_names: Vec<String>,
    next_column: u32,
}

/// A primary or unique key.
#[derive(Clone)]
pub(super) struct Key {
    pub name: String,
    pub columns: Vec<ColumnId>,
    pub role: Role,
    /// The id of its hidden table, should it need one.
    pub hidden_table: ObjectId,
    pub definition: Option<IndexDefinition>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Primary,
    Constraint,
    Index,
}

/// A table and its hidden tables. Each has the id of the storage that it had, if it had any.
pub(super) struct Built {
    pub table: Table,
    pub hidden: Vec<Table>,
}

impl Draft {
    pub fn new(schema: ObjectId, name: String) -> Self {
        let (object, id) = (ObjectId(fresh_id()), TableId(fresh_id()));
        Self::of_parts(Table { object, schema, name, id, backups: BACKUPS_DEFAULT, ..Table::default() })
    }

    fn of_parts(table: Table) -> Self {
        Self {
            next_column: table.columns.iter().map(|column| column.id.0 + 1).max().unwrap_or(0),
            old: None,
            table,
            keys: Vec::new(),
            placement: Wanted::ByKey,
            conversions: Vec::new(),
            added: Vec::new(),
            unverified: Vec::new(),
            old_names: Vec::new(),
        }
    }

    pub fn of(old: &Arc<Table>) -> Self {
        let table = Table {
            columns: old.visible_columns().to_vec(),
            primary_key: None,
            unique_keys: Vec::new(),
            placement: Placement::Spread,
            ..Table::clone(old)
        };
        Self {
            old: Some(old.clone()),
            keys: keys_of(old),
            placement: Wanted::of(old),
            old_names: index_names(old).map(str::to_owned).collect(),
            ..Self::of_parts(table)
        }
    }

    pub fn add_column(&mut self, name: &str, sql_type: SqlType) -> Result<&mut Column> {
        if self.table.columns.len() == COLUMNS_MAX {
            let message = format!("tables can have at most {COLUMNS_MAX} columns");
            return Err(SqlError::new(SqlState::TOO_MANY_COLUMNS, message));
        }
        if matches!(sql_type.element().unwrap_or(sql_type), SqlType::Reg(_)) {
            return Err(SqlError::unsupported(format_args!("a column of type {sql_type}"))
                .hint("Cast it to oid or text."));
        }
        if self.table.position(name).is_some() {
            return Err(repeated_column(name));
        }
        if sql_type == SqlType::Void {
            return Err(SqlError::new(
                SqlState::INVALID_TABLE_DEFINITION,
                format!("column \"{name}\" has pseudo-type void"),
            ));
        }
        self.table.columns.push(Column::new(ColumnId(self.next_column), name, sql_type));
        self.next_column += 1;
        self.column(name)
    }

    pub fn column(&mut self, name: &str) -> Result<&mut Column> {
        let position = self.table.position(name).ok_or_else(|| missing_column(&self.table.name, name))?;
        Ok(&mut self.table.columns[position])
    }

    pub fn primary_key(&self) -> Option<&Key> {
        self.keys.iter().find(|key| key.role == Role::Primary)
    }

    pub fn define_last_key(&mut self, definition: Option<IndexDefinition>) {
        if let Some(key) = self.keys.last_mut() {
            key.definition = definition;
        }
    }

    pub fn has_constraint(&self, name: &str) -> bool {
        self.keys.iter().any(|key| key.name == name && key.role != Role::Index)
            || self.table.checks.iter().any(|check| check.name == name)
            || self.table.foreign_keys.iter().any(|key| key.name == name)
    }

    pub fn has_index(&self, name: &str) -> bool {
        self.keys.iter().any(|key| key.name == name)
            || self.table.indexes.iter().any(|index| index.name == name)
    }

    /// Whether a key or an index of this table cannot have the name.
    pub fn is_taken(&self, catalog: &Catalog, name: &str) -> bool {
        self.has_index(name)
            || name == self.table.name
            || !self.old_names.iter().any(|old| old == name) && is_taken(catalog, self.table.schema, name)
    }

    pub fn has(&self, part: &Part) -> bool {
        match part {
            Part::Constraint(_, name) => self.has_constraint(name),
            Part::Index(_, name) => self.has_index(name),
            Part::Column(_, id) => self.table.position_of(*id).is_some(),
            Part::Default(_, id) => {
                self.table.columns.iter().any(|column| column.id == *id && column.default.is_some())
            }
            Part::Object(_) | Part::Policy(..) => true,
        }
    }

    /// Takes away one part, and nothing that depends on it.
    pub fn remove(&mut self, part: &Part) {
        let Self { table, keys, .. } = self;
        match part {
            Part::Column(_, id) => table.columns.retain(|column| column.id != *id),
            Part::Default(_, id) => {
                table
                    .columns
                    .iter_mut()
                    .filter(|column| column.id == *id)
                    .for_each(|column| column.default = None);
            }
            Part::Constraint(_, name) => {
                table.checks.retain(|check| check.name != *name);
                table.foreign_keys.retain(|key| key.name != *name);
            }
            Part::Index(_, name) => {
                keys.retain(|key| key.name != *name);
                table.indexes.retain(|index| index.name != *name);
            }
            Part::Object(_) | Part::Policy(..) => {}
        }
    }

    pub fn build(&self) -> Result<Built> {
        let mut table = self.table.clone();
        if table.columns.is_empty() {
            return Err(SqlError::unsupported("a table with no columns"));
        }
        table.primary_key = self
            .primary_key()
            .map(|key| PrimaryKey { name: key.name.clone(), columns: positions(&table, &key.columns) });
        self.check_affinity_keeps()?;
        self.placement.settle(&mut table);
        if table.primary_key.is_none() {
            table.columns.push(Column::row_id());
        }
        let needs_hidden = |key: &&Key| key.role != Role::Primary || key.omits_affinity_of(&table);
        let keys: Vec<&Key> = self.keys.iter().filter(needs_hidden).collect();
        let hidden: Vec<Table> = keys.iter().map(|key| key.hidden_table_of(&table)).collect();
        let unique = |key: &&Key| UniqueKey {
            name: key.name.clone(),
            columns: key.columns.clone(),
            hidden_table: key.hidden_table,
            is_index: key.role == Role::Index,
            definition: key.definition.clone(),
        };
        table.unique_keys = keys.iter().map(unique).collect();
        // Refuses now a type that the first row would be refused for.
        for stored in hidden.iter().chain([&table]) {
            let empty = |at: usize| arrow::array::new_empty_array(&stored.columns[at].sql_type.arrow());
            KeyBytes::encode(&stored.sort_columns().into_iter().map(empty).collect::<Vec<_>>())?;
        }
        Ok(Built { table, hidden })
    }
}

impl Key {
    pub fn new(name: String, columns: Vec<ColumnId>, role: Role) -> Self {
        Self { name, columns, role, hidden_table: ObjectId(fresh_id()), definition: None }
    }

    pub fn is_on(&self, columns: &[ColumnId]) -> bool {
        self.columns.len() == columns.len() && self.columns.iter().all(|column| columns.contains(column))
    }

    pub fn omits_affinity_of(&self, table: &Table) -> bool {
        table.affinity().iter().any(|&at| !self.columns.contains(&table.columns[at].id))
    }

    /// It lies beside the table's rows if the key has the affinity, and is placed by the key if not.
    fn hidden_table_of(&self, table: &Table) -> Table {
        let own = positions(table, &self.columns);
        let copy = |(number, &at): (usize, &usize)| Column {
            nullable: number >= own.len(),
            ..Column::new(ColumnId(number as u32), format!("c{number}"), table.columns[at].sql_type)
        };
        let shared = table.affinity().iter().map(|column| own.iter().position(|at| at == column));
        let placement = match (&table.placement, shared.collect()) {
            (Placement::Replicated, _) => Placement::Replicated,
            (Placement::Affinity(_), Some(shared)) => Placement::Affinity(shared),
            _ => Placement::Affinity((0..own.len()).collect()),
        };
        Table {
            object: self.hidden_table,
            schema: table.schema,
            name: self.name.clone(),
            owner: Some(table.object),
            columns: own.iter().chain(&table.sort_columns()).enumerate().map(copy).collect(),
            primary_key: Some(PrimaryKey { name: self.name.clone(), columns: (0..own.len()).collect() }),
            placement,
            backups: table.backups,
            ..Table::default()
        }
    }
}

/// The primary key first, then the unique keys.
pub(super) fn keys_of(table: &Table) -> Vec<Key> {
    let primary = table.primary_key.iter().map(|key| {
        Key::new(
            key.name.clone(),
            key.columns.iter().map(|&at| table.columns[at].id).collect(),
            Role::Primary,
        )
    });
    let mut keys: Vec<Key> = primary.collect();
    for UniqueKey { name, columns, hidden_table, is_index, definition } in table.unique_keys.iter().cloned() {
        match keys.iter_mut().find(|key| key.name == name) {
            Some(primary) => primary.hidden_table = hidden_table,
            None => keys.push(Key {
                name,
                columns,
                hidden_table,
                definition,
                role: if is_index { Role::Index } else { Role::Constraint },
            }),
        }
    }
    keys
}

pub(super) fn positions(table: &Table, columns: &[ColumnId]) -> Vec<usize> {
    columns.iter().filter_map(|&id| table.position_of(id)).collect()
}

pub(super) fn names_of<'a>(table: &'a Table, columns: &[ColumnId]) -> Vec<&'a str> {
    positions(table, columns).into_iter().map(|at| table.columns[at].name.as_str()).collect()
}

/// The columns of a key, each named once. `role` is what messages call the key.
pub(super) fn key_columns(table: &Table, names: &[String], role: &str) -> Result<Vec<ColumnId>> {
    if names.len() > KEY_COLUMNS_MAX {
        let message = format!("cannot use more than {KEY_COLUMNS_MAX} {role} columns");
        return Err(SqlError::new(SqlState::TOO_MANY_COLUMNS, message));
    }
    let id = |(number, name): (usize, &String)| {
        if names[..number].contains(name) {
            return Err(SqlError::new(
                SqlState::DUPLICATE_COLUMN,
                format!("{role} column \"{name}\" appears twice"),
            ));
        }
        let missing =
            || SqlError::new(SqlState::UNDEFINED_COLUMN, format!("{role} column \"{name}\" does not exist"));
        let column = &table.columns[table.position(name).ok_or_else(missing)?];
        if column.sql_type.element().unwrap_or(column.sql_type) == SqlType::Json {
            let message = format!("{role} column \"{name}\" cannot be of type json, which has no equality");
            return Err(SqlError::new(SqlState::UNDEFINED_OBJECT, message).hint("Use jsonb."));
        }
        Ok(column.id)
    };
    names.iter().enumerate().map(id).collect()
}
