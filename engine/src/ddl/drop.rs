//! DROP, and finding the object that a DROP or an ALTER names.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::ObjectName;
use kindred_catalog::{Object, ObjectId, Result, SqlError, SqlState, Table};

use super::Job;
use super::databases::{find_database, missing_schema};
use super::dependents::{Fallout, Part, fallout};
use super::draft::{Draft, Role, keys_of};
use super::naming::table_with_index;
use super::sequences::is_identity;
use super::syntax::{DropNamed, Kind};
use crate::dml::refuse_waiting_checks;
use crate::names::{TEMPORARY_SCHEMA, parts, refuse_system_schema};

const DEPENDENTS_SHOWN_MAX: usize = 100;

pub(super) enum Found {
    Object(Object),
    Index(Arc<Table>, String),
}

impl Found {
    /// For an index, its table.
    pub fn object(&self) -> ObjectId {
        match self {
            Self::Object(object) => object.id(),
            Self::Index(table, _) => table.object,
        }
    }

    pub fn kind(&self) -> Kind {
        let is_own = |kind: &Kind| matches!(self, Self::Object(object) if object.kind() == kind.word());
        Kind::ALL.into_iter().find(is_own).unwrap_or(Kind::Index)
    }
}

pub(super) fn wrong_kind(name: &ObjectName, kind: Kind) -> SqlError {
    let name = parts(name).ok().and_then(|mut parts| parts.pop()).unwrap_or_default();
    let article = if kind == Kind::Index { "an" } else { "a" };
    SqlError::new(SqlState::WRONG_OBJECT_TYPE, format!("\"{name}\" is not {article} {}", kind.word()))
}

fn still_needed(message: String) -> SqlError {
    SqlError::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
}

impl Job<'_, '_> {
    /// What a name means where one of `kind` is expected. It may be a relation of another kind.
    /// The inner error says that there is nothing, which IF EXISTS forgives.
    pub(super) fn find(&self, kind: Kind, name: &ObjectName) -> Result<Result<Found>> {
        let catalog = self.catalog();
        let object =
            |id| catalog.get(id).cloned().map(Found::Object).ok_or_else(|| self.context.statement.stale());
        match kind {
            Kind::Database => return Ok(find_database(&catalog, &parts(name)?.join(".")).and_then(object)),
            Kind::Schema => {
                let name = parts(name)?.join(".");
                refuse_system_schema(Some(&name))?;
                let found = self.context.schema(&name).filter(|_| name != TEMPORARY_SCHEMA);
                return Ok(found.cloned().map(Found::Object).ok_or_else(|| missing_schema(&name)));
            }
            _ => {}
        }
        let (schema, name) = self.context.split(name)?;
        refuse_system_schema(schema.as_deref())?;
        self.context.require_usage(schema.as_deref())?;
        let schemas = self.context.searched(schema.as_deref());
        if let (Some(schema), []) = (&schema, schemas.as_slice()) {
            return Ok(Err(missing_schema(schema)));
        }
        let within = |schema| match catalog.find(schema, &name) {
            Some(object) if object.as_table().is_none_or(|table| table.owner.is_none()) => {
                Some(Found::Object(object.clone()))
                    .filter(|found| (found.kind() == Kind::Type) == (kind == Kind::Type))
            }
            _ if kind == Kind::Type => None,
            _ => table_with_index(&catalog, schema, &name)
                .map(|table| Found::Index(table.clone(), name.clone())),
        };
        let state = if matches!(kind, Kind::Index | Kind::Type) {
            SqlState::UNDEFINED_OBJECT
        } else {
            SqlState::UNDEFINED_TABLE
        };
        Ok(schemas
            .into_iter()
            .find_map(within)
            .ok_or_else(|| SqlError::new(state, format!("{} \"{name}\" does not exist", kind.word()))))
    }

    pub(super) async fn drop_named(&mut self, drop: &DropNamed) -> Result<()> {
        let mut roots = Vec::new();
        for name in &drop.names {
            match self.find(drop.kind, name)? {
                Err(missing) => self.skip_if(drop.if_exists, missing)?,
                Ok(found) if found.kind() != drop.kind => return Err(wrong_kind(name, drop.kind)),
                Ok(found) => roots.push(self.droppable(found)?),
            }
        }
        for database in roots.iter().filter(|_| drop.kind == Kind::Database) {
            self.context.require_unused(database.object(), drop.forces).await?;
        }
        let told = self.notices.len();
        self.drop_parts(roots, drop.cascades, None).await?;
        if drop.kind == Kind::Database {
            self.notices.truncate(told);
        }
        Ok(())
    }

