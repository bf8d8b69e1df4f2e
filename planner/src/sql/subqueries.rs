//! Subqueries in expressions. Each becomes a column that a join adds before the expression is computed.
//!
//! ```text
//! x = (SELECT max(y) ...)   a join with one row of aggregates; any other scalar subquery is aggregated first
//! EXISTS (...)              a mark join, or a semi or anti join where it is a whole condition of a filter
//! x IN (...)                EXISTS (... x = y), or else NULL if a NULL on either side leaves it open
//! ```

use datafusion::common::{Column, TableReference};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Expr, JoinType, LogicalPlan, Operator, binary_expr, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlType};

use super::aggregates::{Input, count_rows, named_calls, plain_aggregate};
use super::binder::{Binder, Clause, Rows, Typed};
use super::decorrelate::{has_spellings, outer_columns};
use super::expressions::choose;
use super::operators::connect;
use super::parse::syntax_error;
use super::plans;
use crate::semantics::function::{call, can_fail};

/// A subquery that awaits its join.
pub(super) struct Subquery {
    pub plan: LogicalPlan,
    /// What an outer row and a row of `plan` must satisfy to set the mark.
    pub conditions: Vec<Expr>,
    /// The column that says whether any row does. Without one, `plan` is one row of aggregates.
    mark: Option<Column>,
}

impl Subquery {
    pub fn supplies(&self, column: &Column) -> bool {
        self.mark.as_ref().map_or_else(|| self.plan.schema().has_column(column), |mark| mark == column)
    }

    /// The columns of `outer` that it reads.
    fn columns_from(&self, outer: &LogicalPlan) -> Vec<Column> {
        let tested = self
            .conditions
            .iter()
            .flat_map(Expr::column_refs)
            .filter(|column| outer.schema().has_column(column));
        tested.cloned().chain(outer_columns(&self.plan, outer.schema())).collect()
    }
}

/// Takes the topmost projection off a plan by writing its expressions into `values`.
fn inline_projection(plan: LogicalPlan, values: &mut [Typed]) -> Result<LogicalPlan> {
    let LogicalPlan::Projection(projection) = &plan else { return Ok(plan) };
    if projection.expr.iter().any(Expr::is_volatile) {
        return Ok(plan);
    }
    for value in values {
        let position =
            value.expr.try_as_col().and_then(|column| projection.schema.maybe_index_of_column(column));
        if let Some(position) = position {
            value.expr = projection.expr[position].clone().unalias();
        }
    }
    Ok(LogicalPlan::clone(&projection.input))
}

impl<'a> Binder<'a> {
    /// A subquery's plan and its `width` outputs, as expressions over the plan.
    fn subquery_values(&mut self, query: &'a ast::Query, width: usize) -> Result<(LogicalPlan, Vec<Typed>)> {
        self.count_relation()?;
        let rows = self.query(query)?;
        let Rows { plan, columns } = self.settle_rows(rows)?;
        if columns.len() != width {
            let excess = if columns.len() > width { "many" } else { "few" };
            return Err(syntax_error(format!("subquery has too {excess} columns")));
        }
        let mut values: Vec<_> = columns.into_iter().map(|column| column.value).collect();
        Ok((inline_projection(plan, &mut values)?, values))
    }

    pub fn scalar_subquery(&mut self, query: &'a ast::Query) -> Result<Typed> {
        let level = self.level();
        if !matches!(level.clause, Clause::Output | Clause::Other("GROUP BY")) {
            return self.only_value(query);
        }
        let earlier =
            level.scalars.iter().find(|(earlier, _)| *earlier == query).map(|(_, value)| value.clone());
        let value = earlier.map_or_else(|| self.only_value(query), Ok)?;
        if !self.level().subqueries.last().is_some_and(|last| plans::has_volatile(&last.plan)) {
            self.level().scalars.push((query, value.clone()));
        }
        Ok(value)
    }

