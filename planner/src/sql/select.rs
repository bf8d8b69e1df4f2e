//! One `SELECT`, in the order that SQL evaluates it: from, where, group, having, windows, distinct, order.

use std::collections::HashSet;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState};

use super::binder::{Binder, Clause, Origin, Rows, Typed};
use super::coercion::sort_key;
use super::expressions::without_brackets;
use super::names::{Named, ambiguous, missing_relation, output_name};
use super::parse::{qualified_name, syntax_error, syntax_error_near};
use super::session_plans::{after_sorting, keeping_calls};
use super::{identifier, plans};

pub(super) struct OrderKey {
    pub value: Typed,
    pub ascending: bool,
    pub nulls_first: bool,
}

impl OrderKey {
    /// NULL is the largest value unless the key says otherwise.
    pub fn new(value: Typed, options: &ast::OrderByOptions) -> Self {
        let ascending = options.asc.unwrap_or(true);
        Self { value, ascending, nulls_first: options.nulls_first.unwrap_or(!ascending) }
    }
}

fn invalid_reference(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_COLUMN_REFERENCE, message)
}

impl<'a> Binder<'a> {
    pub fn select(&mut self, select: &'a ast::Select, order_by: &'a [ast::OrderByExpr]) -> Result<Rows> {
        check_clauses(select)?;
        let (plan, names) = self.sources(&select.from)?;
        Ok(self.in_level(names, Clause::Output, |binder| binder.select_from(plan, select, order_by))?.0)
    }

    fn select_from(
        &mut self,
        mut plan: LogicalPlan,
        select: &'a ast::Select,
        order_by: &'a [ast::OrderByExpr],
    ) -> Result<Rows> {
        self.level().input_order = plans::order_of(&plan);
        self.define_windows(&select.named_window)?;
        let mut columns = self.outputs(&select.projection)?;
        super::recursive::check_use(&plan, !self.level().aggregates.is_empty(), false)?;
        if let Some(condition) = &select.selection {
            let condition =
                self.in_clause(Clause::Other("WHERE"), |binder| binder.condition(condition, "WHERE"))?;
            plan = self.filter(plan, condition)?;
        }
        let having = select.having.as_ref();
        let mut having = self.in_clause(Clause::Having, |binder| {
            having.map(|having| binder.condition(having, "HAVING")).transpose()
        })?;
        let mut order = self.order_keys(order_by, &columns)?;
        let group_by = self.group_by(&select.group_by, &columns)?;
        let mut distinct_on = match &select.distinct {
            Some(ast::Distinct::On(exprs)) => self.distinct_on(exprs, &columns, &order)?,
            _ => Vec::new(),
        };
        let is_distinct = select.distinct == Some(ast::Distinct::Distinct);
        if is_distinct
            && order.iter().any(|key| columns.iter().all(|column| column.value.expr != key.value.expr))
        {
            return Err(invalid_reference(
                "for SELECT DISTINCT, ORDER BY expressions must appear in select list",
            ));
        }

        let mut sets = std::mem::take(&mut self.level().sets);
        let mut values: Vec<_> = columns.iter_mut().map(|column| &mut column.value).collect();
        values.extend(order.iter_mut().map(|key| &mut key.value).chain(&mut distinct_on));
        let has_calls = !self.level().aggregates.is_empty() || !self.level().groupings.is_empty();
        if group_by.is_some() || having.is_some() || has_calls {
            plan = self.expand_keys(plan, &mut sets, group_by.as_deref().unwrap_or_default())?;
            let later = values.iter_mut().map(|value| &mut value.expr).chain(&mut having);
            let later = later.chain(sets.iter_mut().map(|(list, _)| list));
            plan = self.aggregate_level(plan, group_by.unwrap_or_else(|| vec![Vec::new()]), later)?;
        }
        if let Some(having) = having {
            plan = self.filter(plan, having)?;
        }
        let windows = std::mem::take(&mut self.level().windows);
        plan = self.attach_subqueries(plan, windows.iter().map(|(call, _)| call))?;
        plan = self.add_windows(plan, windows)?;
        plan = self.expand(plan, sets, None)?;
        plan = self.attach_subqueries(plan, values.iter().map(|value| &value.expr))?;
        plan = self.compute(plan, &mut values, select.projection.len())?;

        if is_distinct {
            let keys = self.keys(columns.iter().map(|column| column.value.clone()));
            plan = self.group(plan, keys, Vec::new())?;
        } else if !distinct_on.is_empty() {
            let (number, order) = (self.fresh("row_number"), self.sort_exprs(&order));
            let partition_by =
                distinct_on.into_iter().map(|value| sort_key(value.expr, value.sql_type)).collect();
            plan = self.number_rows(plan, partition_by, order, &number)?;
            plan = plans::filter(plan, vec![Expr::Column(number).eq(lit(1_u64))])?;
        }
        Ok(Rows { plan: after_sorting(plans::sort(plan, self.sort_exprs(&order)))?, columns })
    }

