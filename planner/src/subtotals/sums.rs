//! Sums of `+`, `-` and `*` on fixed-scale numbers, computed as 64-bit integers.
//!
//! The declared precisions of `price * (1 - discount) * (1 + tax)` allow 47 digits, so its type is the
//! slow `NUMERIC`. Real values are far smaller. Each vector here knows a bound on its values, and a batch
//! whose bounds grow too large is left to the ordinary way. Sums of one step share their common parts.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, LargeBinaryBuilder, RecordBatch};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{DataType, Decimal128Type, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use kindred_catalog::keys::widened;
use kindred_catalog::numeric::{decode_decimal, encode_decimal};

use super::FEW_GROUPS_MAX;
use crate::kernels::vectorized;
use crate::leaf::Expr;
use crate::semantics::arithmetic::{Arithmetic, decimal_digits};

/// Ten to this power fits 64 bits.
const SCALE_MAX: u32 = 18;
const NODES_MAX: usize = 64;
/// Neighbouring rows of one group add to different totals, so that neither waits for the other.
const LANES: usize = 4;

#[derive(Default)]
pub struct Program {
    /// Each with its scale, and after its operands.
    nodes: Vec<(Node, u32)>,
}

#[derive(PartialEq)]
enum Node {
    /// An integer or fixed-scale value, computed in the ordinary way.
    Input(Expr),
    Constant(i64),
    /// Operands, and what each is multiplied by.
    Sum([usize; 2], [i64; 2]),
    Product([usize; 2]),
}

/// One value for each row, or one for all.
pub struct Vector {
    values: ScalarBuffer<i64>,
    nulls: Option<NullBuffer>,
    /// No value is further from zero.
    bound: i64,
}

/// One aggregate's total for each group.
pub struct Sums {
    node: usize,
    scale: u32,
    state: DataType,
    totals: Vec<i128>,
    seen: Vec<bool>,
    has_all_rows: bool,
}

impl Program {
    /// `None` unless `function` is such a sum.
    pub fn add(&mut self, function: &AggregateFunctionExpr, schema: &Schema) -> Option<Sums> {
        let (state, before) = (function.field().data_type().clone(), self.nodes.len());
        let is_exact = function.fun().name() == "sum"
            && matches!(state, DataType::Decimal128(..) | DataType::LargeBinary);
        let argument = function.expressions().pop().filter(|argument| is_exact && !is_volatile(argument))?;
        let Some(node) = self.compile(&argument, schema) else {
            self.nodes.truncate(before);
            return None;
        };
        Some(Sums {
            node,
            scale: self.nodes[node].1,
            state,
            totals: Vec::new(),
            seen: Vec::new(),
            has_all_rows: true,
        })
    }

    fn compile(&mut self, expr: &Expr, schema: &Schema) -> Option<usize> {
        let data_type = expr.data_type(schema).ok()?;
        let fixed_scale = decimal_digits(&data_type).map(|(_, scale)| u32::from(scale));
        // Integers can overflow their own type, which must raise an error.
        let call = expr.downcast_ref::<ScalarFunctionExpr>().filter(|_| !data_type.is_integer());
        let op = call.and_then(|call| Arithmetic::ALL.into_iter().find(|op| op.name() == call.name()));
        let node = match (op, call.map(|call| (call.name(), call.args()))) {
            (_, Some(("cast", [value, ..]))) if data_type == DataType::LargeBinary => {
                return self.compile(value, schema);
            }
            (
                Some(op @ (Arithmetic::Add | Arithmetic::Subtract | Arithmetic::Multiply)),
                Some((_, [left, right])),
            ) => {
                let operands = [self.compile(left, schema)?, self.compile(right, schema)?];
                let scales = operands.map(|operand| self.nodes[operand].1);
                let scale = scales[0].max(scales[1]);
                let [first, second] = scales.map(|own| 10_i64.pow(scale - own));
                match op {
                    Arithmetic::Multiply => (Node::Product(operands), scales[0] + scales[1]),
                    Arithmetic::Add => (Node::Sum(operands, [first, second]), scale),
                    _ => (Node::Sum(operands, [first, -second]), scale),
                }
            }
            _ if let Some(literal) = expr.downcast_ref::<Literal>() => {
                let value = literal.value().to_array().ok().filter(|value| value.is_valid(0))?;
                match value.as_binary_opt::<i64>().filter(|_| fixed_scale.is_none()) {
                    Some(numeric) => {
                        let (unscaled, scale) = decode_decimal(numeric.value(0))?;
                        (Node::Constant(unscaled.try_into().ok()?), scale.into())
                    }
                    None => {
                        let scale = fixed_scale?;
                        (Node::Constant(Vector::of(&value)?.values[0]), scale)
                    }
                }
            }
            _ => (Node::Input(expr.clone()), fixed_scale?),
        };
        if node.1 > SCALE_MAX
            || fixed_scale.is_some_and(|scale| scale != node.1)
            || self.nodes.len() == NODES_MAX
        {
            return None;
        }
        Some(self.nodes.iter().position(|known| *known == node).unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        }))
    }

    /// The vector of each node whose values are sure to fit.
    pub fn run(&self, batch: &RecordBatch) -> Result<Vec<Option<Vector>>> {
        let mut vectors: Vec<Option<Vector>> = Vec::with_capacity(self.nodes.len());
        for (node, _) in &self.nodes {
            let both =
                |operands: &[usize; 2]| vectors[operands[0]].as_ref().zip(vectors[operands[1]].as_ref());
            let vector = match node {
                Node::Input(expr) => Vector::of(&expr.evaluate(batch)?.into_array(batch.num_rows())?),
                Node::Constant(value) => value.checked_abs().map(|bound| Vector {
                    values: vec![*value].into(),
                    nulls: None,
                    bound,
                }),
                Node::Sum(operands, factors) => both(operands).and_then(|(left, right)| {
                    let [first, second] = *factors;
                    let bound =
                        left.bound.checked_mul(first)?.checked_add(right.bound.checked_mul(second.abs())?)?;
                    Some(left.with(right, bound, move |left, right| left * first + right * second))
                }),
                Node::Product(operands) => both(operands).and_then(|(left, right)| {
                    Some(left.with(right, left.bound.checked_mul(right.bound)?, |left, right| left * right))
                }),
            };
            vectors.push(vector);
        }
        Ok(vectors)
    }
}

