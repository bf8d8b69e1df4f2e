//! `has_table_privilege` and its kin, which take a role, an object and a column each by name or by OID.

use kindred_catalog::access::{Privileges, Rights, Securable};
use kindred_catalog::{ColumnId, ObjectId, Reg, Result, SqlError, SqlState};

use super::scene::Scene;
use super::types::ROUTINES;
use super::value::{Oid, Value};
use crate::ddl::find_database;
use crate::names::missing_column;

const WITH_GRANT_OPTION: &str = " with grant option";

fn unrecognized(name: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("unrecognized privilege type: \"{name}\""))
}

/// Whether `has` holds for any in a list such as `select, insert with grant option`.
fn any_of(list: &str, known: Privileges, has: impl Fn(Privileges, bool) -> bool) -> Result<bool> {
    list.split(',').map(str::trim).try_fold(false, |found, name| {
        let lower = name.to_lowercase();
        let bare = lower.strip_suffix(WITH_GRANT_OPTION);
        let privilege = Privileges::named(bare.unwrap_or(&lower)).filter(|&own| known.contains(own));
        Ok(has(privilege.ok_or_else(|| unrecognized(name))?, bare.is_some()) || found)
    })
}

impl Scene {
    /// Those of the role, or with none those of the current role. An OID of no role has only those of `PUBLIC`.
    fn rights_of(&self, role: Option<&Value>) -> Result<Rights> {
        let id = match role {
            None => return Ok(Rights::clone(&self.rights)),
            Some(Value::Text(name)) if name == "public" => ObjectId::PUBLIC,
            Some(Value::Text(name)) => self.catalog().role_named(name)?.object,
            Some(oid) => self.role(oid.oid()).map_or(ObjectId::PUBLIC, |role| role.object),
        };
        Ok(Rights::of(self.catalog(), id, self.database))
    }

    fn oid_given(&self, kind: Reg, given: &Value) -> Result<Oid> {
        if let Value::Text(name) = given { self.oid_of_name(kind, name) } else { Ok(given.oid()) }
    }

    /// `None` for an OID that means nothing. Inside it, `None` for one of the system's objects.
    fn securable(&self, kind: Securable, given: &Value) -> Result<Option<Option<ObjectId>>> {
        let directory = self.directory();
        Ok(match (kind, given) {
            (Securable::Database, Value::Text(name)) => Some(Some(find_database(self.catalog(), name)?)),
            (Securable::Database, _) => {
                directory.shared(given.oid()).filter(|&id| self.catalog().role(id).is_none()).map(Some)
            }
            (Securable::Schema, Value::Text(name)) => Some(self.schema_called(name)?.object),
            (Securable::Schema, _) => directory.namespace(given.oid()).map(|own| own.object),
            (Securable::Type, _) => {
                self.type_with_oid(self.oid_given(Reg::Type, given)?).map(|of| of.enum_id())
            }
            (Securable::Function, _) => ROUTINES.get(&self.oid_given(Reg::Procedure, given)?).map(|_| None),
            (Securable::Table | Securable::Sequence, _) => {
                directory.class(self.oid_given(Reg::Class, given)?).map(|class| class.object())
            }
        })
    }

    /// With a `column`, the privileges on it count too. `Some(None)` stands for any column.
    fn holds(
        &self,
        rights: &Rights,
        object: Option<ObjectId>,
        column: Option<Option<ColumnId>>,
    ) -> impl Fn(Privileges, bool) -> bool {
        let catalog = self.catalog();
        let (held, grantable) = match (object, column) {
            (None, _) => (Privileges::SELECT | Privileges::USAGE | Privileges::EXECUTE, Privileges::NONE),
            (Some(id), None) => (rights.held(catalog, id), rights.grantable(catalog, id, None)),
            (Some(id), Some(column)) => {
                (rights.held_on_column(catalog, id, column), rights.grantable(catalog, id, column))
            }
        };
        let is_superuser = rights.is_superuser;
        move |privilege, to_grant| is_superuser || if to_grant { grantable } else { held }.contains(privilege)
    }

