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
use kindred_catalog::{Catalog, ObjectId, Result, SqlError, SqlState};
use kindred_cluster::Cluster;
use parking_lot::Mutex;

use crate::context::Context;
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

pub struct Identity {
    /// The role that proved its password.
    login: ObjectId,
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
        Ok(Self { login: role.object, logins: logins.clone(), user: user.to_owned(), rights, basis: None })
    }

    /// What the session starts with, the weakest first: those of ALTER DATABASE and ALTER ROLE, then `asked`.
    pub fn first_settings(&self, catalog: &Catalog, asked: &[(String, String)]) -> Vec<(String, String)> {
        let database = catalog.access(self.rights.database);
        let own = catalog.role(self.login).map(|role| &role.settings);
        let stored = [database.settings.get(&ObjectId::PUBLIC), own, database.settings.get(&self.login)];
        let stored =
            stored.into_iter().flatten().flatten().map(|(name, value)| (name.clone(), value.clone()));
        let first = (SESSION_USER.to_owned(), self.user.clone());
        [first].into_iter().chain(stored).chain(asked.iter().cloned()).collect()
    }

    /// Makes `user` and `rights` those that the settings ask for, or fails if the session may not have them.
    pub fn refresh(&mut self, catalog: &Arc<Catalog>, settings: &Settings) -> Result<()> {
        if self
            .basis
            .as_ref()
            .is_some_and(|(known, edition)| Arc::ptr_eq(known, catalog) && settings.is(edition))
        {
            return Ok(());
        }
        let role = self.wanted(catalog, settings)?;
        self.user.clone_from(&role.name);
        self.rights = Arc::new(Rights::of(catalog, role.object, self.rights.database));
        self.basis = Some((catalog.clone(), settings.edition()));
        Ok(())
    }

    fn wanted<'a>(&self, catalog: &'a Catalog, settings: &Settings) -> Result<&'a Arc<Role>> {
        let login = catalog
            .role(self.login)
            .ok_or_else(|| permission_denied("the session's role has been dropped"))?;
        let name = settings.get(SESSION_USER).unwrap_or_default();
        let session_user = role_in_setting(catalog, name)?;
        if session_user.object != login.object && !login.is_superuser {
            return Err(permission_denied(format!(
                "permission denied to set session authorization \"{name}\""
            )));
        }
        let Some(name) = settings.get(ROLE).filter(|&name| name != NO_ROLE) else { return Ok(session_user) };
        let role = role_in_setting(catalog, name)?;
        if !Rights::of(catalog, session_user.object, self.rights.database).can_set_role(catalog, role.object)
        {
            return Err(permission_denied(format!("permission denied to set role \"{name}\"")));
        }
        Ok(role)
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        let mut counts = self.logins.0.lock();
        if *counts.entry(self.login).and_modify(|count| *count -= 1).or_default() == 0 {
            counts.remove(&self.login);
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

    pub fn require_owner(&self, object: ObjectId) -> Result<()> {
        self.rights.require_owner(self.statement.catalog(), object)
    }
}
