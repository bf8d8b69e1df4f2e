//! The things that the catalog names, and what each of them depends on.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{Access, Role};
use crate::{ColumnDefault, ColumnId, Comments, MemberId, ObjectId, SqlError, SqlState, SqlType, Table};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Object {
    Database(Arc<Database>),
    Schema(Arc<Schema>),
    Table(Arc<Table>),
    View(Arc<View>),
    Sequence(Arc<Sequence>),
    Enum(Arc<EnumType>),
    Role(Arc<Role>),
    Access(Arc<Access>),
    Comments(Arc<Comments>),
}

impl Object {
    /// Its id, the id of the database or schema that it lies in, and its name there.
    pub fn identity(&self) -> (ObjectId, ObjectId, &str) {
        match self {
            Self::Database(database) => (database.object, ObjectId::ROOT, &database.name),
            Self::Schema(schema) => (schema.object, schema.database, &schema.name),
            Self::Table(table) => (table.object, table.schema, &table.name),
            Self::View(view) => (view.object, view.schema, &view.name),
            Self::Sequence(sequence) => (sequence.object, sequence.schema, &sequence.name),
            Self::Enum(enumeration) => (enumeration.object, enumeration.schema, &enumeration.name),
            Self::Role(role) => (role.object, ObjectId::ROLES, &role.name),
            Self::Access(access) => (Access::id_for(access.object), ObjectId::NOWHERE, "privileges"),
            Self::Comments(comments) => (Comments::id_for(comments.object), ObjectId::NOWHERE, "comments"),
        }
    }

    /// As messages call it, such as `table`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Database(_) => "database",
            Self::Schema(_) => "schema",
            Self::Table(_) => "table",
            Self::View(_) => "view",
            Self::Sequence(_) => "sequence",
            Self::Enum(_) => "type",
            Self::Role(_) => "role",
            Self::Access(_) => "privileges",
            Self::Comments(_) => "comments",
        }
    }

    pub fn id(&self) -> ObjectId {
        self.identity().0
    }

    pub fn name(&self) -> &str {
        self.identity().2
    }

    pub fn as_table(&self) -> Option<&Arc<Table>> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }

    /// The objects that must exist for as long as this one does.
    pub fn dependencies(&self) -> Vec<ObjectId> {
        let mut needed = Vec::from_iter(Some(self.identity().1).filter(|&parent| parent != ObjectId::ROOT));
        match self {
            Self::Table(table) => {
                for default in table.columns.iter().flat_map(|column| &column.default) {
                    match default {
                        ColumnDefault::Expression(sql) => needed.extend(sql.objects()),
                        ColumnDefault::Sequence(sequence, _) => needed.push(*sequence),
                    }
                }
                needed.extend(table.columns.iter().filter_map(|column| column.sql_type.enum_id()));
                needed.extend(table.checks.iter().flat_map(|check| check.condition.objects()));
                needed.extend(table.unique_keys.iter().map(|key| key.hidden_table));
                needed.extend(table.foreign_keys.iter().map(|key| key.parent).chain(table.owner));
            }
            Self::View(view) => needed.extend(view.query.objects()),
            Self::Sequence(sequence) => needed.extend(sequence.owner.map(|(table, _)| table)),
            Self::Role(role) => return role.memberships.iter().map(|membership| membership.role).collect(),
            Self::Access(access) => return access.dependencies(),
            Self::Comments(comments) => return vec![comments.object],
            Self::Database(_) | Self::Schema(_) | Self::Enum(_) => {}
        }
        needed
    }
}

impl ObjectId {
    /// What databases lie in.
    pub const ROOT: Self = Self(0);
    pub const FIRST_DATABASE: Self = Self(1);
    /// Schema `public` of the first database.
    pub const FIRST_SCHEMA: Self = Self(2);
    /// The counter that row ids come from.
    pub const ROW_IDS: Self = Self(3);
    /// The place of what is found only by its id.
    pub const NOWHERE: Self = Self(5);
    /// Database `postgres`, and its schema `public`.
    pub const MAINTENANCE_DATABASE: Self = Self(6);
    pub const MAINTENANCE_SCHEMA: Self = Self(7);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Database {
    pub object: ObjectId,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    pub object: ObjectId,
    pub database: ObjectId,
    pub name: String,
    /// For a connection's temporary objects, its member and that member's incarnation.
    pub temporary_on: Option<(MemberId, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub object: ObjectId,
    pub schema: ObjectId,
    pub name: String,
    pub columns: Vec<(String, SqlType)>,
    pub query: StoredSql,
}

/// Its position is a counter of the cluster's, which no transaction rolls back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequence {
    pub object: ObjectId,
    pub schema: ObjectId,
    pub name: String,
    /// A restart takes a fresh counter, so that a rollback returns to the old position.
    pub counter: ObjectId,
    /// The integer type whose range bounds it.
    pub sql_type: SqlType,
    pub start: i64,
    pub increment: i64,
    pub least: i64,
    pub greatest: i64,
    pub cycles: bool,
    /// Its counter's first value, which differs from `start` after `RESTART WITH`.
    pub first: i64,
    /// The column that it goes with.
    pub owner: Option<(ObjectId, ColumnId)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnumType {
    pub object: ObjectId,
    pub schema: ObjectId,
    pub name: String,
    pub labels: Vec<String>,
}

pub fn bad_label(type_name: &str, text: &str) -> SqlError {
    SqlError::new(
        SqlState::INVALID_TEXT_REPRESENTATION,
        format!("invalid input value for enum {type_name}: \"{text}\""),
    )
}

/// An expression or a query, with what its names meant when it was written. Renames leave it valid.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredSql {
    pub text: String,
    /// The columns of its own table that it reads. For a view, the names that the query gives its outputs.
    pub columns: Vec<(String, ColumnId)>,
    pub references: Vec<Reference>,
}

impl StoredSql {
    pub fn objects(&self) -> impl Iterator<Item = ObjectId> {
        self.references.iter().map(|reference| reference.object)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    /// As written.
    pub schema: Option<String>,
    pub name: String,
    pub object: ObjectId,
    /// A table's or view's columns at the time.
    pub columns: Vec<ReferencedColumn>,
    /// Whether the query groups by the table's primary key, and reads other columns on the strength of that.
    pub needs_key: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReferencedColumn {
    /// In a view, its position.
    pub id: ColumnId,
    pub name: String,
    pub sql_type: SqlType,
    /// Only a column that is not read may be dropped or retyped.
    pub is_read: bool,
}

impl Reference {
    /// With no column of a table marked as read.
    pub fn new(schema: Option<&str>, name: &str, object: &Object) -> Self {
        let column = |id, name: &str, sql_type, is_read| ReferencedColumn {
            id,
            name: name.to_owned(),
            sql_type,
            is_read,
        };
        let columns = match object {
            Object::Table(table) => table
                .visible_columns()
                .iter()
                .map(|own| column(own.id, &own.name, own.sql_type, false))
                .collect(),
            Object::View(view) => (0..)
                .zip(&view.columns)
                .map(|(at, (name, of))| column(ColumnId(at), name, *of, true))
                .collect(),
            _ => Vec::new(),
        };
        Self {
            schema: schema.map(str::to_owned),
            name: name.to_owned(),
            object: object.id(),
            columns,
            needs_key: false,
        }
    }
}
