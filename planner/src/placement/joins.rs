//! Builds a tree of joins in its cheapest order, and moves the rows that each join needs moved.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::{JoinSide, JoinType, Result, internal_datafusion_err};
use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use kindred_catalog::PartitionId;

use super::reduction::{can_reduce, reduced};
use super::stages::shuffle_keys;
use super::{Place, Placed, Placer};
use crate::exchange::{Reason, Route};
use crate::expressions::{columns_read, projection, renumbered, selection};
use crate::join_order::{Graph, Link, Move, Search, Shape, Side, Spread, Tree, cheapest};
use crate::key_columns::{KeyColumns, source_column};
use crate::leaf::{Expr, Plan};
use crate::statistics::{Estimate, Values};

/// A larger hash table is built by all of a member's threads, each for its share of the keys.
const SHARED_TABLE_ROWS_MAX: f64 = 4_000_000.0;

/// Rows whose columns are these of a graph's.
struct Rows {
    placed: Placed,
    columns: Vec<usize>,
}

impl Rows {
    fn localized(&self, expr: &Expr) -> Result<Expr> {
        renumbered(expr, |column| self.columns.iter().position(|&own| own == column).unwrap_or(usize::MAX))
    }

    /// With `plan`, which is the present one or a projection of it, in its place.
    fn projected(self, plan: Plan, estimate: Estimate) -> Placed {
        let mut placed = self.placed;
        if let (Place::Partitioned { keys, .. }, Some(projection)) =
            (&mut placed.place, plan.downcast_ref::<ProjectionExec>())
            && !Arc::ptr_eq(&plan, &placed.plan)
        {
            *keys = keys.projected(projection);
        }
        Placed { plan, estimate, ..placed }
    }

    fn narrowed(self, needed: &[usize]) -> Result<Self> {
        let kept: Vec<usize> =
            (0..self.columns.len()).filter(|&at| needed.contains(&self.columns[at])).collect();
        let (plan, estimate) =
            (selection(self.placed.plan.clone(), &kept)?, self.placed.estimate.selected(&kept));
        Ok(Self {
            columns: kept.iter().map(|&at| self.columns[at]).collect(),
            placed: self.projected(plan, estimate),
        })
    }
}

