//! `rank(x) WITHIN GROUP (ORDER BY y)` and its kin: where a row would stand if it joined the group.
//!
//! Each is a count of the rows that sort before it, so members need to send only counts.

use datafusion::logical_expr::{Expr, Operator, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlType};

use super::aggregates::Input;
use super::binder::{Binder, Typed};
use super::calls::no_function;
use super::coercion::Context;
use super::plans;
use super::select::OrderKey;
use crate::semantics::arithmetic::Arithmetic;

pub(super) fn is_hypothetical(name: &str) -> bool {
    matches!(name, "rank" | "dense_rank" | "percent_rank" | "cume_dist")
}

impl Binder<'_> {
    pub fn hypothetical(
        &mut self,
        name: &str,
        row: Vec<Typed>,
        values: Vec<Typed>,
        order: &[ast::OrderByExpr],
        input: Input,
    ) -> Result<Typed> {
        if row.len() != values.len() {
            return Err(no_function(name, &[row, values].concat()));
        }
        if row.iter().chain(&values).any(|value| value.expr.is_volatile()) {
            return Err(SqlError::unsupported(format_args!("{name} of a volatile value")));
        }
        // Only `cume_dist` counts the rows that tie.
        let mut is_before = lit(name == "cume_dist");
        for ((given, value), key) in row.into_iter().zip(&values).zip(order).rev() {
            let OrderKey { ascending, nulls_first, .. } = OrderKey::new(value.clone(), &key.options);
            let (first, last) = if nulls_first { (value, &given) } else { (&given, value) };
            let by_null =
                plans::fold(first.expr.clone().is_null()).and(plans::fold(last.expr.clone().is_not_null()));
            let op = if ascending { Operator::Lt } else { Operator::Gt };
            let by_value = self.compare(value.clone(), op, given.clone())?.expr.is_true();
            let ties = self.compare(value.clone(), Operator::IsNotDistinctFrom, given)?.expr;
            is_before = by_value.or(by_null).or(ties.and(is_before));
        }
        let filter = Some(input.filter.clone().into_iter().fold(is_before, Expr::and));
        let mut earlier = Input { filter, ..Input::default() };
        if name == "dense_rank" {
            self.skip_repeats(&values, &mut earlier)?;
        }
        let before = self.aggregate("count", true, Vec::new(), &earlier)?.expr;
        let (share, whole) = match name {
            "percent_rank" => {
                let all = self.aggregate("count", true, Vec::new(), &input)?.expr;
                (before, all.clone() + plans::cast(all.eq(lit(0_i64)), SqlType::BigInt.arrow()))
            }
            "cume_dist" => {
                (before + lit(1_i64), self.aggregate("count", true, Vec::new(), &input)?.expr + lit(1_i64))
            }
            _ => return Ok(Typed::new(before + lit(1_i64), SqlType::BigInt)),
        };
        let share = self.cast(Typed::new(share, SqlType::BigInt), SqlType::Double, Context::Implicit)?;
        self.arithmetic(share, Arithmetic::Divide, Typed::new(whole, SqlType::BigInt))
    }
}
