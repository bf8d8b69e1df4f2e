//! Where new objects go, and the names that PostgreSQL makes up for them.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::ObjectName;
use kindred_catalog::access::Privileges;
use kindred_catalog::{Catalog, Object, ObjectId, Result, SqlError, SqlState, Table};

use super::Job;
use super::databases::missing_schema;
use super::syntax::NewName;
use crate::names::{TEMPORARY_SCHEMA, refuse_system_schema};

const NAME_BYTES_MAX: usize = 63;

/// Such as `trade_buyer_id_fkey`, cut to fit, and numbered if that is taken.
pub(super) fn made_up(table: &str, columns: &[&str], label: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let columns = columns.join("_");
    let candidate = |number: usize| {
        let label = if number == 0 { label.to_owned() } else { format!("{label}{number}") };
        let room = NAME_BYTES_MAX - label.len() - 1 - usize::from(!columns.is_empty());
        let (mut first, mut second) = (table.len(), columns.len());
        while first + second > room {
            *if first > second { &mut first } else { &mut second } -= 1;
        }
        let parts = [
            &table[..table.floor_char_boundary(first)],
            &columns[..columns.floor_char_boundary(second)],
            &label,
        ];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("_")
    };
    (0..).map(candidate).find(|name| !is_taken(name)).unwrap_or_default()
}

/// A NOT NULL constraint keeps no name, so it always has this one.
pub fn not_null_name(table: &str, column: &str) -> String {
    made_up(table, &[column], "not_null", |_| false)
}

/// The names of a table's primary key, unique keys and indexes, which share those of the schema's tables.
pub(super) fn index_names(table: &Table) -> impl Iterator<Item = &str> {
    let hidden = table.unique_keys.iter().map(|key| key.name.as_str());
    let key = table.primary_key.iter().map(|key| key.name.as_str());
    key.chain(hidden).chain(table.indexes.iter().map(|index| index.name.as_str()))
}

pub(super) fn table_with_index<'a>(
    catalog: &'a Catalog,
    schema: ObjectId,
    name: &str,
) -> Option<&'a Arc<Table>> {
    let mut tables = catalog.children(schema).filter_map(Object::as_table);
    tables.find(|table| table.owner.is_none() && index_names(table).any(|own| own == name))
}

pub(super) fn is_taken(catalog: &Catalog, schema: ObjectId, name: &str) -> bool {
    catalog.find(schema, name).is_some() || table_with_index(catalog, schema, name).is_some()
}

pub(super) fn relation_exists(name: &str) -> SqlError {
    SqlError::new(SqlState::DUPLICATE_TABLE, format!("relation \"{name}\" already exists"))
}

/// Fails if a table, view, sequence or index cannot have this name.
pub(super) fn check_free(catalog: &Catalog, schema: ObjectId, name: &str) -> Result<()> {
    match catalog.find(schema, name) {
        Some(Object::Enum(_)) => Err(type_exists(name)),
        _ if is_taken(catalog, schema, name) => Err(relation_exists(name)),
        _ => Ok(()),
    }
}

pub(super) fn type_exists(name: &str) -> SqlError {
    SqlError::new(SqlState::DUPLICATE_OBJECT, format!("type \"{name}\" already exists"))
}

impl Job<'_, '_> {
    /// The schema and the name of a new object.
    pub(super) fn destination(
        &mut self,
        name: &ObjectName,
        is_temporary: bool,
    ) -> Result<(ObjectId, String)> {
        self.require_database()?;
        let (schema, name) = self.context.split(name)?;
        let is_usable =
            |name: &String| name == TEMPORARY_SCHEMA || self.context.usable_schema(name).is_some();
        let schema = match schema {
            None if is_temporary => TEMPORARY_SCHEMA.to_owned(),
            None => self.context.search_path().find(is_usable).ok_or_else(|| {
                SqlError::new(SqlState::INVALID_SCHEMA_NAME, "no schema has been selected to create in")
            })?,
            Some(schema) => schema,
        };
        if schema == TEMPORARY_SCHEMA {
            self.context.require(self.context.database, Privileges::TEMPORARY)?;
            return Ok((self.temporary_schema()?, name));
        }
        let schema = self.existing_schema(&schema)?;
        if is_temporary {
            let message = "cannot create temporary relation in non-temporary schema";
            return Err(SqlError::new(SqlState::INVALID_TABLE_DEFINITION, message));
        }
        self.require_room_in(schema).map(|()| (schema, name))
    }

    /// Fails unless the role may give out names in a schema or a database.
    pub(super) fn require_room_in(&self, place: ObjectId) -> Result<()> {
        if place == self.context.temporary.schema() {
            Ok(())
        } else {
            self.context.require(place, Privileges::CREATE)
        }
    }

    pub(super) fn existing_schema(&self, name: &str) -> Result<ObjectId> {
        refuse_system_schema(Some(name))?;
        self.context.schema(name).map(Object::id).ok_or_else(|| missing_schema(name))
    }

    /// As `destination`, but `None` if IF NOT EXISTS leaves nothing to do.
    pub(super) fn free_destination(&mut self, new: &NewName) -> Result<Option<(ObjectId, String)>> {
        let (schema, name) = self.destination(&new.name, new.is_temporary)?;
        match check_free(&self.catalog(), schema, &name) {
            Ok(()) => Ok(Some((schema, name))),
            Err(error) => self
                .skip_if(new.if_not_exists && error.state == SqlState::DUPLICATE_TABLE, error)
                .map(|()| None),
        }
    }
}
