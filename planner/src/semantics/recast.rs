//! The casts that must know the SQL types, since several of those share an Arrow type.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast as arrow_cast;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Expr, lit};
use kindred_catalog::codec::bytes::{char_byte, char_text};
use kindred_catalog::codec::{ColumnBuilder, ColumnWriter, Zone, calendar};
use kindred_catalog::json::Shape;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::arithmetic::out_of_range;
use super::datetime::{DAY, interval, is_finite};
use super::function::Operands;
use super::kinds::{self, Argument, Build, Kind};
use super::{arrays, casts};

/// A type as an operand, which `Operands::sql_type` reads back.
pub(crate) fn type_operand(sql_type: SqlType) -> Expr {
    lit(postcard::to_stdvec(&sql_type).unwrap_or_default())
}

impl Operands<'_> {
    pub fn sql_type(&self, position: usize) -> Result<SqlType> {
        match self.constant(position) {
            Some(ScalarValue::Binary(Some(bytes))) => postcard::from_bytes(bytes).map_err(SqlError::internal),
            _ => Err(SqlError::internal("a function lacks a type")),
        }
    }

    /// The time zone that an operand names, or UTC if there is no such operand.
    pub fn zone(&self, position: usize) -> Result<Zone> {
        match self.constant(position) {
            Some(ScalarValue::Utf8(Some(name))) => Zone::parse(name),
            _ => Ok(Zone::UTC),
        }
    }

    pub fn flag(&self, position: usize) -> bool {
        self.constant(position) == Some(&ScalarValue::Boolean(Some(true)))
    }
}

/// Takes a value, a NULL of the type to cast it to, both types, whether to cut long text, and a time zone.
pub(super) fn recast(operands: Operands) -> Result<ArrayRef> {
    let (from, to) = (operands.sql_type(2)?, operands.sql_type(3)?);
    convert(&operands.array(0)?, from.base(), to, operands.flag(4), &operands.zone(5)?)
}

fn is_text(sql_type: SqlType) -> bool {
    use SqlType::*;
    matches!(sql_type, Text | Varchar(_) | Char(_) | Name | InternalChar | Enum(_))
}

