//! Tests through the front door: real processes and real clients.
