//! What the statements about access say, before any name is looked up.

use datafusion::sql::sqlparser::ast::{Expr, ObjectName};
use kindred_catalog::access::{PolicyCommand, Privileges, Securable};

use crate::ddl::syntax::Kind;

pub(in crate::ddl) enum AccessAction {
    CreateRole(String, Vec<RoleOption>),
    AlterRole(RoleName, Vec<RoleOption>),
    RenameRole(RoleName, String),
    DropRoles { names: Vec<String>, if_exists: bool },
    Configure(Configuration),
    Membership(MembershipChange),
    Grant(Objects, Granting),
    DefaultPrivileges(DefaultsChange),
    ReassignOwned(Vec<RoleName>, RoleName),
    DropOwned { roles: Vec<RoleName>, cascades: bool },
    Policy(PolicyChange),
}

#[derive(Clone)]
pub(in crate::ddl) enum RoleName {
    Named(String),
    Current,
    Session,
}

/// What `ALTER TABLE` and a view's options turn on or off.
#[derive(Clone, Copy)]
pub(in crate::ddl) enum Switch {
    RowSecurity,
    ForcedRowSecurity,
    Invoker,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::ddl) enum Attribute {
    Superuser,
    CreateDatabase,
    CreateRole,
    Inherit,
    Login,
    BypassRowSecurity,
}

pub(in crate::ddl) enum RoleOption {
    Attribute(Attribute, bool),
    ConnectionLimit(i64),
    Password(Option<String>),
    ValidUntil(String),
    /// `IN ROLE`, `ROLE` or `ADMIN`.
    Membership(MembershipChange),
}

/// `ALTER ROLE ... SET` or `ALTER DATABASE ... SET`, and their `RESET`.
pub(in crate::ddl) struct Configuration {
    pub role: Option<RoleName>,
    pub database: Option<String>,
    /// `None` for all.
    pub name: Option<String>,
    /// `None` to reset.
    pub value: Option<String>,
}

#[derive(Default)]
pub(in crate::ddl) struct MembershipChange {
    pub roles: Vec<RoleName>,
    pub members: Vec<RoleName>,
    /// A REVOKE with an option only turns that off.
    pub is_revoke: bool,
    pub is_admin: Option<bool>,
    pub inherits: Option<bool>,
    pub can_set: Option<bool>,
    pub grantor: Option<RoleName>,
}

pub(in crate::ddl) enum Objects {
    Named(Kind, Vec<ObjectName>),
    InSchemas(Securable, Vec<ObjectName>),
}

/// A GRANT or a REVOKE of privileges, without its objects.
pub(in crate::ddl) struct Granting {
    pub is_revoke: bool,
    /// `WITH GRANT OPTION`, or `GRANT OPTION FOR`.
    pub is_about_option: bool,
    /// `None` for ALL, each with its columns if it has any.
    pub privileges: Vec<(Option<Privileges>, Vec<String>)>,
    pub grantees: Vec<RoleName>,
    pub grantor: Option<RoleName>,
    pub cascades: bool,
}

pub(in crate::ddl) struct DefaultsChange {
    pub creators: Vec<RoleName>,
    pub schemas: Vec<String>,
    pub kind: Securable,
    pub granting: Granting,
}

pub(in crate::ddl) struct PolicyChange {
    pub name: String,
    pub table: ObjectName,
    pub verb: PolicyVerb,
}

pub(in crate::ddl) enum PolicyVerb {
    Create { command: PolicyCommand, is_permissive: bool, clauses: PolicyClauses },
    Alter(PolicyClauses),
    Rename(String),
    Drop { if_exists: bool },
}

pub(in crate::ddl) struct PolicyClauses {
    pub roles: Option<Vec<RoleName>>,
    pub using: Option<Box<Expr>>,
    pub check: Option<Box<Expr>>,
}