/// Computes a column of kind `To` from the values that are not NULL.
fn map<From: Kind, To: Build<V>, V>(
    values: &ArrayRef,
    convert: impl Fn(From::Value<'_>) -> Result<Option<V>>,
) -> Result<ArrayRef> {
    let source = Argument::<From>::new(Some(&ColumnarValue::Array(values.clone())))?;
    To::build(values.len(), |row| if source.is_null(row) { Ok(None) } else { convert(source.get(row)?) })
}

fn convert(values: &ArrayRef, from: SqlType, to: SqlType, cuts: bool, zone: &Zone) -> Result<ArrayRef> {
    use SqlType::*;
    let step = |values: &ArrayRef, from, to| convert(values, from, to, cuts, zone);
    let widened = || arrow_cast(values, &DataType::Int64);
    match (from, to) {
        _ if from == to && *values.data_type() == to.arrow() => Ok(values.clone()),
        _ if let (Some(from), Some(to)) = (from.element(), to.element()) => {
            arrays::map_items(values, |items| {
                let items = step(items, from, to)?;
                if let Numeric(Some(_)) = to { step(&items, to.base(), to.base()) } else { Ok(items) }
            })
        }
        (InternalChar, Integer) => {
            map::<kinds::Text, kinds::Integer, _>(values, |text| Ok(Some((char_byte(text) as i8).into())))
        }
        (Integer, InternalChar) => map::<kinds::Integer, kinds::Text, _>(values, |code| {
            Ok(Some(char_text(i8::try_from(code).map_err(|_| out_of_range(to))? as u8)))
        }),
        (Boolean, Text | Varchar(_) | Char(_)) => step(&arrow_cast(values, &DataType::Utf8)?, Text, to),
        (Json, Jsonb) | (Jsonb, Json) => through_text(values, from, to, cuts, zone),
        _ if is_text(from) || is_text(to) => through_text(values, from, to, cuts, zone),
        (Oid | Reg(_), Oid | Reg(_)) => Ok(values.clone()),
        (Oid | Reg(_), Integer) => map::<kinds::Oid, kinds::Integer, _>(values, |oid| Ok(Some(oid as i32))),
        (Oid | Reg(_), _) => Ok(widened()?),
        (_, Oid | Reg(_)) => {
            map::<kinds::BigInt, kinds::Oid, _>(&widened()?, |value| match u32::try_from(value) {
                Err(_) if from == BigInt => {
                    Err(SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "OID out of range"))
                }
                _ => Ok(Some(value as u32)),
            })
        }
        (_, Bytea) => map::<kinds::BigInt, kinds::Bytea, _>(&widened()?, |value| {
            Ok(Some(value.to_be_bytes()[8 - from.size() as usize..].to_vec()))
        }),
        (Bytea, _) => {
            let unused = 64 - 8 * to.size() as u32;
            let read =
                |bytes: &[u8]| match bytes.iter().fold(0_i64, |value, &byte| value << 8 | i64::from(byte)) {
                    value if bytes.len() <= to.size() as usize => Ok(Some(value << unused >> unused)),
                    _ => Err(out_of_range(to)),
                };
            Ok(arrow_cast(&map::<kinds::Bytea, kinds::BigInt, _>(values, read)?, &to.arrow())?)
        }
        (Jsonb, _) => {
            let (wanted, read_as) =
                if to == Boolean { (Shape::Boolean, to) } else { (Shape::Number, Numeric(None)) };
            let texts = map::<kinds::Jsonb, kinds::Text, _>(values, |value| match Shape::of(value) {
                Shape::Null => Ok(None),
                shape if shape == wanted => Ok(Some(value.to_owned())),
                shape => {
                    let message = format!("cannot cast jsonb {} to type {}", shape.name(), to.name());
                    Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message))
                }
            })?;
            step(&step(&texts, Text, read_as)?, read_as, to)
        }
        (_, Rounded(_, digits)) => {
            let exact = arrow_cast(&step(values, from, to.base())?, &DataType::Int64)?;
            let round = |value| calendar::round(value, digits, to.base() != Time);
            let rounded: arrow::array::Int64Array =
                exact.as_primitive::<arrow::datatypes::Int64Type>().unary(round);
            Ok(arrow_cast(&(Arc::new(rounded) as ArrayRef), &to.arrow())?)
        }
        (Time, _) => map::<kinds::Time, kinds::Interval, _>(values, |time| interval(0, 0, time).map(Some)),
        (Interval, Time) => map::<kinds::Interval, kinds::Time, _>(values, |span| {
            Ok(Some((span.nanoseconds / 1000).rem_euclid(DAY)))
        }),
        (_, Time) => map::<kinds::Timestamp, kinds::Time, _>(&step(values, from, Timestamp)?, |local| {
            Ok(is_finite(local).then(|| local.rem_euclid(DAY)))
        }),
        (_, Numeric(Some(_))) if to.arrow() == DataType::LargeBinary => {
            through_text(&step(values, from, to.base())?, to.base(), to, cuts, zone)
        }
        _ => casts::by_arrow_type(values, &to.arrow(), zone.clone()),
    }
}

/// Prints each value and reads it back as the other type.
pub(super) fn through_text(
    values: &ArrayRef,
    from: SqlType,
    to: SqlType,
    cuts: bool,
    zone: &Zone,
) -> Result<ArrayRef> {
    let writer = ColumnWriter::typed(values, from, zone.clone())?;
    let (mut builder, mut bytes) = (ColumnBuilder::new(to, zone.clone(), values.len()), Vec::new());
    for row in 0..values.len() {
        if writer.is_null(row) {
            builder.push_null();
            continue;
        }
        bytes.clear();
        writer.write_text(row, &mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        let unpads =
            from == SqlType::Char(None) && matches!(to, SqlType::Text | SqlType::Varchar(_) | SqlType::Name);
        let text = if unpads { text.trim_end_matches(' ') } else { &text };
        builder.push_text(match to {
            SqlType::Varchar(Some(length)) | SqlType::Char(Some(length)) if cuts => {
                &text[..super::text::boundary(text, length.into())]
            }
            _ => text,
        })?;
    }
    Ok(builder.finish())
}
