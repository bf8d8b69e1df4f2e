//! GROUP BY whose keys include the affinity: each partition's groups are finished there.
//!
//! Where a group is a whole key, each run is reduced to one partial state and nothing is hashed.
//! Further group columns that vary within a key are hashed, in a table of this partition alone.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::logical_expr::{ColumnarValue, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;

use super::formula::{Formula, truth};
use super::piece::{Columns, NONE, Piece, RunList, Runs, pick_all, piece_ranges};
use super::{Operator, Request};
use crate::compress::compress;
use crate::explain::grouping;
use crate::interrupt::breathe;
use crate::kernels::{self, Kernel};
use crate::key_columns::{KeyColumns, source_column};
use crate::semantics::comparison;

#[derive(Debug)]
pub struct Aggregate {
    input: Arc<dyn Operator>,
    wanted: Vec<bool>,
    groups: Vec<Group>,
    /// A key number, then the groups.
    hashed_schema: SchemaRef,
    functions: Vec<Function>,
    /// The stock step that this stands for.
    original: AggregateExec,
}

#[derive(Debug)]
struct Group {
    formula: Formula,
    /// Whether it just repeats a column, and so cannot fail on a key whose rows are all gone.
    repeats_column: bool,
    /// The part of the affinity that it equals.
    part: Option<usize>,
    data_type: DataType,
}

#[derive(Debug)]
struct Function {
    aggregate: Arc<AggregateFunctionExpr>,
    arguments: Vec<Formula>,
    filter: Option<Formula>,
    /// With the type of the one column of state that it makes.
    kernel: Option<(Kernel, DataType)>,
}

impl Aggregate {
    pub fn new(input: Arc<dyn Operator>, keys: &KeyColumns, partial: &AggregateExec) -> Result<Self> {
        let schema = partial.input().schema();
        let group = |(expr, _): &(_, String)| {
            Ok(Group {
                formula: Formula::new(expr, &schema)?,
                repeats_column: source_column(expr, &schema).is_some(),
                part: (0..keys.part_count()).find(|&part| keys.carries(part, expr, &schema)),
                data_type: expr.data_type(&schema)?,
            })
        };
        let groups: Vec<Group> = partial.group_expr().expr().iter().map(group).collect::<Result<_>>()?;
        let functions = partial.aggr_expr().iter().zip(partial.filter_expr());
        let functions = functions.map(|(aggregate, filter)| {
            let filter = filter.as_ref().map(|filter| Formula::new(filter, &schema)).transpose()?;
            Function::new(aggregate.clone(), filter, &schema)
        });
        let functions: Vec<Function> = functions.collect::<Result<_>>()?;

        let mut wanted = vec![false; schema.fields().len()];
        let arguments =
            functions.iter().flat_map(|function| function.arguments.iter().chain(&function.filter));
        arguments
            .chain(groups.iter().map(|group| &group.formula))
            .for_each(|formula| formula.mark_inputs(&mut wanted));
        let types =
            std::iter::once(DataType::UInt32).chain(groups.iter().map(|group| group.data_type.clone()));
        let hashed_schema =
            Arc::new(Schema::new(types.map(|of| Field::new("", of, true)).collect::<Vec<_>>()));
        Ok(Self { input, wanted, groups, hashed_schema, functions, original: partial.clone() })
    }

    /// One group for each key that has a row. `groups` holds their values, for each key.
    async fn by_key(&self, mut input: Runs, groups: Columns) -> Result<Runs> {
        let mut accumulators = self.accumulators()?;
        // Accumulators expect groups to be numbered as they first appear.
        let mut group_of_key = vec![NONE; input.key_count];
        let mut group_count = 0;
        let mut group_of_run: Vec<usize> = Vec::new();
        for piece in input.take_pieces() {
            breathe().await;
            let piece = piece?;
            if piece.rows() == 0 {
                continue;
            }
            group_count = number_groups(&piece.runs.keys, &mut group_of_key, group_count, &mut group_of_run);
            let rows = Rows { piece: &piece, per_key: &input.per_key, group_count: group_count as usize };
            for (function, accumulator) in self.functions.iter().zip(&mut accumulators) {
                function.add_runs(accumulator.as_mut(), rows, &group_of_run)?;
            }
        }
        let mut output = Runs { per_key: groups, pieces: None, ..input };
        if (group_count as usize) < output.key_count {
            output = output.retain_keys(&group_of_key.iter().map(|&group| group != NONE).collect())?;
            group_of_key.retain(|&group| group != NONE);
        }
        output.per_key.extend(pick_all(&self.results(accumulators, group_count as usize)?, &group_of_key)?);
        Ok(output)
    }

