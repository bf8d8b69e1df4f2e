//! Joins whose right side reads the left's columns, as correlated subqueries and `LATERAL` do.
//!
//! The right side is rewritten to answer for all the outer values at once: it starts from their
//! distinct combinations (the domain), carries them as columns, and groups, numbers and limits its
//! rows by them. An ordinary join on those columns then finds each outer row's answer.
//!
//! ```text
//! Limit 2 (Sort a (Filter s.k = outer c.k (s)))
//! Filter n <= 2 (row_number n by d order a (Project s.k AS d (s)))
//! ```
//!
//! As there, a filter that equates the outer values with inner ones makes the domain unnecessary.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, FetchType, Filter, Join, JoinType, Limit, LogicalPlan, Operator, SkipType,
    binary_expr, lit,
};
use kindred_catalog::keys::has_one_spelling;
use kindred_catalog::{Result, SqlError};

use super::binder::Binder;
use super::plans;
use super::recursive::reads_round;
use crate::recursion::{LastRound, Recursion};
use crate::semantics::function::call;

/// The columns of `outer` that `plan` reads.
pub(super) fn outer_columns(plan: &LogicalPlan, outer: &DFSchema) -> Vec<Column> {
    let mut columns: Vec<_> =
        plans::parts(plan).into_iter().flat_map(|input| outer_columns(input, outer)).collect();
    let _ = plan.apply_expressions(|expr| {
        plans::contains(expr, |node| {
            if let Expr::OuterReferenceColumn(_, column) = node
                && outer.has_column(column)
            {
                columns.push(column.clone());
            }
            false
        });
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    });
    columns.sort();
    columns.dedup();
    columns
}

/// Whether equal values of the column can differ, as `1.0` and `1.00` or a day and 24 hours do.
pub(super) fn has_spellings(schema: &DFSchema, column: &Column) -> bool {
    let field = schema.qualified_field_from_column(column);
    field.is_ok_and(|(_, field)| !field.data_type().is_floating() && !has_one_spelling(field.data_type()))
}

/// The plan without the joins of earlier subqueries, which leave the values of `columns` as they are.
/// Copying those too would double the plan with each subquery.
fn source_of<'p>(plan: &'p LogicalPlan, columns: &[Column]) -> &'p LogicalPlan {
    let passes = |exprs: &[Expr], column| exprs.iter().any(|expr| expr.try_as_col() == Some(column));
    match plan {
        LogicalPlan::Projection(outputs) if columns.iter().all(|column| passes(&outputs.expr, column)) => {
            source_of(&outputs.input, columns)
        }
        LogicalPlan::Join(Join { left, join_type: JoinType::Left | JoinType::LeftMark, .. })
            if columns.iter().all(|column| left.schema().has_column(column)) =>
        {
            source_of(left, columns)
        }
        _ => plan,
    }
}

