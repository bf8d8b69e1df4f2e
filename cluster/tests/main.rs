mod failures;
mod harness;
mod membership;
mod transactions;
