//! PostgreSQL's operators, casts, functions and aggregates over Arrow columns.
//!
//! Invariants:
//! - A function is found by its name and argument types alone, so a plan means the same on every
//!   member. What depends on the session, such as the time zone, is a literal argument.
//! - Every NaN that a function makes is the positive one, which Arrow sorts above all numbers.

pub(crate) mod aggregates;
pub(crate) mod arithmetic;
mod arrays;
mod builtins;
mod bytes;
pub(crate) mod casts;
pub(crate) mod clock;
pub(crate) mod comparison;
mod date_format;
pub(crate) mod datetime;
mod decimal;
pub(crate) mod enums;
mod errors;
mod extract;
pub(crate) mod fence;
pub(crate) mod function;
pub(crate) mod guards;
mod json;
mod json_edits;
mod kinds;
mod math;
mod moments;
mod number_format;
mod ordered_sets;
pub(crate) mod overloads;
mod patterns;
mod powers;
mod pushdown;
pub(crate) mod quoting;
pub(crate) mod recast;
mod reducers;
pub(crate) mod regexps;
pub(crate) mod row_counts;
pub(crate) mod series;
mod sliding;
mod text;
mod trigonometry;

use std::sync::Arc;

use datafusion::execution::{SessionStateBuilder, config::SessionConfig};
use datafusion::functions_window::all_default_window_functions;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_limit::PushDownLimit;

pub(crate) use errors::carried;
pub use errors::{to_engine_error, to_sql_error};

/// A session that can optimize and run bound plans.
///
/// DataFusion's analyzer and expression simplifier are left out: the binder has already settled
/// types and folded constants, and they would do both by other rules than PostgreSQL's.
pub fn session(mut config: SessionConfig) -> SessionStateBuilder {
    let options = config.options_mut();
    options.optimizer.max_passes = 1;
    // Logical and physical plans may disagree on whether a column can be NULL, which is harmless.
    options.execution.skip_physical_aggregate_schema_check = true;
    SessionStateBuilder::new()
        .with_config(config)
        .with_scalar_functions(function::all())
        .with_aggregate_functions(aggregates::all())
        .with_window_functions(all_default_window_functions())
        .with_analyzer_rules(Vec::new())
        .with_optimizer_rules(vec![
            Arc::new(crate::rewrites::FactorDisjunctions),
            Arc::new(EliminateCrossJoin::new()),
            Arc::new(pushdown::NarrowOuterJoins),
            Arc::new(pushdown::PushDownSafeFilters),
            Arc::new(ExtractEquijoinPredicate::new()),
            Arc::new(crate::rewrites::GroupDistinctValues),
            Arc::new(PushDownLimit::new()),
            Arc::new(OptimizeProjections::new()),
            Arc::new(guards::GuardConditions),
            Arc::new(fence::LiftFences),
        ])
}
