//! CREATE, ALTER and DROP ROLE, membership, and the settings that sessions start with.
//!
//! Invariant: no one hands out more than they have. Only a superuser makes, changes or grants a
//! superuser, and others manage only the roles that they have the ADMIN option on.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::TimestampMicrosecondType;
use kindred_catalog::access::{Access, Membership, Role, permission_denied};
use kindred_catalog::codec::ColumnBuilder;
use kindred_catalog::{Object, ObjectId, Result, SqlError, SqlState, SqlType};
use kindred_cluster::fresh_id;
use kindred_wire::{is_scram_verifier, scram_verifier};

use super::syntax::{Attribute, Configuration, MembershipChange, RoleName, RoleOption};
use crate::ddl::{Job, find_database};
use crate::identity::SESSION_USER;
use crate::settings::Settings;

const DEPENDENTS_SHOWN_MAX: usize = 100;
const SETTINGS_MAX: usize = 200;

fn attribute_of(role: &mut Role, attribute: Attribute) -> &mut bool {
    match attribute {
        Attribute::Superuser => &mut role.is_superuser,
        Attribute::CreateDatabase => &mut role.creates_databases,
        Attribute::CreateRole => &mut role.creates_roles,
        Attribute::Inherit => &mut role.inherits,
        Attribute::Login => &mut role.can_log_in,
        Attribute::BypassRowSecurity => &mut role.bypasses_row_security,
    }
}

fn refuse_reserved(name: &str) -> Result<()> {
    if name.starts_with("pg_") || ["public", "none"].contains(&name) {
        return Err(SqlError::new(SqlState::RESERVED_NAME, format!("role name \"{name}\" is reserved")));
    }
    Ok(())
}

fn notice(message: String) -> SqlError {
    SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message)
}

impl Job<'_, '_> {
    fn role(&self, id: ObjectId) -> Result<Role> {
        let role = self.context.statement.catalog().role(id);
        role.map(|role| Role::clone(role)).ok_or_else(|| self.context.statement.stale())
    }

    pub(in crate::ddl) fn current_role(&self) -> Result<Role> {
        self.role(self.context.rights.role)
    }

    fn put_role(&mut self, role: Role) -> Result<()> {
        self.context.statement.put(Object::Role(Arc::new(role))).map(drop)
    }

    /// `verb` says what is about to be done to `role`.
    fn require_manager(&self, role: &Role, verb: &str) -> Result<()> {
        refuse_reserved(&role.name)?;
        let (rights, catalog) = (self.context.rights, self.context.statement.catalog());
        let may = !role.is_superuser
            && self.current_role()?.creates_roles
            && rights.administers(catalog, role.object);
        if may || rights.is_superuser {
            return Ok(());
        }
        Err(permission_denied(format!("permission denied to {verb} role")).detail(match role.is_superuser {
            true => format!("Role \"{}\" is a superuser, which only superusers manage.", role.name),
            false => format!("It takes CREATEROLE and the ADMIN option on role \"{}\".", role.name),
        }))
    }

    pub(super) fn create_role(&mut self, name: &str, options: &[RoleOption]) -> Result<()> {
        let mut creator = self.current_role()?;
        if !creator.is_superuser && !creator.creates_roles {
            return Err(permission_denied("permission denied to create role").detail("It takes CREATEROLE."));
        }
        refuse_reserved(name)?;
        let mut role = Role::new(ObjectId(fresh_id()), name);
        options.iter().try_for_each(|option| self.apply_option(&mut role, option, "create"))?;
        let managed = Membership { role: role.object, is_admin: true, inherits: false, can_set: false };
        self.put_role(role)?;
        if !creator.is_superuser {
            creator.memberships.push(managed);
            self.put_role(creator)?;
        }
        options.iter().try_for_each(|option| match option {
            RoleOption::Membership(change) => self.change_membership(change),
            _ => Ok(()),
        })
    }

