//! What one role may do. Every check of a privilege ends here.

use std::collections::BTreeSet;

use super::{Grant, Policy, PolicyCommand, Privileges, Securable};
use crate::{Catalog, ColumnId, ObjectId, Result, SqlError, SqlState};

/// A role with its memberships worked out. It holds for the catalog that it was made from.
#[derive(Clone, Debug)]
pub struct Rights {
    pub role: ObjectId,
    pub database: ObjectId,
    pub is_superuser: bool,
    bypasses_row_security: bool,
    /// Those whose privileges it has: itself, `PUBLIC`, and all that it inherits from.
    roles: BTreeSet<ObjectId>,
}

pub fn permission_denied(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INSUFFICIENT_PRIVILEGE, message)
}

impl Rights {
    /// Those of `role`, or of `ObjectId::PUBLIC`, in a session of `database`.
    pub fn of(catalog: &Catalog, role: ObjectId, database: ObjectId) -> Self {
        let mut roles = catalog.roles_reached(role, |membership| membership.inherits);
        if roles.contains(&catalog.access(database).owner) {
            roles.insert(ObjectId::DATABASE_OWNER);
        }
        roles.insert(ObjectId::PUBLIC);
        let own = catalog.role(role);
        let is_superuser = own.is_some_and(|own| own.is_superuser);
        let bypasses_row_security = is_superuser || own.is_some_and(|own| own.bypasses_row_security);
        Self { role, database, is_superuser, bypasses_row_security, roles }
    }

    /// Whether it has all the privileges of `role`.
    pub fn acts_as(&self, role: ObjectId) -> bool {
        self.is_superuser || self.roles.contains(&role)
    }

    pub fn can_set_role(&self, catalog: &Catalog, role: ObjectId) -> bool {
        self.is_superuser || catalog.roles_reached(self.role, |membership| membership.can_set).contains(&role)
    }

    /// Whether it may grant `role` to others.
    pub fn administers(&self, catalog: &Catalog, role: ObjectId) -> bool {
        let memberships =
            self.roles.iter().filter_map(|&own| catalog.role(own)).flat_map(|own| &own.memberships);
        self.is_superuser || { memberships }.any(|membership| membership.role == role && membership.is_admin)
    }

    pub fn owns(&self, catalog: &Catalog, object: ObjectId) -> bool {
        self.is_superuser || self.acts_as(catalog.access(object).owner)
    }

    fn sum(&self, grants: &[Grant], part: fn(&Grant) -> Privileges) -> Privileges {
        let own = grants.iter().filter(|grant| self.roles.contains(&grant.grantee));
        own.fold(Privileges::NONE, |all, grant| all | part(grant))
    }

    /// Its privileges on the object as a whole.
    pub fn held(&self, catalog: &Catalog, object: ObjectId) -> Privileges {
        use Privileges as P;
        let Some(kind) = catalog.get(object).and_then(Securable::of) else { return P::NONE };
        if self.is_superuser {
            return kind.privileges();
        }
        let (reading, writing) = match kind {
            Securable::Table | Securable::Sequence => (P::SELECT, P::INSERT | P::UPDATE | P::DELETE),
            Securable::Schema => (P::USAGE, P::USAGE),
            Securable::Database | Securable::Type | Securable::Function => (P::NONE, P::NONE),
        };
        let through = |role, privileges| if self.acts_as(role) { privileges } else { P::NONE };
        let granted = self.sum(&catalog.access(object).grants_on(kind), |grant| grant.privileges);
        (granted | through(ObjectId::READ_ALL_DATA, reading) | through(ObjectId::WRITE_ALL_DATA, writing))
            & kind.privileges()
    }

    /// Those of its privileges on the object, or on one column, that it may pass on.
    pub fn grantable(&self, catalog: &Catalog, object: ObjectId, column: Option<ColumnId>) -> Privileges {
        let Some(kind) = catalog.get(object).and_then(Securable::of) else { return Privileges::NONE };
        if self.owns(catalog, object) {
            return kind.privileges();
        }
        let access = catalog.access(object);
        let on_column =
            column.and_then(|column| access.column_grants.get(&column)).map_or(&[][..], |own| own);
        self.sum(&access.grants_on(kind), |grant| grant.grantable)
            | self.sum(on_column, |grant| grant.grantable)
    }

    /// With those on the whole table. For `None`, those that it has on at least one column.
    pub fn held_on_column(&self, catalog: &Catalog, table: ObjectId, column: Option<ColumnId>) -> Privileges {
        let access = catalog.access(table);
        let columns =
            access.column_grants.iter().filter(|(id, _)| column.is_none_or(|column| column == **id));
        columns.fold(self.held(catalog, table), |all, (_, grants)| {
            all | self.sum(grants, |grant| grant.privileges)
        })
    }

    /// Fails unless it has one of `any` on the object as a whole.
    pub fn require(&self, catalog: &Catalog, object: ObjectId, any: Privileges) -> Result<()> {
        if self.is_superuser || self.held(catalog, object).overlaps(any) {
            return Ok(());
        }
        Err(catalog.denial(object))
    }

    /// Fails unless it has `privilege` on each of `columns`. With none, it must have it on some column.
    pub fn require_on_columns(
        &self,
        catalog: &Catalog,
        table: ObjectId,
        privilege: Privileges,
        columns: &[ColumnId],
    ) -> Result<()> {
        let has = |column| self.held_on_column(catalog, table, column).contains(privilege);
        if self.is_superuser || has(None) && columns.iter().all(|&column| has(Some(column))) {
            return Ok(());
        }
        Err(catalog.denial(table))
    }

    pub fn require_owner(&self, catalog: &Catalog, object: ObjectId) -> Result<()> {
        if self.owns(catalog, object) {
            return Ok(());
        }
        Err(permission_denied(format!("must be owner of {}", catalog.kind_and_name(object))))
    }

    /// `action` completes "permission denied to".
    pub fn require_superuser(&self, action: &str) -> Result<()> {
        if self.is_superuser {
            return Ok(());
        }
        Err(permission_denied(format!("permission denied to {action}"))
            .detail("Only superusers may do that."))
    }

    /// Whether policies decide which of the table's rows it reads and writes.
    pub fn is_under_policies(&self, catalog: &Catalog, table: ObjectId) -> bool {
        !self.bypasses_row_security && {
            let access = catalog.access(table);
            access.has_row_security && (access.forces_row_security || !self.acts_as(access.owner))
        }
    }

    /// Whether `policy` speaks of this role and of `command`.
    pub fn is_bound_by(&self, policy: &Policy, command: PolicyCommand) -> bool {
        [PolicyCommand::All, command].contains(&policy.command)
            && policy.roles.iter().any(|&role| self.acts_as(role))
    }

    /// Whether it may see every row and column of the table, and so anything derived from them.
    pub fn sees_all_of(&self, catalog: &Catalog, table: ObjectId) -> bool {
        self.is_superuser
            || self.held(catalog, table).contains(Privileges::SELECT)
                && !self.is_under_policies(catalog, table)
    }
}

impl Catalog {
    /// Such as `table trade`.
    pub fn kind_and_name(&self, object: ObjectId) -> String {
        self.get(object)
            .map_or_else(|| "a dropped object".to_owned(), |own| format!("{} {}", own.kind(), own.name()))
    }

    /// The error for lacking a privilege on an object.
    pub fn denial(&self, object: ObjectId) -> SqlError {
        permission_denied(format!("permission denied for {}", self.kind_and_name(object)))
    }
}
