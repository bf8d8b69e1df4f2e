//! Runs statements.
