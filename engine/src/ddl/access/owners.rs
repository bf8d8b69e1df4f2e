//! Who owns an object: at first, after OWNER TO, and when a role's things are handed over or dropped.
//!
//! Invariant: a sequence that goes with a column has its table's owner.

use kindred_catalog::access::{Access, Grant, Privileges, Rights, permission_denied};
use kindred_catalog::{Catalog, Object, ObjectId, Result, SqlError, SqlState};

use super::grants::drop_unfounded;
use super::syntax::RoleName;
use crate::ddl::Job;
use crate::ddl::dependents::Part;

fn table_of(object: &Object) -> Option<ObjectId> {
    if let Object::Sequence(sequence) = object { sequence.owner.map(|(table, _)| table) } else { None }
}

/// The database that an object lies in, or is.
fn database_of(catalog: &Catalog, object: ObjectId) -> ObjectId {
    match catalog.get(object).map(|object| object.identity().1) {
        None | Some(ObjectId::ROOT) => object,
        Some(within) => database_of(catalog, within),
    }
}

impl Job<'_, '_> {
    /// Gives an object that has just been created its owner and its first grants.
    pub(in crate::ddl) fn adopt(&mut self, object: &Object) -> Result<()> {
        let catalog = self.context.statement.catalog();
        let owner = match object {
            Object::Table(table) if table.owner.is_some() => return Ok(()),
            Object::Schema(schema) if schema.temporary_on.is_some() => return Ok(()),
            _ => table_of(object)
                .filter(|&table| catalog.get(table).is_some())
                .map(|table| catalog.access(table).owner),
        };
        let access =
            catalog.first_access(object, owner.unwrap_or(self.context.rights.role), self.context.database);
        self.put_access(access)
    }

    /// Fails unless the role may use each type that `object` newly depends on.
    pub(in crate::ddl) fn require_types(&self, object: &Object) -> Result<()> {
        let catalog = self.context.statement.catalog();
        let known = catalog.get(object.id()).map(Object::dependencies).unwrap_or_default();
        let is_new_type =
            |id: &ObjectId| matches!(catalog.get(*id), Some(Object::Enum(_))) && !known.contains(id);
        object
            .dependencies()
            .into_iter()
            .filter(is_new_type)
            .try_for_each(|id| self.context.require(id, Privileges::USAGE))
    }

    pub(in crate::ddl) fn require_database_creator(&self) -> Result<()> {
        if self.context.is_superuser() || self.current_role()?.creates_databases {
            return Ok(());
        }
        Err(permission_denied("permission denied to create database").detail("It takes CREATEDB."))
    }

    /// A role that is to own something. No one can be given what the current role could not take back.
    pub(in crate::ddl) fn new_owner_role(&self, role: &RoleName) -> Result<ObjectId> {
        let role = self.role_id(role)?;
        if self.context.rights.can_set_role(self.context.statement.catalog(), role) {
            return Ok(role);
        }
        Err(permission_denied(format!("must be able to SET ROLE \"{}\"", self.name_of(role))))
    }

    /// The current role owns `object`.
    pub(in crate::ddl) fn set_owner(&mut self, object: &Object, role: &RoleName) -> Result<()> {
        let (catalog, (id, within, name)) = (self.catalog(), object.identity());
        if self.role_id(role)? == catalog.access(id).owner {
            return Ok(());
        }
        let owner = self.new_owner_role(role)?;
        match object {
            _ if table_of(object).is_some() => {
                let error = SqlError::new(
                    SqlState::FEATURE_NOT_SUPPORTED,
                    format!("cannot change owner of sequence \"{name}\""),
                );
                return Err(error.detail("It goes with a column, and so has the owner of that table."));
            }
            _ if self.context.is_superuser() || within == self.context.temporary.schema() => {}
            Object::Database(_) => self.require_database_creator()?,
            Object::Schema(_) => self.context.require(within, Privileges::CREATE)?,
            _ => Rights::of(&catalog, owner, self.context.database).require(
                &catalog,
                within,
                Privileges::CREATE,
            )?,
        }
        let sequences = catalog.children(within).filter(|other| table_of(other) == Some(id)).map(Object::id);
        sequences.chain([id]).try_for_each(|object| self.hand_over(object, owner))
    }

    /// The new owner takes the old one's place in every grant.
    pub(in crate::ddl) fn hand_over(&mut self, object: ObjectId, new: ObjectId) -> Result<()> {
        let mut access = self.access(object);
        let old = std::mem::replace(&mut access.owner, new);
        let swapped = |role| if role == old { new } else { role };
        for grants in access.grants.iter_mut().chain(access.column_grants.values_mut()) {
            for grant in std::mem::take(grants) {
                Grant { grantee: swapped(grant.grantee), grantor: swapped(grant.grantor), ..grant }
                    .add_to(grants);
            }
        }
        self.put_access(access)
    }

    /// The ids of `roles`, and the entries that name them: in this database, and of any database itself.
    fn belongings(&self, roles: &[RoleName], verb: &str) -> Result<(Vec<ObjectId>, Vec<Access>)> {
        let (catalog, roles) =
            (self.catalog(), roles.iter().map(|role| self.role_id(role)).collect::<Result<Vec<_>>>()?);
        if !roles.iter().all(|&role| self.context.rights.acts_as(role)) {
            return Err(permission_denied(format!("permission denied to {verb} objects")));
        }
        if roles.contains(&ObjectId::FIRST_ROLE) {
            let message = format!("cannot {verb} the first role's objects, because the system needs them");
            return Err(SqlError::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message));
        }
        let is_here = |access: &Access| {
            [self.context.database, access.object].contains(&database_of(&catalog, access.object))
        };
        let named = catalog
            .accesses()
            .filter(|access| is_here(access) && access.roles().any(|role| roles.contains(&role)));
        let named = named.map(|access| Access::clone(access)).collect();
        Ok((roles, named))
    }

    pub(super) fn reassign_owned(&mut self, from: &[RoleName], to: &RoleName) -> Result<()> {
        let ((roles, accesses), owner) = (self.belongings(from, "reassign")?, self.new_owner_role(to)?);
        let mut owned = accesses.iter().filter(|access| roles.contains(&access.owner));
        owned.try_for_each(|access| self.hand_over(access.object, owner))
    }

    pub(super) async fn drop_owned(&mut self, roles: &[RoleName], cascades: bool) -> Result<()> {
        let ((roles, accesses), mut owned) = (self.belongings(roles, "drop")?, Vec::new());
        for mut access in accesses {
            let is_database =
                matches!(self.context.statement.catalog().get(access.object), Some(Object::Database(_)));
            if roles.contains(&access.owner) && !is_database {
                owned.push(Part::Object(access.object));
                continue;
            }
            let is_owner = self.context.rights.acts_as(access.owner);
            let Access { owner, grants, column_grants, defaults, policies, .. } = &mut access;
            defaults.retain(|default| !roles.contains(&default.creator));
            let lists = defaults.iter_mut().map(|default| &mut default.grants);
            for grants in lists.chain(grants).chain(column_grants.values_mut()) {
                grants.retain(|grant| !roles.contains(&grant.grantee) || grant.grantee == *owner);
            }
            defaults.retain(|default| is_database || !default.grants.is_empty());
            // A role must not shed a restrictive policy by itself.
            for policy in policies.iter_mut().filter(|_| is_owner) {
                policy.roles.retain(|role| !roles.contains(role));
            }
            policies.retain(|policy| !policy.roles.is_empty());
            drop_unfounded(&mut access);
            self.put_access(access)?;
        }
        self.drop_parts(owned, cascades, None).await
    }
}
