import resource
from contextlib import ExitStack, suppress

import psycopg
import pytest
from psycopg.types.json import Json, Jsonb
from values import COLUMNS, NULLS, ROW, adapted


@pytest.mark.parametrize("binary_format", [False, True])
def test_every_type_comes_back_as_it_was_sent(members, binary_format):
    table, placeholder = ("in_binary", "%b") if binary_format else ("in_text", "%t")
    rows = [adapted(Json, Jsonb), NULLS]
    with members[0].connect() as connection:
        connection.execute(f"CREATE TABLE {table} ({COLUMNS})")
        for row in rows:
            connection.execute(f"INSERT INTO {table} VALUES ({', '.join([placeholder] * len(row))})", row)
        with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    with members[1].connect() as connection:
        found = connection.execute(f"SELECT * FROM {table} ORDER BY c0", binary=binary_format).fetchall()
    assert repr([row[6:8] for row in found[:2]]) == repr([rows[0][6:8]] * 2)
    assert found == [ROW, ROW, NULLS, NULLS]


def test_default_transactions_pipelines_and_prepared_statements(members):
    with psycopg.connect(members[0].url) as connection:
        connection.execute("CREATE TABLE account (id INTEGER PRIMARY KEY, owner TEXT)")
        connection.cursor().executemany(
            "INSERT INTO account VALUES (%s, %s)", [(n, f"o{n}") for n in range(20)]
        )
        connection.commit()
        with pytest.raises(psycopg.errors.UniqueViolation):
            connection.cursor().executemany("INSERT INTO account VALUES (%s, 'new')", [(20,), (21,), (3,)])
        connection.rollback()
        # From its sixth run on, psycopg prepares a statement.
        for n in range(22):
            owners = connection.execute("SELECT owner FROM account WHERE id = %s", [n]).fetchall()
            assert owners == ([(f"o{n}",)] if n < 20 else [])


def test_a_thousand_connections_each_hold_a_transaction(members):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with members[1].connect() as observer:
        observer.execute("CREATE TABLE visit (id INTEGER PRIMARY KEY)")
        # Leaving the block commits each transaction.
        with ExitStack() as connections:
            for n in range(1000):
                connection = connections.enter_context(psycopg.connect(members[0].url))
                connection.execute("INSERT INTO visit VALUES (%s)", [n])
            assert observer.execute("SELECT count(*) FROM visit").fetchone() == (0,)
        assert observer.execute("SELECT count(*) FROM visit").fetchone() == (1000,)


def test_nested_transactions_and_the_deallocation_after_a_rollback(members):
    with psycopg.connect(members[0].url, prepare_threshold=0) as connection:
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        connection.execute("CREATE TABLE seat (id INTEGER PRIMARY KEY)")
        connection.commit()
        for last in (connection.rollback, connection.commit):
            assert connection.execute("SHOW transaction_isolation").fetchone() == ("serializable",)
            for n in (1, 2, 1, 3):
                with suppress(psycopg.errors.UniqueViolation), connection.transaction():
                    connection.execute("INSERT INTO seat VALUES (%s)", [n + 10])
                    connection.execute("INSERT INTO seat VALUES (%s)", [n % 2])
            last()
        assert connection.execute("SELECT id FROM seat ORDER BY id").fetchall() == [(0,), (1,), (11,), (12,)]


def test_a_pipeline_commits_only_at_its_sync(members):
    with members[0].connect() as connection, members[1].connect() as observer:
        connection.execute("CREATE TABLE parcel (id INTEGER PRIMARY KEY)")
        with connection.pipeline() as pipeline:
            assert connection.execute("INSERT INTO parcel VALUES (1) RETURNING id").fetchone() == (1,)
            assert observer.execute("SELECT count(*) FROM parcel").fetchone() == (0,)
            connection.execute("INSERT INTO parcel VALUES (2)")
            pipeline.sync()
            assert observer.execute("SELECT count(*) FROM parcel").fetchone() == (2,)
