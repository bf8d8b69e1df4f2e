//! Rows as values. A record is held as the JSON object that `row_to_json` gives for it, and its type's
//! modifier says which of the statement's lists of fields it has.

use datafusion::logical_expr::{Expr, Operator, lit};
use datafusion::sql::sqlparser::ast::{self, AccessExpr};
use kindred_catalog::{Result, SqlError, SqlState, SqlType, json};

use super::binder::{Binder, Typed};
use super::calls::{Call, wrong_object};
use super::coercion::Context;
use super::expressions::{choose, without_brackets};
use super::identifier;
use super::names::{Named, as_outer, missing_relation};
use super::operators::{boolean, connect, not_if};
use super::parse::syntax_error_near;
use super::plans::{self, fold};
use crate::semantics::function::call;

pub(super) fn is_record(sql_type: SqlType) -> bool {
    matches!(sql_type.element().unwrap_or(sql_type), SqlType::Record(_))
}

/// The items of `(a, b)` or `ROW(a, b)`.
pub(super) fn row_items(expr: &ast::Expr) -> Option<Vec<&ast::Expr>> {
    match without_brackets(expr) {
        ast::Expr::Tuple(items) => Some(items.iter().collect()),
        ast::Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("row") => {
            Some(Call::of(call).ok()?.arguments)
        }
        _ => None,
    }
}

/// The record in `(record).*`, whose star has been quoted for the parser.
pub(super) fn starred(expr: &ast::Expr) -> Option<&ast::Expr> {
    let ast::Expr::CompoundFieldAccess { root, access_chain } = expr else { return None };
    matches!(access_chain.as_slice(), [AccessExpr::Dot(ast::Expr::Identifier(name))] if name.value == "*")
        .then_some(&**root)
}

impl<'a> Binder<'a> {
    pub fn record(&mut self, fields: Vec<Named>) -> Result<Typed> {
        let (mut parts, mut shape) = (Vec::new(), Vec::new());
        for Named { name, value } in fields {
            let (mut label, value) =
                (String::from(if parts.is_empty() { "" } else { "," }), self.settled(value)?);
            json::quote(&name, &mut label);
            shape.push((name, value.visible_type()));
            parts.extend([lit(label + ":"), self.json_text(value)?]);
        }
        let known = self.records.iter().position(|known| *known == shape).unwrap_or(self.records.len());
        self.records.extend((known == self.records.len()).then_some(shape));
        Ok(Typed::new(super::documents::enclosed("{", parts, "}"), SqlType::Record(Some(known as u32))))
    }

    /// `ROW(a, b)`.
    pub fn row(&mut self, values: Vec<Typed>) -> Result<Typed> {
        self.record(
            values
                .into_iter()
                .zip(1..)
                .map(|(value, number)| Named { name: format!("f{number}"), value })
                .collect(),
        )
    }

    /// The name of a table as a value.
    pub fn whole_row(&mut self, alias: &str) -> Result<Typed> {
        let mut levels = self.levels.iter().rev().enumerate();
        let found = levels.find_map(|(distance, level)| {
            Some((distance, level.names.relation(alias)?, &level.names.schema))
        });
        let (distance, relation, schema) = found.ok_or_else(|| missing_relation(alias))?;
        let (mut fields, schema) = (relation.columns.clone(), schema.clone());
        let is_padded =
            |field: &Named| field.value.expr.try_as_col().is_some_and(|column| self.padded.contains(column));
        let is_lone = fields.iter().any(|field| {
            field
                .value
                .expr
                .try_as_col()
                .is_some_and(|column| self.lone_values.contains(&(alias.to_owned(), column.clone())))
        });
        let can_be_absent = fields.iter().any(is_padded);
        for field in &mut fields {
            self.name_value(&field.value)?;
            if distance > 0 {
                field.value = as_outer(field.value.clone(), &schema)?;
            }
        }
        if is_lone {
            return Ok(fields.remove(0).value);
        }
        let all_null =
            connect(Operator::And, fields.iter().map(|field| field.value.expr.clone().is_null()).collect());
        let record = self.record(fields)?;
        let absent = can_be_absent.then(|| (all_null.expr, plans::null(record.sql_type)));
        Ok(Typed { expr: choose(None, absent, record.expr), ..record })
    }

