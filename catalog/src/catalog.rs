//! The objects that exist at one commit version, and the edits that lead to the next.
//!
//! Invariant: no two objects share a name in one place, and a committed catalog holds everything
//! that its objects depend on.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{Access, Role};
use crate::{
    Comments, Database, EnumType, Object, ObjectId, Result, Schema, SqlError, SqlState, SqlType, Table,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    objects: BTreeMap<ObjectId, Object>,
    /// For each database and schema, and for the root, the names in it.
    names: BTreeMap<ObjectId, BTreeMap<String, ObjectId>>,
}

/// One object before and after a transaction. It holds only if nobody has changed the object meanwhile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Edit {
    pub before: Option<Object>,
    pub after: Option<Object>,
}

impl Default for Catalog {
    /// The first roles, and databases `kindred` and `postgres`, each with its schema `public`. Tools
    /// connect to the second in order to create or drop another.
    fn default() -> Self {
        let mut catalog = Self { objects: BTreeMap::new(), names: BTreeMap::new() };
        for (name, database, schema) in [
            ("kindred", ObjectId::FIRST_DATABASE, ObjectId::FIRST_SCHEMA),
            ("postgres", ObjectId::MAINTENANCE_DATABASE, ObjectId::MAINTENANCE_SCHEMA),
        ] {
            catalog.insert(Object::Database(Arc::new(Database { object: database, name: name.to_owned() })));
            let public = Schema { object: schema, database, name: "public".to_owned(), temporary_on: None };
            catalog.insert(Object::Schema(Arc::new(public)));
            catalog.insert(Object::Access(Arc::new(Access::of_public_schema(schema))));
            catalog.insert(Object::Comments(Arc::new(Comments::of_public_schema(schema))));
        }
        Role::first_ones().into_iter().for_each(|role| catalog.insert(Object::Role(Arc::new(role))));
        catalog
    }
}

impl Catalog {
    pub fn get(&self, id: ObjectId) -> Option<&Object> {
        self.objects.get(&id)
    }

    /// The object of that name in a schema, a database or the root.
    pub fn find(&self, parent: ObjectId, name: &str) -> Option<&Object> {
        self.get(*self.names.get(&parent)?.get(name)?)
    }

    /// What lies in a schema, a database or the root, in order of name.
    pub fn children(&self, parent: ObjectId) -> impl Iterator<Item = &Object> {
        self.names.get(&parent).into_iter().flat_map(|names| names.values()).filter_map(|&id| self.get(id))
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    pub fn table(&self, id: ObjectId) -> Option<&Arc<Table>> {
        self.get(id)?.as_table()
    }

    /// The definition of a type, if it is an enum.
    pub fn enumeration(&self, sql_type: SqlType) -> Option<&EnumType> {
        if let Object::Enum(found) = self.get(sql_type.enum_id()?)? { Some(found) } else { None }
    }

    /// Every table of every database, hidden ones too.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.objects().filter_map(Object::as_table)
    }

    /// Adds an object, or replaces the one with its id. Fails if another has its name.
    pub fn put(&mut self, object: Object) -> Result<()> {
        let (id, parent, name) = object.identity();
        if self.find(parent, name).is_some_and(|other| other.id() != id) {
            let (state, kind) = match object {
                Object::Database(_) => (SqlState::DUPLICATE_DATABASE, "database"),
                Object::Schema(_) => (SqlState::DUPLICATE_SCHEMA, "schema"),
                Object::Enum(_) | Object::Role(_) | Object::Access(_) | Object::Comments(_) => {
                    (SqlState::DUPLICATE_OBJECT, object.kind())
                }
                Object::Table(_) | Object::View(_) | Object::Sequence(_) => {
                    (SqlState::DUPLICATE_TABLE, "relation")
                }
            };
            return Err(SqlError::new(state, format!("{kind} \"{name}\" already exists")));
        }
        self.remove(id);
        self.insert(object);
        Ok(())
    }

    pub(crate) fn insert(&mut self, object: Object) {
        let (id, parent, name) = object.identity();
        if parent != ObjectId::NOWHERE {
            self.names.entry(parent).or_default().insert(name.to_owned(), id);
        }
        self.objects.insert(id, object);
    }

    pub fn remove(&mut self, id: ObjectId) -> Option<Object> {
        let object = self.objects.remove(&id)?;
        let (_, parent, name) = object.identity();
        let Some(names) = self.names.get_mut(&parent) else { return Some(object) };
        names.remove(name);
        if names.is_empty() {
            self.names.remove(&parent);
        }
        Some(object)
    }

    /// The catalog after one transaction's edits, unless another's got in their way.
    pub fn edited<'a>(&self, edits: impl Iterator<Item = &'a Edit> + Clone) -> Result<Self> {
        let mut catalog = self.clone();
        for before in edits.clone().flat_map(|edit| &edit.before) {
            if catalog.remove(before.id()).as_ref() != Some(before) {
                return Err(SqlError::conflict(format!(
                    "Another transaction changed \"{}\" first.",
                    before.name()
                )));
            }
        }
        for after in edits.flat_map(|edit| &edit.after) {
            // Only the entries beside an object have ids that two transactions can both come up with.
            if catalog.get(after.id()).is_some() {
                return Err(SqlError::conflict(
                    "Another transaction changed the same privileges or comments first.",
                ));
            }
            catalog.put(after.clone())?;
        }
        Ok(catalog)
    }

    /// Whether the columns that a view reads, or that owns a sequence, are still as they were.
    fn has_columns_for(&self, object: &Object) -> bool {
        let column = |table: &Table, id| table.position_of(id).map(|at| table.columns[at].sql_type);
        match object {
            Object::View(view) => view.query.references.iter().all(|reference| {
                let mut read = reference.columns.iter().filter(|known| known.is_read);
                let table = self.table(reference.object);
                table.is_none_or(|table| read.all(|known| column(table, known.id) == Some(known.sql_type)))
            }),
            Object::Access(access) => self.table(access.object).is_none_or(|table| {
                let conditions = access.policies.iter().flat_map(|policy| policy.conditions());
                let read = conditions.flat_map(|sql| &sql.columns).map(|(_, id)| id);
                read.chain(access.column_grants.keys()).all(|&id| column(table, id).is_some())
            }),
            Object::Sequence(sequence) => sequence
                .owner
                .is_none_or(|(table, id)| self.table(table).is_some_and(|table| column(table, id).is_some())),
            _ => true,
        }
    }

    /// Fails if an object needs one that is gone, which two transactions can bring about together.
    pub fn check_dependencies(&self) -> Result<()> {
        let is_whole = |object: &&Object| {
            object.dependencies().iter().all(|id| self.objects.contains_key(id))
                && self.has_columns_for(object)
        };
        self.objects().find(|object| !is_whole(object)).map_or(Ok(()), |object| {
            Err(SqlError::conflict(format!(
                "\"{}\" depends on something that was dropped meanwhile.",
                object.name()
            )))
        })
    }
}
