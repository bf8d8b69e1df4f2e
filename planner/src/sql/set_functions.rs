//! Functions that return rows. Each computes one list for each of its columns, and the lists are then
//! unnested side by side, the shorter ones padded with NULL.
//!
//! ```text
//! SELECT id, unnest(tags) FROM post        Unnest tag (Project id, tags AS tag (post))
//! ```

use datafusion::common::{Column, NullHandling, UnnestOptions};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::arrays::item_type;
use super::binder::{Binder, Clause, Rows, Typed};
use super::calls::{ambiguous_function, no_function};
use super::coercion::Context;
use super::names::{Named, Names};
use super::parse::syntax_error;
use super::{identifier, plans, type_named};
use crate::semantics::function::call;

/// A list that awaits unnesting, with the column that will hold its items.
pub(super) type Set = (Expr, Column);

/// The names of a function's columns, if it returns rows. An empty one is named after the function.
///
/// Unless `set_call` says otherwise, the list for a column is the overload named `function column`.
fn columns_of(function: &str) -> Option<&'static [&'static str]> {
    let json = function.strip_prefix("jsonb_").or(function.strip_prefix("json_"));
    Some(match (function, json) {
        ("generate_series" | "generate_subscripts" | "unnest" | "regexp_matches", _)
        | ("regexp_split_to_table" | "string_to_table", _)
        | (_, Some("object_keys" | "to_recordset")) => &[""],
        (_, Some("array_elements" | "array_elements_text")) => &["value"],
        (_, Some("each" | "each_text")) => &["key", "value"],
        _ => return None,
    })
}

/// The same plan, started from `left` in place of one empty row, if it only computes and unnests.
///
/// This is a lateral inner join that moves no rows and keeps their order.
pub(super) fn applied_to(left: &LogicalPlan, right: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let localize = |expr: &Expr| {
        plans::replace(expr.clone(), |node| match node {
            Expr::OuterReferenceColumn(_, column) if left.schema().has_column(column) => {
                Some(column.clone().into())
            }
            _ => None,
        })
    };
    match right {
        LogicalPlan::EmptyRelation(empty) if empty.produce_one_row => Ok(Some(left.clone())),
        LogicalPlan::Unnest(unnest) => applied_to(left, &unnest.input)?
            .map(|input| plans::unnest(input, unnest.exec_columns.clone(), unnest.options.clone()))
            .transpose(),
        LogicalPlan::Projection(outputs) => {
            let Some(input) = applied_to(left, &outputs.input)? else { return Ok(None) };
            let exprs = plans::columns_of(left).into_iter().map(Ok).chain(outputs.expr.iter().map(localize));
            plans::project(input, exprs.collect::<Result<_>>()?).map(Some)
        }
        _ => Ok(None),
    }
}

/// The same plan, made to give a row of NULLs where it would give none, if it only unnests lists once.
pub(super) fn never_empty(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let mut below = plan;
    let unnest = loop {
        match below {
            LogicalPlan::Projection(outputs)
                if outputs.expr.iter().all(|expr| expr.try_as_col().is_some()) =>
            {
                below = &outputs.input
            }
            LogicalPlan::Unnest(unnest) => break unnest,
            _ => return Ok(None),
        }
    };
    below = &unnest.input;
    while let LogicalPlan::Projection(outputs) = below {
        below = &outputs.input;
    }
    let has_only_items = plan.schema().columns().iter().all(|column| unnest.exec_columns.contains(column));
    if !has_only_items || !matches!(below, LogicalPlan::EmptyRelation(_)) {
        return Ok(None);
    }
    let options = UnnestOptions::new().with_null_handling(NullHandling::PreserveAndExpandEmpty);
    plans::unnest(LogicalPlan::clone(&unnest.input), unnest.exec_columns.clone(), options).map(Some)
}

