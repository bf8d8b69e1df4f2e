//! What a table's definition asks of its rows, beyond their types.

use serde::{Deserialize, Serialize};

use crate::{ColumnId, ObjectId, StoredSql};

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
    pub name: String,
    pub columns: Vec<ColumnId>,
    /// The other columns that its definition names. It is dropped with any of them.
    pub mentioned: Vec<ColumnId>,
}
