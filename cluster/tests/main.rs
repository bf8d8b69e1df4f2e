mod absences;
mod counters;
mod failures;
mod harness;
mod locks;
mod membership;
mod moves;
mod transactions;
