"""Random queries over random placements give PostgreSQL's types and rows.

KINDRED_SEEDS=100..500 runs those seeds instead of the first few. Each has 50 queries.
"""

import json
import math
import os
from decimal import Decimal
from random import Random

import psycopg
import pytest
from differential.queries import Queries
from differential.tables import tables

QUERIES_PER_SEED = 50
SEEDS = range(*map(int, os.environ.get("KINDRED_SEEDS", "0..6").split("..")))
FLOAT, DOUBLE, NUMERIC, BPCHAR, INTERVAL, JSONB = 700, 701, 1700, 1042, 1186, 3802


def canonical(connection, oid, text):
    """One spelling for values that SQL calls equal, since either may stand for their group."""
    if text is None:
        return "NULL"
    text = text.decode()
    if oid in (FLOAT, DOUBLE):
        return text if math.isnan(float(text)) else repr(float(text) + 0.0)
    if oid == NUMERIC:
        return text.rstrip("0").rstrip(".") if "." in text else text
    if oid == INTERVAL:
        return str(connection.execute("SELECT interval_hash(%s::INTERVAL)", [text]).fetchone())
    if oid == JSONB:
        return repr(json.loads(text, parse_int=float, parse_float=lambda number: float(Decimal(number))))
    return repr(text.rstrip(" ") if oid == BPCHAR else text)


def answer(connection, reference, sql, is_ordered):
    result = connection.execute(sql).pgresult
    types = [result.ftype(column) for column in range(result.nfields)]
    spellings = {}

    def spelt(cell):
        if cell not in spellings:
            spellings[cell] = canonical(reference, *cell)
        return spellings[cell]

    rows = [
        tuple(spelt((oid, result.get_value(row, column))) for column, oid in enumerate(types))
        for row in range(result.ntuples)
    ]
    return types, rows if is_ordered else sorted(rows)


def difference(kindred, reference, sql, is_ordered, expected):
    try:
        found = answer(kindred, reference, sql, is_ordered)
    except psycopg.Error as error:
        return f"{error.sqlstate} {error}"
    if found[0] != expected[0]:
        return f"types {found[0]}, not {expected[0]}"
    extra, missing = (
        sorted(set(one[1]) - set(other[1]))[:3] for one, other in [(found, expected), (expected, found)]
    )
    return None if found == expected else f"{len(found[1])} rows for {len(expected[1])}: {extra=} {missing=}"


@pytest.mark.parametrize("seed", SEEDS)
def test_random_queries_give_postgresqls_answers(members, postgres, seed):
    random = Random(seed)
    made = tables(random, f"s{seed}_")
    with (
        members[seed % len(members)].connect() as kindred,
        psycopg.connect(postgres, autocommit=True) as reference,
    ):
        zone = random.choice(["UTC", "America/New_York", "Asia/Kolkata"])
        for connection, seconds in [(kindred, 120), (reference, 2)]:
            connection.execute(f"SET TIME ZONE '{zone}'")
            for table in made:
                connection.execute(table.create + (table.placement if connection is kindred else ""))
                if table.insert:
                    connection.execute(table.insert)
            connection.execute(f"SET statement_timeout = '{seconds}s'")

        queries, wrong, compared = Queries(random, made), [], 0
        for _ in range(10 * QUERIES_PER_SEED):
            sql, is_ordered = queries.statement()
            try:
                expected = answer(reference, reference, sql, is_ordered)
            except (psycopg.errors.FeatureNotSupported, psycopg.errors.QueryCanceled):
                continue  # PostgreSQL has no answer, as for some full joins.
            # Random conditions rule out every row too often.
            if not expected[1] and random.random() < 0.8:
                continue
            found = difference(kindred, reference, sql, is_ordered, expected)
            if found and found.startswith("54001"):
                continue  # It is past the stated limit on copies of tables.
            wrong += [f"{sql}\n-- {found}"] if found else []
            compared += 1
            if compared == QUERIES_PER_SEED:
                break
        kindred.execute(f"DROP TABLE {', '.join(table.name for table in made)}")

    layout = [f"{table.create}{table.placement} -- {table.rows} rows" for table in made]
    assert not wrong, "\n".join([f"time zone {zone}", *layout, *sorted(wrong, key=len)])
    assert compared == QUERIES_PER_SEED
