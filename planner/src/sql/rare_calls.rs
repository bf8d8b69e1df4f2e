//! Calls with named arguments, with `VARIADIC`, or with `RETURNING`.

use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArgumentClause};
use kindred_catalog::{Result, SqlError, SqlType};

use super::binder::{Binder, Typed};
use super::coercion::Context;
use super::{identifier, type_named};

/// The names of the parameters of the functions that PostgreSQL's manual shows with them.
fn parameter_names(function: &str) -> Option<&'static str> {
    Some(match function {
        "jsonb_set" => "jsonb_in path replacement create_if_missing",
        "jsonb_insert" => "jsonb_in path replacement insert_after",
        "json_strip_nulls" | "jsonb_strip_nulls" => "target strip_in_arrays",
        "make_date" | "make_timestamp" | "make_timestamptz" => "year month mday hour min sec timezone",
        "make_time" => "hour min sec",
        "random" => "min max",
        "random_normal" => "mean stddev",
        _ => return None,
    })
}

impl<'a> Binder<'a> {
    /// `None` for a call of any other form.
    pub fn rare_call(&mut self, name: &str, function: &'a ast::Function) -> Result<Option<Typed>> {
        let (ast::FunctionArguments::List(list), None, None) =
            (&function.args, &function.over, &function.filter)
        else {
            return Ok(None);
        };
        let (mut exprs, mut has_names) = (Vec::new(), false);
        for (position, argument) in list.args.iter().enumerate() {
            // Names are taken only in the order of the parameters.
            let is_next = |given: &ast::Ident| match (name, position) {
                ("make_date", 2) => identifier(given) == "day",
                _ => {
                    parameter_names(name).and_then(|names| names.split(' ').nth(position))
                        == Some(identifier(given).as_str())
                }
            };
            match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => exprs.push(expr),
                FunctionArg::Named { name, arg: FunctionArgExpr::Expr(expr), .. } if is_next(name) => {
                    has_names = true;
                    exprs.push(expr);
                }
                _ => return Ok(None),
            }
        }
        match (list.clauses.as_slice(), exprs.as_slice()) {
            ([FunctionArgumentClause::JsonReturningClause(returning)], _) if name == "json_build_object" => {
                let (to, arguments) =
                    (type_named(self.scope.relations, &returning.data_type)?, self.expressions(exprs)?);
                let object = self.function(name, arguments)?;
                self.cast(object, to, Context::Assignment).map(Some)
            }
            ([], [fixed @ .., ast::Expr::Prefixed { prefix, value }]) if identifier(prefix) == "variadic" => {
                let (fixed, array) = (self.expressions(fixed.iter().copied())?, self.expression(value)?);
                self.variadic_call(name, fixed, array).map(Some)
            }
            ([], _) if has_names => {
                self.expressions(exprs).and_then(|arguments| self.function(name, arguments)).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn variadic_call(&mut self, name: &str, fixed: Vec<Typed>, array: Typed) -> Result<Typed> {
        match (name, fixed.as_slice()) {
            ("concat", []) => self.function("array_to_string", vec![array, Typed::text("")]),
            ("concat_ws", [separator]) => self.function("array_to_string", vec![array, separator.clone()]),
            ("format", [template]) if array.sql_type.is_array() => {
                let texts =
                    Typed::new(self.output_text(array, SqlType::Text.array())?, SqlType::Text.array());
                let texts = self.coalesce(vec![texts, Typed::unknown(Some("{}".into()))])?;
                self.function("format with", vec![template.clone(), texts])
            }
            (_, [document])
                if let Some((kind @ ("json" | "jsonb"), rest @ ("" | "_text"))) =
                    name.split_once("_extract_path") =>
            {
                let document = self.function(&format!("{kind} itself"), vec![document.clone()])?;
                self.operator(if rest.is_empty() { "#>" } else { "#>>" }, vec![document, array])
            }
            _ => Err(SqlError::unsupported(format_args!("VARIADIC in a call of {name}"))),
        }
    }
}
