//! One text and one binary codec per type.