impl<'a> Binder<'a> {
    /// `columns_of`, for the catalog's functions too.
    pub fn set_columns(&self, function: &str) -> Option<Vec<&'static str>> {
        columns_of(function).map(<[_]>::to_vec).or_else(|| self.catalog_columns(function))
    }

    /// The items of `list`, once the current level's sets are expanded. Equal lists share a column.
    pub fn items_of(&mut self, list: Expr, sql_type: SqlType) -> Typed {
        let fresh = self.fresh("item");
        let sets = &mut self.level().sets;
        let column = match sets.iter().find(|(earlier, _)| *earlier == list && !list.is_volatile()) {
            Some((_, earlier)) => earlier.clone(),
            None => {
                sets.push((list, fresh.clone()));
                fresh
            }
        };
        Typed::new(column.into(), sql_type)
    }

    fn unnested(&mut self, array: Typed) -> Option<Typed> {
        Some(Typed { origin: array.origin, ..self.items_of(array.expr, item_type(array.sql_type)?) })
    }

    /// A call in the select list, whose rows multiply those of the query.
    pub fn set_in_output(&mut self, name: &str, arguments: &[&'a ast::Expr]) -> Result<Typed> {
        if !matches!(self.level().clause, Clause::Output | Clause::Other("GROUP BY")) {
            return Err(SqlError::unsupported(format_args!("the set-returning function {name} here")));
        }
        let arguments = self.expressions(arguments.iter().copied())?;
        let mut columns = self.set_call(name, arguments)?;
        if columns.len() > 1 { self.record(columns) } else { Ok(columns.remove(0).value) }
    }

    /// Fails if a set has been called since there were `before` of them, as none can be called for only some rows.
    pub fn refuse_sets_since(&mut self, before: usize, construct: &str) -> Result<()> {
        if self.level().sets.len() > before {
            return Err(SqlError::unsupported(format_args!("a set-returning function in {construct}")));
        }
        Ok(())
    }

    /// One value for each of `columns_of(name)`.
    fn set_call(&mut self, name: &str, mut arguments: Vec<Typed>) -> Result<Vec<Named>> {
        let refusal = no_function(name, &arguments);
        let mut columns = Vec::new();
        for column in self.set_columns(name).unwrap_or_default() {
            let list = match (name, arguments.as_slice()) {
                ("generate_series", _) => {
                    return Ok(vec![Named { name: String::new(), value: self.series(arguments)? }]);
                }
                ("unnest", [array]) if array.is_unknown() => Err(ambiguous_function(name, &arguments)),
                ("unnest", [_]) => Ok(arguments.remove(0)),
                ("generate_subscripts", [array, _, reversed @ ..]) if array.sql_type.element().is_some() => {
                    let forward = reversed.is_empty().then(|| Typed::new(lit(false), SqlType::Boolean));
                    arguments.extend(forward);
                    self.of_bounds(name, &arguments)
                }
                ("string_to_table" | "regexp_split_to_table", _) => {
                    self.function(&name.replace("table", "array"), arguments.clone())
                }
                ("json_to_recordset" | "jsonb_to_recordset", _) => return Err(no_definitions()),
                _ => {
                    let copies =
                        arguments.iter().map(|argument| self.copy(argument)).collect::<Result<_>>()?;
                    self.function(&format!("{name} {column}"), copies)
                }
            };
            let list = list.map_err(|error| {
                if error.message.starts_with("function") && error.state != SqlState::AMBIGUOUS_FUNCTION {
                    refusal.clone()
                } else {
                    error
                }
            })?;
            let mut value = self.unnested(list).ok_or_else(|| refusal.clone())?;
            if name == "regexp_matches" {
                value = self.cast(value, SqlType::Text.array(), Context::Explicit)?;
            }
            columns.push(Named { name: column.to_owned(), value });
        }
        Ok(columns)
    }

    /// Any function in `FROM`. Its arguments may read the current level's columns.
    pub fn function_rows(
        &mut self,
        name: &str,
        arguments: &[&'a ast::Expr],
        alias: Option<&ast::TableAlias>,
        with_ordinality: bool,
    ) -> Result<Rows> {
        let bind = |binder: &mut Self| {
            let arguments = binder.expressions(arguments.iter().copied())?;
            let mut columns = binder.function_columns(name, arguments, alias)?;
            let own_name =
                alias.filter(|_| columns.len() == 1).map_or(name.to_owned(), |alias| identifier(&alias.name));
            columns
                .iter_mut()
                .filter(|column| column.name.is_empty())
                .for_each(|column| column.name = own_name.clone());
            let (sets, ordinal) = (std::mem::take(&mut binder.level().sets), binder.fresh("ordinality"));
            if with_ordinality {
                let expr = if sets.is_empty() { lit(1_i64) } else { ordinal.clone().into() };
                columns.push(Named { name: "ordinality".into(), value: Typed::new(expr, SqlType::BigInt) });
            }
            let plan = binder.expand(plans::one_row(), sets, with_ordinality.then_some(ordinal))?;
            let plan = binder.attach_subqueries(plan, columns.iter().map(|column| &column.value.expr))?;
            binder.settle_rows(Rows { plan, columns })
        };
        let rows = self.in_level(Names::default(), Clause::Other("functions in FROM"), bind)?.0;
        if let [only] = rows.columns.as_slice()
            && !name.contains("_to_record")
        {
            let name = alias.map_or(name.to_owned(), |alias| identifier(&alias.name));
            self.lone_values.extend(only.value.expr.try_as_col().map(|column| (name, column.clone())));
        }
        Ok(rows)
    }

    fn function_columns(
        &mut self,
        name: &str,
        arguments: Vec<Typed>,
        alias: Option<&ast::TableAlias>,
    ) -> Result<Vec<Named>> {
        let definitions = alias.iter().flat_map(|alias| &alias.columns);
        let definitions =
            definitions.filter_map(|column| Some((identifier(&column.name), column.data_type.as_ref()?)));
        let definitions =
            definitions.map(|(name, syntax)| Ok((name, type_named(self.scope.relations, syntax)?)));
        let definitions = definitions.collect::<Result<Vec<_>>>()?;
        match name.split_once("_to_record") {
            Some(("json" | "jsonb", "" | "set")) if definitions.is_empty() => Err(no_definitions()),
            Some((kind @ ("json" | "jsonb"), suffix @ ("" | "set"))) if arguments.len() == 1 => {
                let mut object = match suffix {
                    "set" => self.set_call(&format!("{kind}_array_elements"), arguments)?.remove(0).value,
                    _ => self.function(&format!("{kind} itself"), arguments)?,
                };
                object = self.cast(object, SqlType::Json, Context::Explicit)?;
                let field = |(name, to): (String, SqlType)| {
                    Ok(Named { value: self.json_field(&object, &name, to)?, name })
                };
                definitions.into_iter().map(field).collect()
            }
            _ if !definitions.is_empty() => Err(syntax_error(
                "a column definition list is only allowed for functions returning \"record\"",
            )),
            _ if name == "unnest" => {
                let each = arguments.into_iter().map(|array| Ok(self.set_call(name, vec![array])?.remove(0)));
                each.collect()
            }
            _ if self.set_columns(name).is_some() => self.set_call(name, arguments),
            _ => Ok(vec![Named { name: String::new(), value: self.function(name, arguments)? }]),
        }
    }

    /// Expands those of `sets` that `keys` read, and leaves the others for after the grouping.
    pub fn expand_keys(
        &mut self,
        plan: LogicalPlan,
        sets: &mut Vec<Set>,
        keys: &[Vec<Typed>],
    ) -> Result<LogicalPlan> {
        let mut read: Vec<Column> =
            keys.iter().flatten().flat_map(|key| key.expr.column_refs()).cloned().collect();
        for (list, column) in sets.iter().rev() {
            if read.contains(column) {
                read.extend(list.column_refs().into_iter().cloned());
            }
        }
        let early = sets.extract_if(.., |(_, column)| read.contains(column)).collect();
        self.expand(plan, early, None)
    }

    /// Gives each row of `plan` once for each item of the longest list. A list of another's items comes after it.
    pub fn expand(
        &mut self,
        mut plan: LogicalPlan,
        mut sets: Vec<Set>,
        ordinal: Option<Column>,
    ) -> Result<LogicalPlan> {
        if let ([(list, column)], None) = (sets.as_slice(), &ordinal)
            && let Some(counter) = self.streamed_series(list, column)?
        {
            return self.cross_join(plan, counter);
        }
        while !sets.is_empty() {
            let pending: Vec<_> = sets.iter().map(|(_, column)| column.clone()).collect();
            let is_ready =
                |(list, _): &mut Set| list.column_refs().iter().all(|read| !pending.contains(read));
            let ready: Vec<_> = sets.extract_if(.., is_ready).collect();
            plan = self.attach_subqueries(plan, ready.iter().map(|(list, _)| list))?;
            let mut columns: Vec<_> = ready.iter().map(|(_, column)| column.clone()).collect();
            let exprs = [plans::columns_of(&plan), super::aggregates::named_calls(ready)].concat();
            plan = plans::project(plan, exprs)?;
            if let Some(ordinal) = &ordinal {
                let numbers = call("ordinals", columns.iter().cloned().map(Expr::Column).collect());
                let exprs = [plans::columns_of(&plan), vec![plans::named(numbers, ordinal)]].concat();
                plan = plans::project(plan, exprs)?;
                columns.push(ordinal.clone());
            }
            plan = plans::unnest(plan, columns, UnnestOptions::new().with_preserve_nulls(false))?;
        }
        Ok(plan)
    }
}

fn no_definitions() -> SqlError {
    syntax_error("a column definition list is required for functions returning \"record\"")
}
