//! `sum`, `min`, `max` and `any_value` over many groups.
//!
//! Invariant: a partial state is a value of the result's type, and a row is a state of one value.
//! So adding rows and merging states are one and the same step.

use std::cmp::Ordering;
use std::ops::{BitAnd, BitOr, BitXor};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BooleanArray, LargeBinaryArray, PrimitiveArray,
    UInt32Array, new_empty_array, new_null_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{CastOptions, cast_with_options, concat, take};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type,
    Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType,
    TimestampMicrosecondType, UInt32Type,
};
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use kindred_catalog::{SqlError, SqlState, SqlType, numeric};

use super::arithmetic::{Arithmetic, Machine, out_of_range};
use super::comparison::keys;
use super::datetime::interval_span;
use super::decimal::{self, Numerics, Value};
use super::moments::Moments;
use super::to_engine_error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Reduction {
    Sum,
    Min,
    Max,
    Any,
    /// Merges the states of `moments`.
    Moments,
    BitAnd,
    BitOr,
    BitXor,
}

impl Reduction {
    pub fn name(self) -> &'static str {
        ["sum", "min", "max", "any_value", "moments", "bit_and", "bit_or", "bit_xor"][self as usize]
    }

    /// Whether a value replaces the one held, given how it compares. As in PostgreSQL, the later
    /// of equals wins.
    fn replaces(self, order: Ordering) -> bool {
        match self {
            Self::Min => order.is_le(),
            Self::Max => order.is_ge(),
            _ => false,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Reducer {
    pub reduction: Reduction,
    pub state: DataType,
}

impl Reducer {
    pub fn groups(&self) -> Result<Box<dyn GroupsAccumulator>> {
        fn add<T: Machine>(sum: T, value: T) -> Result<T, SqlError> {
            T::exact(Arithmetic::Add, sum, value)
        }
        fn floats<T: PartialOrd>(left: T, right: T) -> Ordering {
            let is_nan = |value: &T| value.partial_cmp(value).is_none();
            left.partial_cmp(&right).unwrap_or_else(|| is_nan(&left).cmp(&is_nan(&right)))
        }
        fn plainly<T: Ord>(left: T, right: T) -> Ordering {
            left.cmp(&right)
        }
        Ok(match (self.reduction, &self.state) {
            (Reduction::Sum, DataType::Int64) => self.fixed::<Int64Type>(add),
            (Reduction::Sum, DataType::Float32) => self.fixed::<Float32Type>(add),
            (Reduction::Sum, DataType::Float64) => self.fixed::<Float64Type>(add),
            (Reduction::Sum, DataType::Decimal128(..)) => self.fixed::<Decimal128Type>(|sum, value| {
                sum.checked_add(value).ok_or_else(|| out_of_range(SqlType::Numeric(None)))
            }),
            (Reduction::Sum, DataType::Interval(_)) => {
                self.fixed::<IntervalMonthDayNanoType>(|sum, value| {
                    sum.checked_add(value).ok_or_else(|| {
                        SqlError::new(SqlState::DATETIME_FIELD_OVERFLOW, "interval out of range")
                    })
                })
            }
            (Reduction::Sum, _) => self.with(NumericSums(Vec::new())),
            (Reduction::Moments, _) => self.with(MergedMoments(Vec::new())),
            (Reduction::BitAnd | Reduction::BitOr | Reduction::BitXor, state) => match state {
                DataType::Int16 => self.bitwise::<Int16Type, _>(),
                DataType::Int32 => self.bitwise::<Int32Type, _>(),
                _ => self.bitwise::<Int64Type, _>(),
            },
            (_, DataType::UInt32) => self.chosen::<UInt32Type>(plainly),
            (_, DataType::Time64(_)) => self.chosen::<Time64MicrosecondType>(plainly),
            (reduction, state) if state.is_nested() => {
                self.with(ChosenValues { reduction, data_type: state.clone(), values: Vec::new(), bytes: 0 })
            }
            (_, DataType::Boolean) => self.chosen::<Int8Type>(plainly),
            (_, DataType::Int16) => self.chosen::<Int16Type>(plainly),
            (_, DataType::Int32) => self.chosen::<Int32Type>(plainly),
            (_, DataType::Int64) => self.chosen::<Int64Type>(plainly),
            (_, DataType::Date32) => self.chosen::<Date32Type>(plainly),
            (_, DataType::Timestamp(..)) => self.chosen::<TimestampMicrosecondType>(plainly),
            (_, DataType::Decimal128(..)) => self.chosen::<Decimal128Type>(plainly),
            (_, DataType::Float32) => self.chosen::<Float32Type>(floats),
            (_, DataType::Float64) => self.chosen::<Float64Type>(floats),
            (_, DataType::Interval(_)) => {
                self.chosen::<IntervalMonthDayNanoType>(|left: IntervalMonthDayNano, right| {
                    interval_span(left).cmp(&interval_span(right))
                })
            }
            (reduction, state) => self.with(ChosenBytes {
                reduction,
                key: match state {
                    DataType::LargeBinary => numeric::key,
                    DataType::LargeUtf8 => {
                        |text| &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
                    }
                    _ => |bytes| bytes,
                },
                values: Vec::new(),
                bytes: 0,
            }),
        })
    }

    fn with(&self, states: impl States) -> Box<dyn GroupsAccumulator> {
        Box::new(Groups { states, state_type: self.state.clone() })
    }

    fn fixed<T: ArrowPrimitiveType>(
        &self,
        combine: impl Fn(T::Native, T::Native) -> Result<T::Native, SqlError> + Send + 'static,
    ) -> Box<dyn GroupsAccumulator> {
        let data_type = if self.state == DataType::Boolean { T::DATA_TYPE } else { self.state.clone() };
        self.with(FixedWidth::<T, _> { combine, data_type, values: Vec::new(), seen: Vec::new() })
    }

    fn bitwise<T: ArrowPrimitiveType<Native = N>, N>(&self) -> Box<dyn GroupsAccumulator>
    where
        N: BitAnd<Output = N> + BitOr<Output = N> + BitXor<Output = N>,
    {
        let reduction = self.reduction;
        self.fixed::<T>(move |held, value| {
            Ok(match reduction {
                Reduction::BitAnd => held & value,
                Reduction::BitOr => held | value,
                _ => held ^ value,
            })
        })
    }

    fn chosen<T: ArrowPrimitiveType>(
        &self,
        compare: impl Fn(T::Native, T::Native) -> Ordering + Send + 'static,
    ) -> Box<dyn GroupsAccumulator> {
        let reduction = self.reduction;
        self.fixed::<T>(move |held, value| {
            Ok(if reduction.replaces(compare(value, held)) { value } else { held })
        })
    }
}

fn converted(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(match (values.data_type(), to) {
        (from, _) if from == to => values.clone(),
        (DataType::Decimal128(..), _) => {
            Arc::new(values.as_primitive::<Decimal128Type>().clone().with_data_type(to.clone()))
        }
        (DataType::Int64, DataType::Decimal128(..)) => Arc::new(
            values
                .as_primitive::<Int64Type>()
                .unary::<_, Decimal128Type>(i128::from)
                .with_data_type(to.clone()),
        ),
        _ => cast_with_options(values, to, &CastOptions { safe: false, ..CastOptions::default() })?,
    })
}

/// The rows of a batch that count, each with its group.
#[derive(Clone, Copy)]
struct Rows<'a> {
    groups: &'a [usize],
    counted: Option<&'a BooleanBuffer>,
    group_count: usize,
}

impl Rows<'_> {
    #[inline(always)]
    fn each(self, mut visit: impl FnMut(usize, usize) -> Result<(), SqlError>) -> Result<()> {
        let visited = match self.counted {
            Some(counted) => counted.set_indices().try_for_each(|row| visit(row, self.groups[row])),
            None => self.groups.iter().enumerate().try_for_each(|(row, &group)| visit(row, group)),
        };
        visited.map_err(to_engine_error)
    }
}

