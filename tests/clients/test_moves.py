"""Steps off the affinity: their answers are DuckDB's, and their rows move as EXPLAIN says."""

import collections
import contextlib
import random
import re
import time
from pathlib import Path

import duckdb
import psycopg
import pytest

from bench.measure import difference
from bench.members import cluster
from bench.tpc import answer

ROWS = 9000
COLUMNS = "id INTEGER, k BIGINT, g SMALLINT, v INTEGER, tag TEXT, amount NUMERIC(10, 2)"
# Each table's placement and number of rows. `k` has NULLs, repeats and values that `id` lacks.
TABLES = {
    "by_id": ("affinity = 'id'", ROWS),
    "by_k": ("affinity = 'k', backups = 0", ROWS),
    "by_pair": ("affinity = 'g, k'", ROWS),
    "spread": ("backups = 1", ROWS),
    "small": ("affinity = 'id'", 60),
    "copied": ("replicated = true", 60),
    "copied_large": ("replicated = true", ROWS),
    "nothing": ("affinity = 'id'", 0),
}
BROADCAST, GATHER_ALL = "Broadcast", "Gather all rows"
REALIGN, SHUFFLE = "the other side of the join is placed by", "the join does not follow the affinity"


@pytest.fixture(scope="module")
def members(binary):
    """Members differ in their threads, so that no plan can count on DataFusion's own partitioning."""
    with cluster(binary, size=3, threads=[2, 1, 3]) as started:
        yield started


@pytest.fixture(scope="module")
def engines(members):
    reference = duckdb.connect(config={"threads": 1})
    reference.execute("SET integer_division = true")
    reference.execute("SET default_null_order = 'nulls_last_on_asc_first_on_desc'")
    connections = [member.connect() for member in members]
    for number, (table, (placement, rows)) in enumerate(TABLES.items()):
        reference.execute(
            f"""CREATE TABLE {table} ({COLUMNS}); INSERT INTO {table}
            SELECT n, CASE WHEN n % 23 > 0 THEN hash(n, {number}) % {rows * 5 // 4 + 1} END,
                hash(n, 1, {number}) % 7, CASE WHEN n % 11 > 0 THEN hash(n, 2, {number}) % 100 END,
                'tag ' || hash(n, 3, {number}) % {ROWS}, (hash(n, 4, {number}) % {ROWS}) * 0.25
            FROM range({rows}) t(n)"""
        )
        connections[0].execute(f"CREATE TABLE {table} ({COLUMNS}) WITH ({placement})")
        with connections[0].cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in reference.table(table).fetchall():
                copy.write_row(row)
    for engine in (connections[0], reference):
        engine.execute("CREATE VIEW totals AS SELECT k AS key, sum(v) AS total FROM by_k GROUP BY k")
    return connections, reference


def check(engines, sql):
    connections, reference = engines
    found = answer(connections[len(sql) % 3].execute(sql).fetchall())
    assert difference(found, answer(reference.execute(sql).fetchall())) is None, sql


def analyzed(engines, sql):
    """The plan, and the rows sent, which must be the sum of those that its lines count."""
    plan = "\n".join(line for (line,) in engines[0][0].execute(f"EXPLAIN ANALYZE {sql}"))
    sent = int(plan.rsplit(": ", 1)[1])
    assert sent == sum(map(int, re.findall(r"\((\d+) rows? sent\)", plan))), plan
    return plan, sent


def joined(left, kind, right, condition):
    return f"SELECT count(*), sum(a.v), count(b.id), max(b.tag) FROM {left} a {kind} {right} b ON {condition}"


def exists(left, word, right, condition):
    return (
        f"SELECT count(*), sum(a.id) FROM {left} a WHERE {word} (SELECT 1 FROM {right} b WHERE {condition})"
    )


