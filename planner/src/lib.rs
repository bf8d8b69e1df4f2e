//! SQL to a placed physical plan, and the operators that run it.
//!
//! ```text
//! sql         text -> logical plan, with PostgreSQL's types (semantics)
//! placement   cuts the plan into fragments for the members and a head for the coordinator
//! exchange    sends fragments out and streams their rows back
//! runs        on each member, replaces scans, joins and groupings with run-aware operators
//! ```

mod compress;
mod exchange;
mod explain;
mod host;
mod kernels;
mod key_columns;
mod leaf;
mod placement;
mod planner;
mod recursion;
mod runs;
pub mod semantics;
mod sorts;
pub mod sql;
mod table_scan;

pub use host::{Host, Layout};
pub use planner::{PlacedPlan, Planner};
pub use table_scan::StoredTable;