    fn only_value(&mut self, query: &'a ast::Query) -> Result<Typed> {
        let (plan, mut values) = self.subquery_values(query, 1)?;
        let value = values.remove(0);
        if matches!(&plan, LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty()) {
            // Aggregates are finished once, before the join, and the rest is computed for each outer row.
            let mut outputs = plans::columns_of(&plan);
            let expr = plans::replace(value.expr, |node| {
                let column = self.final_steps.contains(node).then(|| self.fresh("subquery"))?;
                outputs.push(plans::named(node.clone(), &column));
                Some(column.into())
            })?;
            let plan = if outputs.len() > plan.schema().fields().len() {
                plans::project(plan, outputs)?
            } else {
                plan
            };
            self.level().subqueries.push(Subquery { plan, conditions: Vec::new(), mark: None });
            return Ok(Typed { expr: self.as_local(expr)?, ..value });
        }
        Ok(self.only_row(plan, vec![value])?.remove(0))
    }

    fn only_row(&mut self, plan: LogicalPlan, mut values: Vec<Typed>) -> Result<Vec<Typed>> {
        let count = self.fresh("count");
        let mut calls = vec![plans::named(count_rows(None), &count)];
        let mut only = |binder: &mut Self, expr: Expr| {
            let any = binder.fresh("subquery");
            calls.push(plans::named(plain_aggregate("any_value", expr, None), &any));
            call("only_row", vec![any.into(), count.clone().into()])
        };
        for value in &mut values {
            let expr = std::mem::take(&mut value.expr);
            value.expr = if can_fail(&expr) && !expr.is_volatile() {
                // The join aggregates rows that no outer row asks for, and those must raise no error.
                let late = plans::replace(expr, |node| node.try_as_col().map(|_| only(self, node.clone())))?;
                let has_row =
                    call("only_row", vec![count.clone().into(), count.clone().into()]).gt(lit(0_i64));
                choose(None, [(has_row, self.as_local(late)?)], plans::null(value.sql_type))
            } else {
                only(self, expr)
            };
        }
        let plan = plans::aggregate(plan, Vec::new(), calls)?;
        self.level().subqueries.push(Subquery { plan, conditions: Vec::new(), mark: None });
        Ok(values)
    }

    /// The `width` values of a subquery's one row, or NULLs if it has none.
    pub fn row_subquery(&mut self, query: &'a ast::Query, width: usize) -> Result<Vec<Typed>> {
        let (plan, values) = self.subquery_values(query, width)?;
        self.only_row(plan, values)
    }

    /// `ARRAY(SELECT ...)`, which keeps the query's order.
    pub fn array_subquery(&mut self, query: &'a ast::Query) -> Result<Typed> {
        self.count_relation()?;
        let rows = self.query(query)?;
        let Rows { plan, columns } = self.settle_rows(rows)?;
        let [column] = &columns[..] else { return Err(syntax_error("subquery must return only one column")) };
        let input = Input { order_by: plans::order_of(&plan), ..Input::default() };
        let ((array, calls), _) = self.in_level(Default::default(), Clause::Output, |binder| {
            Ok((
                binder.array_agg(column.value.clone(), &input)?,
                std::mem::take(&mut binder.level().aggregates),
            ))
        })?;
        let plan = plans::aggregate(plan, Vec::new(), named_calls(calls))?;
        self.level().subqueries.push(Subquery { plan, conditions: Vec::new(), mark: None });
        self.coalesce(vec![array, Typed::unknown(Some("{}".to_owned()))])
    }

    pub fn exists_subquery(&mut self, query: &'a ast::Query) -> Result<Typed> {
        self.count_relation()?;
        let rows = self.query(query)?;
        let mut plan = self.settle_rows(rows)?.plan;
        loop {
            plan = match &plan {
                LogicalPlan::Projection(projection) => LogicalPlan::clone(&projection.input),
                LogicalPlan::Sort(sort) => LogicalPlan::clone(&sort.input),
                LogicalPlan::Limit(limit) if limit.skip.is_none() => LogicalPlan::clone(&limit.input),
                _ => return Ok(Typed::new(self.exists(plan, Vec::new())?, SqlType::Boolean)),
            };
        }
    }

