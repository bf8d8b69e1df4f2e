//! Tests through the front door: real `kindred` processes, driven by a PostgreSQL client.
//!
//! `KINDRED_BINARY` names another binary to test, such as a release build.

mod access;
mod affinity;
mod bank;
mod cases;
mod crashes;
mod definitions;
mod demo;
mod durability;
mod encryption;
mod faults;
mod full_disk;
mod generated;
mod harness;
mod indexes;
mod insert_select;
mod keys;
mod lifecycle;
mod loading;
mod locks;
mod network;
mod placement;
mod power;
#[path = "../server/src/process.rs"]
mod process;
mod protocol;
mod roles;
mod schedules;
mod sequences;
mod session;
mod transactions;
mod write_model;
mod writes;
