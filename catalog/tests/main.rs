//! Tests of the catalog crate.
