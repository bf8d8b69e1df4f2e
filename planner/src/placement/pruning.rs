//! Finds the partitions that can hold rows which pass a filter.

use std::collections::BTreeSet;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr, IsNullExpr, Literal};
use datafusion::physical_plan::filter::FilterExec;
use kindred_catalog::PartitionId;
use kindred_catalog::affinity::partitions_of;

use crate::key_columns::KeyColumns;
use crate::leaf::Expr;
use crate::semantics::to_engine_error;

/// More affinity values than this touch nearly every partition anyway.
const VALUES_MAX: usize = 10_000;

/// `None` if the filter does not fix every part of the affinity.
pub fn possible(filter: &FilterExec, keys: &KeyColumns, count: u16) -> Result<Option<BTreeSet<PartitionId>>> {
    let schema = filter.input().schema();
    let parts =
        (0..keys.part_count()).map(|part| Part { keys, part, schema: &schema }.values(filter.predicate()));
    let Some(parts) = parts.collect::<Option<Vec<_>>>().filter(|parts| !parts.is_empty()) else {
        return Ok(None);
    };
    let combinations = parts.iter().fold(1, |product: usize, values| product.saturating_mul(values.len()));
    if combinations == 0 || combinations > VALUES_MAX {
        return Ok(None);
    }
    let mut columns: Vec<ArrayRef> = Vec::new();
    let mut stride = 1;
    for values in parts {
        let choices = values.len();
        // Literals of several types, as in `id = 1 OR id::bigint = 2`, make no one array.
        let Ok(values) = ScalarValue::iter_to_array(values) else { return Ok(None) };
        let chosen =
            UInt32Array::from_iter_values((0..combinations).map(|row| (row / stride % choices) as u32));
        columns.push(take(&values, &chosen, None)?);
        stride *= choices;
    }
    Ok(Some(partitions_of(&columns, count).map_err(to_engine_error)?.into_iter().collect()))
}

/// Values, of which one part of `keys` has one wherever `predicate` is true.
pub fn fixed_values(
    predicate: &Expr,
    keys: &KeyColumns,
    part: usize,
    schema: &Schema,
) -> Option<Vec<ScalarValue>> {
    Part { keys, part, schema }.values(predicate)
}

/// One part of the affinity.
struct Part<'a> {
    keys: &'a KeyColumns,
    part: usize,
    schema: &'a Schema,
}

impl Part<'_> {
    /// Values, of which the part has one wherever `predicate` is true.
    fn values(&self, predicate: &Expr) -> Option<Vec<ScalarValue>> {
        let is_part = |expr: &Expr| self.keys.carries(self.part, expr, self.schema);
        let literal = |expr: &Expr| expr.downcast_ref::<Literal>().map(|literal| literal.value().clone());
        if let Some(test) = predicate.downcast_ref::<IsNullExpr>().filter(|test| is_part(test.arg())) {
            return Some(vec![ScalarValue::try_new_null(&test.arg().data_type(self.schema).ok()?).ok()?]);
        }
        if let Some(list) = predicate.downcast_ref::<InListExpr>() {
            return (!list.negated() && is_part(list.expr()))
                .then(|| list.list().iter().map(literal).collect())?;
        }
        let binary = predicate.downcast_ref::<BinaryExpr>()?;
        let (left, right) = (binary.left(), binary.right());
        match binary.op() {
            Operator::And => self.values(left).or_else(|| self.values(right)),
            Operator::Or => {
                let mut values = self.values(left)?;
                values.extend(self.values(right)?);
                Some(values)
            }
            Operator::Eq | Operator::IsNotDistinctFrom if is_part(left) => Some(vec![literal(right)?]),
            Operator::Eq | Operator::IsNotDistinctFrom if is_part(right) => Some(vec![literal(left)?]),
            _ => None,
        }
    }
}
