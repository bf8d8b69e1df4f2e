//! The functions that the binder itself calls, which take many types or see NULLs.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, StringBuilder};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_not_null, max};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::ScalarValue;
use kindred_catalog::affinity::partitions_of;
use kindred_catalog::{Result, SqlError, SqlState};

use super::arithmetic::{self, Arithmetic, result_type};
use super::function::Operands;
use super::{arrays, casts, comparison, decimal, enums, json, moments, ordered_sets, recast, series};

pub(super) struct Builtin {
    pub name: &'static str,
    pub can_fail: bool,
    pub result: fn(&[DataType]) -> DataType,
    pub invoke: fn(Operands) -> Result<ArrayRef>,
}

pub(super) const fn fallible(
    name: &'static str,
    result: fn(&[DataType]) -> DataType,
    invoke: fn(Operands) -> Result<ArrayRef>,
) -> Builtin {
    Builtin { name, can_fail: true, result, invoke }
}

pub(super) const fn total(
    name: &'static str,
    result: fn(&[DataType]) -> DataType,
    invoke: fn(Operands) -> Result<ArrayRef>,
) -> Builtin {
    Builtin { name, can_fail: false, result, invoke }
}

macro_rules! operator {
    ($op:ident) => {
        fallible(
            Arithmetic::$op.name(),
            |types| result_type(Arithmetic::$op, &types[0], &types[1]),
            arithmetic::compute::<{ Arithmetic::$op as u8 }>,
        )
    };
}

pub(super) static ALL: LazyLock<Vec<&Builtin>> =
    LazyLock::new(|| [BUILTINS, arrays::BUILTINS, json::BUILTINS].into_iter().flatten().collect());

static BUILTINS: &[Builtin] = &[
    operator!(Add),
    operator!(Subtract),
    operator!(Multiply),
    operator!(Divide),
    operator!(Modulo),
    fallible("negate", like_first, |operands| arithmetic::change_sign(&operands.array(0)?, false)),
    fallible("absolute", like_first, |operands| arithmetic::change_sign(&operands.array(0)?, true)),
    // The second operand is a NULL of the type to cast to.
    fallible("cast", |types| types[1].clone(), casts::cast),
    fallible("recast", |types| types[1].clone(), recast::recast),
    total(
        comparison::KEY,
        |types| comparison::key_type(&types[0]),
        |operands| Ok(comparison::keys(&operands.array(0)?)),
    ),
    total("greatest", like_first, |operands| comparison::extreme(operands, true)),
    total("least", like_first, |operands| comparison::extreme(operands, false)),
    total("nullif", like_first, comparison::null_if),
    total("coalesce", like_first, coalesce),
    total("concat_ws", |_| DataType::Utf8, concat_with_separator),
    total("type_name", |_| DataType::Utf8, |operands| operands.array(1)),
    total("partition_of", |_| DataType::Int32, partition_of),
    fallible("enum_value", like_first, enums::value),
    total("enum_position", |types| enums::holding(&types[0], DataType::Int32), enums::position),
    total("enum_label", |types| enums::holding(&types[0], DataType::Utf8), enums::label),
    fallible("unordered", like_first, |operands| {
        let message = format!("could not identify an ordering operator for type {}", operands.sql_type(1)?);
        let is_json = operands.sql_type(1)?.name().starts_with("json");
        Err(SqlError::new(
            if is_json { SqlState::UNDEFINED_FUNCTION } else { SqlState::FEATURE_NOT_SUPPORTED },
            message,
        ))
    }),
    fallible("only_row", like_first, only_row),
    fallible("row_count", like_first, super::row_counts::row_counts),
    fallible("exact_spread", |_| DataType::LargeBinary, decimal::spread),
    total("point", |_| moments::STATE, moments::of_points),
    total("statistic", |_| DataType::Float64, moments::statistic),
    fallible("percentile_disc", ordered_sets::item_type, ordered_sets::discrete_percentile),
    fallible("percentile_cont", ordered_sets::item_type, ordered_sets::continuous_percentile),
    total("mode", ordered_sets::item_type, ordered_sets::mode),
    fallible("string_agg", |_| DataType::Utf8, ordered_sets::join_texts),
    fallible("series", series::list_type, series::list),
];

pub(super) fn like_first(types: &[DataType]) -> DataType {
    types[0].clone()
}

fn coalesce(operands: Operands) -> Result<ArrayRef> {
    let mut result = operands.array(0)?;
    for position in 1..operands.values.len() {
        if result.null_count() > 0 {
            result = zip(&is_not_null(&result)?, &result, &operands.array(position)?)?;
        }
    }
    Ok(result)
}

fn concat_with_separator(operands: Operands) -> Result<ArrayRef> {
    let (separators, parts) = (operands.array(0)?, operands.arrays_from(1)?);
    let mut texts = StringBuilder::new();
    for (row, separator) in separators.as_string::<i32>().iter().enumerate() {
        let present =
            parts.iter().filter(|part| part.is_valid(row)).map(|part| part.as_string::<i32>().value(row));
        let text = separator.map(|separator| present.collect::<Vec<_>>().join(separator));
        casts::append_text(&mut texts, text.as_deref())?;
    }
    Ok(Arc::new(texts.finish()))
}

/// Takes the number of partitions, then the parts of an affinity value.
fn partition_of(operands: Operands) -> Result<ArrayRef> {
    let Some(&ScalarValue::Int32(Some(count))) = operands.constant(0) else {
        return Err(SqlError::internal("partition_of needs the number of partitions"));
    };
    let partitions = partitions_of(&operands.arrays_from(1)?, count as u16)?;
    Ok(Arc::new(Int32Array::from_iter_values(partitions.into_iter().map(|partition| partition.0.into()))))
}

/// Takes a value from a subquery, and how many rows the subquery had.
fn only_row(operands: Operands) -> Result<ArrayRef> {
    if max(operands.array(1)?.as_primitive::<Int64Type>()) > Some(1) {
        let message = "more than one row returned by a subquery used as an expression";
        return Err(SqlError::new(SqlState::CARDINALITY_VIOLATION, message));
    }
    operands.array(0)
}
