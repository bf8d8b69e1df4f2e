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
use crate::semantics::recast::type_operand;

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
    Oid,
    Array,
    /// A type that is alone in its category.
    Other(SqlType),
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
        SqlType::InternalChar => (Category::Text, 0),
        SqlType::Text | SqlType::Varchar(_) | SqlType::Char(_) | SqlType::Name => (Category::Text, 1),
        SqlType::Oid | SqlType::Reg(_) => (Category::Oid, 0),
        SqlType::Rounded(..) => rank(sql_type.base()),
        SqlType::Array(_) | SqlType::Int2Vector | SqlType::OidVector => (Category::Array, 0),
        SqlType::Bytea
        | SqlType::Time
        | SqlType::Json
        | SqlType::Jsonb
        | SqlType::Void
        | SqlType::Record(_) => (Category::Other(sql_type), 0),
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
    use SqlType::*;
    let needed = match (from.base(), to.base()) {
        (from, to) if from == to => Context::Implicit,
        (_, Array(item)) if let Some(own) = from.element() => return can_cast(own, item.sql_type(), context),
        (Array(_) | Int2Vector | OidVector, Int2Vector | OidVector) => return false,
        (Boolean, Integer) | (Integer, Boolean | InternalChar) => Context::Explicit,
        (SmallInt | Integer | BigInt, Bytea) | (Bytea, SmallInt | Integer | BigInt) => Context::Explicit,
        (Jsonb, Boolean | SmallInt | Integer | BigInt | Real | Double | Numeric(_)) => Context::Explicit,
        (SmallInt | Integer | BigInt, Oid | Reg(_)) | (Time, Interval) => Context::Implicit,
        (Oid | Reg(_), Integer | BigInt) | (Interval | Timestamp | TimestampTz, Time) => Context::Assignment,
        (Json, Jsonb) | (Jsonb, Json) | (InternalChar, Char(_) | Varchar(_)) => Context::Assignment,
        (Text | Varchar(_) | Char(_) | Name, InternalChar) => Context::Assignment,
        (_, InternalChar) => return false,
        (InternalChar, _) if to != Integer && category(to) != Category::Text => return false,
        _ => match (rank(from), rank(to)) {
            ((first, low), (second, high)) if first == second && low <= high => Context::Implicit,
            ((first, _), (second, _)) if first == second || second == Category::Text => Context::Assignment,
            ((Category::Text, _), _) => Context::Explicit,
            _ => return false,
        },
    };
    needed <= context
}

/// The one of two types that the other converts to unasked, or else the first if each does.
pub(super) fn wider(first: SqlType, second: SqlType) -> Option<SqlType> {
    match (category(first), category(second)) {
        _ if first == second => Some(first),
        (Category::Array, Category::Array) => Some(wider(first.element()?, second.element()?)?.array()),
        (own, other) if own == other => Some(if rank(second).1 > rank(first).1 { second } else { first }),
        (Category::Oid, _) if is_integer(second) => Some(first),
        (_, Category::Oid) if is_integer(first) => Some(second),
        _ => None,
    }
}

/// Whether every value of one type is, as it is held, a value of the other.
fn is_relabelling(from: SqlType, to: SqlType) -> bool {
    match (from.element(), to.element()) {
        (Some(from), Some(to)) => is_relabelling(from.base(), to) || from == to,
        _ => {
            let takes_any = to == from.base()
                || matches!(to, SqlType::Text | SqlType::Varchar(None) | SqlType::Oid | SqlType::Reg(_));
            from == to || takes_any && from.arrow() == to.arrow()
        }
    }
}