    async fn by_hash(&self, mut input: Runs) -> Result<Runs> {
        let mut accumulators = self.accumulators()?;
        let mut table = new_group_values(self.hashed_schema.clone(), &GroupOrdering::None)?;
        let mut group_of_row = Vec::new();
        for piece in input.take_pieces() {
            breathe().await;
            let piece = piece?;
            if piece.rows() == 0 {
                continue;
            }
            let mut columns: Vec<ArrayRef> =
                vec![Arc::new(UInt32Array::from(piece.runs.per_row(&piece.runs.keys)))];
            for group in &self.groups {
                columns.push(group.formula.array_on_rows(&piece, &input.per_key)?);
            }
            table.intern(&columns, &mut group_of_row)?;
            let rows = Rows { piece: &piece, per_key: &input.per_key, group_count: table.len() };
            for (function, accumulator) in self.functions.iter().zip(&mut accumulators) {
                function.add_rows(accumulator.as_mut(), rows, &group_of_row)?;
            }
        }
        let group_count = table.len();
        let results = self.results(accumulators, group_count)?;
        let mut columns = table.emit(EmitTo::All)?;
        let keys = columns.remove(0).as_primitive::<UInt32Type>().values().clone();
        let columns: Columns = columns.into_iter().map(Some).chain(results).collect();
        let per_key = vec![None; columns.len()];
        let pieces = piece_ranges(group_count).map(move |rows| {
            let slice = |column: &ArrayRef| column.slice(rows.start, rows.len());
            let columns = columns.iter().map(|column| column.as_ref().map(slice).map(Into::into)).collect();
            Ok(Piece { runs: RunList::single_rows(keys[rows].to_vec()), columns })
        });
        Ok(Runs { per_key, pieces: Some(Box::new(pieces)), ..input })
    }

    fn accumulators(&self) -> Result<Vec<Box<dyn GroupsAccumulator>>> {
        let accumulator = |Function { aggregate, .. }: &Function| {
            if aggregate.groups_accumulator_supported() {
                return aggregate.create_groups_accumulator();
            }
            let aggregate = aggregate.clone();
            Ok(Box::new(GroupsAccumulatorAdapter::new(move || aggregate.create_accumulator())) as _)
        };
        self.functions.iter().map(accumulator).collect()
    }

    fn results(&self, accumulators: Vec<Box<dyn GroupsAccumulator>>, group_count: usize) -> Result<Columns> {
        let result = |(function, mut accumulator): (&Function, Box<dyn GroupsAccumulator>)| match group_count
        {
            0 => Ok(Some(arrow::array::new_empty_array(function.aggregate.field().data_type()))),
            _ => accumulator.evaluate(EmitTo::All).map(Some),
        };
        self.functions.iter().zip(accumulators).map(result).collect()
    }
}

#[async_trait]
impl Operator for Aggregate {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let input = self.input.clone().read(request.keyed(&self.wanted)).await?;
        let per_key = |group: &Group| {
            if group.repeats_column && group.formula.reads_only(&input.per_key) {
                return Some(group.formula.on_keys(&input.per_key, input.key_count));
            }
            let key = &input.keys[group.part?];
            let is_spelt_alike =
                *key.data_type() == group.data_type && !matches!(group.data_type, DataType::Interval(_));
            is_spelt_alike.then(|| Ok(comparison::keys(key)))
        };
        match self.groups.iter().map(per_key).collect::<Option<Result<Vec<_>>>>() {
            Some(groups) => self.by_key(input, groups?.into_iter().map(Some).collect()).await,
            None => self.by_hash(input).await,
        }
    }

    fn inputs(&self) -> Vec<&Arc<dyn Operator>> {
        vec![&self.input]
    }

    fn describe(&self) -> Option<String> {
        Some(grouping(&self.original, ", inside each partition, one run at a time"))
    }
}

