"""Random tables. Types come in families whose members can be compared, and share their few values."""

from dataclasses import dataclass
from random import Random

TYPES = {
    "int": ["SMALLINT", "INTEGER", "BIGINT"],
    "exact": ["NUMERIC(9, 2)", "NUMERIC", "NUMERIC(20, 4)"],
    "float": ["REAL", "DOUBLE PRECISION"],
    "text": ["TEXT", "VARCHAR(20)"],
    "bool": ["BOOLEAN"],
    "time": ["DATE", "TIMESTAMP", "TIMESTAMPTZ"],
    "span": ["INTERVAL"],
    "uuid": ["UUID"],
    "padded": ["CHAR(4)", "CHAR(6)"],
    "bytes": ["BYTEA"],
    "document": ["JSONB"],
    "list": ["INTEGER[]"],
}
COMMON = ["int"] * 8 + ["exact", "text"] * 3 + ["float", "time"] * 2 + list(TYPES)
WORDS = ["", "a", "A", "ab", "b", "a ", "é", "zz", "a%", "long enough to box"]


def value(random: Random, family: str, spread: int = 12) -> str:
    """A quoted constant. Equal values come in several spellings, and floats add up exactly."""
    number = min(random.randrange(spread), random.randrange(spread)) - 2
    spellings = {
        "int": [number],
        "exact": [number, f"{number}.0", f"{number}.00", number / 4],
        "float": [number, number / 4, number / 2] * 5 + ["-0", "NaN", "Infinity"],
        "text": [WORDS[number % len(WORDS)] + ("" if number < len(WORDS) else str(number % 10))],
        "bool": [number % 2 == 0],
        "time": [f"2024-{number % 3 + 2:02}-{number % 20 + 9:02}{at}" for at in ["", "", " 06:30"]],
        "span": [f"{number} days", f"{24 * number} hours", f"{number} months"],
        "uuid": [f"{number + 2:032x}"],
        "padded": [WORDS[number % 9]],
        "bytes": [f"\\x{'00' * (number % 3)}{number + 2:02x}"],
        "document": [number, f"{number}.0", f'{{"a": {number}}}', f'{{"b": 1, "a": [{number}]}}'],
        "list": ["{}", f"{{{number}}}", f"{{1,{number}}}", f"{{{number},NULL}}"],
    }
    return f"'{random.choice(spellings[family])}'"


@dataclass
class Table:
    name: str
    # The family of each column, by name.
    columns: dict[str, str]
    affinity: list[str]
    rows: int
    create: str
    placement: str
    insert: str | None


def table(random: Random, name: str, rows: int) -> Table:
    families = ["int", "int", "text", *random.choices(COMMON, k=4)]
    columns = {"id": "int"} | {f"c{number}": family for number, family in enumerate(families)}
    types = {column: random.choice(TYPES[family]) for column, family in columns.items()}
    affinity = random.choice([["id"], ["c0"], ["c0"], ["c0", "c1"], random.sample(list(columns), 1), [], []])
    if affinity:
        placement = f"affinity = '{', '.join(affinity)}', backups = {random.randrange(2)}"
    else:
        placement = random.choice(["replicated = true", "backups = 1"])
    key = ", PRIMARY KEY (id)" if affinity and random.random() < 0.5 else ""
    create = f"CREATE TABLE {name} ({', '.join(f'{column} {types[column]}' for column in columns)}{key})"

    cells = []
    for family in families:
        nulls, skew = random.choice([0, 0, 0.1, 0.1, 0.2, 0.3, 0.9]), random.choice([0, 0, 0.7])
        giant, spread = value(random, family), random.choice([6, 12, 40])
        draws = [giant if random.random() < skew else value(random, family, spread) for _ in range(rows)]
        cells.append(["NULL" if random.random() < nulls else draw for draw in draws])
    lines = ", ".join(f"({number}, {', '.join(row)})" for number, row in enumerate(zip(*cells, strict=True)))
    insert = f"INSERT INTO {name} VALUES {lines}" if rows else None
    return Table(name, columns, affinity, rows, create, f" WITH ({placement})", insert)


def tables(random: Random, prefix: str) -> list[Table]:
    return [
        table(random, f"{prefix}{number}", rows) for number, rows in enumerate([0, 1, 6, 12, 25, 40, 60, 250])
    ]