    /// Reads `t.tags[1]` or `(value).field`.
    pub fn accessed(&mut self, root: &'a ast::Expr, mut chain: &'a [AccessExpr]) -> Result<Typed> {
        let mut value = match root {
            ast::Expr::Identifier(first) => {
                let mut parts = vec![first.clone()];
                while let [AccessExpr::Dot(ast::Expr::Identifier(part)), rest @ ..] = chain {
                    parts.push(part.clone());
                    chain = rest;
                }
                self.column(&parts)?
            }
            _ => self.expression(root)?,
        };
        if chain.len() > super::calls::ARGUMENTS_MAX {
            return Err(super::parse::too_complex());
        }
        let mut was_array = false;
        for access in chain {
            let is_array = value.sql_type.element().is_some();
            value = match access {
                AccessExpr::Subscript(_) if was_array => {
                    return Err(kindred_catalog::codec::array::too_many_dimensions());
                }
                // A name's characters count from 0.
                AccessExpr::Subscript(ast::Subscript::Index { index }) if value.sql_type == SqlType::Name => {
                    let (index, one) = (self.expression(index)?, Typed::new(lit(1), SqlType::Integer));
                    let start = self.binary(index, "+", one.clone())?;
                    let character = self.function("substr", vec![value, start, one])?;
                    self.cast(character, SqlType::InternalChar, Context::Explicit)?
                }
                AccessExpr::Subscript(subscript) => self.subscripted(value, subscript)?,
                AccessExpr::Dot(ast::Expr::Identifier(name)) => {
                    let (name, fields) = (identifier(name), self.fields(&value)?);
                    let missing = || {
                        SqlError::new(
                            SqlState::UNDEFINED_COLUMN,
                            format!("could not identify column \"{name}\" in record data type"),
                        )
                    };
                    super::names::find(&fields, &name)?.ok_or_else(missing)?.clone()
                }
                AccessExpr::Dot(other) => return Err(syntax_error_near(other)),
            };
            was_array = is_array;
        }
        Ok(value)
    }

    pub fn fields(&mut self, record: &Typed) -> Result<Vec<Named>> {
        let shape = match record.sql_type {
            SqlType::Record(shape) => shape.and_then(|shape| self.records.get(shape as usize)).cloned(),
            other => return Err(wrong_object(format!("type {other} is not composite"))),
        };
        let shape = shape.ok_or_else(|| SqlError::unsupported("reading the fields of this record"))?;
        if shape
            .iter()
            .enumerate()
            .any(|(at, (name, _))| shape[..at].iter().any(|(earlier, _)| earlier == name))
        {
            return Err(SqlError::unsupported("reading a record that has two fields of one name"));
        }
        shape
            .into_iter()
            .map(|(name, to)| Ok(Named { value: self.json_field(record, &name, to)?, name }))
            .collect()
    }

    /// One member of a JSON object, as a value of any type.
    pub fn json_field(&mut self, object: &Typed, name: &str, to: SqlType) -> Result<Typed> {
        let is_json = |of: SqlType| matches!(of, SqlType::Json | SqlType::Jsonb | SqlType::Record(_));
        let keeps_json = is_json(to.element().unwrap_or(to));
        let operands = vec![self.copy(object)?.expr, lit(name), lit(keeps_json), lit(to.is_array())];
        let text = Typed::new(fold(call("json field", operands)), SqlType::Text);
        match to {
            SqlType::Record(_) => Ok(Typed::new(text.expr, to)),
            _ if is_record(to) => Ok(Typed::new(self.convert(text, SqlType::Json.array())?, to)),
            _ => self
                .convert(text, to.base())
                .and_then(|expr| self.cast(Typed::new(expr, to.base()), to, Context::Assignment)),
        }
    }

    /// Unlike rows that are written out, records are equal where both have a NULL.
    pub fn compare_records(&mut self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        let (own, other) = (self.fields(&left)?, self.fields(&right)?);
        if own.len() != other.len() {
            let message = "cannot compare record types with different numbers of columns";
            return Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message));
        }
        let test = |(own, other): (Named, Named)| {
            Ok(self.compare(own.value, Operator::IsNotDistinctFrom, other.value)?.expr)
        };
        let are_same =
            connect(Operator::And, own.into_iter().zip(other).map(test).collect::<Result<_>>()?).expr;
        let [left, right] = [left, right].map(|record| fold(record.expr.is_null()));
        let if_null = match op {
            Operator::Eq | Operator::NotEq => plans::null(SqlType::Boolean),
            Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => left.clone().and(right.clone()),
            _ => return Err(SqlError::unsupported("ordering records")),
        };
        let is_equal = Typed::new(choose(None, [(left.or(right), if_null)], are_same), SqlType::Boolean);
        Ok(not_if(matches!(op, Operator::NotEq | Operator::IsDistinctFrom), is_equal))
    }

    /// A record is NULL if all of its fields are, and not NULL if none is.
    pub fn null_test(&mut self, operand: &'a ast::Expr, is_null: bool) -> Result<Typed> {
        let test = |value: Typed| fold(if is_null { value.expr.is_null() } else { value.expr.is_not_null() });
        let value = self.expression(operand)?;
        if !matches!(value.sql_type, SqlType::Record(_)) {
            return Ok(boolean(test(value)));
        }
        Ok(connect(Operator::And, self.fields(&value)?.into_iter().map(|field| test(field.value)).collect()))
    }

    /// A record as PostgreSQL prints it, such as `(1,"a b",)`.
    pub fn record_text(&mut self, record: Typed) -> Result<Expr> {
        if record.sql_type.is_array() {
            return Err(SqlError::unsupported("showing an array of records").hint("Use json_agg or to_json."));
        }
        let mut parts = Vec::new();
        for Named { value, .. } in self.fields(&record)? {
            let text = self.output_text(value, SqlType::Text)?;
            parts.extend([
                lit(if parts.is_empty() { "" } else { "," }),
                fold(call("record field", vec![text])),
            ]);
        }
        let absent = (fold(record.expr.is_null()), plans::null(SqlType::Text));
        Ok(choose(None, [absent], super::documents::enclosed("(", parts, ")")))
    }
}
