//! A tree of joins, taken apart into its relations and the conditions between them.
//!
//! The relations' columns are numbered one after another, and every expression here uses those numbers.
//! The optional side of an outer, semi, anti or mark join stays one relation. It can be attached
//! to any join that has the relations which its condition reads.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;

use crate::expressions::{columns_read, on_both_sides, substituted};
use crate::key_columns::source_column;
use crate::leaf::{Expr, Plan};
use crate::placement::Traits;
use crate::semantics::comparison::KEY;

/// One bit for each relation.
pub type Set = u64;

/// A tree with more joins than this is ordered in several parts.
const JOINS_MAX: usize = Set::BITS as usize - 1;

pub struct Graph {
    pub relations: Vec<Relation>,
    /// Terms that are all equal. Each reads one relation of its own, which is not an attached one.
    pub classes: Vec<Vec<Term>>,
    pub conditions: Vec<Condition>,
    /// What the whole tree gives.
    pub outputs: Vec<Expr>,
    pub schema: Schema,
}

pub struct Relation {
    pub plan: Plan,
    pub columns: Range<usize>,
    pub attachment: Option<Attachment>,
}

pub struct Attachment {
    /// With the attached relation on the right.
    pub kind: JoinType,
    pub needs: Set,
    pub keys: Vec<[Term; 2]>,
    pub filter: Option<Expr>,
    pub nulls: NullEquality,
    /// The column that a mark join adds.
    pub mark: Option<usize>,
}

#[derive(Clone)]
pub struct Term {
    pub expr: Expr,
    pub reads: Set,
    /// The column whose value it repeats.
    pub column: Option<usize>,
}

pub struct Condition {
    pub whole: Term,
    /// Those of an equality that can be a join's key.
    pub sides: Option<[Term; 2]>,
}

/// A join of any of DataFusion's kinds.
struct Step<'a> {
    kind: JoinType,
    keys: &'a [(Expr, Expr)],
    /// On both sides' columns together.
    filter: Option<Expr>,
    nulls: NullEquality,
}

impl<'a> Step<'a> {
    /// `None` also for a join that must be left as it is.
    fn of(plan: &'a Plan) -> Result<Option<Self>> {
        let (kind, keys, filter, nulls) = if let Some(join) = plan.downcast_ref::<HashJoinExec>()
            && !join.null_aware
            && !join.contains_projection()
        {
            (*join.join_type(), join.on(), join.filter(), join.null_equality())
        } else if let Some(join) =
            plan.downcast_ref::<NestedLoopJoinExec>().filter(|join| !join.contains_projection())
        {
            (*join.join_type(), &[][..], join.filter(), NullEquality::NullEqualsNothing)
        } else if plan.is::<CrossJoinExec>() {
            (JoinType::Inner, &[][..], None, NullEquality::NullEqualsNothing)
        } else {
            return Ok(None);
        };
        let left_width = plan.children()[0].schema().fields().len();
        let filter = filter.map(|filter| on_both_sides(filter, left_width)).transpose()?;
        Ok(Traits::of(plan)?.is_plain().then_some(Self { kind, keys, filter, nulls }))
    }
}

impl Graph {
    /// `None` unless `plan` is a join.
    pub fn of(plan: &Plan) -> Result<Option<Self>> {
        let Some(step) = Step::of(plan)? else { return Ok(None) };
        let mut builder = Builder { joins_left: JOINS_MAX, ..Builder::default() };
        let outputs = builder.join(plan, step)?;
        Ok(Some(builder.finish(outputs)))
    }
}

#[derive(Default)]
struct Builder {
    relations: Vec<Relation>,
    fields: Vec<FieldRef>,
    /// The relation of each column.
    owners: Vec<usize>,
    equalities: Vec<[Term; 2]>,
    conditions: Vec<Condition>,
    joins_left: usize,
}

impl Builder {
    /// Adds what lies under `plan`, and returns its outputs.
    fn add(&mut self, plan: &Plan) -> Result<Vec<Expr>> {
        let mut projections = Vec::new();
        let mut below = plan;
        while let Some(projection) = below.downcast_ref::<ProjectionExec>()
            && let input = projection.input().schema()
            && projection.expr().iter().all(|output| source_column(&output.expr, &input).is_some())
        {
            projections.push(projection);
            below = projection.input();
        }
        let Some(step) = Step::of(below)?.filter(|step| step.kind != JoinType::Full && self.joins_left > 0)
        else {
            return Ok(self.relation(plan));
        };
        let mut outputs = self.join(below, step)?;
        for projection in projections.into_iter().rev() {
            outputs =
                projection.expr().iter().map(|output| over(&output.expr, &outputs)).collect::<Result<_>>()?;
        }
        Ok(outputs)
    }

    fn relation(&mut self, plan: &Plan) -> Vec<Expr> {
        let (schema, first) = (plan.schema(), self.fields.len());
        let columns = first..first + schema.fields().len();
        self.relations.push(Relation { plan: plan.clone(), columns, attachment: None });
        schema.fields().iter().map(|field| self.column(field.clone())).collect()
    }

    /// A further column of the latest relation.
    fn column(&mut self, field: FieldRef) -> Expr {
        let column = Arc::new(Column::new(field.name(), self.fields.len()));
        self.fields.push(field);
        self.owners.push(self.relations.len() - 1);
        column
    }

