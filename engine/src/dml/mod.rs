//! Statements that change or lock rows, and the constraints that they must keep.

mod change;
mod chunks;
mod deferred;
mod foreign_keys;
mod rules;

pub use change::TableChange;
pub use deferred::{Deferred, SetConstraints, check_deferred, set_constraints};
pub use kindred_planner::sql::writes::{Purpose, RowExpression};
pub use rules::TableRules;