trait States: Send + 'static {
    fn merge(&mut self, values: &ArrayRef, rows: Rows) -> Result<()>;

    fn emit(&mut self, groups: EmitTo) -> Result<ArrayRef>;

    fn bytes(&self) -> usize;
}

struct Groups<S> {
    states: S,
    state_type: DataType,
}

impl<S: States> GroupsAccumulator for Groups<S> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.merge_batch(&self.convert_to_state(values, filter)?, groups, group_count)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let states = converted(&values[0], &self.state_type)?;
        Ok(vec![match filter {
            Some(filter) => {
                let passed =
                    filter.nulls().map_or(filter.values().clone(), |nulls| filter.values() & nulls.inner());
                arrow::compute::nullif(&states, &BooleanArray::new(!&passed, None))?
            }
            None => states,
        }])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], group_count: usize) -> Result<()> {
        let counted = states[0].nulls().filter(|nulls| nulls.null_count() > 0).map(NullBuffer::inner);
        self.states.merge(&states[0], Rows { groups, counted, group_count })
    }

    fn evaluate(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        converted(&self.states.emit(groups)?, &self.state_type)
    }

    fn state(&mut self, groups: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(groups)?])
    }

    fn size(&self) -> usize {
        self.states.bytes()
    }
}

struct FixedWidth<T: ArrowPrimitiveType, F> {
    combine: F,
    data_type: DataType,
    values: Vec<T::Native>,
    seen: Vec<bool>,
}

