//! SQL text to a logical plan, by PostgreSQL's rules for names and types.
//!
//! Invariants of a bound plan:
//! - Only constructs named here are bound. Anything else is refused with `0A000`.
//! - Both sides of every operator already have the type it needs, so no coercion pass follows.
//! - Every column has a name of its own across the whole statement, so no rewrite can capture one.
//! - Subqueries have become joins.

mod access;
mod advice;
mod aggregates;
mod arrays;
mod binder;
mod calls;
mod catalog_calls;
mod coercion;
mod common_tables;
mod composed;
mod decorrelate;
mod dialect;
mod documents;
mod enums;
mod expressions;
mod files;
mod frames;
mod from;
mod grouping;
mod grouping_sets;
mod hypothetical;
mod limits;
mod names;
mod operators;
mod parse;
mod plans;
mod query;
mod rare_calls;
mod records;
mod recursive;
mod respelling;
mod select;
mod series;
mod session_calls;
mod session_plans;
mod set_functions;
mod set_operations;
mod shared;
mod stored;
mod subqueries;
mod tokens;
mod type_names;
mod values;
mod windows;
pub mod writes;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::access::Rights;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Catalog, Column, Object, Reference, Result, Sequence, SqlError, SqlType, Table};

pub use crate::semantics::quoting::{KEYWORDS, quote_ident, quote_literal};
pub use access::{Demand, demands};
pub(crate) use catalog_calls::is_catalog_function;
pub use catalog_calls::{CatalogFunction, cast_context, plain_functions};
pub use enums::{can_assign, can_refer_to, type_name, type_named, type_spelt};
pub use files::{FileCall, FileRows};
pub use parse::{identifier, parse, parse_each, parse_error, syntax_error};
pub(crate) use session_calls::is_session_function;
pub use session_calls::{
    AdvisoryLock, SessionCall, SessionFunction, SessionScope, name_parts, unrecognized_setting,
};
pub use stored::{Recorder, Remembered, stored_query};
pub use type_names::{check_collation, sql_type};

/// The objects and system views that a statement can see.
pub trait Relations {
    fn catalog(&self) -> &Catalog;

    /// The names of the current database and schema.
    fn place(&self) -> (&str, Option<&str>);

    /// The table, view, sequence or type that a name means.
    fn find(&self, schema: Option<&str>, name: &str) -> Option<Object>;

    /// The provider's fields come from `SqlType::field`. A primary key among its `constraints`
    /// lets a query that groups by the key select the table's other columns.
    fn stored(&self, table: &Arc<Table>) -> Arc<dyn TableProvider>;

    /// The one row that says where a sequence stands.
    fn sequence(&self, sequence: &Arc<Sequence>) -> Arc<dyn TableProvider>;

    /// Fails as for a missing relation if there is none.
    fn system_view(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableProvider>>;

    /// The columns and rows of a member's files. Stored SQL has none, since a file's columns can change.
    fn files(&self, call: FileCall) -> Result<FileRows> {
        Err(SqlError::unsupported(format_args!("read_{} in a view or a policy", call.format)))
    }

    /// In stored SQL, what the name meant when it was written.
    fn reference(&self, _schema: Option<&str>, _name: &str) -> Option<&Reference> {
        None
    }

    /// Says which columns of the plan are those of one use of a table.
    fn note_scan(&self, _schema: Option<&str>, _name: &str, _columns: &mut dyn Iterator<Item = &Expr>) {}

    /// Says that the text names a value, by itself or by `*`.
    fn note_named(&self, _value: &Expr) {}

    /// Says that a value may be read only because the query groups by its table's primary key.
    fn note_determined(&self, _value: &Expr) {}

    /// The rows of a table or a system view.
    fn table(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableProvider>> {
        match self.find(schema, name) {
            Some(Object::Table(table)) => Ok(self.stored(&table)),
            Some(Object::Sequence(sequence)) => Ok(self.sequence(&sequence)),
            _ => self.system_view(schema, name),
        }
    }
}

/// Everything outside a statement's text that its meaning depends on.
pub struct Scope<'a> {
    pub relations: &'a dyn Relations,
    pub session: &'a dyn SessionScope,
    pub zone: Zone,
    /// When the transaction began, in microseconds since 1970.
    pub now: i64,
    pub partition_count: u16,
    pub user: &'a str,
    /// Those of the current role, or inside a view those of its owner.
    pub rights: &'a Rights,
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
