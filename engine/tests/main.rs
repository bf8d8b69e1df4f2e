//! The parts of the engine that need no cluster.

mod copy;