impl<T, F> States for FixedWidth<T, F>
where
    T: ArrowPrimitiveType,
    F: Fn(T::Native, T::Native) -> Result<T::Native, SqlError> + Send + 'static,
{
    fn merge(&mut self, values: &ArrayRef, mut rows: Rows) -> Result<()> {
        let values = converted(values, &self.data_type)?;
        let mut values: &[T::Native] = values.as_primitive::<T>().values();
        // Runs come in order: all but the first start the next group, and need only be copied.
        if let (None, [_, new @ ..]) = (rows.counted, rows.groups)
            && let Some(first_new) = rows.group_count.checked_sub(new.len())
            && first_new >= self.values.len()
            && rows.groups[0] < first_new
            && new.iter().zip(first_new..).fold(true, |all, (&group, next)| all & (group == next))
        {
            self.values.resize(first_new, Default::default());
            self.values.extend_from_slice(&values[1..]);
            self.seen.resize(first_new, false);
            self.seen.resize(rows.group_count, true);
            (values, rows.groups) = (&values[..1], &rows.groups[..1]);
        }
        self.values.resize(rows.group_count, Default::default());
        self.seen.resize(rows.group_count, false);
        let (held, seen, combine) = (self.values.as_mut_slice(), self.seen.as_mut_slice(), &self.combine);
        rows.each(|row, group| {
            held[group] = if seen[group] { combine(held[group], values[row])? } else { values[row] };
            seen[group] = true;
            Ok(())
        })
    }

    fn emit(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        let seen = groups.take_needed(&mut self.seen);
        let nulls = seen.contains(&false).then(|| NullBuffer::from(seen));
        let values = PrimitiveArray::<T>::new(groups.take_needed(&mut self.values).into(), nulls);
        Ok(Arc::new(values.with_data_type(self.data_type.clone())))
    }

    fn bytes(&self) -> usize {
        self.values.capacity() * size_of::<T::Native>() + self.seen.capacity()
    }
}

struct NumericSums(Vec<Option<Value>>);

impl States for NumericSums {
    fn merge(&mut self, values: &ArrayRef, rows: Rows) -> Result<()> {
        self.0.resize(rows.group_count, None);
        let numerics = Numerics::new(values);
        rows.each(|row, group| {
            let value = numerics.value(row);
            self.0[group] = Some(match &self.0[group] {
                Some(sum) => sum.apply(Arithmetic::Add, &value)?,
                None => value,
            });
            Ok(())
        })
    }

