//! Who a session is: the role that signed in, and the one whose privileges it uses.
//!
//! The settings `session_authorization` and `role` say who it wants to be, so they follow
//! transactions as any other setting does.
//!
//! Invariant: each statement tests that wish against its own catalog. So no way of changing a
//! setting can gain a privilege, and a revoked membership ends with the next snapshot.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use kindred_catalog::access::{Privileges, Rights, Role, permission_denied};
use kindred_catalog::{Catalog, ColumnId, Object, ObjectId, Result, SqlError, SqlState, Table};
use kindred_cluster::Cluster;
use kindred_planner::sql::{Relations, Scope};
use parking_lot::Mutex;

use crate::context::Context;
use crate::names::TEMPORARY_SCHEMA;
use crate::settings::{Edition, Settings};

pub const ROLE: &str = "role";
pub const SESSION_USER: &str = "session_authorization";
/// The value of `role` that stands for the session user.
pub const NO_ROLE: &str = "none";

/// A member without a majority lets a client in on what it knows, to be told so by its first query.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);

/// How many sessions each role has on this member.
#[derive(Default)]
pub struct Logins(Mutex<HashMap<ObjectId, u32>>);

/// The role that proved its password.
#[derive(Clone)]
pub struct Login {
    role: ObjectId,
    /// Its name at the time, which stays good in this session.
    name: String,
    database: ObjectId,
}

pub struct Identity {
    pub login: Login,
    logins: Arc<Logins>,
    pub user: String,
    pub rights: Arc<Rights>,
    /// What `rights` were last worked out from.
    basis: Option<(Arc<Catalog>, Edition)>,
}

/// The verifier of a password that has not expired, as the whole cluster last knew it.
pub async fn verifier(cluster: &Arc<Cluster>, user: &str) -> Option<String> {
    drop(tokio::time::timeout(CATCH_UP_TIMEOUT, cluster.snapshot()).await);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
    let role = cluster.state().catalog.role_named(user).ok()?.clone();
    role.verifier.clone().filter(|_| role.valid_until.is_none_or(|end| now < end))
}

fn role_in_setting<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<Role>> {
    catalog.role_named(name).map_err(|error| SqlError::new(SqlState::INVALID_PARAMETER_VALUE, &error.message))
}

impl Identity {
    /// Admits a user who has proved the password.
    pub fn sign_in(catalog: &Catalog, logins: &Arc<Logins>, user: &str, database: ObjectId) -> Result<Self> {
        let role = catalog.role_named(user)?;
        if !role.can_log_in {
            let message = format!("role \"{user}\" is not permitted to log in");
            return Err(SqlError::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message));
        }
        let rights = Arc::new(Rights::of(catalog, role.object, database));
        rights.require(catalog, database, Privileges::CONNECT)?;
        let mut counts = logins.0.lock();
        let count = counts.entry(role.object).or_default();
        if !role.is_superuser && role.connection_limit.is_some_and(|limit| *count >= limit) {
            let message = format!("too many connections for role \"{user}\"");
            return Err(SqlError::new(SqlState::TOO_MANY_CONNECTIONS, message));
        }
        *count += 1;
        let login = Login { role: role.object, name: user.to_owned(), database };
        Ok(Self { login, logins: logins.clone(), user: user.to_owned(), rights, basis: None })
    }

    /// What the session starts with, the weakest first: those of ALTER DATABASE and ALTER ROLE, then `asked`.
    pub fn first_settings(&self, catalog: &Catalog, asked: &[(String, String)]) -> Vec<(String, String)> {
        let database = catalog.access(self.rights.database);
        let own = catalog.role(self.login.role).map(|role| &role.settings);
        let stored = [database.settings.get(&ObjectId::PUBLIC), own, database.settings.get(&self.login.role)];
        let stored =
            stored.into_iter().flatten().flatten().map(|(name, value)| (name.clone(), value.clone()));
        let first = (SESSION_USER.to_owned(), self.user.clone());
        [first].into_iter().chain(stored).chain(asked.iter().cloned()).collect()
    }

    /// Makes `user` and `rights` those that the settings ask for, or fails if the session may not have them.
    pub fn refresh(&mut self, catalog: &Arc<Catalog>, settings: &mut Settings) -> Result<()> {
        if self
            .basis
            .as_ref()
            .is_some_and(|(known, edition)| Arc::ptr_eq(known, catalog) && settings.is(edition))
        {
            return Ok(());
        }
        let role = self.login.wanted(catalog, settings)?;
        settings.show_superuser(role.is_superuser);
        self.user.clone_from(&role.name);
        self.rights = Arc::new(Rights::of(catalog, role.object, self.rights.database));
        self.basis = Some((catalog.clone(), settings.edition()));
        Ok(())
    }
}

