//! Functions of arrays of any type. Positions count from 1; the binder shifts those of a vector.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DynComparator, Int64Array, NullBufferBuilder, UInt32Array, make_comparator,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{SortOptions, interleave, take};
use arrow::datatypes::DataType;
use datafusion::logical_expr::ColumnarValue;
use kindred_catalog::codec::array::list_column;
use kindred_catalog::{Result, SqlError, SqlState};

use super::builtins::{Builtin, fallible, like_first, total};
use super::comparison::keys;
use super::function::Operands;
use super::kinds::{Argument, ArrayOf, Boolean, Build, Integer, Text, check_length};
use super::ordered_sets::item_type;
use super::overloads::{Overload, overloads};
use super::{patterns, to_sql_error};

/// The most items in the arrays of one batch.
const ITEMS_MAX: usize = 50_000_000;

pub(super) static BUILTINS: &[Builtin] = &[
    total("array", list_of_first, construct),
    total("array_item", item_type, item),
    total("array_slice", like_first, slice),
    total(
        "cardinality",
        |_| DataType::Int32,
        |operands| {
            let lists = Lists::new(&operands.values[0])?;
            Integer::build(operands.rows, |row| Ok(lists.range(row).map(|range| range.len() as i32)))
        },
    ),
    total("array_cat", like_first, concatenate),
    total("array_contains", |_| DataType::Boolean, |operands| share_items(operands, true)),
    total("array_overlaps", |_| DataType::Boolean, |operands| share_items(operands, false)),
    total("array_positions", |_| DataType::new_list(DataType::Int32, true), positions),
    total("array_replace", like_first, replace),
    fallible("array_with", like_first, with_item),
    fallible("array_bucket", |_| DataType::Int32, bucket),
    total("array_reverse", like_first, reverse),
    total("array_sort", like_first, sort),
    fallible("array_fill", list_of_first, fill),
    total("array_agg", like_first, sort_by_lists),
    total("any", |_| DataType::Boolean, any_compares),
    total("ordinals", |_| DataType::new_list(DataType::Int64, true), ordinals),
];

// A name with a space takes an array's cardinality and first subscript in place of the array.
pub(super) static OVERLOADS: &[Overload] = overloads! {
    total "array_length of"(count: Integer, _first: Integer, axis: Integer) -> Integer =>
        (count > 0 && axis == 1).then_some(count);
    total "array_lower of"(count: Integer, first: Integer, axis: Integer) -> Integer =>
        (count >= first && axis == 1).then_some(first);
    total "array_upper of"(count: Integer, first: Integer, axis: Integer) -> Integer =>
        (count >= first && axis == 1).then_some(first + count - 1);
    total "array_ndims of"(count: Integer, first: Integer) -> Integer => (count >= first).then_some(1);
    total "array_dims of"(count: Integer, first: Integer) -> Text =>
        (count >= first).then(|| format!("[{first}:{}]", first + count - 1));
    total "generate_subscripts of"(count: Integer, first: Integer, axis: Integer, is_reversed: Boolean)
        -> ArrayOf<Integer> = (0..if axis == 1 { count } else { 0 })
            .map(|at| Some(first + if is_reversed { count - 1 - at } else { at }))
            .collect::<Vec<_>>();
    "trim_array of"(count: Integer, _first: Integer, dropped: Integer) -> Integer = {
        if !(0..=count).contains(&dropped) {
            let message = format!("number of elements to trim must be between 0 and {count}");
            return Err(SqlError::new(SqlState::ARRAY_SUBSCRIPT_ERROR, message));
        }
        count - dropped
    };
    total "first position"(positions: ArrayOf<Integer>, start: Integer) -> Integer =>
        positions.into_iter().flatten().find(|&position| position >= start);
    "joined items"(items: ArrayOf<Text>, separator: Text, null: ArrayOf<Text>) -> Text = {
        let parts: Vec<_> = items.into_iter().filter_map(|item| item.or(null[0])).collect();
        check_length(parts.iter().map(|part| part.len() + separator.len()).sum())?;
        parts.join(separator)
    };
    "any match"(text: Text, patterns: ArrayOf<Text>, operator: Text) -> Boolean => {
        let mut answer = Some(false);
        for pattern in patterns {
            match pattern {
                Some(pattern) if patterns::matches(text, operator, pattern)? => return Ok(Some(true)),
                Some(_) => {}
                None => answer = None,
            }
        }
        answer
    };
};

