//! SQL to a placed physical plan, and the operators that run it.
//!
//! ```text
//! sql         text -> logical plan, with PostgreSQL's types (semantics)
//! rewrites    makes the logical plan cheaper to run
//! statistics  guesses from samples how many rows each step gives
//! join_order  finds the cheapest order of a query's joins
//! placement   cuts the plan into fragments for the members and a head for the coordinator
//! exchange    sends fragments out, and moves rows between them
//! runs        on each member, replaces scans, joins and groupings with run-aware operators
//! ```

mod compress;
mod exchange;
mod explain;
mod expressions;
mod host;
mod interrupt;
mod join_order;
mod kernels;
mod key_columns;
mod leaf;
mod placement;
mod planner;
mod recursion;
mod rewrites;
mod runs;
pub mod semantics;
mod sorts;
pub mod sql;
mod statistics;
mod subtotals;
mod table_scan;

pub use host::{Host, Layout};
pub use planner::{PlacedPlan, Planner};
pub use table_scan::StoredTable;