impl Login {
    /// The role that the settings ask for, if the session may have it.
    pub fn wanted<'a>(&self, catalog: &'a Catalog, settings: &Settings) -> Result<&'a Arc<Role>> {
        let login = catalog
            .role(self.role)
            .ok_or_else(|| permission_denied("the session's role has been dropped"))?;
        let name = settings.get(SESSION_USER).unwrap_or_default();
        let session_user = if name == self.name { login } else { role_in_setting(catalog, name)? };
        if session_user.object != login.object && !login.is_superuser {
            return Err(permission_denied(format!(
                "permission denied to set session authorization \"{name}\""
            )));
        }
        let Some(name) = settings.get(ROLE).filter(|&name| name != NO_ROLE) else { return Ok(session_user) };
        let role = role_in_setting(catalog, name)?;
        if !Rights::of(catalog, session_user.object, self.database).can_set_role(catalog, role.object) {
            return Err(permission_denied(format!("permission denied to set role \"{name}\"")));
        }
        Ok(role)
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        let mut counts = self.logins.0.lock();
        if *counts.entry(self.login.role).and_modify(|count| *count -= 1).or_default() == 0 {
            counts.remove(&self.login.role);
        }
    }
}

impl Context<'_> {
    pub fn is_superuser(&self) -> bool {
        self.rights.is_superuser
    }

    /// Fails unless the current role has one of `any` on the object.
    pub fn require(&self, object: ObjectId, any: Privileges) -> Result<()> {
        self.rights.require(self.statement.catalog(), object, any)
    }

    /// The schema of this name, if the role may look up names in it.
    pub fn usable_schema(&self, name: &str) -> Option<&Object> {
        self.require_usage(Some(name)).ok().and(self.schema(name))
    }

    pub fn require_usage(&self, schema: Option<&str>) -> Result<()> {
        let schema = schema.filter(|&name| name != TEMPORARY_SCHEMA && !self.is_superuser());
        schema
            .and_then(|name| self.schema(name))
            .map_or(Ok(()), |found| self.require(found.id(), Privileges::USAGE))
    }

    /// As `in_scope`, for the engine's own queries and for text that is only being stored.
    pub fn in_unchecked_scope<T>(&self, relations: &dyn Relations, bind: impl FnOnce(&Scope) -> T) -> T {
        let rights = &Rights::of(self.statement.catalog(), ObjectId::FIRST_ROLE, self.database);
        self.in_scope(relations, |scope| bind(&Scope { rights, zone: scope.zone.clone(), ..*scope }))
    }

    /// Whether an error may quote the table's rows.
    pub fn sees_all_of(&self, table: &Table) -> bool {
        self.rights.sees_all_of(self.statement.catalog(), table.object)
    }

    /// Fails unless the role may COPY into these columns. Policies are for INSERT to apply.
    pub fn require_loading(&self, table: &Table, columns: &[ColumnId]) -> Result<()> {
        let catalog = self.statement.catalog();
        self.rights.require_on_columns(catalog, table.object, Privileges::INSERT, columns)?;
        if self.rights.is_under_policies(catalog, table.object) {
            return Err(
                SqlError::unsupported("COPY FROM with row-level security").hint("Use INSERT instead.")
            );
        }
        Ok(())
    }

    pub fn require_owner(&self, object: ObjectId) -> Result<()> {
        self.rights.require_owner(self.statement.catalog(), object)
    }
}
