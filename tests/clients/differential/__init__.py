"""Seeded random tables and queries, each of which has exactly one right answer."""