impl Binder<'_> {
    pub fn dependent_join(
        &mut self,
        left: LogicalPlan,
        right: LogicalPlan,
        kind: JoinType,
        conditions: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let read = outer_columns(&right, left.schema());
        if read.is_empty() {
            return plans::join(left, right, kind, conditions);
        }
        if matches!(kind, JoinType::Right | JoinType::Full) {
            let message = "the combining JOIN type must be INNER or LEFT for a LATERAL reference";
            return Err(SqlError::new(kindred_catalog::SqlState::INVALID_COLUMN_REFERENCE, message));
        }
        if kind == JoinType::Inner
            && let Some(applied) = super::set_functions::applied_to(&left, &right)?
        {
            return plans::filter(applied, conditions);
        }
        if kind == JoinType::Left
            && conditions.iter().all(|condition| *condition == lit(true))
            && let Some(padded) = super::set_functions::never_empty(&right)?
            && let Some(applied) = super::set_functions::applied_to(&left, &padded)?
        {
            return Ok(applied);
        }
        self.rewritten(left, read, |rewrite| {
            let (right, carried) = rewrite.carry(&right)?;
            let conditions = [&conditions[..], &rewrite.matching(&rewrite.read, &carried)].concat();
            plans::join(rewrite.outer.clone(), right, kind, conditions)
        })
    }

    /// The domain is a second reading of `left`, so it must find the same rows as the first.
    fn rewritten(
        &mut self,
        left: LogicalPlan,
        read: Vec<Column>,
        join: impl Fn(&mut Rewrite) -> Result<LogicalPlan>,
    ) -> Result<LogicalPlan> {
        let mut rewrite =
            Rewrite { binder: self, outer: &left, read, uses_domain: false, rounds: Vec::new() };
        let joined = join(&mut rewrite)?;
        if !rewrite.uses_domain || plans::is_repeatable(source_of(&left, &rewrite.read)) {
            return Ok(joined);
        }
        let steady = rewrite.binder.repeatable(left.clone())?;
        join(&mut Rewrite { outer: &steady, uses_domain: false, ..rewrite })
    }

    /// The distinct combinations of some columns of `plan`, under new names.
    pub fn distinct_values(&mut self, plan: &LogicalPlan, read: &[Column]) -> Result<Carried> {
        let carried: Vec<_> = read.iter().map(|column| self.fresh(&column.name)).collect();
        // A bare affinity column would be grouped by its runs, where 1.0 and 1.00 lie together.
        let exact = |column: &Column| match has_spellings(plan.schema(), column) {
            true => call("coalesce", vec![column.clone().into()]),
            false => column.clone().into(),
        };
        let keys: Vec<_> =
            read.iter().zip(&carried).map(|(outer, carrier)| plans::named(exact(outer), carrier)).collect();
        if keys.is_empty() {
            return Ok((plans::one_row(), carried));
        }
        Ok((plans::aggregate(self.copy_plan(source_of(plan, read))?, keys, Vec::new())?, carried))
    }

    /// Adds to each row of `left` the one row that `aggregates` gives for it.
    pub fn join_aggregates(&mut self, left: LogicalPlan, aggregates: LogicalPlan) -> Result<LogicalPlan> {
        let (grouping, finished) = match &aggregates {
            LogicalPlan::Projection(outputs) => {
                (&*outputs.input, &outputs.expr[outputs.input.schema().fields().len()..])
            }
            _ => (&aggregates, &[][..]),
        };
        let LogicalPlan::Aggregate(aggregate) = grouping else {
            return Err(SqlError::internal("expected aggregates"));
        };
        let read = outer_columns(&aggregates, left.schema());
        self.rewritten(left, read.clone(), |rewrite| {
            rewrite.totals(rewrite.outer.clone(), &read, aggregate, finished)
        })
    }
}

struct Rewrite<'r, 'a> {
    binder: &'r mut Binder<'a>,
    outer: &'r LogicalPlan,
    /// The outer columns. Each list of carrying columns is in the same order.
    read: Vec<Column>,
    uses_domain: bool,
    /// For each recursion being rewritten, the name of its last round, and that table with the outer values.
    rounds: Vec<(String, Arc<LastRound>)>,
}

type Carried = (LogicalPlan, Vec<Column>);

fn as_exprs(columns: &[Column]) -> impl Iterator<Item = Expr> {
    columns.iter().cloned().map(Expr::Column)
}

impl Rewrite<'_, '_> {
    fn is_correlated(&self, plan: &LogicalPlan) -> bool {
        !outer_columns(plan, self.outer.schema()).is_empty()
            || self.rounds.iter().any(|(name, _)| reads_round(plan, &|table| table.name == *name))
    }

    fn fresh_columns(&mut self) -> Vec<Column> {
        self.read.iter().map(|column| self.binder.fresh(&column.name)).collect()
    }

    /// Only the domain can hold NULLs, and there they must match.
    fn matching(&self, left: &[Column], right: &[Column]) -> Vec<Expr> {
        let op = if self.uses_domain { Operator::IsNotDistinctFrom } else { Operator::Eq };
        as_exprs(left).zip(as_exprs(right)).map(|(left, right)| binary_expr(left, op, right)).collect()
    }