    /// Takes `[role,] object, privileges`.
    pub fn has_privilege(&self, kind: Securable, arguments: &[Value]) -> Result<Value> {
        let [role @ .., object, list] = arguments else { return Ok(Value::Null) };
        let (rights, Some(object)) = (self.rights_of(role.first())?, self.securable(kind, object)?) else {
            return Ok(Value::Null);
        };
        any_of(list.text(), kind.privileges(), self.holds(&rights, object, None)).map(Value::from)
    }

    /// Takes `[role,] table, privileges`.
    pub fn has_any_column_privilege(&self, arguments: &[Value]) -> Result<Value> {
        let [role @ .., table, list] = arguments else { return Ok(Value::Null) };
        let (rights, Some(table)) = (self.rights_of(role.first())?, self.securable(Securable::Table, table)?)
        else {
            return Ok(Value::Null);
        };
        any_of(list.text(), Privileges::OF_COLUMNS, self.holds(&rights, table, Some(None))).map(Value::from)
    }

    /// Takes `[role,] table, column, privileges`.
    pub fn has_column_privilege(&self, arguments: &[Value]) -> Result<Value> {
        let [role @ .., table, column, list] = arguments else { return Ok(Value::Null) };
        let rights = self.rights_of(role.first())?;
        let Some(class) = self.directory().class(self.oid_given(Reg::Class, table)?) else {
            return Ok(Value::Null);
        };
        let columns = class.attributes();
        let found = match column {
            Value::Text(name) => Some(
                columns
                    .iter()
                    .find(|own| own.name == name)
                    .ok_or_else(|| missing_column(&class.name, name))?,
            ),
            number => columns.iter().find(|own| number.integer() == Some(own.number as i64)),
        };
        let has = |id| {
            any_of(list.text(), Privileges::OF_COLUMNS, self.holds(&rights, class.object(), Some(Some(id))))
        };
        Ok(found.map(|own| has(own.id)).transpose()?.into())
    }

    /// Takes `[member,] role, ways`.
    pub fn has_role(&self, arguments: &[Value]) -> Result<Value> {
        let [member @ .., role, list] = arguments else { return Ok(Value::Null) };
        let (catalog, rights) = (self.catalog(), self.rights_of(member.first())?);
        let role = match role {
            Value::Text(name) if let Some(id) = stand_in(name) => id,
            Value::Text(name) => catalog.role_named(name)?.object,
            oid if let Some(role) = self.role(oid.oid()) => role.object,
            _ => return Ok(rights.is_superuser.into()),
        };
        let has = |name: &str| match name.to_lowercase().as_str() {
            "usage" => Ok(rights.acts_as(role)),
            "set" => Ok(rights.can_set_role(catalog, role)),
            "member" => {
                Ok(rights.acts_as(role) || catalog.roles_reached(rights.role, |_| true).contains(&role))
            }
            way if way.ends_with(" with admin option") || way.ends_with(WITH_GRANT_OPTION) => {
                Ok(rights.administers(catalog, role))
            }
            _ => Err(unrecognized(name)),
        };
        list.text().split(',').try_fold(false, |found, name| Ok(has(name.trim())? || found)).map(Value::from)
    }

    pub fn row_security_active(&self, arguments: &[Value]) -> Result<Value> {
        let table = self.securable(Securable::Table, &arguments[0])?.flatten();
        Ok(table.is_some_and(|table| self.rights.is_under_policies(self.catalog(), table)).into())
    }
}

/// PostgreSQL's `pg_monitor` has these roles for parts of what it may do, and Kindred's does it all itself.
fn stand_in(role: &str) -> Option<ObjectId> {
    ["pg_read_all_stats", "pg_read_all_settings"].contains(&role).then_some(ObjectId::MONITOR)
}
