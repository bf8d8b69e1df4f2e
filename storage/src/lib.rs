//! One member's copies of partitions: sorted segments in memory, and the files that bring them back.
//!
//! The store decides nothing. The log tells it what was committed and at which version, and it
//! answers what any recent version looked like. Calls that sort, merge or touch files block.

mod bulk;
mod checkpoint;
mod contents;
mod disk;
pub mod files;
mod index;
mod layer;
mod layers;
mod named_locks;
mod order;
mod packing;
mod parallel;
mod pending;
mod refill;
mod row;
mod row_file;
mod rows;
mod segment;
mod store;

pub use bulk::{Duplicate, LoadId, LoadOutcome};
pub use checkpoint::{Checkpoint, Manifest};
pub use contents::{Claim, Found, Intent, LockMode};
pub use disk::{Disk, Room};
pub use index::Span;
pub use layer::Visible;
pub use named_locks::LockName;
pub use parallel::yielding;
pub use pending::Progress;
pub use refill::{Page, Refill};
pub use row::Row;
pub use rows::{Chunk, Rows};
pub use segment::Segment;
pub use store::Store;
