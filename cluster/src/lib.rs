//! The log, membership, commits and peer transport.
