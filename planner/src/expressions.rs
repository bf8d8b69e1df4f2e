//! Small operations on physical expressions.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinSide, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::leaf::{Expr, Plan};

pub fn column(schema: &Schema, position: usize) -> Expr {
    Arc::new(Column::new(schema.field(position).name(), position))
}

pub fn as_column(expr: &Expr) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

/// The positions of the columns that `exprs` read, ascending.
pub fn columns_read<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<usize> {
    let mut columns = Vec::new();
    for expr in exprs {
        let _ = expr.apply(|node| {
            columns.extend(as_column(node));
            Ok(TreeNodeRecursion::Continue)
        });
    }
    columns.sort_unstable();
    columns.dedup();
    columns
}

/// The expression with another in the place of each column.
pub fn substituted(expr: &Expr, mut replacement: impl FnMut(&Column) -> Expr) -> Result<Expr> {
    let replaced = expr.clone().transform_up(|expr| {
        Ok(match expr.downcast_ref::<Column>() {
            Some(column) => Transformed::yes(replacement(column)),
            None => Transformed::no(expr),
        })
    })?;
    Ok(replaced.data)
}

/// The expression with each column at a new position.
pub fn renumbered(expr: &Expr, mut position: impl FnMut(usize) -> usize) -> Result<Expr> {
    substituted(expr, |column| Arc::new(Column::new(column.name(), position(column.index()))))
}

/// A join's filter as a condition on its left side's columns followed by its right side's.
pub fn on_both_sides(filter: &JoinFilter, left_width: usize) -> Result<Expr> {
    renumbered(filter.expression(), |column| {
        let source = &filter.column_indices()[column];
        source.index + if source.side == JoinSide::Right { left_width } else { 0 }
    })
}

/// A step that computes `exprs` under the names of `names`' fields, unless `input` already does.
pub fn projection(input: Plan, exprs: Vec<Expr>, names: &Schema) -> Result<Plan> {
    let (schema, names) = (input.schema(), names.fields().iter().map(|field| field.name().clone()));
    let outputs: Vec<(Expr, String)> = exprs.into_iter().zip(names).collect();
    let passes = |(at, (expr, name)): (usize, &(Expr, String))| {
        as_column(expr) == Some(at) && name == schema.field(at).name()
    };
    if outputs.len() == schema.fields().len() && outputs.iter().enumerate().all(passes) {
        return Ok(input);
    }
    Ok(Arc::new(ProjectionExec::try_new(outputs, input)?))
}

/// A step that passes on only `columns`.
pub fn selection(input: Plan, columns: &[usize]) -> Result<Plan> {
    let schema = input.schema();
    projection(input, columns.iter().map(|&at| column(&schema, at)).collect(), &schema.project(columns)?)
}

/// Where a condition is true, rather than false or NULL.
pub fn truth(condition: &ArrayRef) -> BooleanBuffer {
    match condition.as_boolean_opt() {
        Some(values) => {
            values.nulls().map_or(values.values().clone(), |nulls| values.values() & nulls.inner())
        }
        None => BooleanBuffer::new_unset(condition.len()),
    }
}
