"""COPY, beside PostgreSQL: the same bytes out, the same rows in, and the same refusals."""

import io
import random

import psycopg
import pyarrow.parquet
import pytest
from psycopg.types.json import Json, Jsonb
from values import COLUMNS, NULLS, ROW, adapted

PIECES = ["a", "é", ",", ";", "|", "\t", "\n", "\r", '"', "'", "\\", ".", "N", " ", "\b", "\x01", "NULL"]
FORMATS = [
    "",
    "(HEADER, DELIMITER '|', NULL 'NULL')",
    "(FORMAT csv)",
    "WITH CSV HEADER DELIMITER AS ';' QUOTE '''' ESCAPE '\\' NULL AS 'NULL'",
    "(FORMAT csv, ENCODING 'latin1', DELIMITER '.')",
    "(ENCODING 'WIN1252')",
    "(FORMAT binary)",
]


@pytest.fixture(scope="module")
def both(members, postgres):
    choose = random.Random(6)
    texts = [
        None,
        "",
        "\\.",
        "\\N",
        *("".join(choose.choices(PIECES, k=choose.randint(1, 4))) for _ in range(200)),
    ]
    with members[0].connect() as ours, psycopg.connect(postgres, autocommit=True) as theirs:
        for connection in (ours, theirs):
            connection.execute('CREATE TABLE odd (id INTEGER PRIMARY KEY, "a,b" TEXT, c FLOAT8 DEFAULT 7)')
            with connection.cursor().copy("COPY odd FROM STDIN") as copy:
                for index, text in enumerate(texts):
                    copy.write_row((index, text, index / 8))
        yield ours, theirs


def copied_out(connection, statement):
    """Each message by itself."""
    with connection.cursor().copy(statement) as copy:
        return [bytes(row) for row in copy]


def copied_in(connection, statement, data):
    """The rows that a COPY into `fresh` leaves, and its notices; or its SQLSTATE."""
    notices = []
    connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    try:
        with connection.transaction(force_rollback=True), connection.cursor() as cursor:
            cursor.execute('CREATE TABLE fresh (id INTEGER, "a,b" TEXT, c FLOAT8 DEFAULT 7)')
            with cursor.copy(statement) as copy:
                copy.write(data)
            return cursor.rowcount, cursor.execute("SELECT * FROM fresh ORDER BY id").fetchall(), notices[:]
    except psycopg.Error as error:
        return error.sqlstate


@pytest.mark.parametrize("options", FORMATS)
def test_the_same_bytes_go_out_and_come_back(both, options):
    ours, theirs = both
    for source in [
        '(SELECT "a,b" FROM odd ORDER BY id)',
        "(SELECT 1 LIMIT 0)",
        "(SELECT * FROM odd ORDER BY id)",
    ]:
        rows = copied_out(ours, f"COPY {source} TO STDOUT {options}")
        assert rows == copied_out(theirs, f"COPY {source} TO STDOUT {options}")
    back = [copied_in(connection, f"COPY fresh FROM STDIN {options}", b"".join(rows)) for connection in both]
    assert back[0] == back[1] and back[0][0] == 204


def test_tables_and_options_going_out(both):
    def outcome(connection, rest):
        try:
            return sorted(copied_out(connection, f"COPY {rest}"))
        except psycopg.Error as error:
            return error.sqlstate

    options = [
        "FORMAT csv, FORCE_QUOTE *",
        "FORMAT csv, FORCE_QUOTE (id), HEADER",
        "FORCE_QUOTE *",
        "HEADER match",
    ]
    options += ["FORMAT binary, HEADER", "FORMAT binary, NULL ''", "FORMAT csv, FORCE_NULL (id)", "FREEZE"]
    options += ["DEFAULT 'd'", "ON_ERROR ignore", "FORMAT csv, FORCE_NOT_NULL *", "ENCODING 'koi8r'"]
    cases = [f"odd TO STDOUT ({each})" for each in options] + [
        "public.odd (c, id) TO STDOUT",
        "odd (id, id) TO STDOUT",
        "odd (nope) TO STDOUT",
        "odd (id) TO STDOUT CSV FORCE QUOTE c",
        "nope TO STDOUT",
        "odd TO 'relative.csv'",
        "(VALUES (1, NULL)) TO STDOUT",
        "(UPDATE odd SET c = c WHERE id < 3 RETURNING id) TO STDOUT",
        "(DELETE FROM odd WHERE false) TO STDOUT",
        "(SELECT 1 / (id - 100) FROM odd) TO STDOUT",
    ]
    ours, theirs = ({rest: outcome(connection, rest) for rest in cases} for connection in both)
    assert ours == theirs


