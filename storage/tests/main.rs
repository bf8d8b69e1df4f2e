//! Tests of the storage crate.
