//! Roles, which all databases share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Catalog, Object, ObjectId, Result, SqlError, SqlState};

/// The fixed roles have their OIDs in PostgreSQL as ids.
impl ObjectId {
    /// As a grantee, every role.
    pub const PUBLIC: Self = Self(0);
    /// What roles lie in.
    pub const ROLES: Self = Self(4);
    /// The superuser `kindred`.
    pub const FIRST_ROLE: Self = Self(10);
    /// Sees the size of every table, and what every session is doing.
    pub const MONITOR: Self = Self(3373);
    /// Its one member is whoever owns the current database.
    pub const DATABASE_OWNER: Self = Self(6171);
    pub const READ_ALL_DATA: Self = Self(6181);
    pub const WRITE_ALL_DATA: Self = Self(6182);
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub object: ObjectId,
    pub name: String,
    pub is_superuser: bool,
    /// The default for its new memberships.
    pub inherits: bool,
    pub creates_roles: bool,
    pub creates_databases: bool,
    pub can_log_in: bool,
    pub bypasses_row_security: bool,
    /// Sessions at once, on each member.
    pub connection_limit: Option<u32>,
    /// The SCRAM verifier of its password, which only superusers may see.
    pub verifier: Option<String>,
    /// When the password expires, in microseconds since 1970.
    pub valid_until: Option<i64>,
    /// The roles that it is a member of, each once.
    pub memberships: Vec<Membership>,
    /// What its sessions start with, in any database.
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub role: ObjectId,
    /// Whether the member may grant the role to others.
    pub is_admin: bool,
    /// Whether the member has the role's privileges without SET ROLE.
    pub inherits: bool,
    pub can_set: bool,
}

impl Role {
    pub fn new(object: ObjectId, name: &str) -> Self {
        Self { object, name: name.to_owned(), inherits: true, ..Self::default() }
    }

    /// Those of a new cluster.
    pub(crate) fn first_ones() -> [Self; 5] {
        let first = Self {
            is_superuser: true,
            creates_roles: true,
            creates_databases: true,
            can_log_in: true,
            bypasses_row_security: true,
            ..Self::new(ObjectId::FIRST_ROLE, "kindred")
        };
        [
            first,
            Self::new(ObjectId::MONITOR, "pg_monitor"),
            Self::new(ObjectId::DATABASE_OWNER, "pg_database_owner"),
            Self::new(ObjectId::READ_ALL_DATA, "pg_read_all_data"),
            Self::new(ObjectId::WRITE_ALL_DATA, "pg_write_all_data"),
        ]
    }
}

fn as_role(object: &Object) -> Option<&Arc<Role>> {
    if let Object::Role(role) = object { Some(role) } else { None }
}

impl Catalog {
    /// In order of name.
    pub fn roles(&self) -> impl Iterator<Item = &Arc<Role>> {
        self.children(ObjectId::ROLES).filter_map(as_role)
    }

    pub fn role(&self, id: ObjectId) -> Option<&Arc<Role>> {
        as_role(self.get(id)?)
    }

    pub fn role_named(&self, name: &str) -> Result<&Arc<Role>> {
        let missing = || SqlError::new(SqlState::UNDEFINED_OBJECT, format!("role \"{name}\" does not exist"));
        self.find(ObjectId::ROLES, name).and_then(as_role).ok_or_else(missing)
    }

    /// `role` and those that it reaches through the memberships that `follows`.
    pub fn roles_reached(&self, role: ObjectId, follows: impl Fn(&Membership) -> bool) -> BTreeSet<ObjectId> {
        let (mut reached, mut pending) = (BTreeSet::from([role]), vec![role]);
        while let Some(next) = pending.pop() {
            let memberships = self.role(next).into_iter().flat_map(|role| &role.memberships);
            let further =
                memberships.filter(|&membership| follows(membership)).map(|membership| membership.role);
            pending.extend(further.filter(|&role| reached.insert(role)));
        }
        reached
    }

    /// Gives the first role its first password.
    pub fn set_first_verifier(&mut self, verifier: String) {
        if let Some(first) = self.role(ObjectId::FIRST_ROLE) {
            self.insert(Object::Role(Arc::new(Role { verifier: Some(verifier), ..Role::clone(first) })));
        }
    }
}
