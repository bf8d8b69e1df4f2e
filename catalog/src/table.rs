//! Table definitions.
//!
//! Invariant: definitions with the same `TableId` have the same shape: column ids and types, key,
//! placement and backups. Names and constraints may differ.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::{
    Check, ColumnDefault, ColumnId, ForeignKey, Identity, Index, ObjectId, SqlType, TableId, UniqueKey,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    pub sql_type: SqlType,
    pub nullable: bool,
    pub default: Option<ColumnDefault>,
}

impl Column {
    const ROW_ID: ColumnId = ColumnId(u32::MAX);

    /// A column that allows NULL and has no default.
    pub fn new(id: ColumnId, name: impl Into<String>, sql_type: SqlType) -> Self {
        Self { id, name: name.into(), sql_type, nullable: true, default: None }
    }

    pub fn identity(&self) -> Option<Identity> {
        if let Some(ColumnDefault::Sequence(_, identity)) = self.default { identity } else { None }
    }

    /// The hidden last column of a table with no primary key, which tells its rows apart.
    pub fn row_id() -> Self {
        // No name in SQL is empty.
        Self { nullable: false, ..Self::new(Self::ROW_ID, "", SqlType::BigInt) }
    }
}

/// Which partition holds each row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// The hash of these columns, by position and in declared order.
    Affinity(Vec<usize>),
    /// The remainder of the row id, which deals rows round the partitions.
    #[default]
    Spread,
    /// One partition, copied to every member.
    Replicated,
}

/// What the end of each transaction does to a temporary table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnCommit {
    #[default]
    PreserveRows,
    DeleteRows,
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrimaryKey {
    /// The constraint's name, for messages.
    pub name: String,
    pub columns: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    pub object: ObjectId,
    pub schema: ObjectId,
    pub name: String,
    /// Differs after every change to the definition, so that a write planned before it is noticed.
    pub revision: u64,
    /// For the hidden table behind a unique key, the table that has the key.
    pub owner: Option<ObjectId>,
    pub id: TableId,
    /// Without a primary key, the last is `Column::row_id`.
    pub columns: Vec<Column>,
    pub primary_key: Option<PrimaryKey>,
    pub placement: Placement,
    /// Otherwise the primary key decides the placement, also one that is added later.
    pub placement_is_declared: bool,
    pub backups: u8,
    pub on_commit: OnCommit,
    pub checks: Vec<Check>,
    pub unique_keys: Vec<UniqueKey>,
    pub foreign_keys: Vec<ForeignKey>,
    pub indexes: Vec<Index>,
}

impl Table {
    /// Of all columns, the row id too.
    pub fn schema(&self) -> SchemaRef {
        let fields = self.columns.iter().map(|column| column.sql_type.field(&column.name, column.nullable));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// The position of the row id, if there is one.
    pub fn row_id(&self) -> Option<usize> {
        self.columns.last().filter(|last| last.id == Column::ROW_ID).map(|_| self.columns.len() - 1)
    }

    /// The columns that users see, which lead the others.
    pub fn visible_columns(&self) -> &[Column] {
        &self.columns[..self.row_id().unwrap_or(self.columns.len())]
    }

    pub fn position(&self, column: &str) -> Option<usize> {
        self.visible_columns().iter().position(|candidate| candidate.name == column)
    }

    pub fn position_of(&self, column: ColumnId) -> Option<usize> {
        self.columns.iter().position(|candidate| candidate.id == column)
    }

    /// The affinity columns; none unless the table is placed by them.
    pub fn affinity(&self) -> &[usize] {
        match &self.placement {
            Placement::Affinity(columns) => columns,
            Placement::Spread | Placement::Replicated => &[],
        }
    }

    /// The columns of the primary key, if there is one.
    pub fn key_columns(&self) -> &[usize] {
        self.primary_key.as_ref().map_or(&[], |key| &key.columns)
    }

    /// The affinity, then the rest of the primary key or the row id. Their values are a row's
    /// stored key: segments are sorted by it, and locks and deletes name rows by it.
    pub fn sort_columns(&self) -> Vec<usize> {
        let rest = self.key_columns().iter().filter(|column| !self.affinity().contains(column));
        self.affinity().iter().chain(rest).copied().chain(self.row_id()).collect()
    }

    /// The shape of the stored keys alone, which are placed and sorted as the rows are.
    pub fn key_shape(&self) -> Self {
        let columns: Vec<_> = self.sort_columns().iter().map(|&at| &self.columns[at]).collect();
        let bare = |column: &&Column| Column::new(column.id, "", column.sql_type);
        let key = |_| PrimaryKey { name: String::new(), columns: (0..columns.len()).collect() };
        Self {
            id: self.id,
            columns: columns.iter().map(bare).collect(),
            primary_key: self.primary_key.as_ref().map(key),
            placement: match &self.placement {
                Placement::Affinity(parts) => Placement::Affinity((0..parts.len()).collect()),
                other => other.clone(),
            },
            backups: self.backups,
            ..Self::default()
        }
    }

    /// Whether rows stored for one definition serve the other.
    pub fn has_shape_of(&self, other: &Self) -> bool {
        let stored = |column: &Column| (column.id, column.sql_type.arrow());
        self.columns.iter().map(stored).eq(other.columns.iter().map(stored))
            && self.sort_columns() == other.sort_columns()
            && (&self.placement, self.backups) == (&other.placement, other.backups)
    }

    /// Whether no two rows share an affinity value.
    pub fn affinity_is_unique(&self) -> bool {
        self.primary_key.is_some() && self.key_columns().iter().all(|column| self.affinity().contains(column))
    }
}