impl Placer<'_> {
    pub(super) fn joins(&mut self, graph: &Graph, schema: &Schema) -> Result<Placed> {
        let mut reducers = Vec::new();
        for relation in &graph.relations {
            reducers.push(can_reduce(&relation.plan)?.then(|| self.visit(&relation.plan)).transpose()?);
        }
        let estimates: Vec<_> = reducers.iter().map(|reducer| Some(&reducer.as_ref()?.estimate)).collect();
        let (mut values, mut relations) =
            (vec![Values::unique(2.0); graph.schema.fields().len()], Vec::new());
        for (number, relation) in graph.relations.iter().enumerate() {
            let placed = match &reducers[number] {
                Some(placed) => placed.clone(),
                None => self.visit(&reduced(graph, number, &estimates)?)?,
            };
            values[relation.columns.clone()].copy_from_slice(&placed.estimate.columns);
            relations.push(Some(Rows { placed, columns: relation.columns.clone().collect() }));
        }
        let member_count = self.layout.member_count();
        let sides: Vec<Side> = relations.iter().flatten().map(|rows| self.side(&rows.placed)).collect();
        let tree = Search { graph, values: &values, member_count }.best(&sides)?;
        let joined = self.assemble(&tree, &columns_read(&graph.outputs), &mut relations, &values)?;
        let outputs =
            graph.outputs.iter().map(|output| joined.localized(output)).collect::<Result<Vec<_>>>()?;
        let estimate = Estimate::new(
            tree.rows,
            outputs.iter().map(|output| joined.placed.estimate.values(output)).collect(),
        );
        let plan = projection(joined.placed.plan.clone(), outputs, schema)?;
        Ok(joined.projected(plan, estimate))
    }

    fn side<'p>(&self, placed: &'p Placed) -> Side<'p> {
        let spread = match &placed.place {
            Place::Replicated => Spread::Replicated,
            Place::Partitioned { keys, partitions } => {
                Spread::Partitioned { keys, members: partitions.len().clamp(1, self.layout.member_count()) }
            }
            Place::Coordinator => Spread::Coordinator,
        };
        Side { rows: placed.estimate.rows, spread }
    }

    /// The rows of `tree`, with at least the `needed` ones among its columns.
    fn assemble(
        &mut self,
        tree: &Tree,
        needed: &[usize],
        relations: &mut [Option<Rows>],
        values: &[Values],
    ) -> Result<Rows> {
        let (trees, link) = match &tree.shape {
            Shape::Relation(relation) => {
                return relations[*relation]
                    .take()
                    .ok_or_else(|| internal_datafusion_err!("a relation is joined twice"));
            }
            Shape::Join(trees, link) => (trees, link),
        };
        let needed = [needed, &link.columns()].concat();
        let mut side = |tree: &Tree| self.assemble(tree, &needed, relations, values)?.narrowed(&needed);
        let sides = [side(&trees[0])?, side(&trees[1])?];
        let mut joined = self.join(sides, link)?;
        joined.placed.estimate =
            Estimate::new(tree.rows, joined.columns.iter().map(|&column| values[column]).collect());
        if let Some(condition) = conjunction_opt(link.afterwards.iter().copied().cloned()) {
            joined.placed.plan =
                Arc::new(FilterExec::try_new(joined.localized(&condition)?, joined.placed.plan)?);
        }
        Ok(joined)
    }

    fn join(&mut self, mut sides: [Rows; 2], link: &Link) -> Result<Rows> {
        let keys_of = |side: usize| {
            link.keys.iter().map(|pair| sides[side].localized(&pair[side].expr)).collect::<Result<_>>()
        };
        let mut keys: [Vec<Expr>; 2] = [keys_of(0)?, keys_of(1)?];
        let partitions =
            self.bring_together(sides.each_mut().map(|side| &mut side.placed), &keys, link.kind)?;

        // The side with fewer rows goes into the hash table, which DataFusion has on the left.
        let is_flipped = sides[1].placed.estimate.rows < sides[0].placed.estimate.rows;
        if is_flipped {
            sides.reverse();
            keys.reverse();
        }
        let kind = if is_flipped { link.kind.swap() } else { link.kind };
        let filter = conjunction_opt(link.filters.iter().copied().cloned());
        let filter = filter.map(|filter| join_filter(&filter, &sides)).transpose()?;
        let [left, right] = sides.each_ref().map(|side| side.placed.plan.clone());
        let none = KeyColumns::default();
        let placed_by = sides.each_ref().map(|side| match &side.placed.place {
            Place::Partitioned { keys, .. } => keys,
            _ => &none,
        });
        let (plan, placed_by): (Plan, _) = if link.keys.is_empty() {
            let placed_by = KeyColumns::joined(kind, placed_by[0], placed_by[1], sides[0].columns.len());
            match (kind, filter) {
                (JoinType::Inner, None) => (Arc::new(CrossJoinExec::new(left, right)), placed_by),
                (_, filter) => {
                    (Arc::new(NestedLoopJoinExec::try_new(left, right, filter, &kind, None)?), placed_by)
                }
            }
        } else {
            let is_large = sides[0].placed.estimate.rows > SHARED_TABLE_ROWS_MAX;
            let mode = if is_large { PartitionMode::Partitioned } else { PartitionMode::CollectLeft };
            let on = keys[0].iter().cloned().zip(keys[1].iter().cloned()).collect();
            let join = HashJoinExec::try_new(left, right, on, filter, &kind, None, mode, link.nulls, false)?;
            let placed_by = KeyColumns::after(&join, placed_by[0], placed_by[1]);
            (Arc::new(join), placed_by)
        };
        let columns = match link.kind {
            JoinType::Inner | JoinType::Left | JoinType::Full => {
                [&sides[0].columns[..], &sides[1].columns].concat()
            }
            _ => sides[usize::from(is_flipped)].columns.iter().copied().chain(link.mark).collect(),
        };
        let [Rows { placed: left, .. }, _] = sides;
        let place =
            partitions.map_or(left.place, |partitions| Place::Partitioned { keys: placed_by, partitions });
        Ok(Rows { placed: Placed { plan, place, estimate: left.estimate }, columns })
    }

    /// Moves rows until the join can run where they are. Returns its partitions, if it runs in any.
    fn bring_together(
        &mut self,
        mut sides: [&mut Placed; 2],
        keys: &[Vec<Expr>; 2],
        kind: JoinType,
    ) -> Result<Option<BTreeSet<PartitionId>>> {
        let schemas = sides.each_ref().map(|side| side.plan.schema());
        let columns = [0, 1]
            .map(|side| keys[side].iter().map(|key| source_column(key, &schemas[side])).collect::<Vec<_>>());
        let larger = usize::from(sides[1].estimate.rows > sides[0].estimate.rows);
        let usable = shuffle_keys(&keys[larger], &schemas[larger], &sides[larger].estimate);
        let described = sides.each_ref().map(|side| self.side(side));
        let chosen = |side: usize, positions: &[usize]| {
            positions.iter().map(|&at| keys[side][at].clone()).collect::<Vec<_>>()
        };
        match cheapest(kind, described, [&columns[0], &columns[1]], !usable.is_empty()).0 {
            Move::Colocated | Move::Nothing => {}
            Move::Broadcast(moved) => {
                sides[moved].plan = self.send(sides[moved].clone(), Route::Broadcast, Reason::Join)?;
                sides[moved].place = Place::Replicated;
            }
            Move::Realign(moved, positions) => {
                self.shuffle(sides[moved], &chosen(moved, &positions), Reason::Partners)?
            }
            Move::ShuffleBoth => {
                for (at, side) in sides.iter_mut().enumerate() {
                    self.shuffle(side, &chosen(at, &usable), Reason::Join)?;
                }
            }
            Move::Gather => {
                for side in &mut sides {
                    **side = self.gathered(side.clone(), Reason::Join)?;
                }
            }
        }
        Ok(match sides.map(|side| &side.place) {
            [Place::Partitioned { partitions: first, .. }, Place::Partitioned { partitions: second, .. }] => {
                Some(match kind {
                    JoinType::Inner | JoinType::LeftSemi => first & second,
                    JoinType::Full => first | second,
                    _ => first.clone(),
                })
            }
            [Place::Partitioned { partitions, .. }, _] | [_, Place::Partitioned { partitions, .. }] => {
                Some(partitions.clone())
            }
            _ => None,
        })
    }
}

/// DataFusion expects the left side's columns first.
fn join_filter(condition: &Expr, sides: &[Rows; 2]) -> Result<JoinFilter> {
    let (read, mut sources, mut fields, mut order) =
        (columns_read([condition]), Vec::new(), Vec::new(), Vec::new());
    for (rows, side) in sides.iter().zip([JoinSide::Left, JoinSide::Right]) {
        for (index, column) in rows.columns.iter().enumerate().filter(|(_, column)| read.contains(column)) {
            sources.push(ColumnIndex { index, side });
            fields.push(rows.placed.plan.schema().field(index).clone());
            order.push(*column);
        }
    }
    let condition =
        renumbered(condition, |column| order.iter().position(|&own| own == column).unwrap_or(usize::MAX))?;
    Ok(JoinFilter::new(condition, sources, Arc::new(Schema::new(fields))))
}
