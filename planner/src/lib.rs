//! SQL to a placed physical plan.
