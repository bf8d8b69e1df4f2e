//! ALTER, for every kind of object: renames and moves, and the way to each kind's own changes.

use std::sync::Arc;

use kindred_catalog::{
    Database, EnumType, Object, ObjectId, Result, Schema, Sequence, SqlError, SqlState, Table, View,
};

use super::Job;
use super::access::Switch;
use super::constraints::{constraint_exists, missing_constraint};
use super::drop::{Found, wrong_kind};
use super::naming::{check_free, index_names, relation_exists, type_exists};
use super::syntax::{Alter, Change, Kind};
use super::temporary::is_temporary;
use crate::names::{TEMPORARY_SCHEMA, missing_relation};

pub(super) fn column_exists(relation: &str, name: &str) -> SqlError {
    SqlError::new(
        SqlState::DUPLICATE_COLUMN,
        format!("column \"{name}\" of relation \"{relation}\" already exists"),
    )
}

/// The position of the column that is to get a new name.
fn renamed_column<'a>(
    relation: &str,
    names: impl Iterator<Item = &'a String> + Clone,
    old: &str,
    new: &str,
) -> Result<usize> {
    let missing = || SqlError::new(SqlState::UNDEFINED_COLUMN, format!("column \"{old}\" does not exist"));
    let position = names.clone().position(|name| name == old).ok_or_else(missing)?;
    if names.clone().any(|name| name == new) { Err(column_exists(relation, new)) } else { Ok(position) }
}

/// The object in another place, or under another name.
fn moved(object: &Object, schema: ObjectId, name: &str) -> Object {
    let name = name.to_owned();
    match object {
        Object::Database(old) => Object::Database(Arc::new(Database { name, ..**old })),
        Object::Schema(old) => Object::Schema(Arc::new(Schema { name, ..**old })),
        Object::Table(old) => Object::Table(Arc::new(Table { schema, name, ..Table::clone(old) })),
        Object::View(old) => Object::View(Arc::new(View { schema, name, ..View::clone(old) })),
        Object::Sequence(old) => Object::Sequence(Arc::new(Sequence { schema, name, ..**old })),
        Object::Enum(old) => Object::Enum(Arc::new(EnumType { schema, name, ..EnumType::clone(old) })),
        Object::Role(_) | Object::Access(_) | Object::Comments(_) => object.clone(),
    }
}

impl Job<'_, '_> {
    pub(super) async fn alter(&mut self, Alter { kind, name, if_exists, change }: &Alter) -> Result<()> {
        let found = match self.find(*kind, name)? {
            Ok(found) => found,
            Err(missing) if matches!(kind, Kind::Database | Kind::Schema | Kind::Type) => {
                return Err(missing);
            }
            Err(missing) if missing.state == SqlState::INVALID_SCHEMA_NAME => {
                return self.skip_if(*if_exists, missing);
            }
            Err(_) => {
                let (schema, name) = self.context.split(name)?;
                return self.skip_if(*if_exists, missing_relation(schema.as_deref(), &name));
            }
        };
        // As in PostgreSQL, ALTER TABLE and ALTER INDEX rename any relation.
        if found.kind() != *kind && !matches!(kind, Kind::Table | Kind::Index) {
            return Err(wrong_kind(name, *kind));
        }
        self.context.require_owner(found.object())?;
        match (found, change) {
            (Found::Object(object), Change::Owner(role)) => self.set_owner(&object, role),
            // An index has its table's owner.
            (Found::Index(..), Change::Owner(role)) => self.role_id(role).map(drop),
            (Found::Object(Object::View(view)), Change::Invoker(is_on)) => {
                is_on.map_or(Ok(()), |is_on| self.flip(view.object, Switch::Invoker, is_on))
            }
            (Found::Index(table, old), Change::Rename(new)) => {
                self.rename_part(&table, &old, new, true).await
            }
            (Found::Object(object), Change::Rename(new)) => self.rename(&object, new).await,
            (Found::Object(object), Change::SetSchema(schema)) => self.set_schema(&object, schema).await,
            (Found::Object(Object::Table(table)), Change::Table(alterations)) => {
                self.alter_table(&table, alterations).await
            }
            (Found::Object(Object::Table(table)), Change::RenameConstraint(old, new)) => {
                self.rename_part(&table, old, new, false).await
            }
            (Found::Object(Object::Table(table)), Change::RenameColumn(old, new)) => {
                let at =
                    renamed_column(&table.name, table.columns.iter().map(|column| &column.name), old, new)?;
                let mut draft = self.open(&table).await?;
                draft.table.columns[at].name.clone_from(new);
                self.apply(draft).await.map(drop)
            }
            (Found::Object(Object::View(mut view)), Change::RenameColumn(old, new)) => {
                let at = renamed_column(&view.name, view.columns.iter().map(|(name, _)| name), old, new)?;
                Arc::make_mut(&mut view).columns[at].0.clone_from(new);
                self.put(Object::View(view)).map(drop)
            }
            (Found::Object(Object::Sequence(sequence)), Change::Sequence(options)) => {
                self.alter_sequence(&sequence, options).await
            }
            (
                Found::Object(Object::Enum(old)),
                Change::AddLabel { label, if_not_exists, neighbour, is_after },
            ) => self.add_label(
                &old,
                label,
                *if_not_exists,
                neighbour.as_deref().map(|neighbour| (neighbour, *is_after)),
            ),
            _ => Err(wrong_kind(name, *kind)),
        }
    }

