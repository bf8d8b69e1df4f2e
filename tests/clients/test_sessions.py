"""What sessions tell each other across members, and the parts of the protocol that SQL files cannot reach."""

import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg import errors

from bench.members import cluster

PATIENCE = 60
CANCEL_REQUEST = 80877102


def value(connection, query, *parameters):
    return connection.execute(query, parameters or None).fetchone()[0]


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def state_of(watcher, pid):
    row = watcher.execute("SELECT state FROM pg_stat_activity WHERE pid = %s", [pid]).fetchone()
    return row and row[0]


def heard(listener, count):
    return [note.payload for note in listener.notifies(timeout=PATIENCE, stop_after=count)]


def test_notifications_follow_their_transactions(members):
    with members[0].connect() as listener, members[1].connect() as sender:
        listener.execute('LISTEN news; LISTEN "Other"')
        listener.execute("BEGIN; LISTEN never; UNLISTEN news; ROLLBACK")
        sender.execute("BEGIN; NOTIFY news, 'lost'; ROLLBACK")
        sender.execute("NOTIFY never, 'unheard'; NOTIFY other, 'unheard'")
        sender.execute(
            "BEGIN; NOTIFY news, 'a'; SAVEPOINT s; NOTIFY news, 'c'; ROLLBACK TO s;"
            "SELECT pg_notify('Other', 'b'); NOTIFY news, 'a'; NOTIFY news, 'c'; COMMIT"
        )
        notes = list(listener.notifies(timeout=PATIENCE, stop_after=3))
        assert [note[:2] for note in notes] == [("news", "a"), ("Other", "b"), ("news", "c")]
        assert {note.pid for note in notes} == {sender.info.backend_pid}
        listener.execute("UNLISTEN *; LISTEN own; NOTIFY own, 'mine'; NOTIFY news, 'left'")
        sender.execute("NOTIFY news, 'left'; NOTIFY own, 'last'")
        assert heard(listener, 2) == ["mine", "last"]


def test_a_listener_finds_the_rows_that_it_is_told_of(binary):
    with (
        cluster(binary, size=1, threads=1) as [member],
        member.connect() as sender,
        member.connect() as listener,
    ):
        sender.execute("CREATE TABLE told (id INTEGER)")
        listener.execute("LISTEN rows")
        with ThreadPoolExecutor() as pool:
            sending = pool.submit(
                sender.execute, "INSERT INTO told SELECT generate_series(1, 50000); NOTIFY rows"
            )
            assert heard(listener, 1) == [""]
            assert value(listener, "SELECT count(*) FROM told") == 50000
            sending.result()


def test_every_member_hears_one_order(members):
    def send(member):
        with member.connect() as sender:
            for number in range(20):
                sender.execute("SELECT pg_notify('race', %s)", [f"{member.folder.name} {number:02}"])

    with members[0].connect() as first, members[2].connect() as second, ThreadPoolExecutor() as pool:
        first.execute("LISTEN race")
        second.execute("LISTEN race")
        list(pool.map(send, members))
        order = heard(first, 60)
        assert len(set(order)) == 60 and heard(second, 60) == order
        assert sorted(order, key=lambda payload: payload.split()[0]) == sorted(order)


def test_a_listener_that_does_not_read_loses_only_its_own_connection(members):
    with members[1].connect() as deaf, members[0].connect() as sender:
        deaf.execute("LISTEN flood")
        for _ in range(76):
            sender.execute("SELECT pg_notify('flood', n || repeat('x', 7900)) FROM generate_series(1, 120) n")
        eventually(lambda: state_of(sender, deaf.info.backend_pid) is None)


