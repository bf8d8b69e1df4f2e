//! Which output columns of a step still carry the affinity.
//!
//! Invariant: a row whose key columns hold (a, b) comes from the partition of (a, b), and from
//! that value's run. Placement and the run operators both rest on this.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::JoinType;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::leaf::Expr;
use crate::semantics::comparison::KEY;

/// For each part of the affinity, the columns that equal it. With no parts, rows lie anywhere.
#[derive(Clone, Debug, Default)]
pub struct KeyColumns(Vec<Vec<usize>>);

impl KeyColumns {
    pub fn of_scan(affinity: &[usize], columns: &[usize]) -> Self {
        Self(affinity.iter().map(|part| positions(columns, |column| column == part)).collect())
    }

    /// Those of rows that were sent to the partitions of their values in `columns`.
    pub fn of_columns(columns: &[usize]) -> Self {
        Self(columns.iter().map(|&column| vec![column]).collect())
    }

    /// For each part, the position of one of `columns` that equals it, if all parts have one.
    pub fn found_among(&self, columns: &[Option<usize>]) -> Option<Vec<usize>> {
        let find =
            |part: &Vec<usize>| columns.iter().position(|column| column.is_some_and(|at| part.contains(&at)));
        self.0.iter().map(find).collect::<Option<_>>().filter(|_| !self.0.is_empty())
    }

    /// Whether each part of both is in one pair of `columns`, which lists a join's keys for each side.
    pub fn is_tied_to(&self, other: &Self, columns: [&[Option<usize>]; 2]) -> bool {
        let holds = |keys: &Self, part: usize, column: &Option<usize>| {
            column.is_some_and(|at| keys.0[part].contains(&at))
        };
        let pairs = || columns[0].iter().zip(columns[1]);
        self.part_count() == other.part_count()
            && self.all_parts(|part| {
                pairs().any(|(ours, theirs)| holds(self, part, ours) && holds(other, part, theirs))
            })
    }

    pub fn contains(&self, column: usize) -> bool {
        self.0.iter().any(|part| part.contains(&column))
    }

    /// With each column at a new position, or left out.
    pub fn renumbered(&self, position: impl Fn(usize) -> Option<usize>) -> Self {
        Self(self.0.iter().map(|part| part.iter().filter_map(|&column| position(column)).collect()).collect())
    }

    /// Notes that two columns are equal in every row.
    pub fn equate(&mut self, columns: [usize; 2]) {
        for part in &mut self.0 {
            match columns.map(|column| part.contains(&column)) {
                [true, false] => part.push(columns[1]),
                [false, true] => part.push(columns[0]),
                _ => {}
            }
        }
    }

    /// The key columns after `join`, whose equalities can add to them.
    pub fn after(join: &HashJoinExec, left: &Self, right: &Self) -> Self {
        let (left_schema, right_schema) = (join.left().schema(), join.right().schema());
        let left_width = left_schema.fields().len();
        let mut keys = Self::joined(*join.join_type(), left, right, left_width);
        for (left, right) in join.on().iter().filter(|_| *join.join_type() == JoinType::Inner) {
            if let (Some(left), Some(right)) =
                (source_column(left, &left_schema), source_column(right, &right_schema))
            {
                keys.equate([left, left_width + right]);
            }
        }
        keys
    }

    pub fn part_count(&self) -> usize {
        self.0.len()
    }

    /// Whether `expr` is equal to part number `part` in every row.
    pub fn carries(&self, part: usize, expr: &Expr, schema: &Schema) -> bool {
        source_column(expr, schema).is_some_and(|column| self.0[part].contains(&column))
    }

    /// Whether rows that agree on `exprs` share an affinity value.
    pub fn covered_by(&self, exprs: &[Expr], schema: &Schema) -> bool {
        self.all_parts(|part| exprs.iter().any(|expr| self.carries(part, expr, schema)))
    }

    /// The key columns of a step whose first outputs are `exprs`.
    fn through(&self, exprs: &[Expr], schema: &Schema) -> Self {
        Self(
            (0..self.0.len()).map(|part| positions(exprs, |expr| self.carries(part, expr, schema))).collect(),
        )
    }

