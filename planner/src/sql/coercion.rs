//! Which types convert to which, and what type several values have in common.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, lit};
use kindred_catalog::codec::ColumnBuilder;
use kindred_catalog::{Column, Result, SqlError, SqlState, SqlType, numeric};

use super::binder::{Binder, Origin, Typed};
use super::plans::{self, fold};
use crate::semantics::arithmetic::decimal_digits;
use crate::semantics::comparison::key;
use crate::semantics::function::call;

/// How deliberate a cast is. Each allows all that the earlier ones do.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Context {
    Implicit,
    Assignment,
    Explicit,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Category {
    Boolean,
    Number,
    Text,
    DateTime,
    Interval,
    Uuid,
    Enum(kindred_catalog::ObjectId),
}

/// A type's category and its rank there. A cast to a higher rank is implicit.
pub(super) fn rank(sql_type: SqlType) -> (Category, u8) {
    match sql_type {
        SqlType::Boolean => (Category::Boolean, 0),
        SqlType::SmallInt => (Category::Number, 0),
        SqlType::Integer => (Category::Number, 1),
        SqlType::BigInt => (Category::Number, 2),
        SqlType::Numeric(_) => (Category::Number, 3),
        SqlType::Real => (Category::Number, 4),
        SqlType::Double => (Category::Number, 5),
        SqlType::Text | SqlType::Varchar(_) => (Category::Text, 0),
        SqlType::Date => (Category::DateTime, 0),
        SqlType::Timestamp => (Category::DateTime, 1),
        SqlType::TimestampTz => (Category::DateTime, 2),
        SqlType::Interval => (Category::Interval, 0),
        SqlType::Uuid => (Category::Uuid, 0),
        SqlType::Enum(id) => (Category::Enum(id), 0),
    }
}

pub(super) fn category(sql_type: SqlType) -> Category {
    rank(sql_type).0
}

pub(super) fn is_integer(sql_type: SqlType) -> bool {
    matches!(sql_type, SqlType::SmallInt | SqlType::Integer | SqlType::BigInt)
}

pub(super) fn can_cast(from: SqlType, to: SqlType, context: Context) -> bool {
    let needed = match (rank(from), rank(to)) {
        ((first, low), (second, high)) if first == second && low <= high => Context::Implicit,
        ((first, _), (second, _)) if first == second || second == Category::Text => Context::Assignment,
        ((Category::Text, _), _) => Context::Explicit,
        _ => match (from, to) {
            (SqlType::Boolean, SqlType::Integer) | (SqlType::Integer, SqlType::Boolean) => Context::Explicit,
            _ => return false,
        },
    };
    needed <= context
}

/// The higher of two types, if they are of one category.
pub(super) fn wider(first: SqlType, second: SqlType) -> Option<SqlType> {
    (category(first) == category(second)).then(|| if rank(second).1 > rank(first).1 { second } else { first })
}

/// The type without modifiers that `CASE`, `UNION` and the like settle on.
pub(super) fn common_base<'a>(
    construct: &str,
    values: impl IntoIterator<Item = &'a Typed>,
) -> Result<SqlType> {
    let mut known = values.into_iter().filter_map(Typed::known_type);
    let first = known.next().unwrap_or(SqlType::Text);
    known.try_fold(first, |common, next| {
        wider(common, next).ok_or_else(|| {
            let message = format!("{construct} types {common} and {next} cannot be matched");
            SqlError::new(SqlState::DATATYPE_MISMATCH, message)
        })
    })
}

/// A fixed-scale type that holds all the values. If it need not keep their scales, it takes the largest.
fn common_decimal(values: &[Typed], keep_scales: bool) -> Option<SqlType> {
    let digits =
        values.iter().filter(|value| !value.is_null()).map(|value| decimal_digits(&value.sql_type.arrow()));
    let digits: Vec<(u8, u8)> = digits.collect::<Option<_>>()?;
    let scale = digits.iter().map(|&(_, scale)| scale).max()?;
    let precision = digits.iter().map(|&(precision, own)| precision - own + scale).max()?;
    (precision <= DECIMAL128_MAX_PRECISION && !(keep_scales && digits.iter().any(|&(_, own)| own != scale)))
        .then_some(SqlType::Numeric(Some((precision.into(), scale.into()))))
}

/// Gives a `NUMERIC` constant the fixed-scale type that just holds it, if there is one.
pub(super) fn narrow(value: Typed) -> Typed {
    let digits = match value.constant() {
        Some(ScalarValue::LargeBinary(Some(bytes))) => numeric::decode_decimal(bytes),
        Some(&ScalarValue::Decimal128(Some(unscaled), _, scale)) => Some((unscaled, scale as u16)),
        _ => None,
    };
    let Some((unscaled, scale)) = digits else { return value };
    let precision = scale.max(unscaled.unsigned_abs().checked_ilog10().unwrap_or(0) as u16 + 1);
    if precision > DECIMAL128_MAX_PRECISION.into() {
        return value;
    }
    let constant = ScalarValue::Decimal128(Some(unscaled), precision as u8, scale as i8);
    Typed::literal(constant, SqlType::Numeric(Some((precision, scale))))
}

