//! Statements about roles, owners, grants and policies.

mod grammar;
mod grants;
mod owners;
mod policies;
mod roles;
mod syntax;

use std::sync::Arc;

use kindred_catalog::access::Access;
use kindred_catalog::{Object, ObjectId, Result, SqlError, SqlState};
use kindred_wire::Notice;

pub(super) use self::syntax::{AccessAction, RoleName, Switch};
use super::Job;
use crate::identity::SESSION_USER;

impl Job<'_, '_> {
    pub(super) async fn change_access(&mut self, action: &AccessAction) -> Result<()> {
        match action {
            AccessAction::CreateRole(name, options) => self.create_role(name, options),
            AccessAction::AlterRole(role, options) => self.alter_role(role, options),
            AccessAction::RenameRole(role, name) => self.rename_role(role, name),
            AccessAction::DropRoles { names, if_exists } => {
                names.iter().try_for_each(|name| self.drop_role(name, *if_exists))
            }
            AccessAction::Configure(change) => self.configure(change),
            AccessAction::Membership(change) => self.change_membership(change),
            AccessAction::Grant(objects, granting) => self.grant(objects, granting),
            AccessAction::DefaultPrivileges(change) => self.change_defaults(change),
            AccessAction::ReassignOwned(from, to) => self.reassign_owned(from, to),
            AccessAction::DropOwned { roles, cascades } => self.drop_owned(roles, *cascades).await,
            AccessAction::Policy(change) => self.change_policy(change).await,
        }
    }

    /// An existing role, or `ObjectId::PUBLIC`.
    fn grantee(&self, role: &RoleName) -> Result<ObjectId> {
        let name = match role {
            RoleName::Current => return Ok(self.context.rights.role),
            RoleName::Named(name) if name == "public" => return Ok(ObjectId::PUBLIC),
            RoleName::Named(name) => name,
            RoleName::Session => self.context.settings.get(SESSION_USER).unwrap_or_default(),
        };
        Ok(self.context.statement.catalog().role_named(name)?.object)
    }

    fn grantees(&self, roles: &[RoleName]) -> Result<Vec<ObjectId>> {
        roles.iter().map(|role| self.grantee(role)).collect()
    }

    pub(super) fn role_id(&self, role: &RoleName) -> Result<ObjectId> {
        match self.grantee(role)? {
            ObjectId::PUBLIC => {
                Err(SqlError::new(SqlState::UNDEFINED_OBJECT, "role \"public\" does not exist"))
            }
            role => Ok(role),
        }
    }

    pub(super) fn name_of(&self, object: ObjectId) -> &str {
        self.context.statement.catalog().get(object).map_or("", Object::name)
    }

    fn access(&self, object: ObjectId) -> Access {
        self.context.statement.catalog().access(object).into_owned()
    }

    /// Makes no edit if nothing has changed.
    pub(super) fn put_access(&mut self, access: Access) -> Result<()> {
        if *self.context.statement.catalog().access(access.object) == access {
            return Ok(());
        }
        self.context.statement.put(Object::Access(Arc::new(access))).map(drop)
    }

    fn warn(&mut self, state: SqlState, message: String) {
        self.notices.push(Notice::Warning(SqlError::new(state, message)));
    }
}
