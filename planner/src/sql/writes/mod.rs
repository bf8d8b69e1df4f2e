//! Statements that change or lock rows.

mod row_expression;

pub use row_expression::{Purpose, RowExpression};

/// What a binder keeps for this module.
#[derive(Default)]
pub(super) struct Writes {
    pub late_values: Option<row_expression::LateValues>,
}
