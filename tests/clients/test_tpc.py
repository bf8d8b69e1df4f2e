"""The 22 TPC-H and 99 TPC-DS queries give DuckDB's answers on three members.

KINDRED_TPC_SCALE=1 runs them on all the rows of that scale, which wants a release build.
"""

import os

import duckdb
import pytest

from bench import tpc
from bench.data import mapped
from bench.measure import difference
from bench.members import cluster

SCALE = os.environ.get("KINDRED_TPC_SCALE")
# Even the smallest TPC-DS is too large for a debug build, so only these rows are loaded.
THINNED = {
    "store_sales": "ss_item_sk % 8 = 1",
    "store_returns": "sr_item_sk % 8 = 1",
    "catalog_sales": "cs_item_sk % 8 = 1",
    "catalog_returns": "cr_item_sk % 8 = 1",
    # Query 12 would divide by zero in a class that has only these.
    "web_sales": "ws_ext_sales_price <> 0",
    "inventory": "inv_item_sk % 32 = 1",
    "date_dim": "d_year BETWEEN 1998 AND 2003",
    "time_dim": """t_time_sk IN (
        SELECT ss_sold_time_sk FROM store_sales UNION SELECT ws_sold_time_sk FROM web_sales)""",
    "customer_demographics": """cd_demo_sk IN (
        SELECT ss_cdemo_sk FROM store_sales WHERE ss_ticket_number % 2 = 0
        UNION SELECT c_current_cdemo_sk FROM customer
        UNION SELECT wr_refunded_cdemo_sk FROM web_returns
        UNION SELECT wr_returning_cdemo_sk FROM web_returns
        UNION SELECT cs_bill_cdemo_sk FROM catalog_sales WHERE cs_order_number % 2 = 0)""",
}


def loaded_reference(suite, folder):
    reference = duckdb.connect(config={"threads": 1})
    reference.execute("SET integer_division = true")
    reference.execute("SET default_null_order = 'nulls_last_on_asc_first_on_desc'")
    files = tpc.generate(suite, float(SCALE or 0.01), folder)
    for table, path in files.items():
        reference.from_arrow(mapped(path)).create(table)
    for table, condition in THINNED.items():
        if table in files and not SCALE:
            reference.execute(f"DELETE FROM {table} WHERE ({condition}) IS NOT TRUE")
    return reference, list(files)


def run(connection, script):
    for statement in script.before:
        connection.execute(statement)
    rows = connection.execute(script.sql).fetchall()
    for statement in script.after:
        connection.execute(statement)
    return tpc.answer(rows)


@pytest.mark.parametrize(("suite", "count", "answered_min"), [("tpch", 22, 22), ("tpcds", 99, 70)])
def test_answers_are_duckdbs(binary, tmp_path, suite, count, answered_min):
    reference, tables = loaded_reference(suite, tmp_path)
    scripts = tpc.scripts(suite)
    assert len(scripts) == count
    with cluster(binary, size=3, threads=2) as members:
        connections = [member.connect() for member in members]
        for table in tables:
            tpc.load(connections[0], table, reference.table(table).to_arrow_table())
        problems, answered = {}, 0
        for number, script in scripts.items():
            expected = run(reference, script)
            answered += bool(expected)
            problems[number] = difference(run(connections[number % 3], script), expected)
    assert {number: problem for number, problem in problems.items() if problem} == {}
    assert answered >= answered_min
