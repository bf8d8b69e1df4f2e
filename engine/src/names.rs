//! Names and plain values, as statements other than queries spell them.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, Expr, ObjectName, UnaryOperator, Value};
use kindred_catalog::{Catalog, ObjectId, Result, SqlError, SqlState, Table};
use kindred_planner::sql::identifier;

pub const DATABASE: &str = "kindred";
pub const SYSTEM_SCHEMA: &str = "kindred";
pub const USER_SCHEMA: &str = "public";

pub fn parts(name: &ObjectName) -> Result<Vec<String>> {
    let part = |part: &ast::ObjectNamePart| part.as_ident().map(identifier);
    name.0.iter().map(part).collect::<Option<_>>().ok_or_else(|| syntax_error(format!("invalid name {name}")))
}

/// The name of a table that a statement creates, drops or writes to.
pub fn table_name(name: &ObjectName) -> Result<String> {
    let parts = parts(name)?;
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    match parts.as_slice() {
        [table] | [USER_SCHEMA, table] | [DATABASE, USER_SCHEMA, table] => Ok((*table).to_owned()),
        [schema @ (SYSTEM_SCHEMA | "pg_catalog"), _] | [DATABASE, schema @ SYSTEM_SCHEMA, _] => Err(
            SqlError::new(SqlState::INSUFFICIENT_PRIVILEGE, format!("permission denied for schema {schema}")),
        ),
        [schema, _] | [DATABASE, schema, _] => {
            Err(SqlError::new(SqlState::INVALID_SCHEMA_NAME, format!("schema \"{schema}\" does not exist")))
        }
        _ => Err(SqlError::unsupported("a reference to another database")),
    }
}

pub fn find_table<'a>(catalog: &'a Catalog, name: &str) -> Option<&'a Arc<Table>> {
    catalog.find(ObjectId::FIRST_SCHEMA, name)?.as_table()
}

pub fn require_table<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<Table>> {
    find_table(catalog, name)
        .ok_or_else(|| SqlError::new(SqlState::UNDEFINED_TABLE, format!("relation \"{name}\" does not exist")))
}

/// The positions of the columns that an INSERT or COPY lists; of all, if it lists none.
pub fn listed_columns(table: &Table, names: &[String]) -> Result<Vec<usize>> {
    if names.is_empty() {
        return Ok((0..table.visible_columns().len()).collect());
    }
    let mut positions = Vec::with_capacity(names.len());
    for name in names {
        let position = table.position(name).ok_or_else(|| {
            let message = format!("column \"{name}\" of relation \"{}\" does not exist", table.name);
            SqlError::new(SqlState::UNDEFINED_COLUMN, message)
        })?;
        if positions.contains(&position) {
            return Err(repeated_column(name));
        }
        positions.push(position);
    }
    Ok(positions)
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

pub fn syntax_error(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::SYNTAX_ERROR, message)
}
