//! `pg_catalog` and `information_schema`: Kindred's own catalog, in the shapes that PostgreSQL's clients read.
//!
//! Nothing is stored for them. A query lists just the relations and columns that it reads, from the
//! catalog of its snapshot, on its coordinator.
//!
//! ```text
//! directory   gives everything an OID, once for each version of the catalog
//! scene       adds what depends on the session, such as which names need their schema
//! relations   declares the relations, whose rows come from classes, types, roles, ...
//! functions   declares the functions, of which definitions and spelling print SQL
//! ```

mod classes;
mod definitions;
mod dependencies;
mod directory;
mod functions;
mod information_schema;
mod names;
mod privileges;
mod relations;
mod roles;
mod scene;
mod server;
mod sessions;
mod sizes;
mod spelling;
mod types;
mod value;

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use kindred_catalog::access::{Privileges, permission_denied};
use kindred_catalog::{Result, Sequence, SqlError, SqlType};

pub use self::functions::functions_named;
use self::relations::{Listing, Out, RelationColumn, fill};
pub use self::scene::Directories;
use self::scene::Scene;
use crate::context::Context;

pub const CATALOG_SCHEMA: &str = "pg_catalog";
pub const STANDARD_SCHEMA: &str = "information_schema";

/// They hold the verifiers of passwords.
const FOR_SUPERUSERS: [&str; 2] = ["pg_authid", "pg_shadow"];

/// How the names start of PostgreSQL's relations whose rows Kindred could have, but does not list.
const UNBUILT: [&str; 6] =
    ["pg_aggregate", "pg_locks", "pg_shdepend", "pg_stat_", "pg_statio_", "pg_timezone_"];

static SEQUENCE_COLUMNS: [RelationColumn; 3] = [
    RelationColumn { name: "last_value", sql_type: SqlType::BigInt, nullable: false },
    RelationColumn { name: "log_cnt", sql_type: SqlType::BigInt, nullable: false },
    RelationColumn { name: "is_called", sql_type: SqlType::Boolean, nullable: false },
];

pub fn is_catalog_relation(name: &str) -> bool {
    name.starts_with("pg_") && relations::find(CATALOG_SCHEMA, name).is_some()
}

/// The relation of either schema that a name means.
pub fn find(context: &Context, schema: Option<&str>, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
    let is_searched = |wanted: &str| match schema {
        Some(schema) => schema == wanted,
        None => wanted == CATALOG_SCHEMA || context.search_path().any(|schema| schema == wanted),
    };
    let mut schemas = [CATALOG_SCHEMA, STANDARD_SCHEMA].into_iter().filter(|schema| is_searched(schema));
    let Some(relation) = schemas.find_map(|schema| relations::find(schema, name)) else {
        let is_unbuilt = is_searched(CATALOG_SCHEMA) && UNBUILT.iter().any(|start| name.starts_with(start));
        return if is_unbuilt { Err(SqlError::unsupported(name)) } else { Ok(None) };
    };
    if FOR_SUPERUSERS.contains(&name) && !context.rights.is_superuser {
        return Err(permission_denied(format!("permission denied for table {name}")));
    }
    Ok(Some(Listing::of(Scene::new(context), relation)))
}

/// The one row that a sequence has when it is read as a table.
pub fn sequence_rows(context: &Context, sequence: Arc<Sequence>) -> Arc<dyn TableProvider> {
    let list = move |scene: &Scene, out: &mut Out| {
        scene.rights.require(scene.catalog(), sequence.object, Privileges::SELECT)?;
        fill!(out, for (value, is_called) in [scene.sequence_position(&sequence)?] => {
            last_value: value,
            is_called: is_called,
        });
        Ok(())
    };
    Listing::new(Scene::new(context), &SEQUENCE_COLUMNS, Box::new(list))
}
