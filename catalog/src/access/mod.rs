//! Who may do what: roles, and each object's owner, grants and policies.
//!
//! An object's `Access` is an entry of its own beside the object, so a GRANT changes no table's
//! revision and waits for no writer.
//!
//! Invariant: an object with no entry belongs to the first role, and has its kind's default grants.

mod privileges;
mod rights;
mod roles;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::privileges::{Grant, Privileges, Securable};
pub use self::rights::{Rights, permission_denied};
pub use self::roles::{Membership, Role};
use crate::{Catalog, ColumnId, Object, ObjectId, StoredSql};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// The database, schema, table, view, sequence or type that it guards.
    pub object: ObjectId,
    pub owner: ObjectId,
    /// `None` until the first GRANT or REVOKE, like a NULL `relacl`.
    pub grants: Option<Vec<Grant>>,
    /// A view's columns go by position.
    pub column_grants: BTreeMap<ColumnId, Vec<Grant>>,
    pub has_row_security: bool,
    /// Whether the policies bind the owner too.
    pub forces_row_security: bool,
    /// In order of name.
    pub policies: Vec<Policy>,
    /// Whether a view reads as its reader, rather than as its owner.
    pub is_invoker: bool,
    /// Of a database or a schema, for what is created in it.
    pub defaults: Vec<DefaultPrivileges>,
    /// Of a database: what its sessions start with, by role. `ObjectId::PUBLIC` stands for all roles.
    pub settings: BTreeMap<ObjectId, BTreeMap<String, String>>,
}

/// A database's replace the built-in grants. A schema's add to the database's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DefaultPrivileges {
    pub creator: ObjectId,
    pub kind: Securable,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    pub command: PolicyCommand,
    /// A row must pass one permissive policy, and all the others.
    pub is_permissive: bool,
    pub roles: Vec<ObjectId>,
    /// What an existing row must meet. Like `check`, it is an expression over the table's row.
    pub using: Option<Condition>,
    /// What a new row must meet. Without it, `using` serves.
    pub check: Option<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// The table's name when it was written.
    pub alias: String,
    pub sql: StoredSql,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PolicyCommand {
    All,
    Select,
    Insert,
    Update,
    Delete,
}

impl Policy {
    pub fn conditions(&self) -> impl Iterator<Item = &StoredSql> {
        self.using.iter().chain(&self.check).map(|condition| &condition.sql)
    }
}

impl Access {
    pub fn new(object: ObjectId, owner: ObjectId) -> Self {
        Self { object, owner, ..Self::default() }
    }

    /// That of a new database's schema `public`: anyone may look, and the database's owner may create.
    pub fn of_public_schema(schema: ObjectId) -> Self {
        let owner = ObjectId::DATABASE_OWNER;
        let mut grants = Securable::Schema.default_grants(owner);
        grants.push(Grant::new(ObjectId::PUBLIC, owner, Privileges::USAGE));
        Self { grants: Some(grants), ..Self::new(schema, owner) }
    }

    /// The id of the entry for `object`. No fresh id has the top bit.
    pub fn id_for(object: ObjectId) -> ObjectId {
        ObjectId(object.0 | 1 << 63)
    }

    /// The grants in force, on an object of this kind.
    pub fn grants_on(&self, kind: Securable) -> Cow<'_, [Grant]> {
        self.grants.as_deref().map_or_else(|| kind.default_grants(self.owner).into(), Cow::Borrowed)
    }

    /// The roles that it names, which cannot be dropped meanwhile.
    pub fn roles(&self) -> impl Iterator<Item = ObjectId> {
        let defaults = self.defaults.iter().map(|default| &default.grants);
        let grants = self.grants.iter().chain(self.column_grants.values()).chain(defaults).flatten();
        let named = grants.flat_map(|grant| [grant.grantee, grant.grantor]);
        named
            .chain([self.owner])
            .chain(self.defaults.iter().map(|default| default.creator))
            .chain(self.policies.iter().flat_map(|policy| policy.roles.iter().copied()))
            .chain(self.settings.keys().copied())
            .filter(|&role| role != ObjectId::PUBLIC)
    }

    pub(crate) fn dependencies(&self) -> Vec<ObjectId> {
        let read = self.policies.iter().flat_map(Policy::conditions).flat_map(StoredSql::objects);
        self.roles().chain(read).chain([self.object]).collect()
    }
}

impl Catalog {
    /// The owner, grants and policies of any object.
    pub fn access(&self, object: ObjectId) -> Cow<'_, Access> {
        match self.get(Access::id_for(object)) {
            Some(Object::Access(access)) => Cow::Borrowed(access),
            _ => Cow::Owned(Access::new(object, ObjectId::FIRST_ROLE)),
        }
    }

    /// The entries that exist.
    pub fn accesses(&self) -> impl Iterator<Item = &Arc<Access>> {
        self.objects()
            .filter_map(|object| if let Object::Access(access) = object { Some(access) } else { None })
    }

    /// What `creator`'s new object starts with, in `database`.
    pub fn first_access(&self, object: &Object, creator: ObjectId, database: ObjectId) -> Access {
        let (mut access, within) = (Access::new(object.id(), creator), object.identity().1);
        let Some(kind) = Securable::of(object) else { return access };
        let defaults_of = |place| {
            let place = self.access(place);
            let found = place.defaults.iter().find(|own| (own.creator, own.kind) == (creator, kind));
            found.map(|own| own.grants.clone())
        };
        access.grants = defaults_of(database);
        for added in defaults_of(within).filter(|_| within != database).into_iter().flatten() {
            added.add_to(access.grants.get_or_insert_with(|| kind.default_grants(creator)));
        }
        access
    }
}
