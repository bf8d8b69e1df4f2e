//! What placement has decided about a fragment: who runs it, and where its rows go.

use std::sync::atomic::{AtomicU64, Ordering};

use kindred_catalog::MemberId;
use serde::{Deserialize, Serialize};

use crate::leaf::Plan;

/// Why rows travel.
#[derive(Clone, Copy, Debug)]
pub enum Reason {
    Result,
    PartialStates,
    SortedRows,
    TopRows(usize),
    Join,
    /// They go to the other side of a join, which stays where it is.
    Partners,
    Groups,
    Windows,
    Union,
    Step,
}

/// Which of the receiving members gets a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Route {
    Broadcast,
    /// The one that reads the partition of its values in these columns, by the affinity hash.
    Shuffle(Vec<usize>),
    /// Any one.
    Deal,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Targets {
    pub members: Vec<MemberId>,
    /// For each partition, its reader's position in `members`. No row of the others is needed.
    pub readers: Vec<Option<u16>>,
}

/// A fragment that members run beside their rows.
#[derive(Clone, Debug)]
pub struct Stage {
    /// The fragment, over the partitions of all its members.
    pub whole: Plan,
    /// Each member, its name, and the fragment narrowed to its partitions.
    pub tasks: Vec<(MemberId, String, Plan)>,
    pub partition_count: usize,
}

#[derive(Debug)]
pub enum Source {
    Members(Stage),
    /// The gather's input at this position, which runs on the coordinator and is never encoded.
    Input(usize),
}

/// Rows that members receive.
#[derive(Debug)]
pub struct Feed {
    /// How its `Receive` names it.
    pub number: usize,
    pub source: Source,
    pub route: Route,
    pub targets: Targets,
    pub reason: Reason,
    pub rows_sent: AtomicU64,
}

impl Feed {
    pub fn rows_sent(&self) -> u64 {
        self.rows_sent.load(Ordering::Relaxed)
    }
}