    pub fn any_subquery(
        &mut self,
        left: &'a ast::Expr,
        op: Operator,
        query: &'a ast::Query,
    ) -> Result<Typed> {
        let left = match left {
            ast::Expr::Tuple(row) => self.expressions(row)?,
            _ => vec![self.expression(left)?],
        };
        let (plan, right) = self.subquery_values(query, left.len())?;
        if left.iter().any(|value| value.expr.is_volatile()) {
            return Err(SqlError::unsupported("comparing a volatile value with a subquery's rows"));
        }
        if left.len() > 1 && op != Operator::Eq {
            let (test, copy) = (self.compare_lists(&left, op, &right)?, self.copy_plan(&plan)?);
            let is_open = self.copy(&test)?.expr.is_null();
            let unknown = plans::null(SqlType::Boolean).and(self.exists(copy, vec![is_open])?);
            return Ok(Typed::new(self.exists(plan, vec![test.expr])?.or(unknown), SqlType::Boolean));
        }
        let (mut tests, mut nulls) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (left, right) in left.into_iter().zip(right) {
            nulls[0].push(plans::fold(self.copy(&left)?.expr.is_null()));
            nulls[1].push(plans::fold(self.copy(&right)?.expr.is_null()));
            tests.push(self.compare(left, op, right)?.expr);
        }
        // The two causes of NULL are tested apart, so that neither needs a join of all pairs.
        let causes = match nulls.map(|tests| connect(Operator::Or, tests).expr) {
            [on_left, on_right] if tests.len() == 1 => [vec![on_left], vec![on_right]],
            [on_left, on_right] => {
                let undecided: Vec<_> = tests.iter().map(|test| test.clone().is_not_false()).collect();
                // As an equality of both sides, this is a join key, and only outer rows with a NULL match.
                let on_left = on_left.eq(on_right.clone().is_not_null());
                [on_left, on_right].map(|cause| [&[cause], &undecided[..]].concat())
            }
        };
        let mut open = Vec::new();
        for cause in causes {
            let copy = self.copy_plan(&plan)?;
            open.push(self.exists(copy, cause)?);
        }
        let unknown = plans::null(SqlType::Boolean).and(connect(Operator::Or, open).expr);
        Ok(Typed::new(self.exists(plan, tests)?.or(unknown), SqlType::Boolean))
    }

    /// Whether any row of `plan` meets `conditions`, which may read the current level's columns too.
    fn exists(&mut self, mut plan: LogicalPlan, mut conditions: Vec<Expr>) -> Result<Expr> {
        if let LogicalPlan::Filter(filter) = plan {
            conditions.splice(0..0, split_conjunction_owned(filter.predicate));
            plan = LogicalPlan::clone(&filter.input);
        }
        let (mut inner, mut outer, mut joining) = (Vec::new(), Vec::new(), Vec::new());
        for condition in conditions {
            let condition = self.as_local(condition)?;
            let sides: Vec<_> =
                condition.column_refs().into_iter().map(|column| plan.schema().has_column(column)).collect();
            match (sides.contains(&true), sides.contains(&false)) {
                (_, false) => inner.push(condition),
                (false, true) => outer.push(condition.is_true()),
                (true, true) => joining.push(condition),
            }
        }
        plan = plans::filter(plan, inner)?;
        if joining.is_empty() {
            let count = self.fresh("count");
            let plan = plans::aggregate(plan, Vec::new(), vec![plans::named(count_rows(None), &count)])?;
            self.level().subqueries.push(Subquery { plan, conditions: Vec::new(), mark: None });
            outer.push(Expr::from(count).gt(lit(0_i64)));
            return Ok(connect(Operator::And, outer).expr);
        }
        // DataFusion calls every mark "mark", and qualifies it as the columns of the join's right side are.
        let qualifier = Some(TableReference::bare(self.fresh("subquery").name));
        let mut read: Vec<Column> = joining
            .iter()
            .flat_map(Expr::column_refs)
            .filter(|column| plan.schema().has_column(column))
            .cloned()
            .collect();
        read.sort();
        read.dedup();
        let renamed: Vec<_> =
            read.iter().map(|column| Column::new(qualifier.clone(), self.fresh(&column.name).name)).collect();
        let rename = |node: &Expr| Some(renamed[read.binary_search(node.try_as_col()?).ok()?].clone().into());
        // A hash join visits every pair that matches, and one row for each value is enough.
        let is_matched_by_value = joining.iter().all(|condition| {
            matches!(condition, Expr::BinaryExpr(BinaryExpr { op: Operator::Eq, .. }) | Expr::IsNotFalse(_))
        });
        if is_matched_by_value && !read.iter().any(|column| has_spellings(plan.schema(), column)) {
            plan = plans::aggregate(plan, read.iter().cloned().map(Expr::Column).collect(), Vec::new())?;
        }
        let conditions =
            joining.into_iter().map(|condition| plans::replace(condition, rename)).collect::<Result<_>>()?;
        let plan = plans::project(
            plan,
            read.iter().zip(&renamed).map(|(old, new)| plans::named(old.clone().into(), new)).collect(),
        )?;
        let mark = Column::new(qualifier, "mark");
        self.level().subqueries.push(Subquery { plan, conditions, mark: Some(mark.clone()) });
        outer.push(mark.into());
        Ok(connect(Operator::And, outer).expr)
    }