    async fn rename(&mut self, object: &Object, name: &str) -> Result<()> {
        let (id, within, _) = object.identity();
        match object {
            Object::Database(_) if id == self.context.database => {
                return Err(SqlError::new(
                    SqlState::FEATURE_NOT_SUPPORTED,
                    "current database cannot be renamed",
                ));
            }
            Object::Database(_) => self.require_database_creator()?,
            Object::Schema(_) => self.check_schema_name(name)?,
            Object::Enum(_) => check_free(&self.catalog(), within, name).map_err(|_| type_exists(name))?,
            _ => check_free(&self.catalog(), within, name)?,
        }
        if within != ObjectId::ROOT {
            self.require_room_in(within)?;
        }
        if let Object::Table(table) = object {
            self.lock(table).await?;
        }
        self.put(moved(object, within, name)).map(drop)
    }

    /// A table takes its indexes and its sequences along.
    async fn set_schema(&mut self, object: &Object, name: &str) -> Result<()> {
        let (catalog, (id, from, _)) = (self.catalog(), object.identity());
        if name == TEMPORARY_SCHEMA || is_temporary(&catalog, from) {
            return Err(SqlError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                "cannot move objects into or out of temporary schemas",
            ));
        }
        let to = self.existing_schema(name)?;
        self.require_room_in(to)?;
        if to == from {
            return Ok(());
        }
        if matches!(object, Object::Sequence(sequence) if sequence.owner.is_some()) {
            return Err(SqlError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                "cannot move an owned sequence into another schema",
            ));
        }
        if let Object::Table(table) = object {
            self.lock(table).await?;
            index_names(table).try_for_each(|name| check_free(&catalog, to, name))?;
        }
        let goes_along = |other: &&Object| match other {
            Object::Table(table) if table.owner == Some(id) => true,
            Object::Sequence(sequence) if sequence.owner.is_some_and(|(table, _)| table == id) => true,
            _ => other.id() == id,
        };
        for object in catalog.children(from).filter(goes_along) {
            check_free(&catalog, to, object.name())?;
            self.put(moved(object, to, object.name()))?;
        }
        Ok(())
    }

    /// Renames an index or a constraint. A key is both.
    async fn rename_part(&mut self, table: &Arc<Table>, old: &str, new: &str, is_index: bool) -> Result<()> {
        let mut draft = self.open(table).await?;
        if !is_index && !draft.has_constraint(old) {
            return Err(missing_constraint(table, old));
        }
        let Table { checks, foreign_keys, .. } = &draft.table;
        let is_index = is_index
            || checks.iter().all(|check| check.name != old) && foreign_keys.iter().all(|key| key.name != old);
        if is_index && draft.is_taken(&self.catalog(), new) {
            return Err(relation_exists(new));
        }
        if draft.has_constraint(old) && draft.has_constraint(new) {
            return Err(constraint_exists(table, new));
        }
        let Table { checks, foreign_keys, indexes, .. } = &mut draft.table;
        let mut names: Vec<&mut String> = match is_index {
            true => draft
                .keys
                .iter_mut()
                .map(|key| &mut key.name)
                .chain(indexes.iter_mut().map(|index| &mut index.name))
                .collect(),
            false => checks
                .iter_mut()
                .map(|check| &mut check.name)
                .chain(foreign_keys.iter_mut().map(|key| &mut key.name))
                .collect(),
        };
        names.iter_mut().filter(|name| **name == old).for_each(|name| new.clone_into(name));
        self.rename_comments(table.object, old, new)?;
        self.apply(draft).await.map(drop)
    }
}