    /// Makes expressions read the carrying columns in place of the outer ones.
    fn localize<'e>(
        &self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        carried: &[Column],
    ) -> Result<Vec<Expr>> {
        let carrier = |node: &Expr| match node {
            Expr::OuterReferenceColumn(_, column) => {
                Some(carried[self.read.binary_search(column).ok()?].clone().into())
            }
            _ => None,
        };
        exprs.into_iter().map(|expr| plans::replace(expr.clone(), carrier)).collect()
    }

    fn domain(&mut self) -> Result<Carried> {
        self.uses_domain = true;
        self.binder.distinct_values(self.outer, &self.read)
    }

    /// The rows that `plan` gives for every outer value, each with that value.
    fn carry(&mut self, plan: &LogicalPlan) -> Result<Carried> {
        if !self.is_correlated(plan) {
            let (domain, carried) = self.domain()?;
            return Ok((self.binder.cross_join(plan.clone(), domain)?, carried));
        }
        match plan {
            LogicalPlan::Filter(filter) => {
                let (input, carried) = match self.equated(filter) {
                    Some(inner) => self.with_columns(&filter.input, inner)?,
                    None => self.carry(&filter.input)?,
                };
                Ok((plans::filter(input, self.localize([&filter.predicate], &carried)?)?, carried))
            }
            LogicalPlan::Projection(projection) => {
                let (input, carried) = self.carry(&projection.input)?;
                let exprs = self.localize(&projection.expr, &carried)?.into_iter().chain(as_exprs(&carried));
                Ok((plans::project(input, exprs.collect())?, carried))
            }
            LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() => {
                let (domain, carried) = self.domain()?;
                Ok((self.totals(domain, &carried, aggregate, &[])?, carried))
            }
            LogicalPlan::Aggregate(aggregate) => self.grouped(aggregate),
            LogicalPlan::Window(window) => {
                let (input, carried) = self.carry(&window.input)?;
                let mut calls = self.localize(&window.window_expr, &carried)?;
                for call in &mut calls {
                    if let Expr::Alias(alias) = call
                        && let Expr::WindowFunction(function) = &mut *alias.expr
                    {
                        function.params.partition_by.splice(0..0, as_exprs(&carried));
                    }
                }
                Ok((plans::window(input, calls)?, carried))
            }
            LogicalPlan::Unnest(unnest) => {
                let (input, carried) = self.carry(&unnest.input)?;
                Ok((plans::unnest(input, unnest.exec_columns.clone(), unnest.options.clone())?, carried))
            }
            LogicalPlan::Sort(sort) => self.carry(&sort.input),
            LogicalPlan::Limit(limit) => self.limited(limit),
            LogicalPlan::Join(join) => self.joined(join),
            LogicalPlan::Union(union) => {
                let (shared, mut inputs) = (self.fresh_columns(), Vec::new());
                for input in &union.inputs {
                    let (rewritten, carried) = self.carry(input)?;
                    let renamed =
                        as_exprs(&carried).zip(&shared).map(|(carrier, name)| plans::named(carrier, name));
                    inputs.push(plans::project(
                        rewritten,
                        plans::columns_of(input).into_iter().chain(renamed).collect(),
                    )?);
                }
                Ok((plans::union(inputs)?, shared))
            }
            _ if let Some(recursion) = plans::provider::<Recursion>(plan) => self.recursed(plan, recursion),
            _ if let Some(table) = plans::provider::<LastRound>(plan)
                && let Some((_, wider)) = self.rounds.iter().find(|(name, _)| *name == table.name) =>
            {
                self.scan_instead(plan, wider.clone())
            }
            _ => Err(SqlError::unsupported("reading an outer query's columns here")),
        }
    }

    /// One recursion serves all the outer values, whose rows carry them from round to round.
    fn recursed(&mut self, scan: &LogicalPlan, recursion: &Recursion) -> Result<Carried> {
        let seed = self.carry_last(&recursion.seed)?;
        let last_round = self.binder.last_round("round", &seed);
        self.rounds.push((recursion.last_round.name.clone(), last_round.clone()));
        let step = self.carry_last(&recursion.step)?;
        self.rounds.pop();
        let carried = recursion.seed.schema().fields().len()..seed.schema().fields().len();
        let distinct_by =
            recursion.distinct_by.as_ref().map(|keys| keys.iter().copied().chain(carried).collect());
        self.scan_instead(scan, Arc::new(Recursion { seed, step, last_round, distinct_by }))
    }

    /// The plan's own columns, and then the carrying ones.
    fn carry_last(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let (rewritten, carried) = self.carry(plan)?;
        plans::project(rewritten, plans::columns_of(plan).into_iter().chain(as_exprs(&carried)).collect())
    }

    /// Reads `wider`, whose last columns carry the outer values, under the names of `scan`.
    fn scan_instead(&mut self, scan: &LogicalPlan, wider: Arc<dyn TableProvider>) -> Result<Carried> {
        let (wider, carried) =
            (plans::scan(self.binder.fresh_qualifier("round"), wider)?, self.fresh_columns());
        let names = [scan.schema().columns(), carried.clone()].concat();
        let exprs =
            plans::columns_of(&wider).into_iter().zip(&names).map(|(expr, name)| plans::named(expr, name));
        Ok((plans::project(wider, exprs.collect())?, carried))
    }

    /// The inner value that the filter equates with each outer column, if it has one for all.
    fn equated(&self, filter: &Filter) -> Option<Vec<Expr>> {
        let conditions = split_conjunction(&filter.predicate);
        let partner = |wanted: &Column| {
            conditions.iter().find_map(|condition| {
                let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
                [(left, right), (right, left)].into_iter().find_map(|(outer, inner)| {
                    let is_wanted = matches!(&**outer, Expr::OuterReferenceColumn(field, column) if column == wanted && !field.data_type().is_floating());
                    (is_wanted && !inner.contains_outer() && !inner.is_volatile()).then(|| Expr::clone(inner))
                })
            })
        };
        if self.is_correlated(&filter.input) { None } else { self.read.iter().map(partner).collect() }
    }

    fn with_columns(&mut self, plan: &LogicalPlan, values: Vec<Expr>) -> Result<Carried> {
        let carried = self.fresh_columns();
        let added = values.into_iter().zip(&carried).map(|(value, carrier)| plans::named(value, carrier));
        Ok((
            plans::project(plan.clone(), plans::columns_of(plan).into_iter().chain(added).collect())?,
            carried,
        ))
    }

    fn grouped(&mut self, aggregate: &Aggregate) -> Result<Carried> {
        let (input, carried) = self.carry(&aggregate.input)?;
        let keys =
            self.localize(&aggregate.group_expr, &carried)?.into_iter().chain(as_exprs(&carried)).collect();
        Ok((plans::aggregate(input, keys, self.localize(&aggregate.aggr_expr, &carried)?)?, carried))
    }

    /// Joins aggregates without `GROUP BY` to `left`. They give a row even for no input, with counts of 0.
    fn totals(
        &mut self,
        left: LogicalPlan,
        left_columns: &[Column],
        aggregate: &Aggregate,
        finished: &[Expr],
    ) -> Result<LogicalPlan> {
        let (groups, carried) = self.grouped(aggregate)?;
        let (own, mut exprs) = (plans::columns_of(&groups), plans::columns_of(&left));
        let groups = plans::project(groups, [&own, finished].concat())?;
        exprs.extend(plans::columns_of(&groups).split_off(own.len()));
        for (function, column) in aggregate.aggr_expr.iter().zip(aggregate.schema.columns()) {
            let is_count = plans::contains(
                function,
                |node| matches!(node, Expr::AggregateFunction(call) if call.func.name() == "count"),
            );
            let value = Expr::Column(column.clone());
            exprs.push(if is_count {
                plans::named(call("coalesce", vec![value, lit(0_i64)]), &column)
            } else {
                value
            });
        }
        plans::project(
            plans::join(left, groups, JoinType::Left, self.matching(left_columns, &carried))?,
            exprs,
        )
    }

    fn limited(&mut self, limit: &Limit) -> Result<Carried> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (plans::built(limit.get_skip_type())?, plans::built(limit.get_fetch_type())?)
        else {
            return Err(SqlError::internal("LIMIT is not constant"));
        };
        let (input, carried) = self.carry(&limit.input)?;
        let order = plans::order_of(&limit.input);
        let number = self.binder.fresh("row_number");
        let numbered = self.binder.number_rows(input, as_exprs(&carried).collect(), order, &number)?;
        let mut bounds = vec![Expr::from(number.clone()).gt(lit(skip as u64))];
        bounds.extend(fetch.map(|fetch| Expr::from(number).lt_eq(lit((skip + fetch) as u64))));
        Ok((plans::filter(numbered, bounds)?, carried))
    }

    /// The side whose rows the join keeps carries the outer values. The other does if it reads them.
    fn joined(&mut self, join: &Join) -> Result<Carried> {
        let keeps_right = join.join_type == JoinType::Right
            || (join.join_type == JoinType::Inner && !self.is_correlated(&join.left));
        let (kept, other) = if keeps_right { (&join.right, &join.left) } else { (&join.left, &join.right) };
        let (kept, carried) = self.carry(kept)?;
        let keys: Vec<_> = join.on.iter().map(|(left, right)| left.clone().eq(right.clone())).collect();
        let mut conditions = self.localize(keys.iter().chain(&join.filter), &carried)?;
        let mut other = LogicalPlan::clone(other);
        if self.is_correlated(&other) || join.join_type == JoinType::Full {
            let also_carried;
            (other, also_carried) = self.carry(&other)?;
            conditions.extend(self.matching(&carried, &also_carried));
            if join.join_type == JoinType::Full {
                let either = as_exprs(&carried)
                    .zip(as_exprs(&also_carried))
                    .map(|both| call("coalesce", vec![both.0, both.1]));
                return self
                    .with_columns(&plans::join(kept, other, JoinType::Full, conditions)?, either.collect());
            }
        }
        let (left, right) = if keeps_right { (other, kept) } else { (kept, other) };
        Ok((plans::join(left, right, join.join_type, conditions)?, carried))
    }
}
