//! Finds the cheapest order of a tree of joins, by the rows that each one hashes, makes and moves.
//!
//! All orders of a few relations are compared, by dynamic programming. While there are more than
//! that, the best pair is joined first. An order with fewer cross joins always wins.

mod graph;
mod moves;

use std::rc::Rc;

use datafusion::common::{JoinType, NullEquality, Result, internal_datafusion_err};

use self::graph::Set;
pub use self::graph::{Graph, Term};
pub use self::moves::{Move, STAGE_ROWS, Side, Spread, cheapest};
use crate::expressions::columns_read;
use crate::key_columns::KeyColumns;
use crate::leaf::Expr;
use crate::statistics::{KEPT_SHARE, Values, joined_rows, values_of};

/// Comparing all orders takes time in proportion to three to this power.
const COMPARED_MAX: usize = 8;

// The time that one row costs, against looking it up in a hash table that fits the cache.
const MERGE_COST: f64 = 0.2;
const BUILD_COST: f64 = 4.0;
const UNCACHED_PROBE_COST: f64 = 3.0;
const OUTPUT_COST: f64 = 1.0;
const MOVE_COST: f64 = 6.0;
const CACHED_ROWS: f64 = 100_000.0;

/// Some of a graph's relations, in the order of their joins.
pub struct Tree<'g> {
    pub rows: f64,
    pub shape: Shape<'g>,
    relations: Set,
    cost: Cost,
    home: Home,
}

pub enum Shape<'g> {
    Relation(usize),
    Join([Rc<Tree<'g>>; 2], Link<'g>),
}

/// What one join does. An outer, semi or anti join keeps its first side.
pub struct Link<'g> {
    pub kind: JoinType,
    pub keys: Vec<[&'g Term; 2]>,
    pub filters: Vec<&'g Expr>,
    pub nulls: NullEquality,
    pub mark: Option<usize>,
    /// Conditions on its result.
    pub afterwards: Vec<&'g Expr>,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Cost {
    cross_joins: usize,
    time: f64,
}

impl Cost {
    fn plus(self, other: Self) -> Self {
        Self { cross_joins: self.cross_joins + other.cross_joins, time: self.time + other.time }
    }
}

/// Where a tree's rows will lie, with its key columns in the graph's numbers.
#[derive(Clone)]
enum Home {
    Replicated,
    Partitioned(KeyColumns, usize),
    Coordinator,
}

impl Tree<'_> {
    fn side(&self) -> Side<'_> {
        let spread = match &self.home {
            Home::Replicated => Spread::Replicated,
            Home::Partitioned(keys, members) => Spread::Partitioned { keys, members: *members },
            Home::Coordinator => Spread::Coordinator,
        };
        Side { rows: self.rows, spread }
    }

    fn has(&self, relations: Set) -> bool {
        relations & !self.relations == 0
    }

    fn is_placed_by(&self, term: &Term) -> bool {
        matches!((&self.home, term.column), (Home::Partitioned(keys, _), Some(column)) if keys.contains(column))
    }
}

impl Link<'_> {
    /// The columns that it reads.
    pub fn columns(&self) -> Vec<usize> {
        let keys = self.keys.iter().flatten().map(|term| &term.expr);
        columns_read(keys.chain(self.filters.iter().chain(&self.afterwards).copied()))
    }
}

pub struct Search<'g> {
    pub graph: &'g Graph,
    /// For each of the graph's columns.
    pub values: &'g [Values],
    pub member_count: usize,
}