fn list_of_first(types: &[DataType]) -> DataType {
    DataType::new_list(types[0].clone(), true)
}

pub(super) fn check_items(count: usize) -> Result<()> {
    if count > ITEMS_MAX {
        let message = format!("array size exceeds the maximum allowed ({ITEMS_MAX})");
        return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    Ok(())
}

/// An operand's values, and a mask that gives the position of a row's. A constant is not repeated.
fn opened(value: &ColumnarValue) -> Result<(ArrayRef, usize)> {
    Ok(match value {
        ColumnarValue::Array(array) => (array.clone(), usize::MAX),
        ColumnarValue::Scalar(scalar) => (scalar.to_array().map_err(to_sql_error)?, 0),
    })
}

/// An operand that is an array. Invariant: each of `items` belongs to a row that is not NULL.
pub(super) struct Lists {
    pub items: ArrayRef,
    offsets: OffsetBuffer<i32>,
    nulls: Option<NullBuffer>,
    row_mask: usize,
}

impl Lists {
    pub fn new(value: &ColumnarValue) -> Result<Self> {
        let (mut column, row_mask) = opened(value)?;
        if column.as_list::<i32>().offsets().has_non_empty_nulls(column.nulls()) {
            let rows = UInt32Array::new((0..column.len() as u32).collect(), column.nulls().cloned());
            column = take(&column, &rows, None)?;
        }
        let lists = column.as_list::<i32>();
        let (first, last) = (lists.offsets()[0], lists.offsets()[lists.len()]);
        let items = lists.values().slice(first as usize, (last - first) as usize);
        Ok(Self {
            items,
            offsets: lists.offsets().clone().subtract(first),
            nulls: lists.nulls().cloned(),
            row_mask,
        })
    }

    /// Where a row's items lie, unless it is NULL.
    pub fn range(&self, row: usize) -> Option<Range<usize>> {
        let row = row & self.row_mask;
        let is_null = self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        (!is_null).then(|| self.offsets[row] as usize..self.offsets[row + 1] as usize)
    }
}

/// Applies `change` to the items of a column of arrays, or to any other column as it is.
pub(super) fn map_items(
    values: &ArrayRef,
    change: impl FnOnce(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    if values.as_list_opt::<i32>().is_none() {
        return change(values);
    }
    let Lists { items, offsets, nulls, .. } = Lists::new(&ColumnarValue::Array(values.clone()))?;
    Ok(list_column(change(&items)?, offsets, nulls))
}

/// Makes arrays from items that `pick` names by source and position. It returns `None` for a NULL array.
fn gather(
    sources: &[&dyn Array],
    rows: usize,
    mut pick: impl FnMut(usize, &mut Vec<(usize, usize)>) -> Option<()>,
) -> Result<ArrayRef> {
    let (mut picked, mut offsets, mut nulls) = (Vec::new(), vec![0], NullBufferBuilder::new(rows));
    for row in 0..rows {
        nulls.append(pick(row, &mut picked).is_some());
        check_items(picked.len())?;
        offsets.push(picked.len() as i32);
    }
    Ok(list_column(interleave(sources, &picked)?, OffsetBuffer::new(offsets.into()), nulls.finish()))
}

/// Compares values as SQL does, with NULL last and equal to itself.
fn comparator(left: &ArrayRef, right: &ArrayRef) -> Result<DynComparator> {
    Ok(make_comparator(&keys(left), &keys(right), SortOptions { descending: false, nulls_first: false })?)
}

fn optional<K: super::kinds::Kind>(argument: &Argument<K>, row: usize) -> Option<K::Value<'_>> {
    if argument.is_null(row) { None } else { argument.get(row).ok() }
}

fn construct(operands: Operands) -> Result<ArrayRef> {
    let items = operands.values.iter().map(opened).collect::<Result<Vec<_>>>()?;
    gather(&Vec::from_iter(items.iter().map(|(values, _)| values.as_ref())), operands.rows, |row, out| {
        out.extend(items.iter().enumerate().map(|(source, (_, mask))| (source, row & mask)));
        Some(())
    })
}

/// Takes an array, a subscript and the array's first subscript.
fn item(operands: Operands) -> Result<ArrayRef> {
    let lists = Lists::new(&operands.values[0])?;
    let (subscripts, first) = (integers(operands, 1)?, integers(operands, 2)?.get(0)?);
    let position = |row| {
        let skipped = usize::try_from(optional(&subscripts, row)?.checked_sub(first)?).ok()?;
        Some(lists.range(row)?.nth(skipped)? as u32)
    };
    Ok(take(&lists.items, &UInt32Array::from_iter((0..operands.rows).map(position)), None)?)
}

fn integers(operands: Operands, position: usize) -> Result<Argument<Integer>> {
    Argument::new(operands.values.get(position))
}

/// Takes an array, two subscripts and the array's first subscript.
fn slice(operands: Operands) -> Result<ArrayRef> {
    let lists = Lists::new(&operands.values[0])?;
    let (lows, highs, first) =
        (integers(operands, 1)?, integers(operands, 2)?, integers(operands, 3)?.get(0)?);
    gather(&[&lists.items], operands.rows, |row, out| {
        let count =
            |subscript: i32, added: i64| (i64::from(subscript) - i64::from(first) + added).max(0) as usize;
        let (skipped, end) = (count(optional(&lows, row)?, 0), count(optional(&highs, row)?, 1));
        out.extend(lists.range(row)?.take(end).skip(skipped).map(|at| (0, at)));
        Some(())
    })
}

fn concatenate(operands: Operands) -> Result<ArrayRef> {
    let (left, right) = (Lists::new(&operands.values[0])?, Lists::new(&operands.values[1])?);
    gather(&[&left.items, &right.items], operands.rows, |row, out| {
        for (source, lists) in [&left, &right].into_iter().enumerate() {
            out.extend(lists.range(row).unwrap_or_default().map(|at| (source, at)));
        }
        left.range(row).or(right.range(row)).map(drop)
    })
}

/// Whether the first array has all, or any, of the second's items.
fn share_items(operands: Operands, needs_all: bool) -> Result<ArrayRef> {
    const SCANNED_MAX: usize = 16;
    let (left, right) = (Lists::new(&operands.values[0])?, Lists::new(&operands.values[1])?);
    let (compare, order) = (comparator(&left.items, &right.items)?, comparator(&left.items, &left.items)?);
    let (mut sorted, mut sorted_range) = (Vec::<usize>::new(), 0..0);
    Boolean::build(operands.rows, |row| {
        let Some((held, mut wanted)) = left.range(row).zip(right.range(row)) else { return Ok(None) };
        let is_long = held.len() > SCANNED_MAX && (wanted.len() > SCANNED_MAX || left.row_mask == 0);
        if is_long && held != sorted_range {
            (sorted, sorted_range) = (held.clone().collect(), held.clone());
            sorted.sort_unstable_by(|&first, &second| order(first, second));
        }
        let is_held = |item| match is_long {
            _ if right.items.is_null(item) => false,
            true => sorted.binary_search_by(|&at| compare(at, item)).is_ok(),
            false => held.clone().any(|at| compare(at, item).is_eq()),
        };
        Ok(Some(if needs_all { wanted.all(is_held) } else { wanted.any(is_held) }))
    })
}

/// Takes an array, a value and the array's first subscript.
fn positions(operands: Operands) -> Result<ArrayRef> {
    let (lists, (values, mask)) = (Lists::new(&operands.values[0])?, opened(&operands.values[1])?);
    let (compare, first) = (comparator(&lists.items, &values)?, integers(operands, 2)?.get(0)?);
    ArrayOf::<Integer>::build(operands.rows, |row| {
        let found = |(at, position)| compare(at, row & mask).is_eq().then_some(Some(position));
        Ok(lists.range(row).map(|range| range.zip(first..).filter_map(found).collect::<Vec<_>>()))
    })
}

/// Takes an array, a value, and what to put in its place. Without that, it is removed.
fn replace(operands: Operands) -> Result<ArrayRef> {
    let (lists, (old, old_mask)) = (Lists::new(&operands.values[0])?, opened(&operands.values[1])?);
    let new = operands.values.get(2).map(opened).transpose()?;
    let compare = comparator(&lists.items, &old)?;
    gather(&[&lists.items, new.as_ref().map_or(&old, |(new, _)| new)], operands.rows, |row, out| {
        let replacement = new.as_ref().map(|(_, mask)| (1, row & mask));
        let pick = |at| if compare(at, row & old_mask).is_eq() { replacement } else { Some((0, at)) };
        out.extend(lists.range(row)?.filter_map(pick));
        Some(())
    })
}

/// Takes an array, a subscript and a value. The array grows to reach the subscript.
fn with_item(operands: Operands) -> Result<ArrayRef> {
    let (lists, subscripts) = (Lists::new(&operands.values[0])?, integers(operands, 1)?);
    let (values, mask) = opened(&operands.values[2])?;
    let position = |row| match (optional(&subscripts, row), lists.range(row).unwrap_or_default().len()) {
        (None, _) => Err(SqlError::new(
            SqlState::NULL_VALUE_NOT_ALLOWED,
            "array subscript in assignment must not be null",
        )),
        (Some(..=0), _) | (Some(2..), 0) => Err(kindred_catalog::codec::array::other_lower_bound()),
        (Some(subscript), _) => check_items(subscript as usize).map(|()| subscript as usize - 1),
    };
    let positions = (0..operands.rows).map(position).collect::<Result<Vec<_>>>()?;
    let null = arrow::array::new_null_array(values.data_type(), 1);
    gather(&[&lists.items, &values, &null], operands.rows, |row, out| {
        let changed = out.len() + positions[row];
        out.extend(lists.range(row).unwrap_or_default().map(|at| (0, at)));
        out.resize(out.len().max(changed + 1), (2, 0));
        out[changed] = (1, row & mask);
        Some(())
    })
}

/// Takes a value and a sorted array, and counts the items that are not above it.
fn bucket(operands: Operands) -> Result<ArrayRef> {
    let ((values, mask), lists) = (opened(&operands.values[0])?, Lists::new(&operands.values[1])?);
    let compare = comparator(&values, &lists.items)?;
    Integer::build(operands.rows, |row| {
        let Some(range) = lists.range(row).filter(|_| values.is_valid(row & mask)) else { return Ok(None) };
        if range.clone().any(|at| lists.items.is_null(at)) {
            return Err(SqlError::new(
                SqlState::NULL_VALUE_NOT_ALLOWED,
                "thresholds array must not contain NULLs",
            ));
        }
        let (mut low, mut high) = (0, range.len());
        while low < high {
            let middle = low.midpoint(high);
            if compare(row & mask, range.start + middle).is_lt() { high = middle } else { low = middle + 1 }
        }
        Ok(Some(low as i32))
    })
}

fn reverse(operands: Operands) -> Result<ArrayRef> {
    let lists = Lists::new(&operands.values[0])?;
    gather(&[&lists.items], operands.rows, |row, out| {
        out.extend(lists.range(row)?.rev().map(|at| (0, at)));
        Some(())
    })
}

/// Takes an array, the same as it is ordered, whether to descend, and whether NULLs come first.
fn sort(operands: Operands) -> Result<ArrayRef> {
    let (lists, items) = (Lists::new(&operands.values[0])?, Lists::new(&operands.values[1])?.items);
    let compare = comparator(&items, &items)?;
    let flags = |position| Argument::<Boolean>::new(operands.values.get(position));
    let (descending, nulls_first) = (flags(2)?, flags(3)?);
    gather(&[&lists.items], operands.rows, |row, out| {
        let (descending, nulls_first) = (optional(&descending, row)?, optional(&nulls_first, row)?);
        let start = out.len();
        out.extend(lists.range(row)?.map(|at| (0, at)));
        out[start..].sort_by(|&(_, left), &(_, right)| {
            let is_reversed =
                if items.is_null(left) || items.is_null(right) { nulls_first } else { descending };
            if is_reversed { compare(right, left) } else { compare(left, right) }
        });
        Some(())
    })
}

/// Takes a value and an array with the length of each dimension.
fn fill(operands: Operands) -> Result<ArrayRef> {
    let (values, mask) = opened(&operands.values[0])?;
    let sizes = Argument::<ArrayOf<Integer>>::new(operands.values.get(1))?;
    let length = |row| match optional(&sizes, row).as_deref() {
        Some([]) => Ok(0),
        Some(sizes) if !sizes.contains(&None) => match sizes {
            &[Some(length)] => check_items(length as usize).map(|()| length as usize),
            _ => Err(kindred_catalog::codec::array::too_many_dimensions()),
        },
        _ => Err(SqlError::new(SqlState::NULL_VALUE_NOT_ALLOWED, "dimension values cannot be null")),
    };
    let lengths = (0..operands.rows).map(length).collect::<Result<Vec<_>>>()?;
    gather(&[&values], operands.rows, |row, out| {
        out.resize(out.len() + lengths[row], (0, row & mask));
        Some(())
    })
}

/// Finishes `array_agg`. Takes a list of values and one that is NULL where a value does not count, or a constant. For each
/// sort key there follow a list, whether it descends, and whether NULLs come first. A group's lists line up.
fn sort_by_lists(operands: Operands) -> Result<ArrayRef> {
    let lists = Lists::new(&operands.values[0])?;
    let counted = operands.constant(1).is_none().then(|| Lists::new(&operands.values[1])).transpose()?;
    let key = |position| {
        let keys = Lists::new(&operands.values[position])?.items;
        let options =
            SortOptions { descending: operands.flag(position + 1), nulls_first: operands.flag(position + 2) };
        Ok(make_comparator(&keys, &keys, options)?)
    };
    let keys = (2..operands.values.len()).step_by(3).map(key).collect::<Result<Vec<_>>>()?;
    gather(&[&lists.items], operands.rows, |row, out| {
        let counts = |&at: &usize| counted.as_ref().is_none_or(|counted| counted.items.is_valid(at));
        let start = out.len();
        out.extend(lists.range(row)?.filter(counts).map(|at| (0, at)));
        out[start..].sort_by(|&(_, left), &(_, right)| {
            keys.iter().map(|key| key(left, right)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        });
        (out.len() > start).then_some(())
    })
}

/// `value op ANY (array)`. Takes the two, then whether less, equal and greater each satisfy `op`.
fn any_compares(operands: Operands) -> Result<ArrayRef> {
    let ((values, mask), lists) = (opened(&operands.values[0])?, Lists::new(&operands.values[1])?);
    let (compare, accepted) =
        (comparator(&values, &lists.items)?, [2, 3, 4].map(|position| operands.flag(position)));
    Boolean::build(operands.rows, |row| {
        let Some(range) = lists.range(row) else { return Ok(None) };
        let mut answer = Some(false);
        for at in range {
            if values.is_null(row & mask) || lists.items.is_null(at) {
                answer = None;
            } else if accepted[(compare(row & mask, at) as isize + 1) as usize] {
                return Ok(Some(true));
            }
        }
        Ok(answer)
    })
}

/// Counts from 1 to the length of the longest of some lists.
fn ordinals(operands: Operands) -> Result<ArrayRef> {
    let lists = operands.values.iter().map(Lists::new).collect::<Result<Vec<_>>>()?;
    let longest = |row| lists.iter().filter_map(|lists| lists.range(row)).map(|range| range.len()).max();
    let lengths: Vec<_> = (0..operands.rows).map(|row| longest(row).unwrap_or(0)).collect();
    check_items(lengths.iter().sum())?;
    let numbers = Int64Array::from_iter_values(
        lengths.iter().flat_map(|&length| 1..=length as i64).collect::<Vec<_>>(),
    );
    Ok(list_column(Arc::new(numbers), OffsetBuffer::from_lengths(lengths), None))
}
