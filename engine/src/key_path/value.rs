//! One value, computed from one row and the statement's parameters.

use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion::sql::sqlparser::ast::{self, Expr};
use kindred_catalog::{Result, SqlType, Table};
use kindred_planner::sql::identifier;
use kindred_storage::Chunk;

use crate::context::Context;
use crate::dml::{Purpose, RowExpression};

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub parameters: &'a [ArrayRef],
    pub now: i64,
}

/// The first two need no conversion.
pub enum Value {
    Column(usize),
    Parameter(usize),
    Computed(RowExpression),
}

impl Value {
    pub fn of(&self, row: &Chunk, Inputs { parameters, now }: Inputs) -> Result<ArrayRef> {
        match self {
            Self::Column(column) => Ok(row.columns[*column].clone()),
            Self::Parameter(position) => Ok(parameters[*position].clone()),
            Self::Computed(expression) => expression.evaluate(row, parameters, now),
        }
    }
}

/// What a statement's expressions can name.
pub struct Names<'a> {
    pub context: &'a Context<'a>,
    pub table: Arc<Table>,
    pub alias: String,
    pub parameter_types: &'a [SqlType],
}

impl Names<'_> {
    /// The position of the column that `expr` is.
    pub fn column(&self, expr: &Expr) -> Option<usize> {
        match expr {
            // Unquoted, these are functions or keywords even where a column has their name.
            Expr::Identifier(name) if name.quote_style.is_none() && is_keyword(&identifier(name)) => None,
            Expr::Identifier(name) => self.table.position(&identifier(name)),
            Expr::CompoundIdentifier(parts) => match parts.as_slice() {
                [table, name] if identifier(table) == self.alias => self.table.position(&identifier(name)),
                _ => None,
            },
            Expr::Nested(inner) => self.column(inner),
            _ => None,
        }
    }

    /// The position and type of the parameter that `expr` is.
    pub fn parameter(&self, expr: &Expr) -> Option<(usize, SqlType)> {
        let Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(name), .. }) = expr else {
            return None;
        };
        let position = name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)?;
        Some((position, *self.parameter_types.get(position)?))
    }

    /// `None` if the value needs a plan, as an aggregate or a subquery does, or needs the session.
    pub fn value(&self, expr: &Expr, purpose: Purpose) -> Option<Value> {
        if let Purpose::Assignment(to) = purpose {
            if let Some(column) =
                self.column(expr).filter(|&at| self.table.columns[at].sql_type == to.sql_type)
            {
                return Some(Value::Column(column));
            }
            if let Some((position, _)) = self.parameter(expr).filter(|&(_, of)| of == to.sql_type) {
                return Some(Value::Parameter(position));
            }
        }
        let source = (self.table.as_ref(), self.alias.as_str());
        let compiled = self.context.in_scope(self.context, |scope| {
            RowExpression::new(scope, source, expr, self.parameter_types, purpose)
        });
        compiled.ok().filter(RowExpression::is_reusable).map(Value::Computed)
    }
}

fn is_keyword(name: &str) -> bool {
    name == "default" || name.starts_with("current_")
}
