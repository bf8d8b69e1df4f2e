//! Tests of the cluster crate.
