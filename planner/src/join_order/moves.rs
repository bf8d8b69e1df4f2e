//! The cheapest way to bring together the rows that a join must compare.

use datafusion::common::JoinType;

use crate::key_columns::KeyColumns;

/// Starting one more stage on the members costs as much as sending this many rows.
pub const STAGE_ROWS: f64 = 1000.0;

/// Where the rows of one side lie.
#[derive(Clone, Copy)]
pub enum Spread<'a> {
    Replicated,
    Partitioned { keys: &'a KeyColumns, members: usize },
    Coordinator,
}

#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub rows: f64,
    pub spread: Spread<'a>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    /// Both sides are placed by keys that the join equates.
    Colocated,
    /// A side is replicated, or both are on the coordinator.
    Nothing,
    /// This side is copied to every member that reads the other.
    Broadcast(usize),
    /// This side goes to the partitions of the other, by the join's keys at these positions.
    Realign(usize, Vec<usize>),
    ShuffleBoth,
    Gather,
}

/// Also how many rows it moves. `keys` has, for each side, the column that each key of the join
/// repeats.
pub fn cheapest(
    kind: JoinType,
    sides: [Side; 2],
    keys: [&[Option<usize>]; 2],
    can_shuffle: bool,
) -> (Move, f64) {
    // A side may be seen by several members only if the join never gives its rows by themselves.
    let may_copy = [kind == JoinType::Inner, kind != JoinType::Full];
    match sides.map(|side| side.spread) {
        [Spread::Partitioned { keys: first, .. }, Spread::Partitioned { keys: second, .. }]
            if first.is_tied_to(second, keys) =>
        {
            return (Move::Colocated, 0.0);
        }
        [Spread::Replicated, Spread::Partitioned { .. }] if may_copy[0] => return (Move::Nothing, 0.0),
        [Spread::Partitioned { .. }, Spread::Replicated] if may_copy[1] => return (Move::Nothing, 0.0),
        [Spread::Replicated, Spread::Replicated] => return (Move::Nothing, 0.0),
        [Spread::Partitioned { .. }, _] | [_, Spread::Partitioned { .. }] => {}
        _ => return (Move::Gather, 0.0),
    }
    let mut options = Vec::new();
    for moved in [1, 0] {
        let Spread::Partitioned { keys: placed_by, members } = sides[1 - moved].spread else { continue };
        if may_copy[moved] {
            options.push((Move::Broadcast(moved), sides[moved].rows * members as f64));
        }
        if let Some(positions) = placed_by.found_among(keys[1 - moved]) {
            options.push((Move::Realign(moved, positions), sides[moved].rows));
        }
    }
    if can_shuffle {
        options.push((Move::ShuffleBoth, sides[0].rows + sides[1].rows + STAGE_ROWS));
    }
    let spread = || sides.iter().filter(|side| matches!(side.spread, Spread::Partitioned { .. }));
    let gathered: f64 = spread().map(|side| side.rows).sum();
    match options.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)) {
        // With one side already there, a few rows are better brought to the coordinator.
        Some(best) if spread().count() == 2 || gathered > best.1.min(STAGE_ROWS) + STAGE_ROWS => best,
        _ => (Move::Gather, gathered),
    }
}
