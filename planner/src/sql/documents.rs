//! The JSON functions that take values of any type. They build text, and their `JSONB` forms cast it.

use datafusion::logical_expr::{Expr, lit};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::aggregates::Input;
use super::arrays::untyped_argument;
use super::binder::{Binder, Typed};
use super::coercion::{Category, Context, category};
use super::expressions::choose;
use super::plans::fold;
use super::records::is_record;
use crate::semantics::function::call;
use crate::semantics::recast::type_operand;

/// Joins texts, with NULL as nothing.
pub(super) fn enclosed(open: &str, parts: Vec<Expr>, close: &str) -> Expr {
    fold(call("concat_ws", [vec![lit(""), lit(open)], parts, vec![lit(close)]].concat()))
}

fn invalid(message: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

/// The type that a name such as `jsonb_agg` is for, and the rest of the name.
fn family(name: &str) -> Option<(SqlType, &str)> {
    let jsonb = name.strip_prefix("jsonb_").map(|rest| (SqlType::Jsonb, rest));
    jsonb.or_else(|| Some((SqlType::Json, name.strip_prefix("json_")?)))
}

impl Binder<'_> {
    fn as_json(&mut self, value: Typed) -> Result<Expr> {
        let mut value = self.settled(value)?;
        if matches!(value.sql_type, SqlType::Reg(_)) {
            value = self.cast(value, SqlType::Text, Context::Explicit)?;
        }
        Ok(fold(call("to_json", vec![value.expr, type_operand(value.sql_type), self.zone()])))
    }

    /// Unlike `to_json`, this gives `null` for NULL.
    pub fn json_text(&mut self, value: Typed) -> Result<Expr> {
        Ok(fold(call("coalesce", vec![self.as_json(value)?, lit("null")])))
    }

    fn json_member(&mut self, key: Typed, value: Typed, to: SqlType) -> Result<Expr> {
        let key = match key.sql_type {
            // Not even a JSON string can be a key.
            SqlType::Json | SqlType::Jsonb => {
                choose(None, [(fold(key.expr.is_null()), lit("null"))], lit("{}"))
            }
            _ => self.json_text(key)?,
        };
        let key = fold(call("json key", vec![key, lit(to == SqlType::Jsonb)]));
        Ok(enclosed("", vec![key, lit(" : "), self.json_text(value)?], ""))
    }

    fn document(&mut self, text: Expr, to: SqlType) -> Result<Typed> {
        Ok(Typed::new(self.convert(Typed::new(text, SqlType::Json), to)?, to))
    }

    /// `None` if no such function has this name and takes these arguments.
    pub fn json_function(&mut self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let listed = |open, parts: Vec<Expr>, close| {
            enclosed(open, parts.into_iter().flat_map(|part| [lit(", "), part]).skip(1).collect(), close)
        };
        let (text, to) = match (name, family(name), arguments) {
            ("to_json" | "to_jsonb" | "array_to_json", _, [value]) if value.is_unknown() => {
                return Err(untyped_argument());
            }
            ("to_json", _, [value]) => (self.as_json(value.clone())?, SqlType::Json),
            ("to_jsonb", _, [value]) => (self.as_json(value.clone())?, SqlType::Jsonb),
            ("row_to_json" | "array_to_json", _, [value, pretty @ ..])
                if pretty.len() < 2
                    && if name == "row_to_json" {
                        is_record(value.sql_type)
                    } else {
                        value.sql_type.element().is_some()
                    } =>
            {
                let text = Typed::new(self.as_json(value.clone())?, SqlType::Json);
                let Some(pretty) = pretty.first() else { return Ok(Some(text)) };
                return self.function("json in lines", vec![text, pretty.clone()]).map(Some);
            }
            (_, Some((to, "build_array")), _) => {
                let items =
                    arguments.iter().map(|value| self.json_text(value.clone())).collect::<Result<_>>()?;
                (listed("[", items, "]"), to)
            }
            (_, Some((to, "build_object")), _) => {
                let (pairs, []) = arguments.as_chunks::<2>() else {
                    return Err(invalid("argument list must have even number of elements"));
                };
                let members =
                    pairs.iter().map(|[key, value]| self.json_member(key.clone(), value.clone(), to));
                (listed("{", members.collect::<Result<_>>()?, "}"), to)
            }
            (_, Some((_, rest @ ("extract_path" | "extract_path_text"))), [document, path @ ..])
                if !path.is_empty() && path.iter().all(|step| category(step.sql_type) == Category::Text) =>
            {
                let document =
                    self.function(&name.replace(&format!("_{rest}"), " itself"), vec![document.clone()])?;
                let steps = path.iter().map(|step| self.cast(step.clone(), SqlType::Text, Context::Implicit));
                let path = steps.collect::<Result<_>>().and_then(|steps| self.array_from(steps))?;
                return self
                    .operator(if rest == "extract_path" { "#>" } else { "#>>" }, vec![document, path])
                    .map(Some);
            }
            _ => return Ok(None),
        };
        self.document(text, to).map(Some)
    }

    /// `json_agg`, `json_object_agg` and their `JSONB` forms.
    pub fn json_aggregate(
        &mut self,
        name: &str,
        arguments: &[Typed],
        input: &Input,
    ) -> Result<Option<Typed>> {
        let mut between = lit(", ");
        let (to, part, [open, close]) = match (family(name), arguments) {
            (Some((_, "agg")), [value]) if value.is_unknown() => return Err(untyped_argument()),
            (Some((to, "agg")), [value]) => {
                if to == SqlType::Json && (is_record(value.sql_type) || value.sql_type.element().is_some()) {
                    between = choose(None, [(fold(self.copy(value)?.expr.is_null()), between)], lit(", \n "));
                }
                (to, self.json_text(value.clone())?, ["[", "]"])
            }
            (Some((to, "object_agg")), [key, value]) => {
                (to, self.json_member(key.clone(), value.clone(), to)?, ["{ ", " }"])
            }
            _ => return Ok(None),
        };
        let joined =
            self.string_agg(Typed::new(part, SqlType::Text), Typed::new(between, SqlType::Text), input)?;
        let text = call("||", vec![call("||", vec![lit(open), joined.expr]), lit(close)]);
        self.document(text, to).map(Some)
    }
}
