//! The PostgreSQL protocol over a small session trait.
