//! `read_csv`, `read_json` and `read_parquet` in `FROM`.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Origin, Rows, Typed};
use super::coercion::Context;
use super::names::Named;
use super::parse::{qualified_name, syntax_error};
use super::{identifier, plans};

/// A call of one of them, with its arguments as text.
#[derive(Clone, Debug, PartialEq)]
pub struct FileCall {
    /// `csv`, `json` or `parquet`.
    pub format: String,
    /// A path, which may hold wildcards.
    pub pattern: String,
    pub options: Vec<(String, String)>,
}

pub type FileRows = (Vec<(String, SqlType)>, Arc<dyn TableProvider>);

/// The format that a function of this name reads, if it reads files.
pub(super) fn format_of(name: &ast::ObjectName) -> Option<String> {
    let (schema, name) = qualified_name(name).ok()?;
    let format = name.strip_prefix("read_").filter(|format| ["csv", "json", "parquet"].contains(format))?;
    schema.is_none_or(|schema| schema == "kindred").then(|| format.to_owned())
}

impl<'a> Binder<'a> {
    pub fn file_rows(&mut self, format: String, arguments: &'a [FunctionArg]) -> Result<Rows> {
        let usage =
            || syntax_error(format!("read_{format} takes a path, and then options written as name => value"));
        let [FunctionArg::Unnamed(FunctionArgExpr::Expr(path)), rest @ ..] = arguments else {
            return Err(usage());
        };
        let (pattern, mut options) = (self.known_text(path)?, Vec::new());
        for argument in rest {
            match argument {
                FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. }
                | FunctionArg::ExprNamed {
                    name: ast::Expr::Identifier(name),
                    arg: FunctionArgExpr::Expr(value),
                    ..
                } => {
                    options.push((identifier(name), self.known_text(value)?));
                }
                _ => return Err(usage()),
            }
        }
        let qualifier = self.fresh_qualifier(&format!("read_{format}"));
        let (columns, provider) = self.scope.relations.files(FileCall { format, pattern, options })?;
        let plan = plans::scan(qualifier, provider)?;
        let named = |((name, sql_type), expr)| Named {
            name,
            value: Typed { expr, sql_type, origin: Origin::Declared },
        };
        let columns = columns.into_iter().zip(plans::columns_of(&plan)).map(named).collect();
        Ok(Rows { plan, columns })
    }

    /// The columns depend on it, so it must be known when the statement is described.
    fn known_text(&mut self, expr: &'a ast::Expr) -> Result<String> {
        let value = self.expression(expr)?;
        let text = self.cast(value, SqlType::Text, Context::Explicit)?.expr;
        match self.constant(&text, "a file's path or option")? {
            ScalarValue::Utf8(Some(text)) => Ok(text),
            _ => Err(SqlError::new(
                SqlState::NULL_VALUE_NOT_ALLOWED,
                "a file's path or option cannot be null or a parameter",
            )),
        }
    }
}
