//! One member's copies of partitions.
