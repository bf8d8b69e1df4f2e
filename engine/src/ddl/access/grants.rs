//! GRANT and REVOKE of privileges, and ALTER DEFAULT PRIVILEGES.
//!
//! Invariant: every grant leads back to the object's owner, through grants that may be passed on.

use datafusion::sql::sqlparser::ast::ObjectName;
use kindred_catalog::access::{Access, DefaultPrivileges, Grant, Privileges, Securable, permission_denied};
use kindred_catalog::{ColumnId, Object, ObjectId, Result, SqlError, SqlState};

use super::syntax::{DefaultsChange, Granting, Objects};
use crate::ddl::Job;
use crate::ddl::drop::{Found, wrong_kind};
use crate::ddl::syntax::Kind;
use crate::names::{missing_column, missing_relation};

fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_GRANT_OPERATION, message)
}

/// The privileges that an item stands for, out of `all` that exist on a `noun`.
fn among(asked: Option<Privileges>, all: Privileges, noun: &str) -> Result<Privileges> {
    match asked.and_then(|asked| (asked - all).names().next()) {
        Some(name) => Err(invalid(format!("invalid privilege type {name} for {noun}"))),
        None => Ok(asked.unwrap_or(all)),
    }
}

fn column_id(object: &Object, name: &str) -> Result<ColumnId> {
    let found = match object {
        Object::Table(table) => table.position(name).map(|at| table.columns[at].id),
        Object::View(view) => {
            view.columns.iter().position(|(own, _)| own == name).map(|at| ColumnId(at as u32))
        }
        _ => return Err(invalid("column privileges are only valid for tables and views")),
    };
    found.ok_or_else(|| missing_column(object.name(), name))
}

/// Drops the grants that rested on a grant option that has gone, and says whether there were any.
pub(super) fn drop_unfounded(access: &mut Access) -> bool {
    let before = (access.grants.clone(), access.column_grants.clone());
    let Access { owner, grants, column_grants, .. } = access;
    *grants = grants.as_ref().map(|grants| Grant::founded(grants, &[], *owner));
    for own in column_grants.values_mut() {
        *own = Grant::founded(own, grants.as_deref().unwrap_or_default(), *owner);
    }
    let has_dropped = (&before.0, &before.1) != (&*grants, &*column_grants);
    column_grants.retain(|_, own| !own.is_empty());
    has_dropped
}

impl Granting {
    fn apply(
        &self,
        grants: &mut Vec<Grant>,
        grantees: &[ObjectId],
        grantor: ObjectId,
        privileges: Privileges,
    ) {
        let grantable = if self.is_about_option { privileges } else { Privileges::NONE };
        let privileges = if self.is_revoke && self.is_about_option { Privileges::NONE } else { privileges };
        for &grantee in grantees {
            let grant = Grant { grantee, grantor, privileges, grantable };
            if self.is_revoke { grant.take_from(grants) } else { grant.add_to(grants) }
        }
    }
}

impl Job<'_, '_> {
    fn grantees_of(&self, granting: &Granting) -> Result<Vec<ObjectId>> {
        let grantees = self.grantees(&granting.grantees)?;
        if granting.is_about_option && !granting.is_revoke && grantees.contains(&ObjectId::PUBLIC) {
            return Err(invalid("grant options can only be granted to roles"));
        }
        match granting.grantor.as_ref().map(|grantor| self.role_id(grantor)).transpose()? {
            Some(other) if other != self.context.rights.role => {
                Err(SqlError::unsupported("another role as grantor"))
            }
            _ => Ok(grantees),
        }
    }

    fn named_object(&self, kind: Kind, name: &ObjectName) -> Result<Object> {
        match self.find(kind, name)? {
            Ok(found) if found.kind() != kind && kind != Kind::Table => Err(wrong_kind(name, kind)),
            Ok(Found::Object(object)) => Ok(object),
            Ok(Found::Index(..)) => Err(wrong_kind(name, kind)),
            Err(missing) if missing.state != SqlState::UNDEFINED_TABLE => Err(missing),
            Err(_) => self
                .context
                .split(name)
                .and_then(|(schema, name)| Err(missing_relation(schema.as_deref(), &name))),
        }
    }

    fn objects(&self, objects: &Objects) -> Result<Vec<Object>> {
        let (kind, schemas) = match objects {
            Objects::Named(kind, names) => {
                return names.iter().map(|name| self.named_object(*kind, name)).collect();
            }
            Objects::InSchemas(kind, schemas) => (*kind, schemas),
        };
        let is_wanted = |object: &&Object| {
            Securable::of(object) == Some(kind) && object.as_table().is_none_or(|table| table.owner.is_none())
        };
        let mut found = Vec::new();
        for schema in schemas {
            let schema = self.named_object(Kind::Schema, schema)?.id();
            self.context.require(schema, Privileges::USAGE)?;
            found.extend(self.context.statement.catalog().children(schema).filter(is_wanted).cloned());
        }
        Ok(found)
    }