def test_sessions_are_seen_and_stopped_from_any_member(members):
    with members[0].connect() as watcher, members[1].connect() as busy, ThreadPoolExecutor() as pool:
        pid = value(busy, "SELECT pg_backend_pid()")
        assert pid == busy.info.backend_pid
        busy.execute("SET application_name = 'sleeper'; BEGIN")
        assert state_of(watcher, pid) == "idle in transaction"
        sleep = pool.submit(busy.execute, "SELECT pg_sleep(600)")
        eventually(lambda: state_of(watcher, pid) == "active")
        shown = "SELECT datname, usename, application_name, query FROM pg_stat_activity WHERE pid = %s"
        assert watcher.execute(shown, [pid]).fetchall() == [
            ("kindred", "kindred", "sleeper", "SELECT pg_sleep(600)")
        ]
        assert value(watcher, "SELECT pg_cancel_backend(%s)", pid)
        assert isinstance(sleep.exception(PATIENCE), errors.QueryCanceled)
        assert state_of(watcher, pid) == "idle in transaction (aborted)"
        assert value(watcher, "SELECT pg_terminate_backend(%s, 30000)", pid)
        assert not value(watcher, "SELECT pg_terminate_backend(%s)", pid)
        with pytest.raises(errors.AdminShutdown):
            busy.execute("ROLLBACK")


def test_a_role_sees_and_stops_only_its_own_sessions(members):
    with members[0].connect() as owner:
        owner.execute("CREATE ROLE clerk LOGIN PASSWORD 'clerk'")
        urls = [member.url for member in members]
        clerk, twin = (
            psycopg.connect(url, user="clerk", password="clerk", autocommit=True) for url in urls[1:]
        )
        with clerk, twin:
            query_of = "SELECT query FROM pg_stat_activity WHERE pid = %s"
            assert value(clerk, query_of, owner.info.backend_pid) == "<insufficient privilege>"
            for function in ("pg_cancel_backend", "pg_terminate_backend"):
                with pytest.raises(errors.InsufficientPrivilege):
                    clerk.execute(f"SELECT {function}(%s)", [owner.info.backend_pid])
            assert value(clerk, "SELECT pg_terminate_backend(%s, 30000)", twin.info.backend_pid)


def test_a_cancel_request_may_arrive_at_another_member(members):
    def relay(listener, member):
        """Stands in for a load balancer that sends the next connection to `member`."""
        with listener.accept()[0] as client:
            request = client.recv(16, socket.MSG_WAITALL)
        assert struct.unpack("!ii", request[:8]) == (16, CANCEL_REQUEST)
        host, port = member.addresses["sql"].rsplit(":", 1)
        with socket.create_connection((host, int(port))) as upstream:
            upstream.sendall(request[:-1] + bytes([request[-1] ^ 1]))
            upstream.recv(1)
        assert state_of(watcher, busy.info.backend_pid) == "active"
        with socket.create_connection((host, int(port))) as upstream:
            upstream.sendall(request)

    def pipe(source, sink):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)

    host, port = members[0].addresses["sql"].rsplit(":", 1)
    with (
        socket.create_server(("127.0.0.1", 0)) as balancer,
        socket.create_connection((host, int(port))) as upstream,
        members[1].connect() as watcher,
        ThreadPoolExecutor(6) as pool,
    ):
        opening = pool.submit(
            psycopg.connect, members[0].url, port=balancer.getsockname()[1], autocommit=True
        )
        client = balancer.accept()[0]
        pipes = [pool.submit(pipe, client, upstream), pool.submit(pipe, upstream, client)]
        with opening.result(PATIENCE) as busy:
            sleep = pool.submit(busy.execute, "SELECT pg_sleep(100)")
            eventually(lambda: state_of(watcher, busy.info.backend_pid) == "active")
            canceling = pool.submit(busy.cancel_safe)
            relay(balancer, members[2])
            canceling.result(PATIENCE)
            assert isinstance(sleep.exception(PATIENCE), errors.QueryCanceled)
        for each in pipes:
            each.exception(PATIENCE)
        client.close()


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("SET idle_session_timeout = 50", errors.IdleSessionTimeout),
        ("BEGIN; SET idle_in_transaction_session_timeout = 50", errors.IdleInTransactionSessionTimeout),
        ("BEGIN; SET transaction_timeout = 50", errors.TransactionTimeout),
    ],
)
def test_time_outs_end_the_session(members, statement, error):
    with members[0].connect() as watcher, members[2].connect() as idler:
        idler.execute(statement)
        eventually(lambda: state_of(watcher, idler.info.backend_pid) is None)
        with pytest.raises(error):
            idler.execute("SELECT 1")