    fn emit(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        decimal::column_of(groups.take_needed(&mut self.0).into_iter().map(Ok)).map_err(to_engine_error)
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<Option<Value>>()
    }
}

struct MergedMoments(Vec<Moments>);

impl States for MergedMoments {
    fn merge(&mut self, values: &ArrayRef, rows: Rows) -> Result<()> {
        self.0.resize(rows.group_count, Moments::default());
        let values = values.as_fixed_size_binary();
        rows.each(|row, group| {
            self.0[group] = self.0[group].merged(Moments::read(values, row))?;
            Ok(())
        })
    }

    fn emit(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        let states = groups.take_needed(&mut self.0);
        let seen = states.iter().map(|state| state.count > 0.0).collect();
        Moments::column(states.into_iter(), Some(seen)).map_err(to_engine_error)
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<Moments>()
    }
}

/// Text, `BYTEA`, `UUID` and `NUMERIC`, which all compare by their bytes.
struct ChosenBytes {
    reduction: Reduction,
    key: fn(&[u8]) -> &[u8],
    values: Vec<Option<Vec<u8>>>,
    bytes: usize,
}

impl States for ChosenBytes {
    fn merge(&mut self, values: &ArrayRef, rows: Rows) -> Result<()> {
        self.values.resize(rows.group_count, None);
        let values = converted(values, &DataType::LargeBinary)?;
        let values = values.as_binary::<i64>();
        let key = self.key;
        rows.each(|row, group| {
            let (value, held) = (values.value(row), &mut self.values[group]);
            if held.as_ref().is_none_or(|held| self.reduction.replaces(key(value).cmp(key(held)))) {
                let held = held.get_or_insert_default();
                self.bytes = self.bytes + value.len() - held.len();
                value.clone_into(held);
            }
            Ok(())
        })
    }

    fn emit(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        let values = LargeBinaryArray::from_iter(groups.take_needed(&mut self.values));
        self.bytes -= values.values().len();
        Ok(Arc::new(values))
    }

    fn bytes(&self) -> usize {
        self.bytes + self.values.capacity() * size_of::<Option<Vec<u8>>>()
    }
}

/// Arrays and `JSONB`. Each group holds its sort key, and its value as a column of one row.
struct ChosenValues {
    reduction: Reduction,
    data_type: DataType,
    values: Vec<Option<(Vec<u8>, ArrayRef)>>,
    bytes: usize,
}

impl ChosenValues {
    fn size_of(held: &Option<(Vec<u8>, ArrayRef)>) -> usize {
        held.as_ref().map_or(0, |(key, value)| key.len() + value.get_array_memory_size())
    }
}

impl States for ChosenValues {
    fn merge(&mut self, values: &ArrayRef, rows: Rows) -> Result<()> {
        self.values.resize(rows.group_count, None);
        let keys = (self.reduction != Reduction::Any).then(|| keys(values));
        rows.each(|row, group| {
            let key = keys.as_ref().map_or(&[][..], |keys| keys.as_binary::<i32>().value(row));
            let held = &mut self.values[group];
            if held.as_ref().is_none_or(|(held, _)| self.reduction.replaces(key.cmp(held))) {
                self.bytes -= Self::size_of(held);
                *held = Some((key.to_vec(), take(values, &UInt32Array::from(vec![row as u32]), None)?));
                self.bytes += Self::size_of(held);
            }
            Ok(())
        })
    }

    fn emit(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        let (held, null) = (groups.take_needed(&mut self.values), new_null_array(&self.data_type, 1));
        self.bytes -= held.iter().map(Self::size_of).sum::<usize>();
        let values: Vec<_> =
            held.iter().map(|held| held.as_ref().map_or(&null, |(_, value)| value).as_ref()).collect();
        Ok(if values.is_empty() { new_empty_array(&self.data_type) } else { concat(&values)? })
    }

    fn bytes(&self) -> usize {
        self.bytes + self.values.capacity() * size_of::<Option<(Vec<u8>, ArrayRef)>>()
    }
}
