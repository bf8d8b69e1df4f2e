//! CREATE VIEW. The binder reads a view's query in its place, so a view stores no rows.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::Statement;
use kindred_catalog::{
    Catalog, ColumnId, Object, ObjectId, Result, SqlError, SqlState, StoredSql, Table, View,
};
use kindred_cluster::fresh_id;
use kindred_planner::sql::{Recorder, bind_query, parse};

use super::Job;
use super::access::Switch;
use super::drop::wrong_kind;
use super::expressions::{faithful_text, no_parameters};
use super::naming::check_free;
use super::syntax::{CreateView, Kind};
use super::tables::renamed;
use super::temporary::is_temporary;
use crate::names::repeated_column;

impl Job<'_, '_> {
    pub(super) fn create_view(&mut self, create: &CreateView) -> Result<()> {
        let (catalog, recorder) = (self.catalog(), Recorder::new(&*self.context));
        let bound = self.context.in_unchecked_scope(&recorder, |scope| {
            bind_query(&create.query, scope, &mut no_parameters(), None)
        })?;
        let text = faithful_text(Statement::Query(create.query.clone()), |text| Ok(parse(text)?.pop()))?;
        let outputs = (0..).zip(&bound.columns).map(|(at, (name, _))| (name.clone(), ColumnId(at))).collect();
        let query = StoredSql { text, columns: outputs, references: recorder.into_references() };
        let (columns, mut seen) = (renamed(&bound.columns, &create.column_names)?, HashSet::new());
        if let Some((name, _)) = columns.iter().find(|(name, _)| !seen.insert(name)) {
            return Err(repeated_column(name));
        }
        let reads_temporary = query
            .objects()
            .filter_map(|id| catalog.get(id))
            .any(|read| is_temporary(&catalog, read.identity().1));
        let (schema, name) =
            self.destination(&create.new.name, create.new.is_temporary || reads_temporary)?;
        if reads_temporary && !create.new.is_temporary {
            self.notify(SqlError::new(
                SqlState::SUCCESSFUL_COMPLETION,
                format!("view \"{name}\" will be a temporary view"),
            ));
        }
        let mut view = View { object: ObjectId(fresh_id()), schema, name, columns, query };
        match catalog.find(schema, &view.name).filter(|_| create.replaces) {
            Some(Object::View(old)) => {
                self.context.require_owner(old.object)?;
                view.object = old.object;
                check_replacement(&catalog, old, &view)?;
            }
            Some(_) => return Err(wrong_kind(&create.new.name, Kind::View)),
            None => check_free(&catalog, schema, &view.name)?,
        }
        let view = self.put(Object::View(Arc::new(view)))?;
        self.flip(view.id(), Switch::Invoker, create.is_invoker)
    }

    /// Fails if a view groups by a primary key that has just gone, and selects other columns.
    pub(super) fn check_views_without_key(&self, table: &Table, key: &str) -> Result<()> {
        for object in self.catalog().objects() {
            if let Object::View(view) = object
                && view.query.objects().any(|read| read == table.object)
                && let Err(error) =
                    self.context.own_query(view.query.text.clone(), view.query.references.clone())
                && error.state == SqlState::GROUPING_ERROR
            {
                let message = format!(
                    "cannot drop constraint {key} on table {} because other objects depend on it",
                    table.name
                );
                return Err(SqlError::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
                    .detail(format!("View \"{}\" groups by it.", view.name))
                    .hint("Drop that view first."));
            }
        }
        Ok(())
    }
}

/// Other views know this one's columns by position, so it may only gain more.
fn check_replacement(catalog: &Catalog, old: &View, new: &View) -> Result<()> {
    let refuse = |message: String| Err(SqlError::new(SqlState::INVALID_TABLE_DEFINITION, message));
    if new.columns.len() < old.columns.len() {
        return refuse("cannot drop columns from view".to_owned());
    }
    for ((name, from), (new_name, to)) in old.columns.iter().zip(&new.columns) {
        if name != new_name {
            return refuse(format!("cannot change name of view column \"{name}\" to \"{new_name}\""));
        }
        if from != to {
            return refuse(format!("cannot change data type of view column \"{name}\" from {from} to {to}"));
        }
    }
    let (mut pending, mut seen) = (Vec::from_iter(new.query.objects()), HashSet::new());
    while let Some(id) = pending.pop() {
        match catalog.get(id) {
            _ if id == new.object => {
                return Err(SqlError::new(
                    SqlState::INVALID_OBJECT_DEFINITION,
                    format!("view \"{}\" would read itself", new.name),
                ));
            }
            Some(Object::View(inner)) if seen.insert(id) => pending.extend(inner.query.objects()),
            _ => {}
        }
    }
    Ok(())
}