def test_a_database_in_use_is_dropped_only_by_force(members):
    with members[0].connect() as owner:
        owner.execute("CREATE DATABASE used")
        with psycopg.connect(members[2].url, dbname="used", options="-c app.tenant=7") as user:
            assert value(user, "SHOW app.tenant") == "7"
            with pytest.raises(errors.ObjectInUse):
                owner.execute("DROP DATABASE used")
            owner.execute("DROP DATABASE used WITH (FORCE)")
            with pytest.raises(errors.AdminShutdown):
                user.execute("SELECT 1")


def outcome(connection, statement):
    result = connection.pgconn.exec_(statement.encode())
    rows = [result.get_value(row, 0) for row in range(result.ntuples)]
    return result.command_status, rows, {field: result.error_field(ord(field)) for field in "CPstcn"}


def test_errors_name_what_postgresql_names(members, postgres):
    statements = [
        "CREATE SCHEMA named",
        "CREATE TABLE named.a (id INTEGER PRIMARY KEY, code TEXT NOT NULL UNIQUE CHECK (code <> ''))",
        "CREATE TABLE named.b (id INTEGER REFERENCES named.a)",
        "INSERT INTO named.a VALUES (1, 'x'); INSERT INTO named.b VALUES (1)",
        "INSERT INTO named.a VALUES (1, 'y')",
        "INSERT INTO named.a VALUES (2, 'x')",
        "INSERT INTO named.a VALUES (2, NULL)",
        "INSERT INTO named.a VALUES (2, '')",
        "INSERT INTO named.b VALUES (2)",
        "DELETE FROM named.a",
        "SELECT 'é';\r\n  SELECT id, nope FROM named.a",
        "SELECT 1 FROM named.a JOIN named.nope ON true",
        "SELECT 1 + nope(2)",
        "SELECT 1 +",
        "SELECT 1 2",
        "SELECT 1 + )",
        "DECLARE c CURSED FOR SELECT 1",
    ]
    with members[1].connect() as ours, psycopg.connect(postgres, autocommit=True) as theirs:
        assert {text: outcome(ours, text) for text in statements} == {
            text: outcome(theirs, text) for text in statements
        }


@pytest.mark.parametrize("kind", ["SCROLL", "NO SCROLL"])
def test_cursors_move_as_in_postgresql(members, postgres, kind):
    choose = random.Random(kind)
    ways = ["NEXT", "FORWARD {0}", "{0}", "RELATIVE {0}"]
    if kind == "SCROLL":
        ways += ["PRIOR", "FIRST", "LAST", "BACKWARD {0}", "-{0}", "ABSOLUTE {0}", "ABSOLUTE -{0}"]
        ways += ["RELATIVE -{0}", "0", "ALL", "BACKWARD ALL", "ABSOLUTE 0"]
    with members[0].connect() as ours, psycopg.connect(postgres, autocommit=True) as theirs:
        for rows in (0, 1, 7, 20_000):
            script = [f"BEGIN; DECLARE c {kind} CURSOR FOR SELECT generate_series(1, {rows})"]
            for _ in range(40):
                way = choose.choice(ways).format(choose.randint(1, rows // 2 + 2))
                script.append(f"{choose.choice(['FETCH', 'MOVE'])} {way} FROM c")
            for statement in [*script, "COMMIT"]:
                assert outcome(ours, statement) == outcome(theirs, statement), (rows, statement)


def test_each_fetch_has_its_own_time_limit_and_named_things_are_listed(members):
    with members[0].connect() as connection:
        connection.execute("PREPARE double (BIGINT) AS SELECT $1 * 2")
        connection.execute("BEGIN; SET statement_timeout = '2s'; DECLARE c CURSOR FOR SELECT 1")
        time.sleep(2.1)
        assert value(connection, "FETCH c") == 1
        connection.execute("RESET statement_timeout")
        assert connection.execute("SELECT name, is_holdable FROM pg_cursors").fetchall() == [("c", False)]
        assert value(connection, "SELECT parameter_types::text FROM pg_prepared_statements") == "{bigint}"
        assert connection.pgconn.exec_prepared(b"double", [b"21"]).get_value(0, 0) == b"42"
