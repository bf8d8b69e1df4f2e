//! What the statements say, before any name is looked up.

use datafusion::sql::sqlparser::ast::{DataType, Expr, IndexColumn, ObjectName, Query};
use kindred_catalog::{Deferral, Identity, OnCommit, ReferentialAction};

use super::access::{AccessAction, RoleName, Switch};

pub struct Definition {
    pub(super) command: String,
    pub(super) action: Action,
}

impl Definition {
    /// Such as `CREATE TABLE`.
    pub fn command(&self) -> &str {
        &self.command
    }

    /// The query that may hold parameters.
    pub fn query(&self) -> Option<&Query> {
        if let Action::CreateTable(create) = &self.action { create.query.as_deref() } else { None }
    }

    /// Whether PostgreSQL refuses it inside a transaction block.
    pub fn must_run_alone(&self) -> bool {
        match &self.action {
            Action::CreateDatabase(..) => true,
            Action::CreateIndex(create) => create.is_concurrent,
            Action::Drop(drop) => drop.kind == Kind::Database || drop.is_concurrent,
            _ => false,
        }
    }
}

pub(super) enum Action {
    CreateTable(Box<CreateTable>),
    CreateIndex(CreateIndex),
    CreateView(CreateView),
    CreateSequence(NewName, Vec<SequenceOption>),
    CreateEnum(ObjectName, Vec<String>),
    /// With no name, it takes its owner's.
    CreateSchema {
        name: Option<String>,
        owner: RoleName,
        if_not_exists: bool,
    },
    CreateDatabase(String, RoleName),
    Access(Box<AccessAction>),
    Comment(super::comments::Comment),
    Alter(Alter),
    Drop(DropNamed),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Database,
    Schema,
    Table,
    View,
    Sequence,
    Index,
    Type,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::Database, Self::Schema, Self::Table, Self::View, Self::Sequence, Self::Index, Self::Type];

    pub fn word(self) -> &'static str {
        match self {
            Self::Database => "database",
            Self::Schema => "schema",
            Self::Table => "table",
            Self::View => "view",
            Self::Sequence => "sequence",
            Self::Index => "index",
            Self::Type => "type",
        }
    }
}

pub(super) struct NewName {
    pub name: ObjectName,
    pub is_temporary: bool,
    pub if_not_exists: bool,
}

/// A name in `WITH (...)` and its value.
pub(super) type TableOption = (String, String);

pub(super) struct CreateTable {
    pub new: NewName,
    pub elements: Vec<Element>,
    pub options: Vec<TableOption>,
    pub on_commit: Option<OnCommit>,
    pub query: Option<Box<Query>>,
    /// For the query's leading columns.
    pub column_names: Vec<String>,
    pub has_data: bool,
}

pub(super) enum Element {
    Column(ColumnDefinition),
    Constraint(Constraint),
    Like(Like),
}

pub(super) struct Like {
    pub table: ObjectName,
    /// The words that follow INCLUDING, such as `defaults`.
    pub included: Vec<&'static str>,
}

pub(super) struct ColumnDefinition {
    pub name: String,
    pub data_type: DataType,
    pub nullable: Option<bool>,
    pub default: Option<DefaultClause>,
    pub constraints: Vec<Constraint>,
}

pub(super) enum DefaultClause {
    Expression(Box<Expr>),
    Identity(Identity, Vec<SequenceOption>),
}

pub(super) struct Constraint {
    pub name: Option<String>,
    pub rule: Rule,
    /// False after NOT VALID, which spares the rows that are there.
    pub is_verified: bool,
}

pub(super) enum Rule {
    Check(Box<Expr>),
    Key { is_primary: bool, columns: Vec<String> },
    KeyUsingIndex { is_primary: bool, index: String },
    NotNull(String),
    References(References),
}

pub(super) struct References {
    pub columns: Vec<String>,
    pub parent: ObjectName,
    pub parent_columns: Vec<String>,
    pub match_full: bool,
    pub on_delete: ReferentialAction,
    pub on_update: ReferentialAction,
    pub deferral: Deferral,
}

pub(super) struct CreateIndex {
    pub name: Option<String>,
    pub table: ObjectName,
    pub is_unique: bool,
    pub is_concurrent: bool,
    pub if_not_exists: bool,
    pub method: &'static str,
    pub items: Vec<IndexColumn>,
    pub included: Vec<String>,
    pub condition: Option<Box<Expr>>,
}

pub(super) struct CreateView {
    pub new: NewName,
    pub replaces: bool,
    pub is_invoker: bool,
    pub column_names: Vec<String>,
    pub query: Box<Query>,
}

pub(super) enum SequenceOption {
    Type(DataType),
    Increment(i64),
    Least(Option<i64>),
    Greatest(Option<i64>),
    Start(i64),
    Restart(Option<i64>),
    Cache(i64),
    Cycles(bool),
    OwnedBy(Option<ObjectName>),
    Name(ObjectName),
}

pub(super) struct Alter {
    pub kind: Kind,
    pub name: ObjectName,
    pub if_exists: bool,
    pub change: Change,
}

pub(super) enum Change {
    Rename(String),
    SetSchema(String),
    Owner(RoleName),
    /// A view's `security_invoker`, if its options name that.
    Invoker(Option<bool>),
    RenameColumn(String, String),
    RenameConstraint(String, String),
    Table(Vec<Alteration>),
    Sequence(Vec<SequenceOption>),
    AddLabel {
        label: String,
        if_not_exists: bool,
        neighbour: Option<String>,
        is_after: bool,
    },
}

pub(super) enum Alteration {
    AddColumn { column: ColumnDefinition, if_not_exists: bool },
    AddConstraint(Constraint),
    DropColumn(Removal),
    DropConstraint(Removal),
    Column(String, ColumnChange),
    Validate(String),
    Defer(String, Deferral),
    Set(Vec<TableOption>),
    Reset(Vec<String>),
    Switch(Switch, bool),
}

pub(super) struct Removal {
    pub name: String,
    pub if_exists: bool,
    pub cascades: bool,
}

pub(super) enum ColumnChange {
    Type(DataType, Option<Box<Expr>>),
    Default(Option<DefaultClause>),
    Nullable(bool),
    Identity(Option<Identity>, Vec<SequenceOption>),
    DropIdentity {
        if_exists: bool,
    },
    /// About statistics or storage, which cannot change an answer.
    Hint,
}

pub(super) struct DropNamed {
    pub kind: Kind,
    pub names: Vec<ObjectName>,
    pub if_exists: bool,
    pub cascades: bool,
    pub is_concurrent: bool,
    /// Whether the sessions of a database are ended.
    pub forces: bool,
}
