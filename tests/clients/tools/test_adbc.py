import datetime
from decimal import Decimal

import pyarrow as pa
from adbc_driver_postgresql import dbapi


def test_arrow_goes_in_and_comes_out(empty):
    moment = datetime.datetime(2026, 1, 2, 3, 4, 5, 6)
    table = pa.table(
        {
            "id": pa.array([1, 2], pa.int64()),
            "small": pa.array([None, -2], pa.int16()),
            "ratio": [0.5, None],
            "name": ["é", ""],
            "flag": [True, None],
            "day": [moment.date(), None],
            "at": pa.array([moment, None], pa.timestamp("us", "UTC")),
            "raw": [b"\0\xff", None],
            "counts": pa.array([[1, None], None], pa.list_(pa.int32())),
        }
    )
    with dbapi.connect(empty.kindred.url()) as connection, connection.cursor() as cursor:
        assert cursor.adbc_ingest("reading", table[:1]) == 1
        assert cursor.adbc_ingest("reading", table[1:], mode="append") == 1
        cursor.adbc_ingest("price", pa.table({"amount": [Decimal("12.50")]}), temporary=True)
        connection.commit()
        assert cursor.execute("SELECT * FROM reading ORDER BY id").fetch_arrow_table() == table
        assert cursor.execute("SELECT name FROM reading WHERE id = $1", [1]).fetchall() == [("é",)]
        assert cursor.execute("SELECT amount::float8 FROM price").fetchall() == [(12.5,)]
        assert connection.adbc_get_table_schema("reading") == table.schema


def test_the_objects_are_those_of_postgres(shop):
    def objects(database):
        with dbapi.connect(database.url()) as connection:
            found = connection.adbc_get_objects(catalog_filter=database.name, db_schema_filter="sales")
            [catalog] = found.read_all().to_pylist()
        tables = catalog["catalog_db_schemas"][0]["db_schema_tables"]
        for table in tables:
            # The driver asks for these in no order.
            table["table_columns"].sort(key=repr)
            table["table_constraints"].sort(key=repr)
        return sorted(tables, key=repr)

    assert objects(shop.kindred) == objects(shop.postgres) != []