def test_options_and_bad_data_coming_in(both):
    header, row = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\0\3\0\0\0\4\0\0\0\1" + b"\xff" * 8
    mixed = b'1,a,1\nx,b,2\n3,d,D\n4,"D",y\n5,,\n'
    cases = [
        ("(FORMAT csv, ON_ERROR ignore)", mixed),
        ("(FORMAT csv, ON_ERROR ignore, DEFAULT 'D', LOG_VERBOSITY silent) WHERE id <> 1", mixed),
        ("(FORMAT csv, ON_ERROR ignore, REJECT_LIMIT 2)", mixed),
        ('(FORMAT csv, ON_ERROR ignore, REJECT_LIMIT 3, FORCE_NOT_NULL ("a,b"))', mixed),
        ("(FORMAT csv, ON_ERROR ignore)", b"1,a\n"),
        ("(DEFAULT '\\D') WHERE c > 2", b"1\ta\t\\D\n2\tb\t1\n3\tc\t\\N\n"),
        ("(DEFAULT 'D')", b"1\tD\t1\n"),
        ("(REJECT_LIMIT 1)", b""),
        ("(ON_ERROR ignore, REJECT_LIMIT 0)", b""),
        ("(DEFAULT '\\N')", b""),
        ("(FORMAT binary, ON_ERROR ignore)", b""),
        ("(FORMAT binary, DELIMITER ',')", b""),
        ("WHERE id", b""),
        *(("BINARY", data) for data in [b"", b"1,a,2\n" * 9, header[:13], header, header + row]),
        *(("BINARY", header + data) for data in [row + b"\xff\xff", row[:-1], row + b"\xff\xffx", b"\0\2"]),
        ("BINARY", header + b"\0\3\0\0\0\5\0\0\0\0\1" + b"\xff" * 10),
        ("BINARY", header + b"\0\3\xff\xff\xff\xfe"),
        ("BINARY", header[:-1] + b"\2ab" + row * 200_000),
    ]
    for options, data in cases:
        ours, theirs = (
            copied_in(connection, f"COPY fresh FROM STDIN {options}", data) for connection in both
        )
        assert ours == theirs, (options, data[:60])


@pytest.mark.parametrize("kind", ["text", "csv", "binary", "parquet"])
def test_every_type_survives_a_member_file(members, tmp_path, kind):
    path = tmp_path / f"every.{kind}"
    with members[1].connect() as connection, connection.transaction(force_rollback=True):
        connection.execute(f"CREATE TABLE every ({COLUMNS})")
        for row in (adapted(Json, Jsonb), NULLS):
            connection.execute(f"INSERT INTO every VALUES ({', '.join(['%s'] * len(row))})", row)
        assert connection.execute(f"COPY every TO '{path}' (FORMAT {kind})").rowcount == 2
        connection.execute("DELETE FROM every")
        loading = f"INSERT INTO every SELECT * FROM read_parquet('{path}')"
        connection.execute(loading if kind == "parquet" else f"COPY every FROM '{path}' (FORMAT {kind})")
        assert connection.execute("SELECT * FROM every ORDER BY c0").fetchall() == [ROW, NULLS]


def test_other_programs_read_its_parquet(both):
    query = (
        "SELECT id, \"a,b\", c, (c / 2)::numeric(9, 4) AS d, DATE '2024-01-01' + id AS e FROM odd ORDER BY id"
    )
    data = b"".join(copied_out(both[0], f"COPY ({query}) TO STDOUT (FORMAT parquet)"))
    rows = pyarrow.parquet.read_table(io.BytesIO(data)).to_pylist()
    assert [tuple(row.values()) for row in rows] == both[1].execute(query).fetchall()


def test_member_files_are_for_superusers(members, tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n")
    with members[2].connect() as connection:
        connection.execute("CREATE ROLE porter; CREATE TABLE cart (id INTEGER); GRANT ALL ON cart TO porter")
        connection.execute("CREATE TABLE vault (id INTEGER)")
        assert connection.execute(f"SELECT * FROM read_csv('{tmp_path}/*.csv')").fetchall() == [(1,)]
        connection.execute("SET ROLE porter")
        for statement in [
            f"COPY cart FROM '{tmp_path}/a.csv' CSV HEADER",
            f"COPY cart TO '{tmp_path}/b.csv'",
            f"SELECT * FROM read_csv('{tmp_path}/*.csv')",
            f"INSERT INTO cart SELECT * FROM read_json('{tmp_path}/missing')",
            "COPY vault TO STDOUT",
        ]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]
