//! One member's copies of partitions: sorted segments in memory, and the files that bring them back.
//!
//! The store decides nothing. The log tells it what was committed and at which version, and it
//! answers what any recent version looked like. Calls that sort, merge or touch files block.

mod checkpoint;
pub mod files;
mod layers;
mod order;
mod packing;
mod parallel;
mod pending;
mod rows;
mod segment;
mod store;

pub use checkpoint::{Checkpoint, Manifest};
pub use pending::{Duplicate, LockOutcome};
pub use rows::{Chunk, Rows};
pub use segment::Segment;
pub use store::Store;
