"""Kindred against other in-memory engines, on the same rows and the same cores."""
