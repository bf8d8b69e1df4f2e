"""`kindred import` and the `read_` functions, on files as people save them."""

import gzip
import os
import random
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal

import psycopg
import pyarrow as pa
import pyarrow.parquet
import pytest

CLEAN = 'id,name,price,day\n1,Ann,1234.50,2024-03-04\n2,"Bob, ""Jr""",-2.25,2024-12-25\n3,Zoë,,2023-01-15\n'
ROWS = [
    (1, "Ann", Decimal("1234.50"), date(2024, 3, 4)),
    (2, 'Bob, "Jr"', Decimal("-2.25"), date(2024, 12, 25)),
    (3, "Zoë", None, date(2023, 1, 15)),
]
GERMAN = 'ID;Name;Price;Day\n1;Ann;1.234,50;04.03.2024\n2;"Bob, ""Jr""";-2,25;25.12.2024\n3;Zoë;;15.01.2023\n'


def with_dates(first, second, third):
    return CLEAN.replace("2024-03-04", first).replace("2024-12-25", second).replace("2023-01-15", third)


SAVED = {
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "unicode text": CLEAN.replace(",", "\t").replace("Bob\t", "Bob,").encode("utf-16"),
    "gzip": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "german": GERMAN.encode(),
    "declared separator": f"sep=;\n{GERMAN}".encode(),
    "title": f"Sales report,,,\n,,,\n{CLEAN},,,\n\n".encode(),
    "details": f"Exported,2024-05-01\nBy,Ann,in Oslo\n\n{CLEAN}".encode(),
    "spaces": CLEAN.replace(",", " , ").replace("Bob , ", "Bob,").encode(),
    "empty column": CLEAN.replace("\n", ",\n").encode(),
    "joined": CLEAN.replace("\n3,", "\nid,name,price,day\n3,").encode(),
    "missing word": CLEAN.replace(",,", ",N/A,").encode(),
    "accountant": CLEAN.replace("-2.25", "(2.25)").replace("1234.50", '"1,234.50"').encode(),
    "day first": with_dates("04/03/2024", "25/12/2024", "15/01/2023").encode(),
    "month first": with_dates("3/4/2024", "12/25/2024", "1/15/2023").encode(),
    "month names": with_dates("4 Mar 2024", '"December 25, 2024"', "15-JAN-2023").encode(),
}


@pytest.fixture(scope="module")
def connection(members):
    with members[1].connect() as opened:
        yield opened


@pytest.fixture
def read(connection, tmp_path):
    def run(data, options="", kind="csv"):
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        return connection.execute(f"SELECT * FROM read_{kind}('{tmp_path}/file' {options})", prepare=False)

    return run


@pytest.fixture
def load(binary, members, tmp_path):
    def run(table, *arguments, succeeds=True, **more):
        command = [binary, "import", table, *arguments, "--url", members[0].url]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, **more)
        assert done.returncode == (0 if succeeds else 1), done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_like_a_clean_one(read, name):
    cursor = read(SAVED[name])
    assert [column.name for column in cursor.description] == ["id", "name", "price", "day"]
    assert cursor.fetchall() == ROWS


@pytest.mark.parametrize(
    ("data", "option", "first"),
    [
        ("day\n03/04/2024\n", "dates => 'dmy'", (date(2024, 4, 3),)),
        ("day\n13/04/24\n", "dates => 'dmy'", (date(2024, 4, 13),)),
        ("a;b\n1,234;x\n", "decimal => 'comma'", (Decimal("1.234"), "x")),
        ("a;b\n1.234;x\n", "decimal => 'comma'", (1234, "x")),
        ("1,2\n3,4\n", "header => 'false'", (1, 2)),
        ("a,b\nkg,m\n1,2\n3,4\n", "omit => '2'", (1, 2)),
        ("a,b\n1,2\n3,4\nTotal,6\n", "omit => '4'", (1, 2)),
        ("a,b\n1,2\n3,4\n5\n", "omit => '4'", (1, 2)),
        ("name\nAnn\nSmith, John\n", "omit => '3'", ("Ann",)),
        (b"a\nZo\xeb\n", "encoding => 'windows-1252'", ("Zoë",)),
    ],
)
def test_a_refusal_names_the_option_that_settles_it(read, data, option, first):
    with pytest.raises(psycopg.DataError) as refusal:
        read(data)
    assert option in refusal.value.diag.message_hint and "line" in refusal.value.diag.context
    assert read(data, f", {option}").fetchone() == first


@pytest.mark.parametrize(
    ("values", "sql_type"),
    [
        (["007", "12"], "text"),
        (["+4930123456"], "text"),
        (["-9223372036854775808", "0"], "int8"),
        (["12345678901234567890123"], "numeric"),
        (["0.1", "0.30000000000000004", "NaN"], "float8"),
        (["0.1", "0.12345678901234567890"], "numeric"),
        (["19.90", "0.05"], "numeric"),
        (["192.168.100.200"], "text"),
        (["1.2.10"], "text"),
        (["NA", "NO"], "text"),
        (["2024-01-31 10:00:00.5"], "timestamp"),
        (["2024-01-31 10:00:00+00"], "timestamptz"),
        (["2024-01-31 10:00:00+00", "2024-01-31 10:00:00"], "text"),
        (["2024-01-31 10:00:00.123456789"], "text"),
        (["2024-02-30"], "text"),
        (["10:00:00"], "time"),
        (["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"], "uuid"),
        (["1"] * 10_000 + ["x"], "text"),
    ],
)
def test_the_chosen_type_prints_every_value_again(read, values, sql_type):
    cursor = read("\n".join(["a", *values]))
    assert cursor.description[0].type_display.startswith(sql_type)
    assert [cursor.pgresult.get_value(row, 0).decode() for row in range(cursor.rowcount)] == values


