//! `GROUP BY` lists, with `ROLLUP`, `CUBE`, `GROUPING SETS` and `GROUPING()`.
//!
//! Several sets are a union of one grouping each, so that each runs wherever its own keys allow.

use datafusion::common::Column;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Clause, Typed};
use super::calls::Call;
use super::expressions::without_brackets;
use super::grouping::{Calls, Key};
use super::names::{Named, find};
use super::parse::{qualified_name, syntax_error_near};
use super::{identifier, plans};

const SETS_MAX: usize = 256;
const GROUPING_ARGUMENTS_MAX: usize = 31;

/// The values that each set groups by. A plain `GROUP BY` is one set.
pub(super) type Sets = Vec<Vec<Typed>>;

fn check_count(sets: usize) -> Result<()> {
    if sets > SETS_MAX {
        let message = format!("too many grouping sets present (maximum {SETS_MAX})");
        return Err(SqlError::new(SqlState::STATEMENT_TOO_COMPLEX, message));
    }
    Ok(())
}

/// Each of `sets` joined with each of `choices`.
fn product(sets: Sets, choices: &Sets) -> Result<Sets> {
    check_count(sets.len() * choices.len())?;
    Ok(sets.iter().flat_map(|set| choices.iter().map(move |choice| [&set[..], choice].concat())).collect())
}

fn rollup(lists: Sets) -> Result<Sets> {
    check_count(lists.len())?;
    Ok((0..=lists.len()).rev().map(|length| lists[..length].concat()).collect())
}

fn cube(lists: Sets) -> Result<Sets> {
    lists.into_iter().try_fold(vec![Vec::new()], |sets, list| product(sets, &vec![list, Vec::new()]))
}

impl<'a> Binder<'a> {
    pub fn group_by(&mut self, group_by: &'a ast::GroupByExpr, columns: &[Named]) -> Result<Option<Sets>> {
        let ast::GroupByExpr::Expressions(items, _) = group_by else { return Err(syntax_error_near("ALL")) };
        let mut sets = vec![Vec::new()];
        for item in items {
            let choices = match item {
                ast::Expr::GroupingSets(lists) => self.listed_sets(lists, columns)?,
                ast::Expr::Rollup(lists) => rollup(self.key_lists(lists, columns)?)?,
                ast::Expr::Cube(lists) => cube(self.key_lists(lists, columns)?)?,
                ast::Expr::Tuple(list) => self.key_lists(std::slice::from_ref(list), columns)?,
                _ => vec![vec![self.group_key(item, columns)?]],
            };
            if let [only] = &choices[..] {
                sets.iter_mut().for_each(|set| set.extend_from_slice(only));
            } else {
                sets = product(sets, &choices)?;
            }
        }
        Ok((!items.is_empty()).then_some(sets))
    }

    /// Inside `GROUPING SETS`, the parser reads `ROLLUP` and `CUBE` as functions.
    fn listed_sets(&mut self, lists: &'a [Vec<ast::Expr>], columns: &[Named]) -> Result<Sets> {
        let mut sets = Vec::new();
        for list in lists {
            let nested = match &list[..] {
                [ast::Expr::Function(call)] => Some((qualified_name(&call.name)?.1, &call.args)),
                _ => None,
            };
            match nested {
                Some((name, ast::FunctionArguments::List(items))) if name == "rollup" || name == "cube" => {
                    let mut lists = Vec::new();
                    for item in Call::of_arguments(&items.args)?.arguments {
                        let keys =
                            if let ast::Expr::Tuple(keys) = item { keys } else { std::slice::from_ref(item) };
                        lists.push(
                            keys.iter().map(|key| self.group_key(key, columns)).collect::<Result<_>>()?,
                        );
                    }
                    sets.extend(if name == "cube" { cube(lists) } else { rollup(lists) }?);
                }
                _ => sets.extend(self.key_lists(std::slice::from_ref(list), columns)?),
            }
            check_count(sets.len())?;
        }
        Ok(sets)
    }

    fn key_lists(&mut self, lists: &'a [Vec<ast::Expr>], columns: &[Named]) -> Result<Sets> {
        lists.iter().map(|list| list.iter().map(|expr| self.group_key(expr, columns)).collect()).collect()
    }