@pytest.mark.parametrize(
    ("sql", "moves", "sent_max"),
    [
        (joined("by_id", "JOIN", "by_k", "a.id = b.k"), [], 10),
        (joined("by_id", "FULL JOIN", "by_k", "a.id = b.k AND a.g = b.g"), [], 10),
        (joined("by_pair", "JOIN", "by_pair", "a.k = b.k AND a.g = b.g"), [], 10),
        (joined("spread", "LEFT JOIN", "copied", "a.v = b.id"), [], 10),
        ("SELECT count(*) FROM totals JOIN (SELECT DISTINCT id FROM by_id) i ON key = id", [], 10),
        (joined("spread", "JOIN", "small", "a.v = b.v"), [BROADCAST], 130),
        (joined("by_id", "LEFT JOIN", "small", "a.v < b.id - 55"), [BROADCAST], 130),
        (joined("spread", "JOIN", "by_k", "a.id = b.k"), [REALIGN], ROWS * 3 // 4),
        (joined("by_id", "FULL JOIN", "spread", "a.id = b.k"), [REALIGN], ROWS * 3 // 4),
        (joined("by_id", "JOIN", "by_pair", "a.k = b.k AND a.g = b.g"), [REALIGN], ROWS * 3 // 4),
        (joined("copied_large", "LEFT JOIN", "by_k", "a.id = b.k"), [REALIGN], ROWS * 3 // 4),
        (exists("by_k", "NOT EXISTS", "spread", "a.k = b.k AND a.v < b.v"), [REALIGN], ROWS * 3 // 4),
        (joined("by_id", "JOIN", "spread", "a.tag = b.tag"), [SHUFFLE] * 2, ROWS * 3 // 2),
        (joined("by_id", "FULL JOIN", "by_k", "a.amount = b.amount"), [SHUFFLE] * 2, ROWS * 3 // 2),
        (joined("small", "LEFT JOIN", "spread", "a.k = b.k"), [SHUFFLE] * 2, ROWS * 3 // 4),
        ("SELECT count(*) FROM by_id WHERE v > (SELECT avg(v) FROM spread)", [BROADCAST], 20),
        ("SELECT tag, sum(v) FROM by_id GROUP BY 1 ORDER BY 2, 1 LIMIT 5", ["Shuffle partial"], ROWS),
        ("SELECT count(DISTINCT tag), count(v), max(g) FROM spread", ["Shuffle partial"], ROWS),
        (
            "SELECT max(r) FROM (SELECT rank() OVER (PARTITION BY v ORDER BY id) AS r FROM by_id) t",
            ["a window can span"],
            ROWS * 3 // 4,
        ),
        (
            "SELECT count(*) FROM (SELECT tag FROM by_id EXCEPT SELECT tag FROM spread) t",
            ["Shuffle partial"],
            ROWS * 3 // 2,
        ),
        ("SELECT sum(v) FROM (SELECT v FROM by_id UNION ALL SELECT v FROM copied) t", ["Deal"], 70),
        (
            joined("(SELECT * FROM by_k ORDER BY id LIMIT 5 OFFSET 2)", "JOIN", "spread", "a.v = b.v"),
            [BROADCAST],
            40,
        ),
    ],
)
def test_rows_move_the_cheapest_way(engines, sql, moves, sent_max):
    check(engines, sql)
    plan, sent = analyzed(engines, sql)
    lines = [line for line in plan.splitlines() if re.match(r" *(Broadcast|Shuffle|Deal)", line)]
    assert len(lines) == len(moves) and all(map(str.__contains__, lines, moves)), plan
    assert GATHER_ALL not in plan and sent <= sent_max, plan


def random_query(rng):
    def table():
        name = rng.choice(list(TABLES))
        return rng.choice(
            [name] * 4 + [f"(SELECT * FROM {name} WHERE {rng.choice(['v < 9', 'id = 7', 'k = 7'])})"]
        )

    def condition(left, right):
        pairs = rng.choice(
            [["id k"], ["k k"], ["k id"], ["tag tag"], ["k k", "g g"], ["amount id"], ["id id"]]
        )
        terms = [f"{left}.{ours} = {right}.{theirs}" for ours, theirs in map(str.split, pairs)]
        return " AND ".join(terms + rng.choice([[], [], [f"{left}.v < {right}.v"], [f"{left}.g > 2"]]))

    aliases, source = ["a"], f"{table()} a"
    for alias in "bcd"[: rng.randint(0, 3)]:
        kind = rng.choice(["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
        source += f" {kind} {table()} {alias} ON {condition(rng.choice(aliases), alias)}"
        aliases.append(alias)
    one, other = rng.choice(aliases), rng.choice(aliases)
    subquery = f"FROM {table()} s WHERE {condition(one, 's')}"
    test = rng.choice(
        [
            "true",
            f"EXISTS (SELECT 1 {subquery})",
            f"NOT EXISTS (SELECT 1 {subquery})",
            f"({other}.g = 1 OR EXISTS (SELECT 1 {subquery}))",
            f"{one}.v >= (SELECT min(s.v) {subquery})",
            f"{one}.k NOT IN (SELECT {rng.choice(['k', 'id'])} FROM {table()} s)",
            f"({one}.k IN (SELECT k FROM {table()} s)) IS NULL",
            f"({one}.g = {other}.g AND {one}.v < 30 OR {one}.g = {other}.g AND {other}.v > 80)",
        ]
    )
    key = rng.choice([f"{one}.g", f"{one}.tag", f"{one}.k", f"{one}.id, {other}.g"])
    total = rng.choice([f"sum({other}.amount)", f"count(DISTINCT {other}.k)", f"min({other}.tag)"])
    return f"SELECT {key}, count(*), {total} FROM {source} WHERE {test} GROUP BY {key}"


def test_random_joins_over_every_placement(engines):
    for seed in range(40):
        check(engines, random_query(random.Random(seed)))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT DISTINCT ON (tag) tag, id FROM by_id ORDER BY tag, id DESC",
        "SELECT tag, string_agg(id::TEXT, ',' ORDER BY id) FROM spread GROUP BY tag",
        "SELECT tag, count(DISTINCT v), count(DISTINCT g) FROM spread GROUP BY tag",
        "SELECT g, tag, sum(v) FROM by_k GROUP BY ROLLUP (g, tag)",
        "SELECT id, sum(v) OVER (PARTITION BY k % 50 ORDER BY id) FROM by_id",
        "SELECT id, count(*) OVER (PARTITION BY amount), rank() OVER (ORDER BY v) FROM by_k",
        "SELECT v FROM by_id INTERSECT ALL SELECT v FROM by_k",
        "SELECT k FROM by_k UNION SELECT id FROM by_id UNION SELECT k FROM copied",
        "SELECT count(*), count(DISTINCT k), sum(v), count(v) FROM nothing",
        "SELECT count(*) FROM (SELECT 1 FROM spread a JOIN by_id b ON a.tag = b.tag LIMIT 10) t",
        joined("by_id", "JOIN", "spread", "a.k IS NOT DISTINCT FROM b.k AND a.g = b.g AND a.id < 500"),
        joined("small", "FULL JOIN", "small", "a.k = b.k AND a.v < b.v"),
        # Hash tables: sparse and repeated keys, more pairs than one piece holds, and none at all.
        "SELECT a.id, b.id FROM by_id a JOIN small b ON a.k * 1000003 = b.k * 1000003",
        joined("by_k", "JOIN", "small", "a.g = b.g") + " JOIN by_id c ON c.id = a.k",
        joined("by_k", "LEFT JOIN", "small", "a.g = b.g AND a.v < b.v"),
        joined("by_k", "LEFT JOIN", "nothing", "a.tag = b.tag"),
        exists("by_k", "EXISTS", "by_k", "a.k = b.k AND a.id <> b.id"),
        "SELECT a.k, max(b.tag), count(*) FROM by_k a LEFT JOIN copied b ON a.k = b.id GROUP BY a.k",
        # A subquery that need only group the keys of a few rows.
        "SELECT id, (SELECT count(*) FROM spread b WHERE b.k = a.k) FROM by_id a WHERE v = 3",
        "SELECT a.id, total FROM by_id a LEFT JOIN totals ON key = a.k WHERE a.v = 3",
        # Sums that fit 64 bits, that do so only in some batches, and that never do.
        "SELECT g, left(tag, 5), sum(amount * (1 - amount) * (v + 0.5)), avg(k) FROM by_id GROUP BY 1, 2",
        "SELECT g, sum(amount * CASE WHEN id = 77 THEN 123456789012345678 ELSE -v END) FROM by_id GROUP BY g",
        "SELECT v, sum(k * 100000000000000), sum(amount * v) FILTER (WHERE g = 1) FROM by_id GROUP BY v",
        "SELECT sum(amount * v), count(v), min(tag) FROM by_id WHERE v IS NULL",
        "SELECT id FROM by_id WHERE tag LIKE '%1%%22%' OR id < 0",
        "SELECT id FROM by_k WHERE tag LIKE '%g 1%2%' AND tag NOT LIKE '%1tag%' AND tag NOT LIKE '%7%'",
        # Deeper than one message between members may nest.
        f"SELECT sum(v{' + g' * 150}) FROM by_id",
        "SELECT count(*) FROM by_id t0"
        + "".join(f" LEFT JOIN copied t{n + 1} ON t{n + 1}.id = t{n}.v" for n in range(40))
        + " WHERE t40.id IS NULL",
    ],
    ids=lambda sql: sql[:60],
)
def test_answers_are_duckdbs(engines, sql):
    check(engines, sql)


def test_an_error_in_any_stage_reaches_the_client(engines):
    for connection in engines[0]:
        with pytest.raises(psycopg.errors.DivisionByZero):
            connection.execute(joined("by_id", "JOIN", "spread", "a.k = b.k / (b.id - 4321)"))


def test_a_condition_that_can_fail_is_not_moved_before_a_semi_join(engines):
    sql = """SELECT count(*) FROM (SELECT * FROM by_id WHERE id IN (SELECT id FROM spread WHERE id <> 5)) a
             JOIN small b ON a.id = b.id AND b.id / (a.id - 5) < 100"""
    assert engines[0][0].execute(sql).fetchall() == [(59,)]


def test_rows_are_inserted_from_where_a_shuffle_left_them(engines):
    connection = engines[0][1]
    with connection.transaction(force_rollback=True):
        connection.execute("INSERT INTO nothing SELECT a.* FROM by_id a JOIN spread b ON a.tag = b.tag")
        found = connection.execute("SELECT count(*) FROM nothing a JOIN spread b ON a.k = b.k").fetchall()
    sql = "SELECT count(*) FROM by_id a JOIN spread b ON a.tag = b.tag JOIN spread c ON a.k = c.k"
    assert found == engines[1].execute(sql).fetchall()


def test_every_member_has_the_sessions_time_and_zone(members, engines):
    with members[2].connect() as connection:
        connection.execute("SET TIME ZONE 'Asia/Kolkata'")
        sql = """SELECT DISTINCT (now() + a.g * INTERVAL '0 s') = now(),
                     (TIMESTAMPTZ '2030-01-01 00:00+00' + b.g * INTERVAL '0 s')::TEXT
                 FROM by_id a JOIN spread b ON a.tag = b.tag"""
        assert connection.execute(sql).fetchall() == [(True, "2030-01-01 05:30:00+05:30")]


def processor_ticks(members):
    """The time that the query threads have run for."""
    ticks = 0
    for path in (path for member in members for path in Path(f"/proc/{member.process.pid}/task").iterdir()):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            fields = (path / "stat").read_text().split()
            ticks += int(fields[13]) + int(fields[14]) if fields[1] == "(query)" else 0
    return ticks


@pytest.mark.parametrize(
    "condition", ["a.g = b.g AND a.v + b.v < 0", "a.v + b.v < 0", "true"], ids=["hash", "loop", "cross"]
)
def test_a_cancelled_join_stops_on_every_member(members, engines, condition):
    """Each would run for many minutes, and only the last finds any pair."""
    many = "(SELECT x.* FROM {} x, copied y WHERE y.id < 40)"
    with members[0].connect() as connection:
        connection.execute("SET statement_timeout = '1500ms'")
        with pytest.raises(psycopg.errors.QueryCanceled):
            connection.execute(joined(many.format("by_id"), "LEFT JOIN", many.format("spread"), condition))
    assert processor_ticks(members) > 0
    for _ in range(60):
        before = processor_ticks(members)
        time.sleep(0.5)
        if processor_ticks(members) == before:
            return
    pytest.fail("the members are still busy")


def test_a_member_lost_during_a_shuffle_fails_the_query(binary):
    with cluster(binary, size=3, threads=1) as members, members[0].connect() as connection:
        connection.execute(
            """CREATE TABLE t WITH (affinity = 'id', backups = 0)
               AS SELECT n AS id, n % 1000 AS k FROM generate_series(1, 200000) n"""
        )
        rows = connection.cursor().stream("SELECT a.id, b.id FROM t a JOIN t b ON a.k = b.k")
        next(rows)
        members[2].kill()
        with pytest.raises(psycopg.Error, match="(?i)member"):
            collections.deque(rows, maxlen=0)
