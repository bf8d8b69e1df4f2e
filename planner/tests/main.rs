//! Tests of the planner crate.
