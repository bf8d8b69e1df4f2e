"""Every type through the protocol and through storage, compared with PostgreSQL byte for byte."""

import psycopg
import pytest
from edge_values import BY_TYPE

from bench.members import cluster

ARRAYS = {f"{name}[]": values for name, values in BY_TYPE.items() if not name.endswith(("]", "vector"))}


def array_literal(values):
    quoted = ('"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values)
    return "{" + ",".join([*quoted, "NULL"]) + "}"


COLUMNS = BY_TYPE | {name: [array_literal(values), "{}"] for name, values in ARRAYS.items()}
CREATE = (
    f"CREATE TABLE every (n int PRIMARY KEY, {', '.join(f'c{at} {name}' for at, name in enumerate(COLUMNS))})"
)
INSERT = f"INSERT INTO every VALUES ({', '.join(f'${at + 1}' for at in range(len(COLUMNS) + 1))})"
ROWS = [[str(n), *([*values, None][n % (len(values) + 1)] for values in COLUMNS.values())] for n in range(16)]


def run(connection, query, values=(), sent=0, wanted=0):
    """Sends and reads raw values: 0 is the text format and 1 the binary. The server chooses the types."""
    result = connection.pgconn.exec_params(query.encode(), values, None, [sent] * len(values), wanted)
    assert not result.error_message, result.error_message
    columns = range(result.nfields)
    rows = [[result.get_value(row, column) for column in columns] for row in range(result.ntuples)]
    return [(result.ftype(column), result.fmod(column), result.fsize(column)) for column in columns], rows


def contents(connection):
    return [run(connection, "SELECT * FROM every ORDER BY n", wanted=form) for form in (0, 1)]


def load(connection):
    with connection.cursor().copy("COPY every FROM STDIN") as copy:
        for row in ROWS:
            copy.write_row(row)


@pytest.fixture(scope="module")
def expected(postgres):
    with psycopg.connect(postgres, options="-c timezone=UTC", client_encoding="utf8") as first:
        first.autocommit = True
        first.execute("DROP DATABASE IF EXISTS every_type")
        first.execute("CREATE DATABASE every_type TEMPLATE template0 ENCODING utf8")
    with psycopg.connect(postgres, dbname="every_type", options="-c timezone=UTC") as connection:
        connection.execute(CREATE)
        load(connection)
        return contents(connection)


@pytest.mark.parametrize("form", [0, 1])
def test_parameters_and_reads_by_key(members, expected, form):
    with members[0].connect() as writer, members[1].connect() as reader:
        writer.execute(f"DROP TABLE IF EXISTS every; {CREATE}")
        for row in expected[form][1]:
            run(writer, INSERT, row, sent=form)
        assert contents(reader) == expected
        for row in expected[form][1]:
            assert run(reader, "SELECT * FROM every WHERE n = $1", row[:1], form, form)[1] == [row]


def test_values_survive_a_restart(binary, expected):
    with cluster(binary, size=1, threads=1) as (member,):
        with member.connect() as connection:
            connection.execute(CREATE)
            load(connection)
            # Enough rows to be written as files, and not only to the log.
            columns = ", ".join(f"c{at}" for at in range(len(COLUMNS)))
            connection.execute(
                f"INSERT INTO every SELECT n + 16 * g, {columns} FROM every, generate_series(1, 150) g"
            )
        member.kill()
        member.spawn()
        member.await_ready()
        with member.connect() as connection:
            last = run(connection, f"SELECT n - 2400, {columns} FROM every WHERE n >= 2400 ORDER BY n")
            assert last[1] == expected[0][1]
            connection.execute("DELETE FROM every WHERE n >= 16")
            assert contents(connection) == expected


def test_an_array_parameter_prunes_partitions(members):
    with members[0].connect() as connection:
        connection.execute("CREATE TABLE pruned (id BIGINT PRIMARY KEY)")
        connection.execute("INSERT INTO pruned SELECT generate_series(1, 100)")
        query = "SELECT id FROM pruned WHERE id = ANY (%s) ORDER BY id"
        assert connection.execute(query, [[7, 3, None, 900]]).fetchall() == [(3,), (7,)]
        plan = connection.execute(f"EXPLAIN {query}", [[7, 3]]).fetchall()
        assert (
            plan
            == connection.execute("EXPLAIN SELECT id FROM pruned WHERE id IN (7, 3) ORDER BY id").fetchall()
        )