    /// Turns a subquery's references to the current level into plain columns.
    fn as_local(&mut self, expr: Expr) -> Result<Expr> {
        let schema = &self.level().names.schema;
        plans::replace(expr, |node| match node {
            Expr::OuterReferenceColumn(_, column) if schema.has_column(column) => Some(column.clone().into()),
            _ => None,
        })
    }

    /// Joins in the waiting subqueries whose columns `exprs` read.
    pub fn attach_subqueries<'e>(
        &mut self,
        mut plan: LogicalPlan,
        exprs: impl IntoIterator<Item = &'e Expr>,
    ) -> Result<LogicalPlan> {
        if self.level().subqueries.is_empty() {
            return Ok(plan);
        }
        let read: Vec<_> = exprs.into_iter().flat_map(Expr::column_refs).collect();
        while let Some(next) = self
            .level()
            .subqueries
            .iter()
            .position(|subquery| read.iter().any(|column| subquery.supplies(column)))
        {
            let subquery = self.level().subqueries.remove(next);
            plan = self.attach(plan, subquery, JoinType::LeftMark)?;
        }
        Ok(plan)
    }

    /// An outer join whose `conditions` have subqueries. Each is joined to the one side that it reads.
    pub fn outer_join(
        &mut self,
        mut sides: [LogicalPlan; 2],
        kind: JoinType,
        conditions: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let waiting = &self.level().subqueries;
        let reads =
            |subquery: &Subquery| sides.each_ref().map(|side| !subquery.columns_from(side).is_empty());
        let reading: Vec<_> = waiting.iter().map(reads).collect();
        let is_chained = waiting
            .iter()
            .flat_map(|one| one.conditions.iter().flat_map(Expr::column_refs))
            .any(|column| waiting.iter().any(|other| other.supplies(column)));
        if is_chained || reading.contains(&[true, true]) {
            return self.join_by_pairs(sides, kind, conditions);
        }
        for (subquery, [is_left, _]) in std::mem::take(&mut self.level().subqueries).into_iter().zip(reading)
        {
            let side = &mut sides[usize::from(!is_left)];
            *side = self.attach(side.clone(), subquery, JoinType::LeftMark)?;
        }
        let [left, right] = sides;
        self.dependent_join(left, right, kind, conditions)
    }

    /// Finds which pairs of the two sides' values meet `conditions`, and joins the sides through those.
    fn join_by_pairs(
        &mut self,
        sides: [LogicalPlan; 2],
        kind: JoinType,
        conditions: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        if !outer_columns(&sides[1], sides[0].schema()).is_empty() || conditions.iter().any(Expr::is_volatile)
        {
            return Err(SqlError::unsupported(
                "a subquery that reads both sides of a LATERAL or volatile outer join",
            ));
        }
        let is_pair = self.fresh("pair");
        let (mut outputs, mut parts) = (vec![plans::named(lit(true), &is_pair)], Vec::new());
        for side in sides {
            let side = self.repeatable(side)?;
            let tested = conditions
                .iter()
                .flat_map(Expr::column_refs)
                .filter(|column| side.schema().has_column(column));
            let mut read: Vec<Column> = tested.cloned().collect();
            read.extend(self.level().subqueries.iter().flat_map(|subquery| subquery.columns_from(&side)));
            read.sort();
            read.dedup();
            let (values, carried) = self.distinct_values(&side, &read)?;
            let restored = carried
                .iter()
                .zip(&read)
                .map(|(carrier, column)| plans::named(carrier.clone().into(), column));
            let values = plans::project(values, restored.collect())?;
            let mut matching = Vec::new();
            for column in read {
                let copy = self.fresh(&column.name);
                outputs.push(plans::named(column.clone().into(), &copy));
                matching.push(binary_expr(column.into(), Operator::IsNotDistinctFrom, copy.into()));
            }
            parts.push((side, values, matching));
        }
        let ((right, right_values, on_right), (left, left_values, mut on_left)) =
            (parts.remove(1), parts.remove(0));
        let pairs = plans::join(left_values, right_values, JoinType::Inner, Vec::new())?;
        let pairs = plans::project(self.filter(pairs, connect(Operator::And, conditions).expr)?, outputs)?;
        on_left.push(is_pair.into());
        plans::join(left, plans::join(right, pairs, JoinType::Left, on_right)?, kind, on_left)
    }

    fn attach(&mut self, plan: LogicalPlan, subquery: Subquery, kind: JoinType) -> Result<LogicalPlan> {
        if subquery.mark.is_some() {
            let plan = self.attach_subqueries(plan, &subquery.conditions)?;
            self.dependent_join(plan, subquery.plan, kind, subquery.conditions)
        } else if outer_columns(&subquery.plan, plan.schema()).is_empty() {
            self.cross_join(plan, subquery.plan)
        } else {
            self.join_aggregates(plan, subquery.plan)
        }
    }

    /// Keeps the rows that meet a condition. The parts that need no subquery are applied first.
    pub fn filter(&mut self, plan: LogicalPlan, condition: Expr) -> Result<LogicalPlan> {
        let mut conditions = Vec::new();
        when_true(condition, &mut conditions);
        let is_ready = |condition: &Expr| {
            condition.column_refs().into_iter().all(|column| plan.schema().has_column(column))
        };
        let (ready, mut waiting): (Vec<_>, Vec<_>) = conditions.into_iter().partition(is_ready);
        let mut plan = plans::filter(plan, ready)?;
        let mut rest = Vec::new();
        while !waiting.is_empty() {
            let condition = waiting.remove(0);
            let (tested, kind) = match &condition {
                Expr::Not(inner) => (inner.try_as_col(), JoinType::LeftAnti),
                _ => (condition.try_as_col(), JoinType::LeftSemi),
            };
            let is_shared = |mark: &Column| {
                waiting.iter().chain(&rest).any(|other: &Expr| other.column_refs().contains(mark))
            };
            let tested = tested.filter(|mark| !is_shared(mark));
            let subqueries = &mut self.level().subqueries;
            match subqueries.iter().position(|subquery| tested.is_some() && subquery.mark.as_ref() == tested)
            {
                Some(position) => {
                    let subquery = subqueries.remove(position);
                    plan = self.attach(plan, subquery, kind)?;
                }
                None => rest.push(condition),
            }
        }
        let plan = self.attach_subqueries(plan, &rest)?;
        plans::filter(plan, rest)
    }
}

/// Splits a filter's condition at `AND`, dropping alternatives that can be NULL but never true.
fn when_true(condition: Expr, conditions: &mut Vec<Expr>) {
    let is_never_true = |expr: &Expr| matches!(expr, Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, .. }) if **left == plans::null(SqlType::Boolean));
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            when_true(*left, conditions);
            when_true(*right, conditions);
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) if is_never_true(&right) => {
            when_true(*left, conditions)
        }
        _ => conditions.push(condition),
    }
}