    pub fn projected(&self, projection: &ProjectionExec) -> Self {
        let exprs: Vec<Expr> = projection.expr().iter().map(|output| output.expr.clone()).collect();
        self.through(&exprs, &projection.input().schema())
    }

    /// The key columns after `partial` and its final step, if each group lies in one partition.
    pub fn grouped(&self, partial: &AggregateExec) -> Option<Self> {
        let (groups, schema) = (partial.group_expr().input_exprs(), partial.input().schema());
        (partial.group_expr().is_single() && self.covered_by(&groups, &schema))
            .then(|| self.through(&groups, &schema))
    }

    /// Whether one of a join's equalities ties part number `part` of both sides.
    pub fn ties(join: &HashJoinExec, sides: [&Self; 2], part: usize, (left, right): &(Expr, Expr)) -> bool {
        sides[0].carries(part, left, &join.left().schema())
            && sides[1].carries(part, right, &join.right().schema())
    }

    /// Whether every pair of rows that `join` matches shares an affinity value.
    pub fn colocated(join: &HashJoinExec, sides: [&Self; 2]) -> bool {
        let (left, right) = (join.left().schema(), join.right().schema());
        let sources = |(on_left, on_right): &(Expr, Expr)| {
            (source_column(on_left, &left), source_column(on_right, &right))
        };
        let (left, right): (Vec<_>, Vec<_>) = join.on().iter().map(sources).unzip();
        // NOT IN must know whether any partition of the other side holds a NULL.
        !join.null_aware && sides[0].is_tied_to(sides[1], [&left, &right])
    }

    /// The key columns after a join. A side that it pads with NULLs no longer says where a row is.
    pub fn joined(join_type: JoinType, left: &Self, right: &Self, left_width: usize) -> Self {
        let shifted = || right.0.iter().map(|part| part.iter().map(|column| column + left_width).collect());
        match join_type {
            JoinType::Inner if right.0.is_empty() => left.clone(),
            JoinType::Inner if !left.0.is_empty() => Self(
                left.0.iter().zip(shifted()).map(|(left, right)| [left.clone(), right].concat()).collect(),
            ),
            JoinType::Inner | JoinType::Right => Self(shifted().collect()),
            JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => left.clone(),
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => right.clone(),
            JoinType::Full => Self::default(),
        }
    }

    /// The key columns of a union of both.
    pub fn shared_with(&self, other: &Self) -> Self {
        if self.part_count() != other.part_count() {
            return Self::default();
        }
        let shared = |(ours, theirs): (&Vec<usize>, &Vec<usize>)| {
            ours.iter().filter(|column| theirs.contains(column)).copied().collect()
        };
        Self(self.0.iter().zip(&other.0).map(shared).collect())
    }

    fn all_parts(&self, holds: impl FnMut(usize) -> bool) -> bool {
        !self.0.is_empty() && (0..self.0.len()).all(holds)
    }
}

fn positions<T>(items: &[T], wanted: impl Fn(&T) -> bool) -> Vec<usize> {
    (0..items.len()).filter(|&position| wanted(&items[position])).collect()
}

/// The column whose value `expr` repeats, perhaps as a wider integer or as a sort key.
pub fn source_column(expr: &Expr, schema: &Schema) -> Option<usize> {
    if let Some(column) = expr.downcast_ref::<Column>() {
        return Some(column.index());
    }
    if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>().filter(|call| call.name() == KEY) {
        let value = &call.args()[0];
        return (value.data_type(schema).ok()? == *call.return_type())
            .then(|| source_column(value, schema))?;
    }
    let cast = expr.downcast_ref::<CastExpr>()?;
    let is_integer = |data_type: &DataType| data_type.is_signed_integer();
    (is_integer(cast.cast_type()) && is_integer(&cast.expr().data_type(schema).ok()?))
        .then(|| source_column(cast.expr(), schema))?
}
