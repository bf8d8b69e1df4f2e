//! Names and plain values, as statements other than queries spell them, and the search path.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, Expr, ObjectName, UnaryOperator, Value};
use kindred_catalog::{Catalog, Object, ObjectId, Result, SqlError, SqlState, Table};
use kindred_planner::sql::identifier;
pub use kindred_planner::sql::{quote_ident as quoted, syntax_error};

use crate::context::Context;
use crate::pg_catalog::{CATALOG_SCHEMA, STANDARD_SCHEMA, is_catalog_relation};

pub const SYSTEM_SCHEMA: &str = "kindred";
pub const USER_SCHEMA: &str = "public";
/// What a connection calls the schema of its own temporary objects.
pub const TEMPORARY_SCHEMA: &str = "pg_temp";

pub fn parts(name: &ObjectName) -> Result<Vec<String>> {
    let part = |part: &ast::ObjectNamePart| part.as_ident().map(identifier);
    name.0.iter().map(part).collect::<Option<_>>().ok_or_else(|| syntax_error(format!("invalid name {name}")))
}

impl Context<'_> {
    /// The schema, if one is given, and the name.
    pub fn split(&self, name: &ObjectName) -> Result<(Option<String>, String)> {
        match parts(name)?.as_slice() {
            [name] => Ok((None, name.clone())),
            [schema, name] => Ok((Some(schema.clone()), name.clone())),
            [database, schema, name] if database == self.database_name() => {
                Ok((Some(schema.clone()), name.clone()))
            }
            _ => Err(SqlError::unsupported(format_args!("the cross-database reference {name}"))),
        }
    }

    pub fn database_name(&self) -> &str {
        self.statement.catalog().get(self.database).map_or("", Object::name)
    }

    /// The schema of this name in the current database.
    pub fn schema(&self, name: &str) -> Option<&Object> {
        match name {
            TEMPORARY_SCHEMA => self.statement.catalog().get(self.temporary.schema()),
            // Other connections' temporary schemas are private.
            _ if name.starts_with("pg_") => None,
            _ => self.statement.catalog().find(self.database, name),
        }
    }

    /// The names in `search_path`.
    pub fn search_path(&self) -> impl Iterator<Item = String> {
        // The first user shares a name with the system's schema, which is not theirs.
        let own = Some(self.user).filter(|&user| user != SYSTEM_SCHEMA);
        let named = move |name: String| if name == "$user" { own.map(str::to_owned) } else { Some(name) };
        path_names(self.settings.get("search_path").unwrap_or(USER_SCHEMA)).filter_map(named)
    }

    /// The schemas in which to look for a name, in order.
    pub fn searched(&self, schema: Option<&str>) -> Vec<ObjectId> {
        let id = |name: &str| self.usable_schema(name).map(Object::id);
        match schema {
            Some(schema) => Vec::from_iter(id(schema)),
            None => {
                let first =
                    id(TEMPORARY_SCHEMA).filter(|_| self.search_path().all(|name| name != TEMPORARY_SCHEMA));
                first.into_iter().chain(self.search_path().filter_map(|name| id(&name))).collect()
            }
        }
    }

    /// The table, view, sequence or type that a name means.
    pub fn lookup(&self, schema: Option<&str>, name: &str) -> Option<&Object> {
        let mut schemas = self.searched(schema);
        if schema.is_none() && is_catalog_relation(name) {
            // `pg_catalog` comes first, unless the path says where it comes.
            let path: Vec<_> = self.search_path().collect();
            let earlier = &path[..path.iter().position(|name| name == CATALOG_SCHEMA).unwrap_or(0)];
            schemas.retain(|&id| {
                id == self.temporary.schema()
                    || earlier.iter().any(|name| self.schema(name).is_some_and(|own| own.id() == id))
            });
        }
        let found = schemas.into_iter().find_map(|schema| self.statement.catalog().find(schema, name));
        found.filter(|object| object.as_table().is_none_or(|table| table.owner.is_none()))
    }

    /// The table, view or sequence that a name means.
    pub fn relation(&self, schema: Option<&str>, name: &str) -> Result<Object> {
        self.require_usage(schema)?;
        let found = self.lookup(schema, name).filter(|object| !matches!(object, Object::Enum(_)));
        found.cloned().ok_or_else(|| missing_relation(schema, name))
    }

    /// A table to write to.
    pub fn table(&self, name: &ObjectName) -> Result<Arc<Table>> {
        let (schema, name) = self.split(name)?;
        refuse_system_schema(schema.as_deref())?;
        if schema.is_none() && is_catalog_relation(&name) && self.lookup(None, &name).is_none() {
            refuse_system_schema(Some(CATALOG_SCHEMA))?;
        }
        match self.relation(schema.as_deref(), &name)? {
            Object::Table(table) => Ok(table),
            Object::View(_) => {
                Err(SqlError::unsupported(format_args!("changing the rows of view \"{name}\"")))
            }
            _ => Err(SqlError::new(SqlState::WRONG_OBJECT_TYPE, format!("\"{name}\" is not a table"))),
        }
    }
}

/// The names in a list such as `"$user", Shop`, folded as in SQL.
fn path_names(path: &str) -> impl Iterator<Item = String> {
    let mut is_quoted = false;
    let items = path.split(move |character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    });
    items.map(str::trim).map(|item| match item.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None => item.to_ascii_lowercase(),
    })
}

/// Bare in schema `public`, and `schema.name` elsewhere.
pub fn shown_name(catalog: &Catalog, schema: ObjectId, name: &str) -> String {
    match catalog.get(schema).map(Object::name) {
        None | Some(USER_SCHEMA) => name.to_owned(),
        Some(schema) => format!("{schema}.{name}"),
    }
}

pub fn refuse_system_schema(schema: Option<&str>) -> Result<()> {
    match schema {
        Some(schema @ (SYSTEM_SCHEMA | CATALOG_SCHEMA | STANDARD_SCHEMA)) => Err(SqlError::new(
            SqlState::INSUFFICIENT_PRIVILEGE,
            format!("permission denied for schema {schema}"),
        )),
        _ => Ok(()),
    }
}

pub fn missing_relation(schema: Option<&str>, name: &str) -> SqlError {
    let name = schema.map_or_else(|| name.to_owned(), |schema| format!("{schema}.{name}"));
    SqlError::new(SqlState::UNDEFINED_TABLE, format!("relation \"{name}\" does not exist"))
}

pub fn missing_column(table: &str, name: &str) -> SqlError {
    SqlError::new(
        SqlState::UNDEFINED_COLUMN,
        format!("column \"{name}\" of relation \"{table}\" does not exist"),
    )
}

pub fn repeated_column(name: &str) -> SqlError {
    SqlError::new(SqlState::DUPLICATE_COLUMN, format!("column \"{name}\" specified more than once"))
}

/// The text of an option's value, which may be a word, a string or a number.
pub fn option_text(value: &Expr) -> Result<String> {
    match value {
        Expr::Identifier(word) => Ok(identifier(word)),
        Expr::UnaryOp { op: op @ (UnaryOperator::Minus | UnaryOperator::Plus), expr } => {
            Ok(format!("{op}{}", option_text(expr)?))
        }
        Expr::Value(literal) => match &literal.value {
            Value::Number(..) | Value::Boolean(_) => Ok(literal.to_string()),
            other => other
                .clone()
                .into_string()
                .ok_or_else(|| syntax_error(format!("syntax error at or near \"{value}\""))),
        },
        _ => Err(syntax_error(format!("syntax error at or near \"{value}\""))),
    }
}