    fn group_key(&mut self, expr: &'a ast::Expr, columns: &[Named]) -> Result<Typed> {
        // Here an input column wins over an output of the same name.
        let is_input = match without_brackets(expr) {
            ast::Expr::Identifier(name) => find(&self.level().names.columns, &identifier(name))?.is_some(),
            _ => false,
        };
        let outputs = if is_input { &[] } else { columns };
        let key = self.in_clause(Clause::Other("GROUP BY"), |binder| {
            binder.output_or_expression(expr, outputs, "GROUP BY")
        })?;
        let (level, read) = (self.level(), key.expr.column_refs());
        if level.aggregates.iter().any(|(_, column)| read.contains(column))
            || level.groupings.iter().any(|(_, column)| read.contains(column))
        {
            return Err(SqlError::new(
                SqlState::GROUPING_ERROR,
                "aggregate functions are not allowed in GROUP BY",
            ));
        }
        if level.windows.iter().any(|(_, column)| read.contains(column)) {
            return Err(SqlError::new(
                SqlState::WINDOWING_ERROR,
                "window functions are not allowed in GROUP BY",
            ));
        }
        Ok(key)
    }

    /// `GROUPING(a, b)`: a bit for each argument that the row's set does not group by.
    pub fn grouping(&mut self, arguments: Vec<Typed>) -> Result<Typed> {
        if !matches!(self.level().clause, Clause::Output | Clause::Having | Clause::WindowArgument) {
            return Err(SqlError::new(SqlState::GROUPING_ERROR, "grouping operations are not allowed here"));
        }
        if arguments.len() > GROUPING_ARGUMENTS_MAX {
            return Err(SqlError::new(
                SqlState::TOO_MANY_ARGUMENTS,
                "GROUPING must have fewer than 32 arguments",
            ));
        }
        let arguments: Vec<_> = arguments.into_iter().map(|value| value.expr).collect();
        let fresh = self.fresh("grouping");
        let groupings = &mut self.level().groupings;
        let earlier =
            groupings.iter().find(|(earlier, _)| *earlier == arguments).map(|(_, column)| column.clone());
        if earlier.is_none() {
            groupings.push((arguments, fresh.clone()));
        }
        Ok(Typed::new(earlier.unwrap_or(fresh).into(), SqlType::Integer))
    }

    /// Groups `plan` by each set of positions in `keys`. The keys that a set lacks are NULL.
    pub fn group_by_sets(
        &mut self,
        plan: LogicalPlan,
        keys: &[Key],
        sets: &[Vec<usize>],
        calls: &Calls,
    ) -> Result<LogicalPlan> {
        let is_unsure = |key: &Key| key.value.expr.is_volatile() || !plans::reads_columns(&key.value.expr);
        if sets.len() > 1 && keys.iter().any(is_unsure) {
            return Err(SqlError::unsupported("grouping sets of constant or volatile values"));
        }
        let plan = if sets.len() > 1 { self.repeatable(plan)? } else { plan };
        let groupings = std::mem::take(&mut self.level().groupings);
        let position = |argument: &Expr| {
            keys.iter().position(|key| key.value.expr == *argument).ok_or_else(|| {
                let message =
                    "arguments to GROUPING must be grouping expressions of the associated query level";
                SqlError::new(SqlState::GROUPING_ERROR, message)
            })
        };
        let results = calls.aggregates.iter().map(|(_, column)| column);
        let outputs = keys.iter().map(|key| &key.column).chain(results.clone());
        let outputs: Vec<&Column> = outputs.chain(groupings.iter().map(|(_, column)| column)).collect();
        let shared: Vec<_> = outputs.iter().map(|column| self.fresh(&column.name)).collect();
        let mut inputs = Vec::new();
        for set in sets {
            let key_value = |(position, key): (usize, &Key)| match set.contains(&position) {
                true => key.column.clone().into(),
                false => plans::null(key.value.sql_type),
            };
            let mut exprs: Vec<Expr> = keys.iter().enumerate().map(key_value).collect();
            exprs.extend(results.clone().cloned().map(Expr::Column));
            for (arguments, _) in &groupings {
                let add_bit = |bits: i32, argument| {
                    Ok::<_, SqlError>(bits << 1 | i32::from(!set.contains(&position(argument)?)))
                };
                exprs.push(lit(arguments.iter().try_fold(0, add_bit)?));
            }
            let (input, own_keys) =
                (self.copy_plan(&plan)?, set.iter().map(|&position| keys[position].clone()));
            let groups = self.group_with_calls(input, own_keys.collect(), calls.clone())?;
            let exprs = exprs.into_iter().zip(&shared).map(|(expr, name)| plans::named(expr, name));
            inputs.push(plans::project(groups, exprs.collect())?);
        }
        let restored =
            shared.into_iter().zip(outputs).map(|(name, column)| plans::named(name.into(), column));
        plans::project(plans::union(inputs)?, restored.collect())
    }
}
