//! `NUMERIC` with a scale per value.
