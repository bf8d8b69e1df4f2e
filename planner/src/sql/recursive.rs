//! Binds a `WITH` query that reads itself: `seed UNION [ALL] step`.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier};
use kindred_catalog::{Result, SqlError, SqlState};

use super::binder::{Binder, Clause, Rows, Typed};
use super::coercion::sort_key;
use super::common_tables::{count_uses, read_as};
use super::from::rename;
use super::names::Named;
use super::parse::syntax_error;
use super::{identifier, plans};
use crate::recursion::{LastRound, Recursion};

fn invalid(message: String) -> SqlError {
    SqlError::new(SqlState::INVALID_RECURSION, message)
}

fn misplaced(name: &str, place: &str) -> SqlError {
    invalid(format!("recursive reference to query \"{name}\" must not appear {place}"))
}

/// Whether the plan reads the last round of this recursion, or of any that encloses it.
pub(super) fn reads_round(plan: &LogicalPlan, wanted: &dyn Fn(&LastRound) -> bool) -> bool {
    match plans::provider::<Recursion>(plan) {
        Some(inner) => {
            let is_outer = |table: &LastRound| table.name != inner.last_round.name && wanted(table);
            reads_round(&inner.seed, wanted) || reads_round(&inner.step, &is_outer)
        }
        None => {
            plans::provider(plan).is_some_and(wanted)
                || plan.inputs().into_iter().any(|input| reads_round(input, wanted))
        }
    }
}

/// Refuses the uses of a last round, in the `FROM` of one query level, that have no meaning.
pub(super) fn check_use(from: &LogicalPlan, has_aggregates: bool, is_padded: bool) -> Result<()> {
    if let LogicalPlan::Join(join) = from {
        let pads = |kind| is_padded || [kind, JoinType::Full].contains(&join.join_type);
        check_use(&join.left, has_aggregates, pads(JoinType::Right))?;
        return check_use(&join.right, has_aggregates, pads(JoinType::Left));
    }
    match plans::provider::<LastRound>(from) {
        Some(table) if is_padded => {
            Err(misplaced(table.name.rsplit_once('#').unwrap_or_default().0, "within an outer join"))
        }
        Some(_) if has_aggregates => {
            Err(invalid("aggregate functions are not allowed in a recursive query's recursive term".into()))
        }
        _ => Ok(()),
    }
}

impl<'a> Binder<'a> {
    pub fn recursive_rows(&mut self, definition: &'a ast::Cte) -> Result<Rows> {
        let (name, mut query) = (identifier(&definition.alias.name), &*definition.query);
        while let SetExpr::Query(inner) = &*query.body
            && (&query.with, &query.order_by, &query.limit_clause, &query.fetch)
                == (&None, &None, &None, &None)
        {
            query = inner;
        }
        let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } = &*query.body
        else {
            let form = "non-recursive-term UNION [ALL] recursive-term";
            return Err(invalid(format!("recursive query \"{name}\" does not have the form {form}")));
        };
        if query.order_by.is_some()
            || query.limit_clause.is_some()
            || query.fetch.is_some()
            || !query.locks.is_empty()
        {
            return Err(SqlError::unsupported("ORDER BY, LIMIT or FOR UPDATE in a recursive query"));
        }
        if count_uses(&**left, &name) > 0 {
            return Err(misplaced(&name, "within its non-recursive term"));
        }
        if count_uses(&**right, &name) > 1 {
            return Err(misplaced(&name, "more than once"));
        }
        self.with_common_tables(query, |binder| {
            binder.recursion(definition, left, right, *set_quantifier != SetQuantifier::All)
        })
    }

    fn recursion(
        &mut self,
        definition: &'a ast::Cte,
        seed: &'a SetExpr,
        step: &'a SetExpr,
        is_distinct: bool,
    ) -> Result<Rows> {
        let (name, seed) = (identifier(&definition.alias.name), self.body(seed)?);
        let mut seed = self.settle_rows(seed)?;
        rename(&mut seed.columns, &definition.alias)?;
        let base = |Named { name, value }: &Named| Named {
            name: name.clone(),
            value: Typed::new(value.expr.clone(), value.sql_type.base()),
        };
        let columns: Vec<_> = seed.columns.iter().map(base).collect();
        let (seed, keys) = self.round(seed, &columns, is_distinct)?;
        let last_round = self.last_round(&name, &seed);

        let step = self.with_last_round(&name, &last_round, &columns, |binder| binder.body(step))?;
        if step.columns.len() != columns.len() {
            return Err(syntax_error("each UNION query must have the same number of columns"));
        }
        for (number, (first, later)) in (1..).zip(columns.iter().zip(&step.columns)) {
            let overall =
                self.unify("UNION", vec![first.value.clone(), later.value.clone()])?.1.sql_type.base();
            if overall != first.value.sql_type {
                let message = format!(
                    "recursive query \"{name}\" column {number} has type {} in non-recursive term but type {overall} overall",
                    first.value.sql_type
                );
                return Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message)
                    .hint("Cast the output of the non-recursive term to the correct type."));
            }
        }
        let (step, _) = self.round(step, &columns, is_distinct)?;
        if !reads_round(&step, &|table| table.name == last_round.name) {
            return Err(SqlError::unsupported(format_args!("a recursive term that never reads \"{name}\"")));
        }
        let recursion = Recursion { seed, step, last_round, distinct_by: is_distinct.then_some(keys) };
        Ok(read_as(plans::scan(self.fresh_qualifier(&name), Arc::new(recursion))?, columns))
    }

    /// A table with the columns of `seed`.
    pub fn last_round(&mut self, hint: &str, seed: &LogicalPlan) -> Arc<LastRound> {
        let fields = seed.schema().fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Arc::new(LastRound { name: self.fresh(hint).name, schema })
    }

    /// The values in the types of `columns`, and then any keys. Also returns where each value's key is.
    fn round(
        &mut self,
        rows: Rows,
        columns: &[Named],
        is_distinct: bool,
    ) -> Result<(LogicalPlan, Vec<usize>)> {
        let (mut values, mut keys) = (Vec::new(), Vec::new());
        for (given, wanted) in rows.columns.into_iter().zip(columns) {
            let value = self.convert(given.value, wanted.value.sql_type)?;
            values.push(plans::named(value, &self.fresh(&wanted.name)));
        }
        let plan = plans::project(rows.plan, values)?;
        let mut outputs: Vec<Expr> = plans::columns_of(&plan);
        for (position, column) in columns.iter().enumerate().filter(|_| is_distinct) {
            let key = sort_key(outputs[position].clone(), column.value.sql_type);
            keys.push(if key == outputs[position] { position } else { outputs.len() });
            outputs.extend((key != outputs[position]).then(|| plans::named(key, &self.fresh("key"))));
        }
        Ok((plans::project(plan, outputs)?, keys))
    }

    /// `depth` query levels enclose the recursion.
    pub fn read_last_round(
        &mut self,
        name: &str,
        table: Arc<LastRound>,
        depth: usize,
    ) -> Result<LogicalPlan> {
        if self.levels[depth..].iter().any(|level| level.clause != Clause::Other("FROM")) {
            return Err(misplaced(name, "within a subquery"));
        }
        plans::scan(self.fresh_qualifier(name), table)
    }
}