impl Vector {
    fn of(column: &ArrayRef) -> Option<Self> {
        let (values, bits) = match column.as_primitive_opt::<Decimal128Type>() {
            Some(decimals) => narrowed(decimals.values())?,
            None => widened(column).map(|values| (values.clone(), magnitude_bits(&values)))?,
        };
        let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
        Some(Self { values, nulls, bound: bits.checked_add(1)? })
    }

    fn with(&self, other: &Self, bound: i64, op: impl Fn(i64, i64) -> i64) -> Self {
        let nulls = NullBuffer::union(self.nulls.as_ref(), other.nulls.as_ref());
        Self { values: pairwise(&self.values, &other.values, op).into(), nulls, bound }
    }
}

vectorized! {
    /// Also the bits of their magnitudes. `None` if one does not fit.
    fn narrowed(values: &[i128]) -> Option<(ScalarBuffer<i64>, i64)> {
        let low: Vec<i64> = values.iter().map(|&value| value as i64).collect();
        let lost = values.iter().fold(0, |lost, &value| lost | ((value >> 64) as i64 ^ (value as i64 >> 63)));
        let bits = magnitude_bits(&low);
        (lost == 0).then(|| (low.into(), bits))
    }

    fn magnitude_bits(values: &[i64]) -> i64 {
        values.iter().fold(0, |bits, &value| bits | (value ^ (value >> 63)))
    }

    fn pairwise<F: Fn(i64, i64) -> i64>(left: &[i64], right: &[i64], op: F) -> Vec<i64> {
        let mut results = vec![0; left.len().max(right.len())];
        match (left, right) {
            (&[left], _) => results.iter_mut().zip(right).for_each(|(result, &right)| *result = op(left, right)),
            (_, &[right]) => results.iter_mut().zip(left).for_each(|(result, &left)| *result = op(left, right)),
            _ => {
                for ((result, &left), &right) in results.iter_mut().zip(left).zip(right) {
                    *result = op(left, right);
                }
            }
        }
        results
    }
}

/// The total of `value` for each of `count` groups, which are few. No total may overflow.
pub fn by_few_groups(groups: &[usize], count: usize, value: impl Fn(usize) -> i64) -> Vec<i64> {
    if count == 1 {
        return vec![(0..groups.len()).map(value).sum()];
    }
    let mut totals = [[0; LANES]; FEW_GROUPS_MAX];
    for (row, &group) in groups.iter().enumerate() {
        totals[group % FEW_GROUPS_MAX][row % LANES] += value(row);
    }
    totals[..count].iter().map(|lanes| lanes.iter().sum()).collect()
}

impl Sums {
    /// Adds a batch whose rows are in `groups`, of which there are `count`. Says whether it could.
    pub fn add(&mut self, vectors: &[Option<Vector>], groups: &[usize], count: usize) -> bool {
        let Some(Vector { values, nulls, bound }) =
            vectors[self.node].as_ref().filter(|all| all.values.len() == groups.len())
        else {
            self.has_all_rows = false;
            return false;
        };
        self.totals.resize(count, 0);
        self.seen.resize(count, false);
        let (values, totals, seen) = (&values[..groups.len()], &mut self.totals, &mut self.seen);
        let is_small = count <= FEW_GROUPS_MAX && bound.checked_mul(groups.len() as i64).is_some();
        let mut add = |row: usize| {
            totals[groups[row]] += i128::from(values[row]);
            seen[groups[row]] = true;
        };
        match nulls {
            Some(nulls) => nulls.valid_indices().for_each(add),
            None if !is_small => (0..groups.len()).for_each(&mut add),
            None => {
                let added = by_few_groups(groups, count, |row| values[row]);
                self.totals.iter_mut().zip(added).for_each(|(total, added)| *total += i128::from(added));
                if self.seen.contains(&false) {
                    groups.iter().for_each(|&group| self.seen[group] = true);
                }
            }
        }
        true
    }

    pub fn has_all_rows(&self) -> bool {
        self.has_all_rows
    }

    /// The partial state of each of `count` groups.
    pub fn states(mut self, count: usize) -> ArrayRef {
        self.totals.resize(count, 0);
        self.seen.resize(count, false);
        if self.state != DataType::LargeBinary {
            return Arc::new(
                Decimal128Array::new(self.totals.into(), Some(self.seen.into())).with_data_type(self.state),
            );
        }
        let (mut states, mut bytes) = (LargeBinaryBuilder::with_capacity(count, 0), Vec::new());
        for (total, seen) in self.totals.into_iter().zip(self.seen) {
            bytes.clear();
            encode_decimal(total, self.scale as u16, &mut bytes);
            states.append_option(seen.then_some(&bytes));
        }
        Arc::new(states.finish())
    }
}