/// Finds the group of each of `keys`, giving the next number to a new one. Returns how many there are.
fn number_groups(
    keys: &[u32],
    group_of_key: &mut [u32],
    mut group_count: u32,
    groups: &mut Vec<usize>,
) -> u32 {
    groups.resize(keys.len(), 0);
    for (&key, group) in keys.iter().zip(groups) {
        let known = &mut group_of_key[key as usize];
        let is_new = *known == NONE;
        *known = if is_new { group_count } else { *known };
        group_count += u32::from(is_new);
        *group = *known as usize;
    }
    group_count
}

/// A piece on its way into accumulators that have `group_count` groups so far.
#[derive(Clone, Copy)]
struct Rows<'a> {
    piece: &'a Piece,
    per_key: &'a Columns,
    group_count: usize,
}

impl Function {
    fn new(aggregate: Arc<AggregateFunctionExpr>, filter: Option<Formula>, schema: &Schema) -> Result<Self> {
        let arguments = aggregate.expressions();
        let kernel = match (Kernel::named(aggregate.fun().name()), aggregate.state_fields()?.as_slice()) {
            (Some(kernel), [state]) if arguments.len() == 1 && !aggregate.is_distinct() => {
                Some((kernel, state.data_type().clone()))
            }
            _ => None,
        };
        let arguments =
            arguments.iter().map(|argument| Formula::new(argument, schema)).collect::<Result<_>>()?;
        Ok(Self { aggregate, arguments, filter, kernel })
    }

    fn add_runs(
        &self,
        accumulator: &mut dyn GroupsAccumulator,
        rows: Rows,
        group_of_run: &[usize],
    ) -> Result<()> {
        let runs = &rows.piece.runs;
        let Some((kernel, state_type)) = &self.kernel else {
            return self.add_rows(accumulator, rows, &runs.per_row(group_of_run));
        };
        let passed = self.passed(rows)?;
        let values = match self.arguments[0].on_rows(rows.piece, rows.per_key)? {
            // count(*) needs no column of ones.
            ColumnarValue::Scalar(value) if *kernel == Kernel::Count && !value.is_null() => None,
            values => Some(values.into_array(runs.rows())?),
        };
        let present =
            values.as_ref().and_then(|values| values.logical_nulls()).filter(|nulls| nulls.null_count() > 0);
        let counted = match (present.map(|nulls| nulls.into_inner()), &passed) {
            (Some(present), Some(passed)) => Some(&present & passed),
            (present, passed) => present.or(passed.clone()),
        };
        let shortened = counted.as_ref().map(|counted| runs.ends_within(counted));
        let ends = shortened.as_ref().unwrap_or(&runs.ends);
        let Some(values) = values.filter(|_| *kernel != Kernel::Count) else {
            return accumulator.merge_batch(&[kernels::count(ends)], group_of_run, rows.group_count);
        };
        let mut dense = values.clone();
        counted.map(|counted| compress([&mut dense], &counted)).transpose()?;
        match kernel.reduce(&dense, ends, state_type) {
            Some(states) => accumulator.merge_batch(&[states], group_of_run, rows.group_count),
            None => update(accumulator, &[values], passed, &runs.per_row(group_of_run), rows),
        }
    }

    fn add_rows(
        &self,
        accumulator: &mut dyn GroupsAccumulator,
        rows: Rows,
        group_of_row: &[usize],
    ) -> Result<()> {
        let values = self.arguments.iter().map(|argument| argument.array_on_rows(rows.piece, rows.per_key));
        update(accumulator, &values.collect::<Result<Vec<_>>>()?, self.passed(rows)?, group_of_row, rows)
    }

    /// The rows that pass the FILTER clause, if there is one.
    fn passed(&self, rows: Rows) -> Result<Option<BooleanBuffer>> {
        self.filter
            .as_ref()
            .map(|filter| Ok(truth(&filter.array_on_rows(rows.piece, rows.per_key)?)))
            .transpose()
    }
}

fn update(
    accumulator: &mut dyn GroupsAccumulator,
    values: &[ArrayRef],
    passed: Option<BooleanBuffer>,
    group_of_row: &[usize],
    rows: Rows,
) -> Result<()> {
    let passed = passed.map(|passed| BooleanArray::new(passed, None));
    accumulator.update_batch(values, group_of_row, passed.as_ref(), rows.group_count)
}