def test_json_keeps_its_numbers_and_its_nesting(read):
    lines = [
        '{"Id": 12345678901234567890, "zip": "007", "tags": ["a", {"b": 1}]}',
        '{"tags": "c", "on": true}',
    ]
    expected = [(12345678901234567890, "007", ["a", {"b": 1}], None), (None, None, "c", True)]
    assert read("\ufeff" + "\r\n\r\n".join(lines), kind="json").fetchall() == expected
    assert read(f" [{', '.join(lines)}]", kind="json").fetchall() == expected


def test_parquet_from_elsewhere(read):
    columns = {
        "Big": (2**64 - 1, pa.uint64()),
        "at": (datetime(2024, 1, 2, 3, tzinfo=UTC), pa.timestamp("ns", "Europe/Oslo")),
        "kind": ("a", pa.dictionary(pa.int8(), pa.string())),
        "wide": (Decimal("1" * 50 + ".25"), pa.decimal256(60, 2)),
        "list": ([1, None], pa.list_(pa.int8())),
        "point": ({"x": 1, "y": ["z"]}, None),
        "raw": (b"\0\xff", pa.binary()),
    }
    table = pa.table({name: pa.array([value, None], kind) for name, (value, kind) in columns.items()})
    pyarrow.parquet.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
    rows = read(sink.getvalue().to_pybytes(), kind="parquet").fetchall()
    assert rows == [tuple(value for value, _ in columns.values()), (None,) * len(columns)]


def test_damaged_files_get_errors_of_their_own(read):
    pyarrow.parquet.write_table(pa.table({"a": [1, 2], "b": ["x", None]}), sink := pa.BufferOutputStream())
    samples = {
        "csv": GERMAN.encode(),
        "json": b'{"a": [1], "b": "1 Jan 2024"}',
        "parquet": sink.getvalue().to_pybytes(),
    }
    choose, refused = random.Random(4), 0
    for kind, sample in list(samples.items()) * 60:
        data = bytearray(sample)
        for _ in range(3):
            data[choose.randrange(len(data))] = choose.choice(b'\0\xff",;\n.-:[{e09 ')
        try:
            read(bytes(data), kind=kind)
        except psycopg.DataError:
            refused += 1
    assert 30 < refused < 180


def test_import_creates_a_table_and_adds_to_it(load, connection, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "b.JSONL.gz").write_bytes(gzip.compress(b'{"DAY": "2020-01-02", "Id": 4.0, "price": "3"}\n'))
    load('"Sales; --"', "a.csv", "--affinity", "Name")
    load('"Sales; --"', "b.JSONL.gz")
    load('"Sales; --"', "-", "--header", "false", input="5\tEve\n")
    rows = connection.execute('SELECT * FROM "Sales; --" ORDER BY id').fetchall()
    assert rows == [*ROWS, (4, None, 3, date(2020, 1, 2)), (5, "Eve", None, None)]
    plan = connection.execute("""EXPLAIN SELECT * FROM "Sales; --" WHERE name = 'Ann'""").fetchall()
    assert "1 partition, placed by name" in str(plan)


def test_import_loads_all_or_nothing(load, connection, tmp_path):
    connection.execute(
        "CREATE TABLE stock (id SERIAL PRIMARY KEY, unit_price NUMERIC(9, 2) CHECK (unit_price > 0))"
    )
    (tmp_path / "good.csv").write_text("Unit Price\n" + "1.50\n" * 20_000)
    for text, cause in [
        ("UnitPrice\n2\n", "no column for unitprice"),
        ("unit_price\n1.50\n1.2345\n", "bad.csv, line 3"),
        ("unit_price\n-1\n", "violates check constraint"),
        ("unit_price,colour\n1,red\n", "--ignore-extra"),
    ]:
        (tmp_path / "bad.csv").write_text(text)
        assert cause in load("stock", "good.csv", "bad.csv", succeeds=False)
    load("stock", "bad.csv", "--ignore-extra")
    assert connection.execute("SELECT unit_price FROM stock").fetchall() == [(1,)]
    assert "does not exist" in load("unmade", "good.csv", "--affinity", "nope", succeeds=False)


def test_import_connects_by_the_usual_variables_over_tls(binary, members, connection):
    host, port = members[2].addresses["sql"].rsplit(":", 1)
    variables = {"PGHOST": host, "PGPORT": port, "PGPASSWORD": members[2].password, "PGSSLMODE": "require"}
    subprocess.run(
        [binary, "import", "piped", "-"], input=CLEAN.encode(), env=os.environ | variables, check=True
    )
    assert connection.execute("SELECT * FROM piped ORDER BY id").fetchall() == ROWS