impl<'g> Search<'g> {
    /// `sides` describes each relation.
    pub fn best(&self, sides: &[Side]) -> Result<Rc<Tree<'g>>> {
        let leaf = |(relation, side): (usize, &Side)| {
            let first = self.graph.relations[relation].columns.start;
            let home = match side.spread {
                Spread::Replicated => Home::Replicated,
                Spread::Partitioned { keys, members } => {
                    Home::Partitioned(keys.renumbered(|at| Some(first + at)), members)
                }
                Spread::Coordinator => Home::Coordinator,
            };
            let (shape, cost) = (Shape::Relation(relation), Cost::default());
            Rc::new(Tree { rows: side.rows, shape, relations: 1 << relation, cost, home })
        };
        let mut trees: Vec<Rc<Tree>> = sides.iter().enumerate().map(leaf).collect();
        let none = || internal_datafusion_err!("the joins have no order");
        while trees.len() > COMPARED_MAX {
            let joined = self.best_pair(&trees).ok_or_else(none)?;
            trees.retain(|tree| !joined.has(tree.relations));
            trees.push(Rc::new(joined));
        }
        // By the set of `trees` that it joins.
        let mut best: Vec<Option<Rc<Tree>>> = vec![None; 1 << trees.len()];
        for set in 1..best.len() {
            if set.is_power_of_two() {
                best[set] = Some(trees[set.ilog2() as usize].clone());
            }
            let smaller = |part: &usize| Some((part - 1) & set).filter(|&part| part > set / 2);
            for part in std::iter::successors(Some(set), smaller).skip(1) {
                let (Some(one), Some(other)) = (&best[part], &best[set & !part]) else { continue };
                let is_better = |cost: Cost| best[set].as_ref().is_none_or(|known| cost < known.cost);
                if is_better(one.cost.plus(other.cost))
                    && let Some(joined) = self.join(other, one).filter(|joined| is_better(joined.cost))
                {
                    best[set] = Some(Rc::new(joined));
                }
            }
        }
        best.pop().flatten().ok_or_else(none)
    }

    /// The join that leaves the fewest rows, for the size of its larger side.
    fn best_pair(&self, trees: &[Rc<Tree<'g>>]) -> Option<Tree<'g>> {
        let pairs =
            trees.iter().enumerate().flat_map(|(at, one)| trees[..at].iter().map(move |other| (other, one)));
        let rated = pairs.filter_map(|(one, other)| {
            let joined = self.join(one, other)?;
            let is_cross = joined.cost.cross_joins > one.cost.cross_joins + other.cost.cross_joins;
            Some(((is_cross, joined.rows / one.rows.max(other.rows), joined.rows), joined))
        });
        rated.reduce(|best, next| if next.0 < best.0 { next } else { best }).map(|(_, joined)| joined)
    }

    /// `None` if one is a relation that cannot be attached to the other.
    fn link(&self, first: &Tree, second: &Tree) -> Option<Link<'g>> {
        let attachment = |tree: &Tree| match tree.shape {
            Shape::Relation(relation) => self.graph.relations[relation].attachment.as_ref(),
            Shape::Join(..) => None,
        };
        let is_done = |reads: Set, tree: &Tree| tree.has(reads) && matches!(tree.shape, Shape::Join(..));
        let due = self.graph.conditions.iter().filter(|condition| {
            let reads = condition.whole.reads;
            reads & !(first.relations | second.relations) == 0
                && !is_done(reads, first)
                && !is_done(reads, second)
        });
        match (attachment(first), attachment(second)) {
            (None, None) => {}
            (None, Some(attached)) if first.has(attached.needs) => {
                return Some(Link {
                    kind: attached.kind,
                    keys: attached.keys.iter().map(<[Term; 2]>::each_ref).collect(),
                    filters: attached.filter.iter().collect(),
                    nulls: attached.nulls,
                    mark: attached.mark,
                    afterwards: due.map(|condition| &condition.whole.expr).collect(),
                });
            }
            _ => return None,
        }
        // Within a tree all of a class's terms are equal already, so any one stands for the rest.
        let member = |class: &'g [Term], tree: &Tree| {
            class.iter().filter(|term| tree.has(term.reads)).min_by_key(|term| !tree.is_placed_by(term))
        };
        let pair = |class: &'g Vec<Term>| Some([member(class, first)?, member(class, second)?]);
        let (mut keys, mut filters): (Vec<_>, _) =
            (self.graph.classes.iter().filter_map(pair).collect(), Vec::new());
        for condition in due {
            match &condition.sides {
                Some([one, other]) if first.has(one.reads) && second.has(other.reads) => {
                    keys.push([one, other])
                }
                Some([one, other]) if first.has(other.reads) && second.has(one.reads) => {
                    keys.push([other, one])
                }
                _ => filters.push(&condition.whole.expr),
            }
        }
        let nulls = NullEquality::NullEqualsNothing;
        Some(Link { kind: JoinType::Inner, keys, filters, nulls, mark: None, afterwards: Vec::new() })
    }

    fn join(&self, one: &Rc<Tree<'g>>, other: &Rc<Tree<'g>>) -> Option<Tree<'g>> {
        let linked = |sides: [&Rc<Tree<'g>>; 2]| Some((self.link(sides[0], sides[1])?, sides.map(Rc::clone)));
        let (link, sides) = linked([one, other]).or_else(|| linked([other, one]))?;
        let values = |term: &Term| {
            term.column.map_or_else(|| values_of(&term.expr, self.values), |at| self.values[at])
        };
        let keys: Vec<[Values; 2]> = link.keys.iter().map(|pair| pair.map(values)).collect();
        let share = |conditions: &[&Expr]| if conditions.is_empty() { 1.0 } else { KEPT_SHARE };
        let input_rows = sides.each_ref().map(|side| side.rows);
        let rows = joined_rows(link.kind, input_rows, &keys, share(&link.filters));

        let columns = [0, 1].map(|side| link.keys.iter().map(|pair| pair[side].column).collect::<Vec<_>>());
        let described = sides.each_ref().map(|side| side.side());
        let (chosen, rows_moved) =
            cheapest(link.kind, described, [&columns[0], &columns[1]], !keys.is_empty());
        let (fewer, more) = (input_rows[0].min(input_rows[1]), input_rows[0].max(input_rows[1]));
        let work = match chosen {
            Move::Colocated if link.kind == JoinType::Inner || link.filters.is_empty() => {
                (fewer + more + rows) * MERGE_COST
            }
            // Only the partners of the first side's rows are hashed.
            Move::Colocated => {
                (fewer + more) * MERGE_COST + input_rows[0] * (BUILD_COST + UNCACHED_PROBE_COST)
            }
            _ if keys.is_empty() => fewer * more * OUTPUT_COST,
            _ => {
                let probe_cost = if fewer > CACHED_ROWS { UNCACHED_PROBE_COST } else { 1.0 };
                fewer * BUILD_COST + more * probe_cost + rows * OUTPUT_COST
            }
        };
        let crossing_share = 1.0 - 1.0 / self.member_count as f64;
        let is_cross = keys.is_empty() && link.kind == JoinType::Inner && fewer > 1.0;
        let own = Cost { cross_joins: is_cross.into(), time: work + rows_moved * crossing_share * MOVE_COST };
        Some(Tree {
            rows: (rows * share(&link.afterwards)).max(1.0),
            relations: one.relations | other.relations,
            cost: own.plus(one.cost).plus(other.cost),
            home: self.home(&link, &sides, chosen),
            shape: Shape::Join(sides, link),
        })
    }

    fn home(&self, link: &Link, sides: &[Rc<Tree>; 2], chosen: Move) -> Home {
        let mut home = match chosen {
            Move::Gather => Home::Coordinator,
            Move::Broadcast(moved) | Move::Realign(moved, _) => sides[1 - moved].home.clone(),
            Move::Nothing if matches!(sides[0].home, Home::Replicated) => sides[1].home.clone(),
            Move::Nothing | Move::Colocated => sides[0].home.clone(),
            Move::ShuffleBoth => Home::Partitioned(KeyColumns::default(), self.member_count),
        };
        if let (Home::Partitioned(keys, _), JoinType::Inner) = (&mut home, link.kind) {
            let columns =
                link.keys.iter().filter_map(|[first, second]| Some([first.column?, second.column?]));
            columns.for_each(|pair| keys.equate(pair));
        }
        home
    }
}