    /// Makes each value a column of the plan, but for constants whose type is still unknown.
    /// Values after the first `outputs` share the column of an equal one.
    pub fn compute(
        &mut self,
        plan: LogicalPlan,
        values: &mut [&mut Typed],
        outputs: usize,
    ) -> Result<LogicalPlan> {
        if values.iter().all(|value| value.is_unknown() || value.expr.try_as_col().is_some()) {
            return Ok(plan);
        }
        let (mut kept, mut computed) = (HashSet::new(), Vec::new());
        let mut exprs = Vec::new();
        for (position, value) in values.iter_mut().enumerate().filter(|(_, value)| !value.is_unknown()) {
            if let Expr::Column(column) = &value.expr {
                exprs.extend(kept.insert(column.clone()).then(|| value.expr.clone()));
                continue;
            }
            let shared =
                if position < outputs { None } else { computed.iter().find(|(expr, _)| *expr == value.expr) };
            let column = shared
                .map_or_else(|| self.fresh("value"), |(_, column)| datafusion::common::Column::clone(column));
            let is_new = shared.is_none();
            let expr = std::mem::replace(&mut value.expr, Expr::Column(column.clone()));
            if is_new {
                exprs.push(plans::named(expr.clone(), &column));
                computed.push((expr, column));
            }
        }
        plans::project(plan, exprs)
    }

    /// Gives every output a type and a column of its own, as reading a query from outside needs.
    pub fn settle_rows(&mut self, Rows { plan, mut columns }: Rows) -> Result<Rows> {
        for column in &mut columns {
            column.value = self.settled(column.value.clone())?;
        }
        let mut values: Vec<_> = columns.iter_mut().map(|column| &mut column.value).collect();
        let outputs = values.len();
        Ok(Rows { plan: keeping_calls(self.compute(plan, &mut values, outputs)?)?, columns })
    }

    pub fn outputs(&mut self, items: &'a [ast::SelectItem]) -> Result<Vec<Named>> {
        let mut columns = Vec::new();
        for item in items {
            let (expr, name) = match item {
                ast::SelectItem::UnnamedExpr(expr) if let Some(record) = super::records::starred(expr) => {
                    let record = self.expression(record)?;
                    columns.extend(self.fields(&record)?);
                    continue;
                }
                ast::SelectItem::UnnamedExpr(expr) => (expr, None),
                ast::SelectItem::ExprWithAlias { alias, .. } if alias.quote_style == Some('\'') => {
                    return Err(syntax_error_near(alias));
                }
                ast::SelectItem::ExprWithAlias { expr, alias } => (expr, Some(identifier(alias))),
                ast::SelectItem::Wildcard(_) if self.level().names.relations.is_empty() => {
                    return Err(syntax_error("SELECT * with no tables specified is not valid"));
                }
                ast::SelectItem::Wildcard(_) => {
                    let all = self.level().names.columns.clone();
                    columns.extend(self.all_named(all)?);
                    continue;
                }
                ast::SelectItem::QualifiedWildcard(
                    ast::SelectItemQualifiedWildcardKind::ObjectName(name),
                    _,
                ) => {
                    let (_, alias) = qualified_name(name)?;
                    let relation =
                        self.level().names.relation(&alias).ok_or_else(|| missing_relation(&alias))?;
                    let all = relation.columns.clone();
                    columns.extend(self.all_named(all)?);
                    continue;
                }
                _ => {
                    return Err(SqlError::unsupported(format_args!(
                        "the select item {:.60}",
                        item.to_string()
                    )));
                }
            };
            let value = self.expression(expr)?;
            columns.push(Named { name: name.unwrap_or_else(|| output_name(expr)), value });
        }
        Ok(columns)
    }

