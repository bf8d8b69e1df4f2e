//! Operators: which one a pair of types means, and the expression that computes it.

use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{Expr, Like, Operator, binary_expr, lit};
use datafusion::sql::sqlparser::ast::{BinaryOperator, UnaryOperator};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Typed};
use super::coercion::{Category, Context, category, common_base, is_integer, narrow, sort_key, wider};
use super::plans::{self, fold};
use crate::semantics::arithmetic::{self, Arithmetic};
use crate::semantics::function::call;
use crate::semantics::guards::balanced;
use crate::semantics::overloads;

/// An operator as it is written, also inside `OPERATOR(pg_catalog.+)`.
pub(super) fn symbol_of(op: &BinaryOperator) -> String {
    match op {
        BinaryOperator::PGCustomBinaryOperator(parts) => {
            parts.join(".").trim_start_matches("pg_catalog.").to_owned()
        }
        _ => op.to_string(),
    }
}

pub(super) fn comparison_named(symbol: &str) -> Option<Operator> {
    Some(match symbol {
        "=" => Operator::Eq,
        "<>" => Operator::NotEq,
        "<" => Operator::Lt,
        "<=" => Operator::LtEq,
        ">" => Operator::Gt,
        ">=" => Operator::GtEq,
        _ => return None,
    })
}

pub(super) fn boolean(expr: Expr) -> Typed {
    Typed::new(fold(expr), SqlType::Boolean)
}

pub(super) fn not_if(negated: bool, value: Typed) -> Typed {
    if negated { boolean(!value.expr) } else { value }
}

/// Joins conditions with `AND` or `OR`, dropping constants that decide nothing.
pub(super) fn connect(op: Operator, mut conditions: Vec<Expr>) -> Typed {
    let (decisive, neutral) = (lit(op == Operator::Or), lit(op == Operator::And));
    if conditions.contains(&decisive) {
        return Typed::new(decisive, SqlType::Boolean);
    }
    conditions.retain(|condition| *condition != neutral);
    Typed::new(balanced(op, conditions).unwrap_or(neutral), SqlType::Boolean)
}

pub(super) fn no_operator(symbol: impl std::fmt::Display, operands: &[Typed]) -> SqlError {
    SqlError::new(
        SqlState::UNDEFINED_FUNCTION,
        format!("operator does not exist: {}", spell(symbol, operands)),
    )
    .hint("No operator matches the given name and argument types. You might need to add explicit type casts.")
}

pub(super) fn ambiguous_operator(symbol: impl std::fmt::Display, operands: &[Typed]) -> SqlError {
    SqlError::new(
        SqlState::AMBIGUOUS_FUNCTION,
        format!("operator is not unique: {}", spell(symbol, operands)),
    )
    .hint("Could not choose a best candidate operator. You might need to add explicit type casts.")
}

fn spell(symbol: impl std::fmt::Display, operands: &[Typed]) -> String {
    match operands {
        [left, right] => format!("{} {symbol} {}", left.type_name(), right.type_name()),
        _ => format!("{symbol} {}", operands.first().map_or("", Typed::type_name)),
    }
}

/// The type in which an operator combines two values of one category. An unknown value takes the
/// other's type, and `REAL` meets any other number as `DOUBLE PRECISION`.
pub(super) fn operand_type(left: &Typed, right: &Typed) -> Option<SqlType> {
    let (first, second) = match (left.known_type(), right.known_type()) {
        (Some(first), Some(second)) => (first, second),
        (Some(only), None) | (None, Some(only)) => (only, only),
        (None, None) => return Some(SqlType::Text),
    };
    let either = |sql_type| first == sql_type || second == sql_type;
    Some(match wider(first, second) {
        None if either(SqlType::Time) && either(SqlType::Interval) => SqlType::Interval,
        None | Some(SqlType::Json | SqlType::Record(_) | SqlType::Void) => return None,
        Some(SqlType::Real) if first != second => SqlType::Double,
        Some(SqlType::Reg(_)) if !left.is_unknown() && !right.is_unknown() => SqlType::Oid,
        Some(SqlType::Array(_)) if first.element() != second.element() => return None,
        Some(_) if either(SqlType::Char(None)) && either(SqlType::Varchar(None)) => SqlType::Char(None),
        Some(common) if category(common) == Category::Text && first != second => SqlType::Text,
        Some(SqlType::Varchar(_)) => SqlType::Text,
        Some(common) => common,
    })
}

