//! Table definitions, and the catalog that names them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::{ColumnId, SqlError, SqlState, SqlType, TableId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    pub sql_type: SqlType,
    pub nullable: bool,
}

/// Which partition holds each row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// The hash of these columns, by position and in declared order.
    Affinity(Vec<usize>),
    /// Rows are dealt round the partitions.
    Spread,
    /// One partition, copied to every member.
    Replicated,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrimaryKey {
    /// The constraint's name, for messages.
    pub name: String,
    pub columns: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    pub id: TableId,
    pub name: String,
    pub columns: Vec<Column>,
    pub primary_key: Option<PrimaryKey>,
    pub placement: Placement,
    pub backups: u8,
}

impl Table {
    pub fn schema(&self) -> SchemaRef {
        let fields = self.columns.iter().map(|column| column.sql_type.field(&column.name, column.nullable));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    pub fn position(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|candidate| candidate.name == column)
    }

    /// The affinity columns; none unless the table is placed by them.
    pub fn affinity(&self) -> &[usize] {
        match &self.placement {
            Placement::Affinity(columns) => columns,
            Placement::Spread | Placement::Replicated => &[],
        }
    }

    pub fn key_columns(&self) -> &[usize] {
        self.primary_key.as_ref().map_or(&[], |key| &key.columns)
    }

    /// The order of rows in a segment: the affinity, then the rest of the key.
    pub fn sort_columns(&self) -> Vec<usize> {
        let rest = self.key_columns().iter().filter(|column| !self.affinity().contains(column));
        self.affinity().iter().chain(rest).copied().collect()
    }

    /// Whether no two rows share an affinity value.
    pub fn affinity_is_unique(&self) -> bool {
        self.primary_key.is_some() && self.key_columns().iter().all(|column| self.affinity().contains(column))
    }
}

/// The tables that exist at one commit version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    tables: BTreeMap<String, Arc<Table>>,
}

impl Catalog {
    pub fn get(&self, name: &str) -> Option<&Arc<Table>> {
        self.tables.get(name)
    }

    pub fn require(&self, name: &str) -> Result<&Arc<Table>, SqlError> {
        self.get(name).ok_or_else(|| {
            SqlError::new(SqlState::UNDEFINED_TABLE, format!("relation \"{name}\" does not exist"))
        })
    }

    /// Every table, in order of name.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values()
    }

    pub fn add(&mut self, table: Arc<Table>) -> Result<(), SqlError> {
        if self.tables.contains_key(&table.name) {
            let message = format!("relation \"{}\" already exists", table.name);
            return Err(SqlError::new(SqlState::DUPLICATE_TABLE, message));
        }
        self.tables.insert(table.name.clone(), table);
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> Option<Arc<Table>> {
        self.tables.remove(name)
    }
}
