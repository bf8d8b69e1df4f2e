//! Functions that the binder puts together from others, mostly because they must see NULLs.

use arrow::datatypes::DataType;
use datafusion::logical_expr::lit;
use kindred_catalog::{Result, SqlType};

use super::binder::{Binder, Typed};
use super::calls::no_function;
use super::coercion::{Category, Context, category, common_base};
use super::plans::{self, fold};
use crate::semantics::arithmetic::Arithmetic;
use crate::semantics::function::call;
use crate::semantics::regexps;

fn is_text(value: &Typed) -> bool {
    category(value.sql_type) == Category::Text
}

impl Binder<'_> {
    /// `None` if no such function has this name and takes these arguments.
    pub fn composed_function(&mut self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let with = |more: &mut dyn Iterator<Item = Typed>| arguments.iter().cloned().chain(more).collect();
        match (name, arguments) {
            ("format", [template, values @ ..]) if is_text(template) => {
                let texts = self.printed(values)?;
                self.function("format with", vec![template.clone(), texts])
            }
            ("string_to_array", [text, options @ ..])
                if matches!(options.len(), 1 | 2) && arguments.iter().all(is_text) =>
            {
                let options =
                    options.iter().map(|option| self.cast(option.clone(), SqlType::Text, Context::Implicit));
                let options = options.collect::<Result<_>>().and_then(|options| self.array_from(options))?;
                self.function("string_to_array with", vec![text.clone(), options])
            }
            ("quote_literal", [value]) if !is_text(value) => {
                let text = self.cast(value.clone(), SqlType::Text, Context::Explicit)?;
                self.function(name, vec![text])
            }
            ("quote_nullable", [_]) => {
                let quoted = self.function("quote_literal", arguments.to_vec())?;
                Ok(Typed::new(fold(call("coalesce", vec![quoted.expr, lit("NULL")])), SqlType::Text))
            }
            (_, [_, _, given @ ..])
                if let Some(defaults) =
                    regexps::defaults(name).filter(|defaults| given.len() < defaults.len()) =>
            {
                let mut missing =
                    defaults[given.len()..].iter().map(|&text| Typed::unknown(Some(text.into())));
                self.function(name, with(&mut missing))
            }
            ("date_add" | "date_subtract", [_, _]) => {
                self.function(name, with(&mut std::iter::once(Typed::new(self.zone(), SqlType::Text))))
            }
            ("date_trunc", [_, _, _]) | ("make_timestamptz", [_, _, _, _, _, _, _]) => {
                self.function(&format!("{name} at"), arguments.to_vec())
            }
            ("overlaps", [_, _, _, _]) => self.overlaps(arguments),
            ("enum_first" | "enum_last" | "enum_range", [value])
                if let Some(found) = self.scope.relations.catalog().enumeration(value.sql_type)
                    && !value.sql_type.is_array() =>
            {
                let label = |label: &String| Typed::new(lit(label.as_str()), value.sql_type);
                match (name, found.labels.as_slice()) {
                    (_, []) => return Ok(None),
                    ("enum_first", [first, ..]) => Ok(label(first)),
                    ("enum_last", [.., last]) => Ok(label(last)),
                    (_, labels) => self.array_from(labels.iter().map(label).collect()),
                }
            }
            _ => return Ok(None),
        }
        .map(Some)
    }

    /// A `TEXT[]` of the values as they print.
    pub fn printed(&mut self, values: &[Typed]) -> Result<Typed> {
        if values.is_empty() {
            return Ok(Typed::unknown(Some("{}".into())));
        }
        let texts = values.iter().map(|value| self.output_text(value.clone(), SqlType::Text));
        Ok(Typed::new(fold(call("array", texts.collect::<Result<_>>()?)), SqlType::Text.array()))
    }

    /// Takes the start and the end of two periods. Either end may be given as a length.
    fn overlaps(&mut self, bounds: &[Typed]) -> Result<Typed> {
        let is_length = |at: usize| at % 2 == 1 && bounds[at].sql_type == SqlType::Interval;
        let moments = (0..bounds.len()).filter(|&at| !is_length(at)).map(|at| &bounds[at]);
        let sql_type = match common_base("OVERLAPS", moments) {
            Ok(SqlType::Date) => SqlType::TimestampTz,
            Ok(own @ (SqlType::Time | SqlType::Timestamp | SqlType::TimestampTz)) => own,
            _ => return Err(no_function("overlaps", bounds)),
        };
        let mut values: Vec<Typed> = Vec::new();
        for (at, bound) in bounds.iter().cloned().enumerate() {
            values.push(if is_length(at) {
                let start = self.copy(&values[at - 1])?;
                self.arithmetic(start, Arithmetic::Add, bound)?
            } else {
                self.cast(bound, sql_type, Context::Implicit)?
            });
        }
        let counts = values.into_iter().map(|value| fold(plans::cast(value.expr, DataType::Int64)));
        Ok(Typed::new(
            fold(call("overlaps of", vec![fold(call("array", counts.collect()))])),
            SqlType::Boolean,
        ))
    }
}
