"""A value of every type, for the tests of each driver."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

VALUES = {
    "BOOLEAN": True,
    "SMALLINT": -32768,
    "INTEGER": 2**31 - 1,
    "BIGINT": -(2**63),
    "REAL": 0.5,
    "DOUBLE PRECISION": 0.1,
    "NUMERIC(12, 2)": Decimal("-19.90"),
    "NUMERIC": Decimal("123456789012345678901234567890123456789012.000000000120"),
    "TEXT": 'tab\t quote\' "twice", back\\slash\nünï 🙂',
    "VARCHAR(5)": "five!",
    "CHAR(4)": "ab  ",
    "BYTEA": b"\x00\xff\\'\n",
    "DATE": date(2024, 2, 29),
    "TIME": time(23, 59, 1, 500),
    "TIMESTAMP": datetime(1999, 12, 31, 23, 59, 59, 999999),
    "TIMESTAMPTZ": datetime(2024, 3, 10, 6, 30, tzinfo=UTC),
    "INTERVAL": timedelta(days=-3, seconds=5, microseconds=7),
    "UUID": UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    "JSON": {"b": [1, None], "a": "é\n"},
    "JSONB": {"b": [1.5, True], "a": {}},
    "INTEGER[]": [1, None, -3],
    "TEXT[]": ["a,b", "", 'q"', None, "NULL"],
    "NUMERIC[]": [Decimal("1.50")],
}
COLUMNS = ", ".join(f"c{index} {name}" for index, name in enumerate(VALUES))
ROW = tuple(VALUES.values())
NULLS = (None,) * len(VALUES)


def adapted(as_json, as_jsonb):
    """`ROW`, with its documents wrapped as a driver wants them."""
    wrappers = {"JSON": as_json, "JSONB": as_jsonb}
    return tuple(wrappers[name](value) if name in wrappers else value for name, value in VALUES.items())
