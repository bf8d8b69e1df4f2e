//! Scalar expressions: from each form of syntax to the operator, function or cast that it means.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Case, Expr, Operator, lit};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, UnaryOperator, Value};
use kindred_catalog::{Result, SqlError, SqlType};

use super::binder::{Binder, Typed};
use super::coercion::{Context, common_base, narrow, sort_key};
use super::operators::{boolean, comparison_named, connect, not_if, symbol_of};
use super::parse::{syntax_error, syntax_error_near};
use super::records::row_items;
use super::{identifier, plans, type_named};

pub(super) fn trim_function(side: Option<&ast::TrimWhereField>) -> &'static str {
    match side {
        Some(ast::TrimWhereField::Leading) => "ltrim",
        Some(ast::TrimWhereField::Trailing) => "rtrim",
        Some(ast::TrimWhereField::Both) | None => "btrim",
    }
}

/// The text of a string constant, however it is quoted.
pub(super) fn string_of(value: &Value) -> Option<&str> {
    match value {
        Value::SingleQuotedString(text)
        | Value::EscapedStringLiteral(text)
        | Value::UnicodeStringLiteral(text) => Some(text),
        Value::DollarQuotedString(quoted) => Some(&quoted.value),
        _ => None,
    }
}

pub(super) fn without_brackets(mut expr: &ast::Expr) -> &ast::Expr {
    while let ast::Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

pub(super) fn is_keyword(expr: &ast::Expr, word: &str) -> bool {
    matches!(expr, ast::Expr::Identifier(name) if name.quote_style.is_none() && name.value.eq_ignore_ascii_case(word))
}

impl<'a> Binder<'a> {
    pub fn expression(&mut self, expr: &'a ast::Expr) -> Result<Typed> {
        self.nested(|binder| binder.operation(expr)).map_err(|error| super::parse::at_expression(error, expr))
    }

    pub fn expressions(&mut self, exprs: impl IntoIterator<Item = &'a ast::Expr>) -> Result<Vec<Typed>> {
        exprs.into_iter().map(|expr| self.expression(expr)).collect()
    }

    pub fn condition(&mut self, expr: &'a ast::Expr, construct: &str) -> Result<Expr> {
        let value = self.expression(expr)?;
        self.require(value, SqlType::Boolean, construct)
    }

    fn operation(&mut self, expr: &'a ast::Expr) -> Result<Typed> {
        use ast::Expr as Syntax;
        match expr {
            Syntax::Identifier(_) if is_keyword(expr, "default") => {
                Err(syntax_error("DEFAULT is not allowed in this context"))
            }
            Syntax::Identifier(name)
                if is_keyword(expr, "current_schema") || is_keyword(expr, "current_role") =>
            {
                self.function(&identifier(name), Vec::new())
            }
            Syntax::Identifier(name) => self.column(std::slice::from_ref(name)),
            Syntax::CompoundIdentifier(parts) => self.column(parts),
            Syntax::Value(value) => self.literal(&value.value),
            Syntax::Nested(inner) => self.expression(inner),
            Syntax::BinaryOp { op: BinaryOperator::And, .. } => {
                self.chain(expr, &BinaryOperator::And, Operator::And)
            }
            Syntax::BinaryOp { op: BinaryOperator::Or, .. } => {
                self.chain(expr, &BinaryOperator::Or, Operator::Or)
            }
            Syntax::BinaryOp { left, op: BinaryOperator::Assignment, right } => self.with_item(left, right),
            Syntax::BinaryOp { left, op, right } => {
                match (row_items(left), symbol_of(op), row_items(right)) {
                    (_, symbol, _) if let Some(op) = comparison_named(&symbol) => {
                        self.comparison(left, op, right)
                    }
                    (Some(left), _, Some(right)) if *op == BinaryOperator::Overlaps => {
                        let bounds = self.expressions([left, right].concat())?;
                        self.function("overlaps", bounds)
                    }
                    (_, symbol, _) => {
                        let (left, right) = (self.expression(left)?, self.expression(right)?);
                        self.binary(left, &symbol, right)
                    }
                }
            }
            Syntax::UnaryOp { op, expr } => match (op, without_brackets(expr)) {
                (
                    UnaryOperator::Minus,
                    Syntax::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }),
                ) => self.number(&format!("-{digits}")),
                _ => {
                    let value = self.expression(expr)?;
                    self.unary(*op, value)
                }
            },
            Syntax::Cast {
                kind: ast::CastKind::Cast | ast::CastKind::DoubleColon,
                expr,
                data_type,
                array,
                format: None,
            } => {
                let named = type_named(self.scope.relations, data_type)?;
                let to = if *array { super::type_names::with_brackets(named)? } else { named };
                let value = match without_brackets(expr) {
                    Syntax::Array(items) => self.array(items, Some(to))?,
                    _ => self.expression(expr)?,
                };
                self.cast(value, to, Context::Explicit)
            }
            Syntax::TypedString(ast::TypedString { data_type, value, uses_odbc_syntax: false }) => {
                let text = string_of(&value.value).ok_or_else(|| syntax_error_near(value))?;
                let to = match data_type {
                    ast::DataType::Char(None) | ast::DataType::Character(None) => SqlType::Char(None),
                    _ => type_named(self.scope.relations, data_type)?,
                };
                self.cast(Typed::unknown(Some(text.to_owned())), to, Context::Explicit)
            }
            Syntax::Interval(interval) => self.interval(interval),
            Syntax::Case { operand, conditions, else_result, .. } => {
                let sets = self.level().sets.len();
                let value = self.case(operand.as_deref(), conditions, else_result.as_deref())?;
                self.refuse_sets_since(sets, "CASE").map(|()| value)
            }
            Syntax::Function(call) => self.call(call),
            Syntax::Subquery(query) => self.scalar_subquery(query),
            Syntax::Collate { expr, collation } => {
                let value = self.expression(expr)?;
                super::type_names::check_collation(collation, value.sql_type).map(|()| value)
            }
            _ => self.predicate(expr),
        }
    }

    fn predicate(&mut self, expr: &'a ast::Expr) -> Result<Typed> {
        use ast::Expr as Syntax;
        match expr {
            Syntax::IsNull(operand) => self.null_test(operand, true),
            Syntax::IsNotNull(operand) => self.null_test(operand, false),
            Syntax::IsTrue(operand) => Ok(boolean(self.condition(operand, "IS TRUE")?.is_true())),
            Syntax::IsNotTrue(operand) => Ok(boolean(self.condition(operand, "IS NOT TRUE")?.is_not_true())),
            Syntax::IsFalse(operand) => Ok(boolean(self.condition(operand, "IS FALSE")?.is_false())),
            Syntax::IsNotFalse(operand) => {
                Ok(boolean(self.condition(operand, "IS NOT FALSE")?.is_not_false()))
            }
            Syntax::IsUnknown(operand) => Ok(boolean(self.condition(operand, "IS UNKNOWN")?.is_null())),
            Syntax::IsNotUnknown(operand) => {
                Ok(boolean(self.condition(operand, "IS NOT UNKNOWN")?.is_not_null()))
            }
            Syntax::IsDistinctFrom(left, right) => self.comparison(left, Operator::IsDistinctFrom, right),
            Syntax::IsNotDistinctFrom(left, right) => {
                self.comparison(left, Operator::IsNotDistinctFrom, right)
            }
            Syntax::Between { expr, negated, low, high } => {
                Ok(not_if(*negated, self.between(expr, low, high)?))
            }
            Syntax::InList { expr, list, negated } => Ok(not_if(*negated, self.membership(expr, list)?)),
            Syntax::Like { negated, any: false, expr: text, pattern, escape_char }
            | Syntax::ILike { negated, any: false, expr: text, pattern, escape_char } => {
                let (text, pattern) = (self.expression(text)?, self.expression(pattern)?);
                let escape = escape_char.as_ref().map(|escape| self.literal(&escape.value)).transpose()?;
                Ok(not_if(*negated, self.like(text, pattern, escape, matches!(expr, Syntax::ILike { .. }))?))
            }
            Syntax::SimilarTo { negated, expr, pattern, escape_char } => {
                let (text, pattern) = (self.expression(expr)?, self.expression(pattern)?);
                let escape = escape_char
                    .as_ref()
                    .map_or(Ok(Typed::text("\\")), |escape| self.literal(&escape.value))?;
                let pattern = self.function("similar_to_escape", vec![pattern, escape])?;
                Ok(not_if(*negated, self.regex_match(text, "~", pattern)?))
            }
            Syntax::Exists { subquery, negated } => Ok(not_if(*negated, self.exists_subquery(subquery)?)),
            Syntax::InSubquery { expr, subquery, negated } => {
                Ok(not_if(*negated, self.any_subquery(expr, Operator::Eq, subquery)?))
            }
            Syntax::AnyOp { left, compare_op, right, .. } => {
                self.quantified(left, &symbol_of(compare_op), right, false)
            }
            Syntax::AllOp { left, compare_op, right } => {
                self.quantified(left, &symbol_of(compare_op), right, true)
            }
            _ => self.keyword_function(expr),
        }
    }

    /// Functions with a syntax of their own.
    fn keyword_function(&mut self, expr: &'a ast::Expr) -> Result<Typed> {
        use ast::Expr as Syntax;
        let whole = &ast::CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime);
        let (name, arguments) = match expr {
            Syntax::Extract { field, syntax: ast::ExtractSyntax::From, expr } => {
                let field = match field {
                    ast::DateTimeField::Custom(name) => name.value.clone(),
                    _ => field.to_string(),
                };
                ("extract", vec![Typed::text(field), self.expression(expr)?])
            }
            Syntax::AtTimeZone { timestamp, time_zone } => {
                ("timezone", self.expressions([&**time_zone, timestamp])?)
            }
            Syntax::Ceil { expr, field } if field == whole => ("ceil", vec![self.expression(expr)?]),
            Syntax::Floor { expr, field } if field == whole => ("floor", vec![self.expression(expr)?]),
            Syntax::Position { expr, r#in } => ("position", self.expressions([&**r#in, expr])?),
            Syntax::Substring { expr, substring_from, substring_for, shorthand, .. } => {
                let mut arguments = vec![self.expression(expr)?];
                match substring_from {
                    Some(start) => arguments.push(self.expression(start)?),
                    None if substring_for.is_some() => arguments.push(Typed::new(lit(1), SqlType::Integer)),
                    None => {}
                }
                arguments.extend(self.expressions(substring_for.as_deref())?);
                (if *shorthand { "substr" } else { "substring" }, arguments)
            }
            Syntax::Trim { trim_where, trim_what, expr, trim_characters } => {
                let operands =
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten());
                (trim_function(trim_where.as_ref()), self.expressions(operands)?)
            }
            Syntax::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
                let operands =
                    [&**expr, overlay_what, overlay_from].into_iter().chain(overlay_for.as_deref());
                ("overlay", self.expressions(operands)?)
            }
            Syntax::Tuple(values) => return self.expressions(values).and_then(|values| self.row(values)),
            Syntax::QualifiedWildcard(name, _) => {
                return self.whole_row(&super::parse::qualified_name(name)?.1);
            }
            Syntax::Array(items) => return self.array(items, None),
            Syntax::CompoundFieldAccess { root, access_chain } => return self.accessed(root, access_chain),
            _ => return Err(SqlError::unsupported(format_args!("the expression {:.60}", expr.to_string()))),
        };
        self.function(name, arguments)
    }

    pub fn literal(&mut self, value: &Value) -> Result<Typed> {
        match value {
            Value::Null => Ok(Typed::unknown(None)),
            Value::NationalStringLiteral(text) => {
                self.cast(Typed::unknown(Some(text.clone())), SqlType::Char(None), Context::Explicit)
            }
            Value::Boolean(value) => Ok(Typed::new(lit(*value), SqlType::Boolean)),
            Value::Number(digits, _) => self.number(digits),
            Value::Placeholder(name) => match name.strip_prefix('$').map(str::parse::<usize>) {
                Some(Ok(number)) => self.parameter(number.wrapping_sub(1)),
                _ => Err(syntax_error_near(name)),
            },
            _ => match string_of(value) {
                Some(text) => Ok(Typed::unknown(Some(text.to_owned()))),
                None => Err(SqlError::unsupported(format_args!("the literal {:.60}", value.to_string()))),
            },
        }
    }

    /// A number is an `INTEGER` or a `BIGINT` if it is written as one and fits, and else a `NUMERIC`.
    fn number(&mut self, digits: &str) -> Result<Typed> {
        let whole =
            if digits.contains('_') { digits.replace('_', "").parse() } else { digits.parse::<i64>() };
        Ok(match whole.map(|whole| (whole, i32::try_from(whole))) {
            Ok((_, Ok(small))) => Typed::new(lit(small), SqlType::Integer),
            Ok((whole, _)) => Typed::new(lit(whole), SqlType::BigInt),
            Err(_) => narrow(Typed::literal(
                self.read_literal(digits, SqlType::Numeric(None))?,
                SqlType::Numeric(None),
            )),
        })
    }

    fn interval(&mut self, interval: &ast::Interval) -> Result<Typed> {
        let text = match &*interval.value {
            ast::Expr::Value(value) => string_of(&value.value),
            _ => None,
        };
        let text = text.ok_or_else(|| syntax_error_near(&interval.value))?;
        let is_plain = interval.last_field.is_none() && interval.leading_precision.is_none();
        let text = match &interval.leading_field {
            None => text.to_owned(),
            Some(unit) if is_plain && text.trim().parse::<i64>().is_ok() => format!("{text} {unit}"),
            Some(_) => return Err(SqlError::unsupported("an interval restricted to some of its fields")),
        };
        self.cast(Typed::unknown(Some(text)), SqlType::Interval, Context::Explicit)
    }

    /// Reads `a OR b OR c` in a loop, however long it is.
    fn chain(&mut self, mut expr: &'a ast::Expr, link: &BinaryOperator, op: Operator) -> Result<Typed> {
        let mut operands = Vec::new();
        while let ast::Expr::BinaryOp { left, op, right } = expr
            && op == link
        {
            operands.push(&**right);
            expr = left;
        }
        operands.push(expr);
        let construct = link.to_string();
        let conditions = operands.into_iter().rev().map(|operand| self.condition(operand, &construct));
        Ok(connect(op, conditions.collect::<Result<_>>()?))
    }

    fn comparison(&mut self, left: &'a ast::Expr, op: Operator, right: &'a ast::Expr) -> Result<Typed> {
        if let (Some(left), Some(right)) = (row_items(left), row_items(right)) {
            return self.compare_rows(&left, op, &right);
        }
        if let (Some(left), ast::Expr::Subquery(query)) = (row_items(left), right) {
            let (right, left) = (self.row_subquery(query, left.len())?, self.expressions(left)?);
            return self.compare_lists(&left, op, &right);
        }
        let (left, right) = (self.expression(left)?, self.expression(right)?);
        self.compare_values(left, op, right)
    }

    fn compare_rows(
        &mut self,
        left: &[&'a ast::Expr],
        op: Operator,
        right: &[&'a ast::Expr],
    ) -> Result<Typed> {
        if left.len() != right.len() {
            return Err(syntax_error("unequal number of entries in row expressions"));
        }
        let (left, right) =
            (self.expressions(left.iter().copied())?, self.expressions(right.iter().copied())?);
        self.compare_lists(&left, op, &right)
    }

    fn compare_values(&mut self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        match (left.sql_type, right.sql_type) {
            (SqlType::Record(_), SqlType::Record(_)) => self.compare_records(left, op, right),
            _ => self.compare(left, op, right),
        }
    }

    /// Rows compare by their first unequal pair.
    pub fn compare_lists(&mut self, left: &[Typed], op: Operator, right: &[Typed]) -> Result<Typed> {
        let mut pairs = left.iter().cloned().zip(right.iter().cloned());
        let needs_all = matches!(op, Operator::Eq | Operator::IsNotDistinctFrom);
        if needs_all || matches!(op, Operator::NotEq | Operator::IsDistinctFrom) {
            let tests = pairs
                .map(|(left, right)| Ok(self.compare_values(left, op, right)?.expr))
                .collect::<Result<_>>()?;
            return Ok(connect(if needs_all { Operator::And } else { Operator::Or }, tests));
        }
        let Some((first, second)) = pairs.next() else { return Err(syntax_error_near(")")) };
        if left.len() == 1 {
            return self.compare(first, op, second);
        }
        let strict = if matches!(op, Operator::Lt | Operator::LtEq) { Operator::Lt } else { Operator::Gt };
        let copies = (self.copy(&first)?, self.copy(&second)?);
        let decided = self.compare(copies.0, strict, copies.1)?;
        let tied = self.compare(first, Operator::Eq, second)?;
        let rest = self.nested(|binder| binder.compare_lists(&left[1..], op, &right[1..]))?;
        let unsure = tied.expr.clone().is_null().and(plans::null(SqlType::Boolean));
        Ok(connect(
            Operator::Or,
            vec![decided.expr, connect(Operator::And, vec![tied.expr, rest.expr]).expr, unsure],
        ))
    }

    fn membership(&mut self, value: &'a ast::Expr, list: &'a [ast::Expr]) -> Result<Typed> {
        if row_items(value).is_none() {
            let (value, items) = (self.expression(value)?, self.expressions(list)?);
            return self.in_list(value, items);
        }
        let test = |item: &'a ast::Expr| {
            let equal = self.comparison(value, Operator::Eq, item)?;
            Ok(self.copy(&equal)?.expr)
        };
        Ok(connect(Operator::Or, list.iter().map(test).collect::<Result<_>>()?))
    }

    fn between(&mut self, value: &'a ast::Expr, low: &'a ast::Expr, high: &'a ast::Expr) -> Result<Typed> {
        let (is_symmetric, low) = match low {
            ast::Expr::Prefixed { prefix, value } => (identifier(prefix) == "symmetric", &**value),
            _ => (false, low),
        };
        let (value, low, high) = (self.expression(value)?, self.expression(low)?, self.expression(high)?);
        let mut ranges = Vec::new();
        for bounds in [[&low, &high], [&high, &low]].into_iter().take(1 + usize::from(is_symmetric)) {
            let test = |(op, bound)| {
                let (value, bound) = (self.copy(&value)?, self.copy(bound)?);
                Ok(self.compare(value, op, bound)?.expr)
            };
            let tests = [Operator::GtEq, Operator::LtEq].into_iter().zip(bounds).map(test);
            ranges.push(connect(Operator::And, tests.collect::<Result<_>>()?).expr);
        }
        Ok(connect(Operator::Or, ranges))
    }

    fn case(
        &mut self,
        operand: Option<&'a ast::Expr>,
        branches: &'a [ast::CaseWhen],
        otherwise: Option<&'a ast::Expr>,
    ) -> Result<Typed> {
        let (operand, tests) = match operand {
            Some(operand) => self.case_values(operand, branches)?,
            None => {
                let tests = branches.iter().map(|branch| self.condition(&branch.condition, "CASE/WHEN"));
                (None, tests.collect::<Result<_>>()?)
            }
        };
        // PostgreSQL weighs the type of ELSE first.
        let mut results = vec![otherwise.map_or(Ok(Typed::unknown(None)), |expr| self.expression(expr))?];
        results.extend(self.expressions(branches.iter().map(|branch| &branch.result))?);
        let (mut results, unified) = self.unify("CASE", results)?;
        let otherwise = results.remove(0);
        Ok(Typed { expr: choose(operand, tests.into_iter().zip(results), otherwise), ..unified })
    }

    /// The operand and values of `CASE x WHEN ...`, which computes `x` once.
    fn case_values(
        &mut self,
        operand: &'a ast::Expr,
        branches: &'a [ast::CaseWhen],
    ) -> Result<(Option<Expr>, Vec<Expr>)> {
        let operand = self.expression(operand)?;
        let mut values = vec![self.settled(operand)?];
        values.extend(self.expressions(branches.iter().map(|branch| &branch.condition))?);
        if !values[0].expr.is_volatile() {
            let operand = values.remove(0);
            let test = |value| {
                let operand = self.copy(&operand)?;
                Ok(self.compare(operand, Operator::Eq, value)?.expr)
            };
            return Ok((None, values.into_iter().map(test).collect::<Result<_>>()?));
        }
        let base = common_base("CASE", &values)?;
        let mut keys = self.comparable(values, base)?;
        if matches!(base, SqlType::Real | SqlType::Double) {
            keys = keys.into_iter().map(|value| sort_key(value, base)).collect();
        }
        Ok((Some(keys.remove(0)), keys))
    }
}

/// A `CASE`, without the branches that constants rule out.
pub(super) fn choose(
    operand: Option<Expr>,
    branches: impl IntoIterator<Item = (Expr, Expr)>,
    mut otherwise: Expr,
) -> Expr {
    let mut open = Vec::new();
    for (test, result) in branches {
        match test.as_literal().filter(|_| operand.is_none()) {
            Some(ScalarValue::Boolean(Some(true))) => {
                otherwise = result;
                break;
            }
            Some(_) => {}
            None => open.push((Box::new(test), Box::new(result))),
        }
    }
    if open.is_empty() {
        return otherwise;
    }
    Expr::Case(Case::new(operand.map(Box::new), open, Some(Box::new(otherwise))))
}