    fn droppable(&self, found: Found) -> Result<Part> {
        let catalog = &self.catalog();
        // A schema's owner may drop whatever is in it.
        let within = catalog.get(found.object()).and_then(|object| catalog.get(object.identity().1));
        if !matches!(within, Some(Object::Schema(schema)) if self.context.rights.owns(catalog, schema.object))
        {
            self.context.require_owner(found.object())?;
        }
        let required = |what: String, by: Part| {
            still_needed(format!("cannot drop {what} because {} requires it", by.describe(self.context)))
        };
        match found {
            Found::Index(table, name) => {
                let is_constraint =
                    keys_of(&table).iter().any(|key| key.name == name && key.role != Role::Index);
                let part = Part::Index(table.object, name.clone());
                if is_constraint {
                    Err(required(format!("index {name}"), part).hint("Drop the constraint instead."))
                } else {
                    Ok(part)
                }
            }
            Found::Object(Object::Sequence(sequence)) if is_identity(catalog, &sequence) => {
                let (table, column) = sequence.owner.unwrap_or_default();
                Err(required(format!("sequence {}", sequence.name), Part::Column(table, column)))
            }
            Found::Object(object) if object.id() == self.context.database => {
                Err(SqlError::new(SqlState::OBJECT_IN_USE, "cannot drop the currently open database"))
            }
            Found::Object(Object::Table(table)) => {
                refuse_waiting_checks(self.context, "DROP TABLE", &table).map(|()| Part::Object(table.object))
            }
            Found::Object(object) => Ok(Part::Object(object.id())),
        }
    }

    /// Drops `roots` with all that goes with them. Parts of the table of `open` go from that draft.
    pub(super) async fn drop_parts(
        &mut self,
        roots: Vec<Part>,
        cascades: bool,
        mut open: Option<&mut Draft>,
    ) -> Result<()> {
        if roots.is_empty() {
            return Ok(());
        }
        let (catalog, open_table) = (self.catalog(), open.as_ref().map(|draft| draft.table.object));
        let exists = |part: &Part| {
            open.as_ref().is_none_or(|draft| draft.table.object != part.object() || draft.has(part))
        };
        let Fallout { parts, dependents } = fallout(&catalog, roots.clone(), exists);
        self.report(&roots, &dependents, cascades)?;
        let touched: BTreeSet<ObjectId> = parts.iter().map(Part::object).collect();
        let (gone, changed): (Vec<_>, Vec<_>) =
            touched.into_iter().partition(|&id| parts.contains(&Part::Object(id)));
        let tables = gone.iter().chain(&changed).filter_map(|&id| catalog.table(id));
        for table in tables.filter(|table| table.owner.is_none() && Some(table.object) != open_table) {
            self.lock(table).await?;
        }
        gone.into_iter().for_each(|id| self.context.statement.remove(id));
        for table in changed.into_iter().filter_map(|id| catalog.table(id)) {
            self.drop_from_access(table.object, &parts)?;
            let own = parts.iter().filter(|part| part.object() == table.object);
            match open.as_deref_mut().filter(|draft| draft.table.object == table.object) {
                Some(draft) => own.for_each(|part| draft.remove(part)),
                None => {
                    let mut draft = Draft::of(table);
                    own.for_each(|part| draft.remove(part));
                    self.apply(draft).await?;
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, roots: &[Part], dependents: &[(Part, Part)], cascades: bool) -> Result<()> {
        let line = |(part, needed): &(Part, Part)| match cascades {
            true => format!("drop cascades to {}", part.describe(self.context)),
            false => format!("{} depends on {}", part.describe(self.context), needed.describe(self.context)),
        };
        let mut lines: Vec<String> = dependents.iter().take(DEPENDENTS_SHOWN_MAX).map(line).collect();
        lines.sort();
        let notice = |message: String| SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message);
        match (dependents.len(), roots) {
            (0, _) => {}
            (1, _) if cascades => self.notify(notice(lines.concat())),
            (count, _) if cascades => self
                .notify(notice(format!("drop cascades to {count} other objects")).detail(lines.join("\n"))),
            (_, roots) => {
                let message = match roots {
                    [only] => format!(
                        "cannot drop {} because other objects depend on it",
                        only.describe(self.context)
                    ),
                    _ => "cannot drop desired object(s) because other objects depend on them".to_owned(),
                };
                return Err(still_needed(message)
                    .detail(lines.join("\n"))
                    .hint("Add CASCADE to drop those too."));
            }
        }
        Ok(())
    }
}
