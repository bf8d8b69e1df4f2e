//! SQL text to a logical plan, by PostgreSQL's rules for names and types.
//!
//! Invariants of a bound plan:
//! - Only constructs named here are bound. Anything else is refused with `0A000`.
//! - Both sides of every operator already have the type it needs, so no coercion pass follows.
//! - Every column has a name of its own across the whole statement, so no rewrite can capture one.
//! - Subqueries have become joins.

mod aggregates;
mod binder;
mod calls;
mod coercion;
mod decorrelate;
mod dialect;
mod expressions;
mod frames;
mod from;
mod grouping;
mod grouping_sets;
mod names;
mod operators;
mod parse;
mod plans;
mod query;
mod select;
mod series;
mod set_operations;
mod shared;
mod subqueries;
mod tokens;
mod type_names;
mod values;
mod windows;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Column, Result, SqlType};

pub use parse::{identifier, parse, parse_each, parse_error};
pub use type_names::sql_type;

/// The tables and system views that a statement can see.
pub trait Relations {
    /// The provider's fields come from `SqlType::field`. A primary key among its `constraints`
    /// lets a query that groups by the key select the table's other columns.
    fn table(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableProvider>>;
}

/// Everything outside a statement's text that its meaning depends on.
pub struct Scope<'a> {
    pub relations: &'a dyn Relations,
    pub zone: Zone,
    /// When the transaction began, in microseconds since 1970.
    pub now: i64,
    pub partition_count: u16,
    pub user: &'a str,
    /// The value that `SHOW` gives for a setting, by its name in lower case.
    pub setting: &'a dyn Fn(&str) -> Option<String>,
}

/// A statement's `$n` parameters.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    /// The types that the client declared. Binding fills in the others.
    pub types: Vec<Option<SqlType>>,
    /// One value of each type. Without them, the plan serves only to describe the statement.
    pub values: Option<Vec<ScalarValue>>,
}

pub struct BoundQuery {
    /// Its columns have the Arrow types of `columns`, under other names.
    pub plan: LogicalPlan,
    pub columns: Vec<(String, SqlType)>,
    /// The whole result, if the query is a `VALUES` list of constants.
    pub rows: Option<RecordBatch>,
}

/// Binds a query. With a `target`, its outputs are cast for assignment to the leading columns.
pub fn bind_query(
    query: &ast::Query,
    scope: &Scope,
    parameters: &mut Parameters,
    target: Option<&[Column]>,
) -> Result<BoundQuery> {
    binder::Binder::new(scope, parameters).statement(query, target)
}
