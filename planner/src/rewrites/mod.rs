//! Rules that make a logical plan cheaper without changing its answer.

mod distinct;
mod factoring;

pub use distinct::GroupDistinctValues;
pub use factoring::FactorDisjunctions;
