//! What a table's definition asks of its rows, beyond their types.

use serde::{Deserialize, Serialize};

use crate::{ColumnId, ObjectId, SqlType, StoredSql};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ColumnDefault {
    Expression(StoredSql),
    /// The next value of a sequence: `SERIAL`, `DEFAULT nextval(...)` or an identity.
    Sequence(ObjectId, Option<Identity>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Identity {
    Always,
    ByDefault,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub condition: StoredSql,
    /// False after `NOT VALID`, until `VALIDATE CONSTRAINT`.
    pub is_validated: bool,
}

/// A unique constraint or index, or a primary key that omits the affinity.
///
/// A hidden table, named as the constraint, enforces it. That table has a row for each of ours
/// whose `columns` are all non-NULL: their values, which are its primary key, then our stored key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UniqueKey {
    pub name: String,
    pub columns: Vec<ColumnId>,
    pub hidden_table: ObjectId,
    /// Whether `CREATE UNIQUE INDEX` made it, so that it is no constraint.
    pub is_index: bool,
    /// If it began as an index.
    pub definition: Option<IndexDefinition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub name: String,
    pub columns: Vec<ColumnId>,
    pub parent: ObjectId,
    /// The parent's primary key or one of its unique keys, in the order of `columns`.
    pub parent_columns: Vec<ColumnId>,
    pub match_full: bool,
    pub on_delete: ReferentialAction,
    pub on_update: ReferentialAction,
    pub deferral: Deferral,
    pub is_validated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReferentialAction {
    NoAction,
    Restrict,
    Cascade,
    SetNull,
    SetDefault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deferral {
    NotDeferrable,
    InitiallyImmediate,
    InitiallyDeferred,
}

/// An order in which each segment can list its rows. It stores nothing on disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub id: ObjectId,
    pub name: String,
    pub columns: Vec<ColumnId>,
    /// The other columns that its definition names. It is dropped with any of them.
    pub mentioned: Vec<ColumnId>,
    pub definition: IndexDefinition,
}

/// All that `CREATE INDEX` said. Queries use only the leading columns, and clients are shown the whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexDefinition {
    pub method: String,
    pub items: Vec<IndexItem>,
    pub included: Vec<ColumnId>,
    pub condition: Option<StoredSql>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexItem {
    pub value: IndexValue,
    pub operator_class: Option<String>,
    pub is_descending: bool,
    pub nulls_first: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IndexValue {
    Column(ColumnId),
    Expression { name: String, sql: StoredSql, sql_type: SqlType },
}

impl IndexDefinition {
    /// That of a key on these columns.
    pub fn on(columns: &[ColumnId]) -> Self {
        let item = |&id| IndexItem {
            value: IndexValue::Column(id),
            operator_class: None,
            is_descending: false,
            nulls_first: false,
        };
        Self {
            method: "btree".to_owned(),
            items: columns.iter().map(item).collect(),
            included: Vec::new(),
            condition: None,
        }
    }

    /// The same for another table, in which each column has the id that `own` gives.
    pub fn copied(&self, own: impl Fn(&ColumnId) -> ColumnId) -> Self {
        let mut copy = self.clone();
        let mut ids: Vec<&mut ColumnId> = copy.included.iter_mut().collect();
        ids.extend(copy.condition.iter_mut().flat_map(|sql| &mut sql.columns).map(|(_, id)| id));
        for item in &mut copy.items {
            match &mut item.value {
                IndexValue::Column(id) => ids.push(id),
                IndexValue::Expression { sql, .. } => ids.extend(sql.columns.iter_mut().map(|(_, id)| id)),
            }
        }
        ids.into_iter().for_each(|id| *id = own(id));
        copy
    }
}

impl IndexItem {
    pub fn column(&self) -> Option<ColumnId> {
        if let IndexValue::Column(id) = self.value { Some(id) } else { None }
    }
}
