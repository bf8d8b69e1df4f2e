//! `GROUP BY` and `DISTINCT`: rows are grouped by SQL's equality, under which `1.0` is `1.00`.

use std::collections::HashSet;

use datafusion::common::Column;
use datafusion::logical_expr::{Expr, LogicalPlan};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::aggregates::{count_rows, named_calls, plain_aggregate};
use super::binder::{Binder, Typed};
use super::coercion::sort_key;
use super::grouping_sets::Sets;
use super::plans;

/// A value to group by, and the column that holds it afterwards. A plain column keeps its name.
#[derive(Clone)]
pub(super) struct Key {
    pub value: Typed,
    pub column: Column,
}

/// A level's `aggregates` and `repeats`.
#[derive(Clone)]
pub(super) struct Calls {
    pub aggregates: Vec<(Expr, Column)>,
    repeats: Vec<(Vec<Expr>, Column)>,
}

impl Binder<'_> {
    pub fn keys(&mut self, values: impl IntoIterator<Item = Typed>) -> Vec<Key> {
        let mut keys: Vec<Key> = Vec::new();
        for value in values {
            if keys.iter().all(|key| key.value.expr != value.expr) {
                let column = value.expr.try_as_col().cloned().unwrap_or_else(|| self.fresh("key"));
                keys.push(Key { value, column });
            }
        }
        keys
    }

    pub fn group(&mut self, plan: LogicalPlan, keys: Vec<Key>, mut calls: Vec<Expr>) -> Result<LogicalPlan> {
        let mut exprs = Vec::new();
        for Key { value, column } in keys {
            // DataFusion already groups -0 with 0, and equal texts of one length have the same padding.
            let is_own_key =
                matches!(value.sql_type, SqlType::Real | SqlType::Double | SqlType::Char(Some(_)));
            let key =
                if is_own_key { value.expr.clone() } else { sort_key(value.expr.clone(), value.sql_type) };
            if key == value.expr {
                exprs.push(plans::named(key, &column));
            } else if key.is_volatile() {
                return Err(SqlError::unsupported(format_args!(
                    "grouping by a volatile {}",
                    value.type_name()
                )));
            } else {
                exprs.push(plans::named(key, &self.fresh("key")));
                calls.push(plans::named(plain_aggregate("any_value", value.expr, None), &column));
            }
        }
        if exprs.is_empty() && calls.is_empty() {
            calls.push(plans::named(count_rows(None), &self.fresh("count")));
        }
        plans::aggregate(plan, exprs, calls)
    }

    /// Groups the current level's rows, and rewrites all that is computed afterwards to read the groups.
    pub fn aggregate_level<'e>(
        &mut self,
        mut plan: LogicalPlan,
        sets: Sets,
        later: impl Iterator<Item = &'e mut Expr>,
    ) -> Result<LogicalPlan> {
        let mut keys = self.keys(sets.iter().flatten().cloned());
        let has = |set: &[Typed], key: &Key| set.iter().any(|value| value.expr == key.value.expr);
        let positions =
            |set: &Vec<Typed>| (0..keys.len()).filter(|&position| has(set, &keys[position])).collect();
        let (mut positions, listed): (Vec<Vec<_>>, _) = (sets.iter().map(positions).collect(), keys.len());
        let in_all = keys.iter().filter(|key| sets.iter().all(|set| has(set, key)));
        let in_all: Vec<_> = in_all.map(|key| key.column.clone()).collect();
        let level = self.level();
        let calls = Calls {
            aggregates: std::mem::take(&mut level.aggregates),
            repeats: std::mem::take(&mut level.repeats),
        };
        let inputs =
            keys.iter().map(|key| &key.value.expr).chain(calls.aggregates.iter().map(|(call, _)| call));
        plan = self
            .attach_subqueries(plan, inputs.chain(calls.repeats.iter().flat_map(|(identity, _)| identity)))?;
        let mut windows = std::mem::take(&mut self.level().windows);
        let mut subqueries = std::mem::take(&mut self.level().subqueries);
        let mut read = HashSet::new();
        for expr in later {
            self.read_groups(expr, &mut keys, &in_all)?;
            read.extend(expr.column_refs().into_iter().cloned());
        }
        for (call, _) in &mut windows {
            self.read_groups(call, &mut keys, &in_all)?;
            read.extend(call.column_refs().into_iter().cloned());
        }
        // A subquery reads only earlier ones. One that nothing reads was folded away.
        for subquery in subqueries.iter_mut().rev() {
            if !read.iter().any(|column| subquery.supplies(column)) {
                continue;
            }
            read.extend(subquery.conditions.iter().flat_map(Expr::column_refs).cloned());
            for column in super::decorrelate::outer_columns(&subquery.plan, plan.schema()) {
                self.read_groups(&mut Expr::Column(column), &mut keys, &in_all)?;
            }
            subquery
                .conditions
                .iter_mut()
                .try_for_each(|condition| self.read_groups(condition, &mut keys, &in_all))?;
        }
        (self.level().windows, self.level().subqueries) = (windows, subqueries);
        if sets.len() == 1 && self.level().groupings.is_empty() {
            return self.group_with_calls(plan, keys, calls);
        }
        positions.iter_mut().for_each(|set| set.extend(listed..keys.len()));
        self.group_by_sets(plan, &keys, &positions, &calls)
    }

    pub fn group_with_calls(
        &mut self,
        mut plan: LogicalPlan,
        keys: Vec<Key>,
        calls: Calls,
    ) -> Result<LogicalPlan> {
        for (identity, number) in calls.repeats {
            if keys.iter().any(|key| key.value.expr.is_volatile()) {
                return Err(SqlError::unsupported("this DISTINCT aggregate in groups of a volatile value"));
            }
            let groups = keys.iter().map(|key| sort_key(key.value.expr.clone(), key.value.sql_type));
            plan = self.number_rows(plan, groups.chain(identity).collect(), Vec::new(), &number)?;
        }
        self.group(plan, keys, named_calls(calls.aggregates))
    }

    /// Replaces grouped values by their columns. A column of a table whose primary key is among
    /// `in_all`, the keys of every grouping set, has one value per group, so it becomes a key too.
    fn read_groups(&mut self, expr: &mut Expr, keys: &mut Vec<Key>, in_all: &[Column]) -> Result<()> {
        *expr = plans::replace(std::mem::take(expr), |node| {
            let key = keys.iter().find(|key| key.value.expr == *node && node.as_literal().is_none())?;
            Some(Expr::Column(key.column.clone()))
        })?;
        let relations = self.scope.relations;
        let names = &self.level().names;
        let mut columns: Vec<_> =
            expr.column_refs().into_iter().filter(|column| names.schema.has_column(column)).collect();
        columns.sort();
        for column in columns {
            if keys.iter().any(|key| key.column == *column) {
                continue;
            }
            let determined = names
                .relations
                .iter()
                .filter(|relation| {
                    relation
                        .primary_key
                        .as_ref()
                        .is_some_and(|key| key.iter().all(|part| in_all.contains(part)))
                })
                .flat_map(|relation| &relation.columns)
                .find(|named| named.value.expr.try_as_col() == Some(column));
            let Some(determined) = determined else {
                let name = names.spelling(column);
                let message = format!(
                    "column \"{name}\" must appear in the GROUP BY clause or be used in an aggregate function"
                );
                return Err(SqlError::new(SqlState::GROUPING_ERROR, message));
            };
            relations.note_determined(&determined.value.expr);
            keys.push(Key { value: determined.value.clone(), column: column.clone() });
        }
        Ok(())
    }
}
