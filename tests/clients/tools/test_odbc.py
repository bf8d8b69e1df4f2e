import datetime
from contextlib import closing
from decimal import Decimal

import pyodbc
import pytest


def connect(database, options=""):
    place = f"Server={database.host};Port={database.port};Database={database.name}"
    login = f"Uid={database.user};Pwd={database.password}"
    return closing(pyodbc.connect(f"Driver={{PostgreSQL Unicode}};{place};{login};{options}"))


def metadata(database):
    with connect(database) as connection:
        cursor = connection.cursor()
        # The last columns of `columns` hold OIDs.
        return {
            "tables": sorted(map(tuple, cursor.tables(schema="sales"))),
            "columns": [tuple(row)[:18] for row in cursor.columns(schema="public", table="customer")],
            "primary key": list(map(tuple, cursor.primaryKeys("line", schema="sales"))),
            "to parents": list(map(tuple, cursor.foreignKeys(foreignTable="line", foreignSchema="sales"))),
            "from children": list(map(tuple, cursor.foreignKeys(table="customer", schema="public"))),
            "indexes": list(map(tuple, cursor.statistics("order", schema="sales"))),
            "types": list(map(tuple, cursor.getTypeInfo())),
        }


def test_metadata_is_that_of_postgres(shop):
    ours = metadata(shop.kindred)
    assert ours == metadata(shop.postgres)
    assert all(ours.values())


@pytest.mark.parametrize("options", ["", "UseDeclareFetch=1;Fetch=7"])
def test_batches_keys_and_temporary_tables(empty, options):
    at = datetime.datetime(2026, 1, 2, 3, 4, 5)
    rows = [(f"né {n}", Decimal(n) / 4, at) for n in range(50)]
    with connect(empty.kindred, options) as connection:
        cursor = connection.cursor()
        cursor.execute(
            "CREATE TABLE item (id SERIAL PRIMARY KEY, name TEXT, price NUMERIC(6, 2), at TIMESTAMP)"
        )
        cursor.fast_executemany = True
        cursor.executemany("INSERT INTO item (name, price, at) VALUES (?, ?, ?)", rows)
        connection.commit()
        assert list(map(tuple, cursor.execute("SELECT name, price, at FROM item ORDER BY id"))) == rows
        assert cursor.execute("INSERT INTO item (name) VALUES (?) RETURNING id", "last").fetchval() == 51
        with pytest.raises(pyodbc.IntegrityError):
            cursor.execute("INSERT INTO item (id) VALUES (1)")
        cursor.execute("CREATE TEMPORARY TABLE cheap AS SELECT id FROM item WHERE price < 2")
        assert cursor.execute("SELECT count(*) FROM cheap").fetchval() == 8
        connection.rollback()
        assert cursor.execute("SELECT count(*) FROM item").fetchval() == 50