/// Whether the Arrow type says all that a cast needs to know of the type.
fn is_plain(sql_type: SqlType) -> bool {
    match sql_type {
        SqlType::Varchar(_) | SqlType::Enum(_) => true,
        SqlType::Rounded(..) | SqlType::Char(_) | SqlType::Name | SqlType::InternalChar => false,
        _ => !matches!(category(sql_type), Category::Oid | Category::Array | Category::Other(_)),
    }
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
        let expr = self.converted(value, to, context == Context::Explicit)?;
        Ok(Typed { expr, sql_type: to, origin: Origin::Declared })
    }

    /// Gives a value exactly the Arrow type of `to`. The caller has checked that SQL allows it.
    pub fn convert(&mut self, value: Typed, to: SqlType) -> Result<Expr> {
        self.converted(value, to, false)
    }

    /// With `cuts`, text that is too long for `to` is cut and not refused.
    fn converted(&mut self, value: Typed, to: SqlType, cuts: bool) -> Result<Expr> {
        if let Some(expr) = self.convert_name(&value, to)? {
            return Ok(expr);
        }
        match (value.origin, &value.expr) {
            (Origin::UnknownParameter(position), _) => {
                let parameter = self.settle_parameter(position, to.base())?;
                return self.converted(parameter, to, cuts);
            }
            _ if to.enum_id().is_some() && value.sql_type != to => {
                let texts =
                    self.convert(value, if to.is_array() { SqlType::Text.array() } else { SqlType::Text })?;
                return self.checked_label(texts, to);
            }
            (Origin::UnknownLiteral, Expr::Literal(ScalarValue::Utf8(Some(text)), _)) => {
                let read_as = if cuts && category(to.element().unwrap_or(to)) == Category::Text {
                    to.base()
                } else {
                    to
                };
                return self.converted(Typed::literal(self.read_literal(text, read_as)?, read_as), to, cuts);
            }
            _ if value.is_null() => return Ok(plans::null(to)),
            _ if super::records::is_record(value.sql_type) && value.sql_type != to => {
                let text = Typed::new(self.record_text(value)?, SqlType::Text);
                return self.converted(text, to, cuts);
            }
            _ => {}
        }
        let (from, source, target) = (value.sql_type, value.sql_type.arrow(), to.arrow());
        let widens = can_cast(from, to, Context::Implicit) && is_machine_number(&source);
        let is_limited = to != to.base() && !matches!(target, DataType::Decimal128(..));
        Ok(match to {
            _ if is_relabelling(from, to) => value.expr,
            _ if is_limited || !is_plain(from) || !is_plain(to) => {
                let operands = [type_operand(from), type_operand(to), lit(cuts), self.zone()];
                fold(call("recast", [&[value.expr, plans::null(to)], &operands[..]].concat()))
            }
            _ if source == target => value.expr,
            _ if widens && is_machine_number(&target) => fold(plans::cast(value.expr, target)),
            _ if [from, to].contains(&SqlType::TimestampTz) => {
                fold(call("cast", vec![value.expr, plans::null(to), self.zone()]))
            }
            _ => fold(call("cast", vec![value.expr, plans::null(to)])),
        })
    }

    /// Text as a pattern sees it, where the padding of a `CHAR(n)` counts.
    pub fn padded_text(&mut self, value: Typed) -> Result<Expr> {
        match value.sql_type {
            SqlType::Char(_) => self.output_text(value, SqlType::Text),
            _ => self.convert(value, SqlType::Text),
        }
    }

    /// A value as it prints, as `TEXT`, or an array's items as `TEXT[]`. Unlike a cast, this keeps
    /// padding and spells booleans as `t` and `f`.
    pub fn output_text(&mut self, value: Typed, to: SqlType) -> Result<Expr> {
        let item = if to.is_array() { value.sql_type.element() } else { Some(value.sql_type) };
        if !matches!(item, Some(SqlType::Boolean | SqlType::Char(_))) {
            return self.convert(value, to);
        }
        // Said to be of a type that has no cast of its own, the value is just printed.
        let printed = if to.is_array() { SqlType::Name.array() } else { SqlType::Name };
        Ok(fold(call("recast", vec![value.expr, plans::null(to), type_operand(printed), type_operand(to)])))
    }

    pub fn zone(&self) -> Expr {
        lit(self.scope.zone.to_string())
    }

    pub fn read_literal(&self, text: &str, to: SqlType) -> Result<ScalarValue> {
        let mut builder = ColumnBuilder::new(to, self.scope.zone.clone(), 1);
        // An expression that is kept for later statements cannot know what 'today' means.
        if self.writes.late_values.is_none() {
            builder = builder.at(self.scope.now);
        }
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
        self.convert(value, to)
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
        let can_narrow =
            |own| is_integer(own) && is_integer(base) || (own, base) == (SqlType::Date, SqlType::Timestamp);
        if let Some(own) = only_column.filter(|&own| own != base && can_narrow(own)) {
            let is_exact = |narrow: &ScalarValue, constant: &ScalarValue| {
                narrow.cast_to(&constant.data_type()).is_ok_and(|back| back == *constant)
            };
            let narrowed = |value: &Typed| match value.constant() {
                Some(constant) if !value.is_unknown() => {
                    constant.cast_to(&own.arrow()).ok().filter(|narrow| is_exact(narrow, constant)).map(lit)
                }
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
