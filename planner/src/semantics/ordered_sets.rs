//! Aggregates that sort their group's values, which they take as a list: percentiles, the mode and
//! `string_agg`. The first two then take whether to count from the greatest, and any fraction.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, UInt32Array, make_comparator};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{DataType, Float64Type, IntervalMonthDayNanoType};
use datafusion::common::ScalarValue;
use kindred_catalog::{Result, SqlError, SqlState};

use super::arithmetic::canonical;
use super::comparison::keys;
use super::datetime;
use super::function::Operands;
use super::kinds::{Build, Text, check_length};

pub(super) fn item_type(types: &[DataType]) -> DataType {
    match &types[0] {
        DataType::List(item) => item.data_type().clone(),
        other => other.clone(),
    }
}

type Order<'a> = &'a dyn Fn(&u32, &u32) -> std::cmp::Ordering;

/// Gives `pick` the positions of each group's values and their order. A group with none has no result.
fn each_group<T>(
    operands: Operands,
    mut pick: impl FnMut(usize, &mut [u32], Order) -> Result<Option<T>>,
) -> Result<(ArrayRef, Vec<Option<T>>)> {
    let lists = operands.array(0)?;
    let lists = lists.as_list::<i32>();
    let (first, last) = (lists.offsets()[0], lists.offsets()[lists.len()]);
    let values = lists.values().slice(first as usize, (last - first) as usize);
    let descending = operands.constant(1) == Some(&ScalarValue::Boolean(Some(true)));
    let keys = keys(&values);
    let compare = make_comparator(&keys, &keys, SortOptions { descending, nulls_first: false })?;
    let order = |left: &u32, right: &u32| compare(*left as usize, *right as usize);
    let mut positions = Vec::new();
    let picked = lists.offsets().windows(2).enumerate().map(|(group, bounds)| {
        positions.clear();
        if lists.is_valid(group) {
            let all = (bounds[0] - first) as u32..(bounds[1] - first) as u32;
            positions.extend(all.filter(|&position| values.is_valid(position as usize)));
        }
        pick(group, &mut positions, &order)
    });
    let picked = picked.collect::<Result<_>>()?;
    Ok((values, picked))
}

fn fraction(fractions: &ArrayRef, group: usize) -> Result<Option<f64>> {
    match fractions.is_valid(group).then(|| fractions.as_primitive::<Float64Type>().value(group)) {
        Some(fraction) if !(0.0..=1.0).contains(&fraction) => {
            let message = format!("percentile value {fraction} is not between 0 and 1");
            Err(SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message))
        }
        fraction => Ok(fraction),
    }
}

pub(super) fn discrete_percentile(operands: Operands) -> Result<ArrayRef> {
    let fractions = operands.array(2)?;
    let (values, picked) = each_group(operands, |group, positions, order| {
        Ok(fraction(&fractions, group)?.filter(|_| !positions.is_empty()).map(|fraction| {
            let rank = ((fraction * positions.len() as f64).ceil() as usize).max(1);
            *positions.select_nth_unstable_by(rank - 1, order).1
        }))
    })?;
    Ok(take(&values, &UInt32Array::from(picked), None)?)
}

pub(super) fn continuous_percentile(operands: Operands) -> Result<ArrayRef> {
    let fractions = operands.array(2)?;
    let (values, picked) = each_group(operands, |group, positions, order| {
        Ok(fraction(&fractions, group)?.filter(|_| !positions.is_empty()).map(|fraction| {
            let place = fraction * (positions.len() - 1) as f64;
            let (_, &mut low, above) = positions.select_nth_unstable_by(place as usize, order);
            let high = above.iter().copied().min_by(order).unwrap_or(low);
            (low as usize, high as usize, place.fract())
        }))
    })?;
    if let Some(spans) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        let between = |(low, high, share)| datetime::interpolate(spans.value(low), spans.value(high), share);
        let spans = picked.into_iter().map(|picked| picked.map(between).transpose());
        return Ok(Arc::new(spans.collect::<Result<arrow::array::IntervalMonthDayNanoArray>>()?));
    }
    let floats = values.as_primitive::<Float64Type>();
    let between = |(low, high, share): (usize, usize, f64)| {
        let (low, high) = (floats.value(low), floats.value(high));
        if share == 0.0 { low } else { canonical(low + share * (high - low)) }
    };
    Ok(Arc::new(picked.into_iter().map(|picked| picked.map(between)).collect::<Float64Array>()))
}

/// The most frequent value, and the first of those that tie.
pub(super) fn mode(operands: Operands) -> Result<ArrayRef> {
    let (values, picked) = each_group(operands, |_, positions, order| {
        positions.sort_by(order);
        let runs = positions.chunk_by(|left, right| order(left, right).is_eq());
        Ok(runs.rev().max_by_key(|run| run.len()).map(|run| run[0]))
    })?;
    Ok(take(&values, &UInt32Array::from(picked), None)?)
}

/// `string_agg`. Takes a list of texts and one of separators, or a constant one. For each sort key
/// there follow a list, whether it descends, and whether NULLs come first. A group's lists line up.
pub(super) fn join_texts(operands: Operands) -> Result<ArrayRef> {
    let flag = |position| operands.constant(position) == Some(&ScalarValue::Boolean(Some(true)));
    let (texts, separators) = (operands.array(0)?, operands.array(1)?);
    let keys = (2..operands.values.len()).step_by(3).map(|position| {
        Ok((
            operands.array(position)?,
            SortOptions { descending: flag(position + 1), nulls_first: flag(position + 2) },
        ))
    });
    let keys = keys.collect::<Result<Vec<_>>>()?;
    Text::build(operands.rows, |group| {
        if texts.is_null(group) {
            return Ok(None);
        }
        let list = |lists: &ArrayRef| lists.as_list::<i32>().value(group);
        let (texts, own_separators) =
            (list(&texts), separators.as_list_opt::<i32>().map(|lists| lists.value(group)));
        let mut order: Vec<_> = (0..texts.len()).filter(|&position| texts.is_valid(position)).collect();
        for (lists, options) in keys.iter().rev() {
            let compare = make_comparator(&list(lists), &list(lists), *options)?;
            order.sort_by(|&left, &right| compare(left, right));
        }
        let mut joined: Option<String> = None;
        for position in order {
            let (separators, row) =
                own_separators.as_ref().map_or((&separators, group), |own| (own, position));
            if let Some(joined) = joined.as_mut().filter(|_| separators.is_valid(row)) {
                joined.push_str(separators.as_string::<i32>().value(row));
                check_length(joined.len())?;
            }
            joined.get_or_insert_default().push_str(texts.as_string::<i32>().value(position));
        }
        Ok(joined)
    })
}
