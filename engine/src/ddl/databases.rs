//! Databases and schemas.

use std::sync::Arc;

use kindred_catalog::access::Access;
use kindred_catalog::{Catalog, Comments, Database, Object, ObjectId, Result, Schema, SqlError, SqlState};
use kindred_cluster::fresh_id;

use super::Job;
use super::access::RoleName;
use crate::names::{SYSTEM_SCHEMA, USER_SCHEMA};

/// The database that a client asks to connect to.
pub fn find_database(catalog: &Catalog, name: &str) -> Result<ObjectId> {
    let missing =
        || SqlError::new(SqlState::INVALID_CATALOG_NAME, format!("database \"{name}\" does not exist"));
    catalog.find(ObjectId::ROOT, name).map(Object::id).ok_or_else(missing)
}

pub(super) fn missing_schema(name: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_SCHEMA_NAME, format!("schema \"{name}\" does not exist"))
}

impl Job<'_, '_> {
    pub(super) fn create_database(&mut self, name: &str, owner: &RoleName) -> Result<()> {
        self.require_database_creator()?;
        let (object, owner) = (ObjectId(fresh_id()), self.new_owner_role(owner)?);
        self.put(Object::Database(Arc::new(Database { object, name: name.to_owned() })))?;
        self.hand_over(object, owner)?;
        let public = self.add_schema(object, USER_SCHEMA)?;
        self.context.statement.put(Object::Comments(Arc::new(Comments::of_public_schema(public.id()))))?;
        self.put_access(Access::of_public_schema(public.id()))
    }

    pub(super) fn create_schema(
        &mut self,
        name: Option<&str>,
        owner: &RoleName,
        if_not_exists: bool,
    ) -> Result<()> {
        let (database, owner) = (self.context.database, self.new_owner_role(owner)?);
        let name = name.unwrap_or(self.name_of(owner)).to_owned();
        self.require_room_in(database)?;
        if let Err(error) = self.check_schema_name(&name) {
            return self.skip_if(if_not_exists && error.state == SqlState::DUPLICATE_SCHEMA, error);
        }
        let schema = self.add_schema(database, &name)?;
        self.put_access(self.context.statement.catalog().first_access(&schema, owner, database))
    }

    pub(super) fn check_schema_name(&self, name: &str) -> Result<()> {
        self.require_database()?;
        if name.starts_with("pg_") {
            return Err(SqlError::new(
                SqlState::RESERVED_NAME,
                format!("unacceptable schema name \"{name}\""),
            )
            .detail("Names that start with \"pg_\" are kept for the system."));
        }
        if [SYSTEM_SCHEMA, "information_schema"].contains(&name) || self.context.schema(name).is_some() {
            return Err(SqlError::new(
                SqlState::DUPLICATE_SCHEMA,
                format!("schema \"{name}\" already exists"),
            ));
        }
        Ok(())
    }

    /// Another connection may have dropped the database under this one.
    pub(super) fn require_database(&self) -> Result<()> {
        match self.context.statement.catalog().get(self.context.database) {
            Some(_) => Ok(()),
            None => {
                Err(SqlError::new(SqlState::INVALID_CATALOG_NAME, "the current database has been dropped"))
            }
        }
    }

    fn add_schema(&mut self, database: ObjectId, name: &str) -> Result<Object> {
        let schema =
            Schema { object: ObjectId(fresh_id()), database, name: name.to_owned(), temporary_on: None };
        self.put(Object::Schema(Arc::new(schema)))
    }
}
