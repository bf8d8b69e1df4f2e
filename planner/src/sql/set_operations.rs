//! `UNION`, `INTERSECT` and `EXCEPT`.
//!
//! The last two group the rows of both sides together and look at which sides each group came from.
//! With `ALL`, each side first numbers the copies of a row, so that the nth copy meets only the nth.

use datafusion::common::Column;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast::{SetExpr, SetOperator, SetQuantifier};
use kindred_catalog::{Result, SqlType};

use super::aggregates::plain_aggregate;
use super::binder::{Binder, Rows, Typed};
use super::coercion::sort_key;
use super::names::Named;
use super::parse::{syntax_error, syntax_error_near};
use super::plans;

impl<'a> Binder<'a> {
    pub fn set_operation(&mut self, body: &'a SetExpr) -> Result<Rows> {
        let SetExpr::SetOperation { left, op, set_quantifier, right } = body else { return self.body(body) };
        let keeps_copies = match set_quantifier {
            SetQuantifier::All => true,
            SetQuantifier::Distinct | SetQuantifier::None => false,
            _ => return Err(syntax_error_near("BY")),
        };
        // A run of like unions is one union of many inputs.
        let (mut first, mut sides) = (&**left, vec![&**right]);
        while let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier: inner, right } = first
            && (*op, set_quantifier) == (SetOperator::Union, inner)
        {
            sides.push(right);
            first = left;
        }
        sides.push(first);
        let sides = sides.into_iter().rev().map(|side| self.body(side)).collect::<Result<Vec<_>>>()?;
        let (inputs, columns) = self.align(&op.to_string(), sides)?;
        let values = || columns.iter().map(|column| column.value.clone());
        let plan = match op {
            SetOperator::Union if keeps_copies => plans::union(inputs)?,
            SetOperator::Union => {
                let keys = self.keys(values());
                self.group(plans::union(inputs)?, keys, Vec::new())?
            }
            SetOperator::Minus => return Err(syntax_error_near("MINUS")),
            _ => {
                self.compare_sides(inputs, values().collect(), keeps_copies, *op == SetOperator::Intersect)?
            }
        };
        Ok(Rows { plan, columns })
    }

    /// Gives every side the same columns, by name and type.
    pub fn align(&mut self, construct: &str, sides: Vec<Rows>) -> Result<(Vec<LogicalPlan>, Vec<Named>)> {
        let width = sides[0].columns.len();
        if sides.iter().any(|side| side.columns.len() != width) {
            return Err(syntax_error(format!("each {construct} query must have the same number of columns")));
        }
        let (mut columns, mut outputs) = (Vec::new(), vec![Vec::new(); sides.len()]);
        for position in 0..width {
            let name = sides[0].columns[position].name.clone();
            let column = self.fresh(&name);
            let (exprs, unified) = self
                .unify(construct, sides.iter().map(|side| side.columns[position].value.clone()).collect())?;
            outputs.iter_mut().zip(exprs).for_each(|(output, expr)| output.push(plans::named(expr, &column)));
            columns.push(Named { name, value: Typed { expr: Expr::Column(column), ..unified } });
        }
        let inputs = sides.into_iter().zip(outputs).map(|(side, exprs)| plans::project(side.plan, exprs));
        Ok((inputs.collect::<Result<_>>()?, columns))
    }

    fn compare_sides(
        &mut self,
        inputs: Vec<LogicalPlan>,
        mut values: Vec<Typed>,
        keeps_copies: bool,
        in_both: bool,
    ) -> Result<LogicalPlan> {
        let [copy, side, first_side, last_side]: [Column; 4] =
            ["copy", "side", "first_side", "last_side"].map(|hint| self.fresh(hint));
        let mut tagged = Vec::new();
        for (number, mut plan) in (0_i32..).zip(inputs) {
            if keeps_copies {
                let row = values.iter().map(|value| sort_key(value.expr.clone(), value.sql_type)).collect();
                plan = self.number_rows(plan, row, Vec::new(), &copy)?;
            }
            let mut exprs = plans::columns_of(&plan);
            exprs.push(plans::named(lit(number), &side));
            tagged.push(plans::project(plan, exprs)?);
        }
        values.extend(keeps_copies.then(|| Typed::new(copy.into(), SqlType::BigInt)));
        let extreme = |name, column| plans::named(plain_aggregate(name, side.clone().into(), None), column);
        let keys = self.keys(values);
        let grouped = self.group(
            plans::union(tagged)?,
            keys,
            vec![extreme("min", &first_side), extreme("max", &last_side)],
        )?;
        plans::filter(
            grouped,
            vec![Expr::from(first_side).eq(lit(0)), Expr::from(last_side).eq(lit(i32::from(in_both)))],
        )
    }
}