impl Binder<'_> {
    pub fn binary(&mut self, left: Typed, symbol: &str, right: Typed) -> Result<Typed> {
        if let Some(comparison) = comparison_named(symbol) {
            return self.compare(left, comparison, right);
        }
        if let Some(op) = Arithmetic::ALL.into_iter().find(|op| op.symbol() == symbol) {
            return self.arithmetic(left, op, right);
        }
        if let Some(result) = self.array_operator(symbol, &left, &right)? {
            return Ok(result);
        }
        let (is_negated, plain) = symbol.strip_prefix('!').map_or((false, symbol), |plain| (true, plain));
        match symbol {
            "||" => self.concatenate(left, right),
            "~~" | "!~~" | "~~*" | "!~~*" => {
                Ok(not_if(is_negated, self.like(left, right, None, plain == "~~*")?))
            }
            "~" | "!~" | "~*" | "!~*" => Ok(not_if(is_negated, self.regex_match(left, plain, right)?)),
            "&" | "|" | "#" => match operand_type(&left, &right).filter(|&both| is_integer(both)) {
                Some(both) => {
                    let operands = vec![
                        self.cast(left, both, Context::Implicit)?,
                        self.cast(right, both, Context::Implicit)?,
                    ];
                    self.operator(symbol, operands)
                }
                None => Err(no_operator(symbol, &[left, right])),
            },
            _ if symbol.starts_with(|first: char| first.is_ascii_punctuation())
                && overloads::named(overloads::usual_name(symbol)).next().is_some() =>
            {
                self.operator(symbol, vec![left, right])
            }
            "&&" => Err(no_operator(symbol, &[left, right])),
            _ => Err(SqlError::unsupported(format_args!("operator {symbol}"))),
        }
    }

    pub fn regex_match(&mut self, mut text: Typed, symbol: &str, pattern: Typed) -> Result<Typed> {
        if let SqlType::Char(_) = text.sql_type {
            text = Typed::new(self.padded_text(text)?, SqlType::Text);
        }
        self.operator(symbol, vec![text, pattern])
    }

    pub fn unary(&mut self, op: UnaryOperator, value: Typed) -> Result<Typed> {
        match op {
            UnaryOperator::Not => Ok(boolean(!self.require(value, SqlType::Boolean, "NOT")?)),
            UnaryOperator::Plus | UnaryOperator::Minus => match value.known_type().map(category) {
                Some(Category::Number) if op == UnaryOperator::Plus => {
                    Ok(Typed::new(value.expr, value.sql_type))
                }
                Some(Category::Number) => {
                    Ok(Typed::new(fold(call("negate", vec![value.expr])), value.sql_type))
                }
                Some(Category::Interval) if op == UnaryOperator::Minus => self.operator("-", vec![value]),
                Some(_) => Err(no_operator(op, &[value])),
                None => Err(ambiguous_operator(op, &[value])),
            },
            UnaryOperator::BitwiseNot => self.operator("~", vec![value]),
            UnaryOperator::PGAbs => self.function("abs", vec![value]),
            UnaryOperator::PGSquareRoot | UnaryOperator::PGCubeRoot => {
                let value = self.cast(value, SqlType::Double, Context::Implicit)?;
                self.function(if op == UnaryOperator::PGSquareRoot { "sqrt" } else { "cbrt" }, vec![value])
            }
            _ => Err(SqlError::unsupported(format_args!("operator {op}"))),
        }
    }

    pub fn compare(&mut self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        let (left, right) = self.comparable_pair(left, op, right)?;
        Ok(boolean(binary_expr(left, op, right)))
    }

    pub fn comparable_pair(&mut self, left: Typed, op: Operator, right: Typed) -> Result<(Expr, Expr)> {
        if super::records::is_record(left.sql_type) && super::records::is_record(right.sql_type) {
            return Err(SqlError::unsupported("comparing records"));
        }
        let Some(base) = operand_type(&left, &right) else {
            let symbol = match op {
                Operator::NotEq => "<>".to_owned(),
                Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => "=".to_owned(),
                _ => op.to_string(),
            };
            return Err(no_operator(symbol, &[left, right]));
        };
        if base.enum_id().is_some()
            && matches!(op, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq)
        {
            let (left, right) = (self.convert(left, base)?, self.convert(right, base)?);
            return Ok((self.ordering(left, base), self.ordering(right, base)));
        }
        let mut pair = match op {
            Operator::Eq | Operator::NotEq => self.equatable(vec![left, right], base)?,
            _ => self.comparable(vec![left, right], base)?,
        };
        Ok((pair.remove(0), pair.remove(0)))
    }

    /// Like `comparable`, for equality alone. Values that are all one `CHAR(n)` need not be trimmed.
    fn equatable(&mut self, values: Vec<Typed>, base: SqlType) -> Result<Vec<Expr>> {
        let own = values.iter().find(|value| value.constant().is_none()).map(|value| value.sql_type);
        if let (SqlType::Char(None), Some(own @ SqlType::Char(Some(_)))) = (base, own)
            && values.iter().all(|value| value.sql_type == own || value.constant().is_some())
        {
            let mut padded = Vec::new();
            for value in values.iter().cloned() {
                let value =
                    if value.sql_type == own { value } else { self.cast(value, base, Context::Implicit)? };
                let is_constant = value.constant().is_some();
                // A constant that is too long stays a cast that would fail.
                padded.push(
                    Some(self.convert(value, own)?)
                        .filter(|expr| !is_constant || expr.as_literal().is_some()),
                );
            }
            if let Some(exprs) = padded.into_iter().collect() {
                return Ok(exprs);
            }
        }
        self.comparable(values, base)
    }

    pub fn in_list(&mut self, value: Typed, items: Vec<Typed>) -> Result<Typed> {
        let (constants, mut others): (Vec<_>, Vec<_>) =
            items.into_iter().partition(|item| item.constant().is_some());
        let mut tests = Vec::new();
        match common_base("IN", std::iter::once(&value).chain(&constants)) {
            Ok(base) if constants.len() > 1 && !matches!(base, SqlType::Json | SqlType::Record(_)) => {
                let values = std::iter::once(self.copy(&value)?).chain(constants).collect();
                let mut list = self.equatable(values, base)?;
                if matches!(base, SqlType::Real | SqlType::Double) {
                    list = list.into_iter().map(|item| sort_key(item, base)).collect();
                }
                tests.push(fold(Expr::InList(InList::new(Box::new(list.remove(0)), list, false))));
            }
            _ => others.extend(constants),
        }
        if tests.len() + others.len() > 1 && value.expr.is_volatile() {
            return Err(SqlError::unsupported("a volatile value IN a list that is not constant"));
        }
        for item in others {
            let value = self.copy(&value)?;
            tests.push(self.compare(value, Operator::Eq, item)?.expr);
        }
        Ok(connect(Operator::Or, tests))
    }

    pub fn arithmetic(&mut self, left: Typed, op: Arithmetic, right: Typed) -> Result<Typed> {
        if left.is_unknown() && right.is_unknown() {
            return Err(ambiguous_operator(op.symbol(), &[left, right]));
        }
        let Some(base) = operand_type(&left, &right).filter(|&base| category(base) == Category::Number)
        else {
            return self.operator(op.symbol(), vec![left, right]);
        };
        if op == Arithmetic::Modulo && matches!(base, SqlType::Real | SqlType::Double) {
            return Err(no_operator("%", &[left, right]));
        }
        // The kernels widen integer columns as they go, which saves a pass over them.
        let mut operand = |value: Typed| match value.known_type() {
            Some(SqlType::Integer | SqlType::BigInt) if value.constant().is_none() => Ok(value),
            _ => self.cast(value, base, Context::Implicit),
        };
        let (left, right) = (operand(left)?, operand(right)?);
        let result = arithmetic::result_type(op, &left.sql_type.arrow(), &right.sql_type.arrow());
        let expr = fold(call(op.name(), vec![left.expr, right.expr]));
        Ok(narrow(Typed::new(expr, SqlType::from_arrow(&result).unwrap_or(base))))
    }

    fn concatenate(&mut self, left: Typed, right: Typed) -> Result<Typed> {
        let known = [&left, &right].map(Typed::known_type);
        for own in [SqlType::Jsonb, SqlType::Bytea] {
            if known.contains(&Some(own)) && known.iter().flatten().all(|&given| given == own) {
                return self.operator("||", vec![left, right]);
            }
        }
        if ![&left, &right].iter().any(|value| category(value.sql_type) == Category::Text) {
            return Err(no_operator("||", &[left, right]));
        }
        let (left, right) = (self.convert(left, SqlType::Text)?, self.convert(right, SqlType::Text)?);
        Ok(Typed::new(fold(call("||", vec![left, right])), SqlType::Text))
    }

    pub fn like(
        &mut self,
        text: Typed,
        pattern: Typed,
        escape: Option<Typed>,
        ignore_case: bool,
    ) -> Result<Typed> {
        if text.sql_type == SqlType::Bytea && !ignore_case {
            return Err(SqlError::unsupported("LIKE on bytea"));
        }
        if [&text, &pattern].iter().any(|value| category(value.sql_type) != Category::Text) {
            return Err(no_operator(if ignore_case { "~~*" } else { "~~" }, &[text, pattern]));
        }
        let escape = escape.unwrap_or_else(|| Typed::text("\\"));
        let mut operands =
            [self.padded_text(text)?, self.function("like_escape", vec![pattern, escape])?.expr];
        if ignore_case {
            operands = operands.map(|operand| fold(call("lower", vec![operand])));
        }
        if operands.iter().any(|operand| operand.as_literal().is_some_and(|constant| constant.is_null())) {
            return Ok(Typed::new(plans::null(SqlType::Boolean), SqlType::Boolean));
        }
        let [text, pattern] = operands.map(Box::new);
        Ok(boolean(Expr::Like(Like::new(false, text, pattern, None, false))))
    }
}