    pub(super) fn grant(&mut self, objects: &Objects, granting: &Granting) -> Result<()> {
        let (objects, grantees) = (self.objects(objects)?, self.grantees_of(granting)?);
        for (object, kind) in objects.iter().filter_map(|object| Some((object, Securable::of(object)?))) {
            let (mut access, mut parts) = (self.access(object.id()), Vec::new());
            let mut whole = Privileges::NONE;
            for (asked, columns) in &granting.privileges {
                if columns.is_empty() {
                    whole = whole | among(*asked, kind.privileges(), object.kind())?;
                }
                for name in columns {
                    parts.push((
                        Some(column_id(object, name)?),
                        among(*asked, Privileges::OF_COLUMNS, "column")?,
                    ));
                }
            }
            for (column, wanted) in [(None, whole)].into_iter().chain(parts).filter(|part| !part.1.is_empty())
            {
                let (grantor, allowed) = self.grantor(&access, kind, column, wanted, granting)?;
                let Access { owner, grants, column_grants, .. } = &mut access;
                let mut lists = match column {
                    Some(column) => vec![column_grants.entry(column).or_default()],
                    // What is revoked on a table goes from its columns too.
                    None => column_grants.values_mut().filter(|_| granting.is_revoke).collect(),
                };
                lists.extend(
                    column.is_none().then(|| grants.get_or_insert_with(|| kind.default_grants(*owner))),
                );
                lists.into_iter().for_each(|list| granting.apply(list, &grantees, grantor, allowed));
            }
            if drop_unfounded(&mut access) && granting.is_revoke && !granting.cascades {
                let error =
                    SqlError::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, "dependent privileges exist");
                return Err(error.hint("Add CASCADE to revoke those too."));
            }
            self.put_access(access)?;
        }
        Ok(())
    }

    /// The role in whose name the current one can pass on the most of `wanted`, and that part.
    fn grantor(
        &mut self,
        access: &Access,
        kind: Securable,
        column: Option<ColumnId>,
        wanted: Privileges,
        granting: &Granting,
    ) -> Result<(ObjectId, Privileges)> {
        let (rights, catalog) = (self.context.rights, self.catalog());
        if rights.acts_as(access.owner) {
            return Ok((access.owner, wanted));
        }
        let held = match column {
            Some(_) => rights.held_on_column(&catalog, access.object, column),
            None => rights.held(&catalog, access.object),
        };
        if held.is_empty() {
            return Err(catalog.denial(access.object));
        }
        let on_column =
            column.and_then(|column| access.column_grants.get(&column)).map_or(&[][..], |own| own);
        let grants = [&access.grants_on(kind)[..], on_column].concat();
        let options = |role| {
            let own = grants.iter().filter(|grant| grant.grantee == role);
            (role, own.fold(Privileges::NONE, |all, grant| all | grant.grantable) & wanted)
        };
        let inherited = grants.iter().map(|grant| grant.grantee).filter(|&role| rights.acts_as(role));
        let best =
            inherited.chain([rights.role]).map(options).max_by_key(|(_, allowed)| allowed.names().count());
        let (grantor, allowed) = best.unwrap_or_default();
        let is_all = granting.privileges.iter().all(|(asked, _)| asked.is_none());
        if allowed.is_empty() || allowed != wanted && !is_all {
            let (state, done) = match granting.is_revoke {
                true => (SqlState::PRIVILEGE_NOT_REVOKED, "could be revoked"),
                false => (SqlState::PRIVILEGE_NOT_GRANTED, "were granted"),
            };
            let some = if allowed.is_empty() { "no" } else { "not all" };
            self.warn(state, format!("{some} privileges {done} for \"{}\"", self.name_of(access.object)));
        }
        Ok((grantor, allowed))
    }

    pub(super) fn change_defaults(&mut self, change: &DefaultsChange) -> Result<()> {
        let DefaultsChange { creators, schemas, kind, granting } = change;
        let (grantees, mut privileges) = (self.grantees_of(granting)?, Privileges::NONE);
        for (asked, columns) in &granting.privileges {
            if !columns.is_empty() {
                return Err(invalid("default privileges cannot be set for columns"));
            }
            privileges = privileges | among(*asked, kind.privileges(), &format!("{kind:?}").to_lowercase())?;
        }
        if *kind == Securable::Schema && !schemas.is_empty() {
            return Err(invalid("default privileges on schemas cannot be limited to a schema"));
        }
        let mut places = schemas.iter().map(|name| self.existing_schema(name)).collect::<Result<Vec<_>>>()?;
        places.extend(schemas.is_empty().then_some(self.context.database));
        for (creator, &place) in
            creators.iter().flat_map(|creator| places.iter().map(move |place| (creator, place)))
        {
            let (creator, mut access) = (self.role_id(creator)?, self.access(place));
            if !self.context.rights.acts_as(creator) {
                return Err(permission_denied("permission denied to change default privileges"));
            }
            let built_in = if schemas.is_empty() { kind.default_grants(creator) } else { Vec::new() };
            let known = access.defaults.iter().position(|own| (own.creator, own.kind) == (creator, *kind));
            let mut grants = known.map_or_else(|| built_in.clone(), |at| access.defaults.remove(at).grants);
            granting.apply(&mut grants, &grantees, creator, privileges);
            if grants.len() != built_in.len() || !grants.iter().all(|grant| built_in.contains(grant)) {
                access.defaults.push(DefaultPrivileges { creator, kind: *kind, grants });
            }
            self.put_access(access)?;
        }
        Ok(())
    }
}