    /// The output column that a bare name or a position refers to.
    pub fn output_reference(
        &mut self,
        expr: &ast::Expr,
        columns: &[Named],
        clause: &str,
    ) -> Result<Option<Typed>> {
        let position = match without_brackets(expr) {
            ast::Expr::Identifier(name) => {
                let name = identifier(name);
                let mut found =
                    columns.iter().filter(|column| column.name == name).map(|column| &column.value);
                let first = found.next();
                if found.any(|other| Some(other) != first) {
                    return Err(ambiguous(format!("{clause} \"{name}\"")));
                }
                return Ok(first.cloned());
            }
            ast::Expr::Value(value) if !matches!(value.value, ast::Value::Placeholder(_)) => {
                self.literal(&value.value)?
            }
            ast::Expr::UnaryOp { op: ast::UnaryOperator::Minus, expr }
                if matches!(**expr, ast::Expr::Value(_)) =>
            {
                return Err(invalid_reference(format!("{clause} position -{expr} is not in select list")));
            }
            _ => return Ok(None),
        };
        let Some(&ScalarValue::Int32(Some(position))) = position.constant() else {
            return Err(syntax_error(format!("non-integer constant in {clause}")));
        };
        let column = columns.get((position as usize).wrapping_sub(1));
        let column = column.ok_or_else(|| {
            invalid_reference(format!("{clause} position {position} is not in select list"))
        })?;
        Ok(Some(column.value.clone()))
    }

    pub fn output_or_expression(
        &mut self,
        expr: &'a ast::Expr,
        columns: &[Named],
        clause: &str,
    ) -> Result<Typed> {
        let value = match self.output_reference(expr, columns, clause)? {
            Some(value) => self.copy(&value)?,
            None => self.expression(expr)?,
        };
        match value.origin {
            Origin::UnknownParameter(_) => self.settled(value),
            _ => Ok(value),
        }
    }

    pub fn order_keys(&mut self, keys: &'a [ast::OrderByExpr], columns: &[Named]) -> Result<Vec<OrderKey>> {
        let bind = |key: &'a ast::OrderByExpr| {
            Ok(OrderKey::new(self.output_or_expression(&key.expr, columns, "ORDER BY")?, &key.options))
        };
        keys.iter().map(bind).collect()
    }

    /// A key inside a window or an aggregate, where names and numbers never mean output columns.
    pub fn order_key(&mut self, key: &'a ast::OrderByExpr) -> Result<OrderKey> {
        Ok(OrderKey::new(self.expression(&key.expr)?, &key.options))
    }

    pub fn sort_exprs(&self, keys: &[OrderKey]) -> Vec<SortExpr> {
        let mut exprs: Vec<SortExpr> = Vec::new();
        for OrderKey { value, ascending, nulls_first } in keys {
            let is_sum = value.expr.try_as_col().is_some_and(|column| self.float_sums.contains(column));
            let expr =
                if is_sum { value.expr.clone() } else { self.ordering(value.expr.clone(), value.sql_type) };
            if exprs.iter().all(|earlier| earlier.expr != expr) {
                exprs.push(expr.sort(*ascending, *nulls_first));
            }
        }
        exprs
    }

    fn distinct_on(
        &mut self,
        exprs: &'a [ast::Expr],
        columns: &[Named],
        order: &[OrderKey],
    ) -> Result<Vec<Typed>> {
        let values = exprs
            .iter()
            .map(|expr| self.output_or_expression(expr, columns, "DISTINCT ON"))
            .collect::<Result<Vec<_>>>()?;
        let leading =
            order.iter().take_while(|key| values.iter().any(|value| value.expr == key.value.expr)).count();
        if leading < order.len()
            && values.iter().any(|value| order[..leading].iter().all(|key| key.value.expr != value.expr))
        {
            return Err(invalid_reference(
                "SELECT DISTINCT ON expressions must match initial ORDER BY expressions",
            ));
        }
        Ok(values)
    }
}

fn check_clauses(select: &ast::Select) -> Result<()> {
    if select.into.is_some() {
        return Err(SqlError::unsupported("SELECT INTO").hint("Use CREATE TABLE AS."));
    }
    let foreign = [
        (select.top.is_some(), "TOP"),
        (select.exclude.is_some(), "EXCLUDE"),
        (!select.lateral_views.is_empty(), "VIEW"),
        (select.prewhere.is_some(), "PREWHERE"),
        (!select.connect_by.is_empty(), "CONNECT"),
        (!select.cluster_by.is_empty(), "CLUSTER"),
        (!select.distribute_by.is_empty(), "DISTRIBUTE"),
        (!select.sort_by.is_empty(), "SORT"),
        (select.qualify.is_some(), "QUALIFY"),
        (select.value_table_mode.is_some(), "AS"),
        (select.flavor != ast::SelectFlavor::Standard, "FROM"),
    ];
    foreign.iter().find(|(is_used, _)| *is_used).map_or(Ok(()), |(_, word)| Err(syntax_error_near(word)))
}