impl Binder<'_> {
    /// Casts as SQL does. Asked for a bare `NUMERIC`, it keeps a fixed scale where there is one.
    pub fn cast(&mut self, value: Typed, to: SqlType, context: Context) -> Result<Typed> {
        if !value.is_unknown() && !can_cast(value.sql_type, to, context) {
            let message = format!("cannot cast type {} to {}", value.type_name(), to.name());
            return Err(SqlError::new(SqlState::CANNOT_COERCE, message));
        }
        if to == SqlType::Numeric(None) {
            let fixed = decimal_digits(&value.sql_type.arrow());
            let held = SqlType::Numeric(fixed.map(|(precision, scale)| (precision.into(), scale.into())));
            return Ok(narrow(Typed::new(self.convert(value, held)?, held)));
        }
        let expr = match to {
            SqlType::Varchar(Some(length)) if value.sql_type != to => {
                let text = self.convert(value, SqlType::Varchar(None))?;
                fold(call("fit_length", vec![text, lit(length as i32), lit(context == Context::Explicit)]))
            }
            _ => self.convert(value, to)?,
        };
        Ok(Typed { expr, sql_type: to, origin: Origin::Declared })
    }

    /// Gives a value exactly the Arrow type of `to`. The caller has checked that SQL allows it.
    pub fn convert(&mut self, value: Typed, to: SqlType) -> Result<Expr> {
        match (value.origin, &value.expr) {
            (Origin::UnknownParameter(position), _) => {
                let parameter = self.settle_parameter(position, to.base())?;
                return self.convert(parameter, to);
            }
            _ if to.enum_id().is_some() && value.sql_type != to => return self.checked_label(value.expr, to),
            (Origin::UnknownLiteral, Expr::Literal(ScalarValue::Utf8(Some(text)), _)) => {
                return Ok(lit(self.read_literal(text, to)?));
            }
            _ if value.is_null() => return Ok(plans::null(to)),
            _ => {}
        }
        let (source, target) = (value.sql_type.arrow(), to.arrow());
        let widens = can_cast(value.sql_type, to, Context::Implicit) && is_machine_number(&source);
        Ok(match to {
            SqlType::Numeric(Some((precision, scale)))
                if target == DataType::LargeBinary && value.sql_type != to =>
            {
                let whole = self.convert(value, SqlType::Numeric(None))?;
                fold(call("fit_digits", vec![whole, lit(i32::from(precision)), lit(i32::from(scale))]))
            }
            _ if source == target => value.expr,
            _ if widens && is_machine_number(&target) => fold(plans::cast(value.expr, target)),
            _ if [value.sql_type, to].contains(&SqlType::TimestampTz) => {
                fold(call("cast", vec![value.expr, plans::null(to), self.zone()]))
            }
            _ => fold(call("cast", vec![value.expr, plans::null(to)])),
        })
    }

    pub fn zone(&self) -> Expr {
        lit(self.scope.zone.to_string())
    }

    pub fn read_literal(&self, text: &str, to: SqlType) -> Result<ScalarValue> {
        let unlimited = if category(to) == Category::Text { SqlType::Text } else { to };
        let mut builder = ColumnBuilder::new(unlimited, self.scope.zone.clone(), 1);
        builder.push_text(text)?;
        plans::built(ScalarValue::try_from_array(&builder.finish(), 0))
    }

    pub fn parameter(&mut self, position: usize) -> Result<Typed> {
        if let Some(value) = self.writes.late_values.as_ref().and_then(|late| late.parameters.get(position)) {
            return self.checked_parameter(value.clone());
        }
        let (types, values) = (&mut self.parameters.types, &self.parameters.values);
        if position >= usize::from(u16::MAX) || values.as_ref().is_some_and(|values| position >= values.len())
        {
            let message = format!("there is no parameter ${}", position.wrapping_add(1));
            return Err(SqlError::new(SqlState::UNDEFINED_PARAMETER, message));
        }
        types.resize(types.len().max(position + 1), None);
        let Some(sql_type) = types[position] else {
            return Ok(Typed { origin: Origin::UnknownParameter(position), ..Typed::unknown(None) });
        };
        Ok(match values.as_ref().map(|values| &values[position]) {
            Some(value) if sql_type.enum_id().is_some() => {
                let value = Typed::literal(value.clone(), sql_type);
                self.checked_parameter(value)?
            }
            Some(value) if value.data_type() == sql_type.arrow() => {
                narrow(Typed::literal(value.clone(), sql_type))
            }
            Some(ScalarValue::Utf8(Some(text))) => {
                Typed::literal(self.read_literal(&text.clone(), sql_type)?, sql_type)
            }
            Some(value) if !value.is_null() => {
                return Err(SqlError::internal(format_args!(
                    "parameter ${} is not a {sql_type}",
                    position + 1
                )));
            }
            _ => Typed::new(plans::null(sql_type), sql_type),
        })
    }

    fn settle_parameter(&mut self, position: usize, to: SqlType) -> Result<Typed> {
        let settled = *self.parameters.types[position].get_or_insert(to);
        if category(settled) != category(to) {
            let message = format!("inconsistent types deduced for parameter ${}", position + 1);
            return Err(SqlError::new(SqlState::AMBIGUOUS_PARAMETER, message)
                .detail(format!("{settled} versus {to}")));
        }
        self.parameter(position)
    }

    /// Makes a value of unknown type text.
    pub fn settled(&mut self, value: Typed) -> Result<Typed> {
        if value.is_unknown() { self.cast(value, SqlType::Text, Context::Implicit) } else { Ok(value) }
    }

    /// The value as it is stored in `column`.
    pub fn assign(&mut self, value: Typed, column: &Column) -> Result<Expr> {
        let to = column.sql_type;
        if !value.is_unknown() && !can_cast(value.sql_type, to, Context::Assignment) {
            let (name, wanted, given) = (&column.name, to.name(), value.type_name());
            let message = format!("column \"{name}\" is of type {wanted} but expression is of type {given}");
            return Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message)
                .hint("You will need to rewrite or cast the expression."));
        }
        match to {
            SqlType::Varchar(_) => Ok(self.cast(value, to, Context::Assignment)?.expr),
            _ => self.convert(value, to),
        }
    }

    /// The operand of `construct`, which must be of type `to`.
    pub fn require(&mut self, value: Typed, to: SqlType, construct: &str) -> Result<Expr> {
        if !value.is_unknown() && !can_cast(value.sql_type, to, Context::Assignment) {
            let message =
                format!("argument of {construct} must be type {to}, not type {}", value.type_name());
            return Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message));
        }
        self.convert(value, to)
    }

    /// Converts values that feed one column, such as the branches of a `CASE`, to one type.
    /// The result has that type, and an expression to be filled in.
    pub fn unify(&mut self, construct: &str, values: Vec<Typed>) -> Result<(Vec<Expr>, Typed)> {
        let base = common_base(construct, &values)?;
        let shared = values
            .first()
            .map(Typed::visible_type)
            .filter(|&first| first != base && values.iter().all(|value| value.visible_type() == first));
        let values = self.cast_all(values, base)?;
        let sql_type = shared.unwrap_or_else(|| match base {
            SqlType::Numeric(_) => common_decimal(&values, true).unwrap_or(base),
            _ => base,
        });
        let origin = if shared.is_some() { Origin::Declared } else { Origin::Computed };
        let exprs = values.into_iter().map(|value| self.convert(value, sql_type)).collect::<Result<_>>()?;
        Ok((exprs, Typed { expr: plans::null(sql_type), sql_type, origin }))
    }

    fn cast_all(&mut self, values: Vec<Typed>, base: SqlType) -> Result<Vec<Typed>> {
        values.into_iter().map(|value| self.cast(value, base, Context::Implicit)).collect()
    }

    /// Converts values to a form in which Arrow compares them as SQL compares values of `base`.
    pub fn comparable(&mut self, values: Vec<Typed>, base: SqlType) -> Result<Vec<Expr>> {
        // Narrowing constants leaves the column bare, so that a filter on it can prune partitions.
        let mut columns = values.iter().filter(|value| value.constant().is_none());
        let only_column = columns.next().filter(|_| columns.next().is_none()).map(|value| value.sql_type);
        let can_narrow = |own| is_integer(own) && is_integer(base) || (own, base) == (SqlType::Date, SqlType::Timestamp);
        if let Some(own) = only_column.filter(|&own| own != base && can_narrow(own)) {
            let is_exact = |narrow: &ScalarValue, constant: &ScalarValue| {
                narrow.cast_to(&constant.data_type()).is_ok_and(|back| back == *constant)
            };
            let narrowed = |value: &Typed| match value.constant() {
                Some(constant) if !value.is_unknown() => constant.cast_to(&own.arrow()).ok().filter(|narrow| is_exact(narrow, constant)).map(lit),
                Some(_) => None,
                None => Some(value.expr.clone()),
            };
            if let Some(exprs) = values.iter().map(narrowed).collect() {
                return Ok(exprs);
            }
        }
        let values = self.cast_all(values, base)?;
        let sql_type = match base {
            SqlType::Numeric(_) => common_decimal(&values, false).unwrap_or(base),
            _ => base,
        };
        let convert = |value| {
            let expr = self.convert(value, sql_type)?;
            Ok(if is_machine_number(&sql_type.arrow()) { expr } else { sort_key(expr, sql_type) })
        };
        values.into_iter().map(convert).collect()
    }
}

/// A value that is equal and ordered in Arrow just when the original is in SQL.
pub(super) fn sort_key(expr: Expr, sql_type: SqlType) -> Expr {
    match key(expr, &sql_type.arrow()) {
        Ok(keyed) => fold(keyed),
        Err(plain) => *plain,
    }
}

fn is_machine_number(data_type: &DataType) -> bool {
    data_type.is_integer() || data_type.is_floating()
}
