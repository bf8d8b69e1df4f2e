"""pgbench, psycopg 2 and 3, asyncpg and node-postgres, against three members."""

import asyncio
import io
import json
import os
import socket
import subprocess
from pathlib import Path

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import psycopg2.pool
import psycopg_pool
import pytest
from psycopg.types.json import Json, Jsonb
from values import COLUMNS, NULLS, ROW, adapted

NODE = Path(__file__).parent / "node"
MARKS = ", ".join(["%s"] * len(ROW))


@pytest.fixture
def url(members):
    """It names every member, after a host that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hosts = [f"127.0.0.1:{closed.getsockname()[1]}", *(member.addresses["sql"] for member in members)]
        yield f"postgresql://kindred:{members[0].password}@{','.join(hosts)}/kindred?target_session_attrs=read-write"


def test_pgbench_keeps_its_balances(members, postgres_programs):
    pgbench = postgres_programs / "bin" / "pgbench"
    subprocess.run([pgbench, "-iq", members[0].url], check=True)
    for member, mode in zip(members, ["simple", "prepared", "extended"], strict=True):
        subprocess.run([pgbench, "-M", mode, "-c", "3", "-t", "20", "-n", member.url], check=True)
    sums = [("abalance", "accounts"), ("tbalance", "tellers"), ("bbalance", "branches"), ("delta", "history")]
    with members[1].connect() as connection:
        found = [
            connection.execute(f"SELECT sum({name}), count(*) FROM pgbench_{table}").fetchone()
            for name, table in sums
        ]
    assert found == [(found[0][0], count) for count in (100_000, 10, 1, 180)]


def test_psycopg_pools_cursors_and_binary_copy(url):
    with psycopg_pool.ConnectionPool(url, min_size=2, kwargs={"load_balance_hosts": "random"}) as pool:
        with pool.connection() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE TABLE three ({COLUMNS})")
            types = [column.type_code for column in cursor.execute("SELECT * FROM three").description]
            with cursor.copy("COPY three FROM STDIN (FORMAT binary)") as copy:
                # psycopg has no binary form for CHAR, which is that of TEXT.
                copy.set_types(
                    ["text" if oid == cursor.adapters.types["bpchar"].oid else oid for oid in types]
                )
                copy.write_row(ROW)
            cursor.executemany(f"INSERT INTO three VALUES ({MARKS})", [adapted(Json, Jsonb)] * 249)
        for is_binary in (False, True):
            with pool.connection() as connection:
                with connection.cursor("rows", binary=is_binary, scrollable=is_binary) as cursor:
                    cursor.execute("SELECT * FROM three WHERE c0 = %s", [True])
                    cursor.scroll(10)
                    assert list(cursor) == [ROW] * 240
                with connection.cursor().copy(f"COPY three TO STDOUT {'BINARY' * is_binary}") as copy:
                    copy.set_types(types)
                    assert list(copy.rows()) == [ROW] * 250


def test_a_pipeline_goes_on_after_an_error_only_past_its_sync(members):
    with members[0].connect() as connection:
        connection.execute("CREATE TABLE piped (id INTEGER PRIMARY KEY)")
        with connection.pipeline() as pipeline:
            connection.execute("INSERT INTO piped VALUES (1)")
            pipeline.sync()
            with pytest.raises(psycopg.errors.UniqueViolation):
                for key in (2, 1, 3):
                    connection.execute("INSERT INTO piped VALUES (%s)", [key])
                pipeline.sync()
            pipeline.sync()
            connection.execute("INSERT INTO piped VALUES (4)")
        assert connection.execute("SELECT id FROM piped ORDER BY id").fetchall() == [(1,), (4,)]


def test_psycopg2(url):
    psycopg2.extras.register_uuid()
    pool = psycopg2.pool.SimpleConnectionPool(2, 2, url)
    writer, reader = pool.getconn(), pool.getconn()
    row = adapted(psycopg2.extras.Json, psycopg2.extras.Json)
    with writer, writer.cursor() as cursor:
        cursor.execute(f"CREATE TABLE two ({COLUMNS})")
        psycopg2.extras.execute_values(cursor, "INSERT INTO two VALUES %s", [row] * 3)
        psycopg2.extras.execute_batch(cursor, f"INSERT INTO two VALUES ({MARKS})", [NULLS] * 2)
        cursor.copy_to(text := io.StringIO(), "two")
        cursor.copy_from(io.StringIO(text.getvalue()), "two")
    reader.set_session(isolation_level="repeatable read", readonly=True)
    with reader.cursor("held", withhold=True) as cursor:
        cursor.itersize = 3
        cursor.execute("SELECT * FROM two ORDER BY c0")
        reader.commit()
        rows = [
            tuple(bytes(cell) if isinstance(cell, memoryview) else cell for cell in row) for row in cursor
        ]
    assert rows == [ROW] * 6 + [NULLS] * 4
    pool.closeall()


def test_asyncpg(url):
    row = adapted(json.dumps, json.dumps)

    async def drive():
        async with asyncpg.create_pool(url, min_size=3, max_size=3) as pool:
            await pool.execute(f"CREATE TABLE quick ({COLUMNS})")
            marks = ", ".join(f"${number + 1}" for number in range(len(row)))
            await pool.executemany(f"INSERT INTO quick VALUES ({marks})", [row, NULLS])
            await pool.copy_records_to_table("quick", records=[row, NULLS])
            await pool.copy_from_table("quick", output=(data := io.BytesIO()), format="binary")
            await pool.copy_to_table("quick", source=io.BytesIO(data.getvalue()), format="binary")
            async with pool.acquire() as connection:
                heard = asyncio.Queue()
                await connection.add_listener("done", listener := lambda *note: heard.put_nowait(note[-1]))
                await pool.execute("SELECT pg_notify('done', $1)", "yes")
                assert await asyncio.wait_for(heard.get(), 60) == "yes"
                await connection.remove_listener("done", listener)
                with pytest.raises(TimeoutError):
                    await connection.execute("SELECT pg_sleep(600)", timeout=0.5)
                async with connection.transaction():
                    return [
                        found
                        async for found in connection.cursor("SELECT * FROM quick ORDER BY c0", prefetch=3)
                    ]

    def decoded(found):
        return tuple(
            json.loads(cell) if cell and isinstance(sent, dict) else cell
            for cell, sent in zip(found, ROW, strict=True)
        )

    assert list(map(decoded, asyncio.run(drive()))) == [ROW] * 4 + [NULLS] * 4


def test_node_postgres(members, node_modules):
    environment = os.environ | {"NODE_PATH": str(node_modules), "TZ": "UTC"}
    subprocess.run(
        ["node", NODE / "drive.js", *(member.url for member in members)],
        env=environment,
        check=True,
        timeout=300,
    )