    pub(super) fn alter_role(&mut self, name: &RoleName, options: &[RoleOption]) -> Result<()> {
        let mut role = self.role(self.role_id(name)?)?;
        let is_own_password =
            role.object == self.context.rights.role && matches!(options, [RoleOption::Password(_)]);
        if !is_own_password {
            self.require_manager(&role, "alter")?;
        }
        options.iter().try_for_each(|option| self.apply_option(&mut role, option, "alter"))?;
        if role.object == ObjectId::FIRST_ROLE && !role.is_superuser {
            let error = SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, "permission denied to alter role");
            return Err(error.detail("The first role always stays a superuser."));
        }
        self.put_role(role)
    }

    fn apply_option(&mut self, role: &mut Role, option: &RoleOption, verb: &str) -> Result<()> {
        match option {
            &RoleOption::Attribute(attribute, is_on) => {
                let is_free =
                    matches!(attribute, Attribute::Inherit | Attribute::Login) || verb == "create" && !is_on;
                if !is_free
                    && !self.context.is_superuser()
                    && !*attribute_of(&mut self.current_role()?, attribute)
                {
                    return Err(permission_denied(format!("permission denied to {verb} role"))
                        .detail("Only a role that has an attribute may give it or take it away."));
                }
                *attribute_of(role, attribute) = is_on;
            }
            RoleOption::ConnectionLimit(-1) => role.connection_limit = None,
            &RoleOption::ConnectionLimit(limit) => {
                let valid = i32::try_from(limit).ok().and_then(|limit| u32::try_from(limit).ok());
                role.connection_limit = Some(valid.ok_or_else(|| {
                    SqlError::new(
                        SqlState::INVALID_PARAMETER_VALUE,
                        format!("invalid connection limit: {limit}"),
                    )
                })?);
            }
            RoleOption::Password(password) => role.verifier = self.verifier_of(password.as_deref())?,
            RoleOption::ValidUntil(text) => {
                let zone = self.context.settings.zone();
                let mut moment = ColumnBuilder::new(SqlType::TimestampTz, zone, 1).at(self.context.now);
                moment.push_text(text)?;
                role.valid_until = Some(moment.finish().as_primitive::<TimestampMicrosecondType>().value(0));
            }
            RoleOption::Membership(_) => {}
        }
        Ok(())
    }

    fn verifier_of(&mut self, password: Option<&str>) -> Result<Option<String>> {
        let is_md5 = |hash: &str| hash.len() == 32 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
        Ok(match password {
            None => None,
            Some("") => {
                self.notify(notice("an empty password is no password, so the role now has none".to_owned()));
                None
            }
            Some(text) if text.strip_prefix("md5").is_some_and(is_md5) => {
                return Err(SqlError::unsupported("a password hashed with MD5"));
            }
            Some(text) if is_scram_verifier(text) => Some(text.to_owned()),
            Some(text) => Some(scram_verifier(text)),
        })
    }

    fn is_in_use(&self, role: ObjectId) -> bool {
        role == self.context.rights.role || self.role_id(&RoleName::Session).is_ok_and(|own| own == role)
    }

    pub(super) fn rename_role(&mut self, role: &RoleName, name: &str) -> Result<()> {
        let role = self.role(self.role_id(role)?)?;
        if self.is_in_use(role.object) {
            return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, "current user cannot be renamed"));
        }
        self.require_manager(&role, "rename")?;
        refuse_reserved(name)?;
        self.put_role(Role { name: name.to_owned(), ..role })
    }

    pub(super) fn drop_role(&mut self, name: &str, if_exists: bool) -> Result<()> {
        let catalog = self.catalog();
        let role = match catalog.role_named(name) {
            Ok(role) => role,
            Err(missing) => return self.skip_if(if_exists, missing),
        };
        let (id, still_needed) = (role.object, SqlState::DEPENDENT_OBJECTS_STILL_EXIST);
        if self.is_in_use(id) {
            return Err(SqlError::new(SqlState::OBJECT_IN_USE, "current user cannot be dropped"));
        }
        if id == ObjectId::FIRST_ROLE || name.starts_with("pg_") {
            return Err(SqlError::new(
                still_needed,
                format!("cannot drop role {name} because the system needs it"),
            ));
        }
        self.require_manager(role, "drop")?;
        let mut needs = Vec::new();
        for access in catalog.accesses().filter(|access| access.roles().any(|named| named == id)) {
            let mut access = Access::clone(access);
            access.settings.remove(&id);
            if access.roles().any(|named| named == id) {
                let bond = if access.owner == id { "owner of" } else { "privileges or policies for" };
                needs.push(format!("{bond} {}", catalog.kind_and_name(access.object)));
            }
            self.put_access(access)?;
        }
        if !needs.is_empty() {
            needs.sort();
            needs.truncate(DEPENDENTS_SHOWN_MAX);
            let message = format!("role \"{name}\" cannot be dropped because some objects depend on it");
            let hint = "Run REASSIGN OWNED or DROP OWNED first, in each database.";
            return Err(SqlError::new(still_needed, message).detail(needs.join("\n")).hint(hint));
        }
        for member in catalog.roles().filter(|other| other.memberships.iter().any(|own| own.role == id)) {
            let mut member = Role::clone(member);
            member.memberships.retain(|own| own.role != id);
            self.put_role(member)?;
        }
        self.context.statement.remove(id);
        Ok(())
    }

    pub(super) fn change_membership(&mut self, change: &MembershipChange) -> Result<()> {
        let grantor = change.grantor.as_ref().map(|grantor| self.role_id(grantor)).transpose()?;
        for role in &change.roles {
            let (role, rights) = (self.role(self.role_id(role)?)?, self.context.rights);
            let may = !role.is_superuser
                && rights.administers(self.context.statement.catalog(), role.object)
                && grantor.is_none_or(|grantor| rights.acts_as(grantor));
            if !may && !rights.is_superuser {
                let verb = if change.is_revoke { "revoke" } else { "grant" };
                return Err(permission_denied(format!("permission denied to {verb} role \"{}\"", role.name))
                    .detail(
                        "It takes the ADMIN option on the role, and for a superuser's role a superuser.",
                    ));
            }
            for member in &change.members {
                let member = self.role(self.role_id(member)?)?;
                self.change_member(&role, member, change)?;
            }
        }
        Ok(())
    }

    fn change_member(&mut self, role: &Role, mut member: Role, change: &MembershipChange) -> Result<()> {
        let (options, before) =
            ([change.is_admin, change.inherits, change.can_set], member.memberships.clone());
        let known = before.iter().position(|own| own.role == role.object);
        let name = member.name.clone();
        let sentence = |how: &str| format!("role \"{name}\" {how} a member of role \"{}\"", role.name);
        let position = match known {
            None if change.is_revoke => {
                self.warn(SqlState::WARNING, sentence("is not"));
                return Ok(());
            }
            Some(position) if change.is_revoke && options == [None; 3] => {
                member.memberships.remove(position);
                return self.put_role(member);
            }
            Some(position) => position,
            None if [role.object, member.object].contains(&ObjectId::DATABASE_OWNER) => {
                return Err(SqlError::unsupported("a membership with role \"pg_database_owner\""));
            }
            None if self.catalog().roles_reached(role.object, |_| true).contains(&member.object) => {
                let message = format!("role \"{}\" is a member of role \"{}\"", role.name, member.name);
                return Err(SqlError::new(SqlState::INVALID_GRANT_OPERATION, message));
            }
            None => {
                let inherits = member.inherits;
                member.memberships.push(Membership {
                    role: role.object,
                    is_admin: false,
                    inherits,
                    can_set: true,
                });
                before.len()
            }
        };
        let Membership { is_admin, inherits, can_set, .. } = &mut member.memberships[position];
        for (value, given) in [is_admin, inherits, can_set].into_iter().zip(options) {
            *value = given.unwrap_or(*value);
        }
        if member.memberships == before && !change.is_revoke {
            self.notify(notice(sentence("is already")));
        }
        self.put_role(member)
    }

    pub(super) fn configure(&mut self, change: &Configuration) -> Result<()> {
        let role = change.role.as_ref().map(|role| self.role(self.role_id(role)?)).transpose()?;
        if let Some(role) = role.as_ref().filter(|role| role.object != self.context.rights.role) {
            self.require_manager(role, "alter")?;
        }
        match (role, &change.database) {
            (role, Some(database)) => {
                let mut access = self.access(find_database(self.context.statement.catalog(), database)?);
                if role.is_none() {
                    self.context.require_owner(access.object)?;
                }
                let role = role.map_or(ObjectId::PUBLIC, |role| role.object);
                self.change_settings(access.settings.entry(role).or_default(), change)?;
                access.settings.retain(|_, settings| !settings.is_empty());
                self.put_access(access)
            }
            (Some(mut role), None) => {
                self.change_settings(&mut role.settings, change).and_then(|()| self.put_role(role))
            }
            (None, None) => Ok(()),
        }
    }

    fn change_settings(&self, stored: &mut BTreeMap<String, String>, change: &Configuration) -> Result<()> {
        match (&change.name, &change.value) {
            (None, _) => stored.clear(),
            (Some(name), None) => drop(stored.remove(name)),
            (Some(name), Some(_))
                if name == SESSION_USER
                    || name.starts_with("transaction_") && name != "transaction_timeout" =>
            {
                return Err(SqlError::unsupported(format_args!(
                    "starting sessions with a value of \"{name}\""
                )));
            }
            (Some(name), Some(value)) => {
                // A value that a session would refuse would keep the role from signing in.
                Settings::new(&[(name.clone(), value.clone())])?;
                stored.insert(name.clone(), value.clone());
            }
        }
        if stored.len() > SETTINGS_MAX {
            let message = format!("a role or a database can hold at most {SETTINGS_MAX} settings");
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(())
    }
}