    fn term(&self, expr: Expr) -> Term {
        let reads = columns_read([&expr]).into_iter().fold(0, |set, column| set | 1 << self.owners[column]);
        Term { expr, reads, column: None }
    }

    /// A condition of the join of the relations from `first` on. One that may fail waits for them all:
    /// it must not see rows that one of them would drop, such as those that a policy hides.
    fn condition(&self, expr: &Expr, first: usize) -> Term {
        let mut term = self.term(expr.clone());
        let is_call = |node: &Expr| {
            Ok(node.downcast_ref::<ScalarFunctionExpr>().is_some_and(|call| call.name() != KEY))
        };
        if expr.exists(is_call).unwrap_or(true) {
            term.reads = (first..self.relations.len()).fold(0, |set, relation| set | 1 << relation);
        }
        term
    }

    fn join(&mut self, plan: &Plan, step: Step) -> Result<Vec<Expr>> {
        use JoinType::*;
        self.joins_left -= 1;
        let is_flipped = matches!(step.kind, Right | RightSemi | RightAnti | RightMark);
        let kind = if is_flipped { step.kind.swap() } else { step.kind };
        let is_attached = kind != Inner || step.nulls == NullEquality::NullEqualsNull;
        let (inputs, first) = (plan.children(), self.relations.len());
        let (kept, other) = (inputs[usize::from(is_flipped)], inputs[usize::from(!is_flipped)]);
        let kept = if kind == Full { self.relation(kept) } else { self.add(kept)? };
        let all_kept = (first..self.relations.len()).fold(0, |set, relation| set | 1 << relation);
        let other = if is_attached { self.relation(other) } else { self.add(other)? };
        let (left, right) = if is_flipped { (&other, &kept) } else { (&kept, &other) };
        let both = [left.as_slice(), right].concat();

        let mut keys = Vec::new();
        for (on_left, on_right) in step.keys {
            let mut pair = [self.term(over(on_left, left)?), self.term(over(on_right, right)?)];
            pair.rotate_left(usize::from(is_flipped));
            keys.push(pair);
        }
        let filter = step.filter.map(|filter| over(&filter, &both)).transpose()?;
        if !is_attached {
            self.equalities.extend(keys);
            for term in filter.iter().flat_map(split_conjunction) {
                self.conditions.push(Condition { whole: self.condition(term, first), sides: None });
            }
            return Ok(both);
        }
        let filtered = filter.as_ref().map_or(0, |filter| self.condition(filter, first).reads);
        let read = keys.iter().fold(filtered, |set, [kept, _]| set | kept.reads) & all_kept;
        let mark = (kind == LeftMark).then_some(self.fields.len());
        let needs = if read == 0 { all_kept } else { read };
        let last = self.relations.len() - 1;
        self.relations[last].attachment =
            Some(Attachment { kind, needs, keys, filter, nulls: step.nulls, mark });
        Ok(match kind {
            LeftSemi | LeftAnti => kept,
            LeftMark => {
                [kept, vec![self.column(Arc::new(Field::new("mark", DataType::Boolean, false)))]].concat()
            }
            _ => both,
        })
    }

    fn finish(mut self, outputs: Vec<Expr>) -> Graph {
        let schema = Schema::new(self.fields);
        let attached = self.relations.iter_mut().filter_map(|relation| relation.attachment.as_mut());
        for term in attached.flat_map(|attachment| &mut attachment.keys).chain(&mut self.equalities).flatten()
        {
            term.column = source_column(&term.expr, &schema);
        }
        let is_free = |term: &Term| {
            term.reads.is_power_of_two() && self.relations[term.reads.ilog2() as usize].attachment.is_none()
        };
        let mut classes: Vec<Vec<Term>> = Vec::new();
        for sides in self.equalities {
            if !(sides.iter().all(is_free) && unite(&mut classes, &sides)) {
                let expr =
                    Arc::new(BinaryExpr::new(sides[0].expr.clone(), Operator::Eq, sides[1].expr.clone()));
                let whole = Term { expr, reads: sides[0].reads | sides[1].reads, column: None };
                self.conditions.push(Condition { whole, sides: Some(sides) });
            }
        }
        classes.retain(|class| class.len() > 1);
        Graph { relations: self.relations, classes, conditions: self.conditions, outputs, schema }
    }
}

/// Puts both terms in one class, unless that would then have two terms of one relation.
fn unite(classes: &mut Vec<Vec<Term>>, terms: &[Term; 2]) -> bool {
    let [first, second] = terms.each_ref().map(|term| {
        classes.iter().position(|class| class.iter().any(|member| member.expr.eq(&term.expr))).unwrap_or_else(
            || {
                classes.push(vec![term.clone()]);
                classes.len() - 1
            },
        )
    });
    let reads = |class: usize| classes[class].iter().fold(0, |set, term| set | term.reads);
    if first != second && reads(first) & reads(second) != 0 {
        return false;
    }
    let moved = std::mem::take(&mut classes[second]);
    classes[first].extend(moved);
    true
}

/// `expr`, whose columns are the values of `inputs`.
fn over(expr: &Expr, inputs: &[Expr]) -> Result<Expr> {
    substituted(expr, |column| inputs[column.index()].clone())
}
