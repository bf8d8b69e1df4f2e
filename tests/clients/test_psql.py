from pathlib import Path

from psql import psql

EXAMPLE = Path(__file__).parents[2] / "sql" / "examples" / "trading.sql"


def test_the_trading_example_runs(members):
    assert "Rows sent between members: " in psql(members[0], "-f", str(EXAMPLE)).stdout
    agree = """
        SELECT count(*) > 0, count(*) = (SELECT count(DISTINCT buyer_id) FROM trade),
               abs(sum(total_spend) / (SELECT sum(bid_price * order_quantity) FROM trade) - 1) < 1e-9
        FROM buyer_total_spend"""
    assert psql(members[2], "-c", agree).stdout == "t|t|t\n"


def test_a_bad_row_is_pointed_out_and_nothing_is_loaded(members, tmp_path):
    file = tmp_path / "stock.csv"
    file.write_text("id,units\n1,10\n2,20\n3,plenty\n")
    psql(members[0], "-c", "CREATE TABLE stock (id INTEGER PRIMARY KEY, units INTEGER)")
    failed = psql(members[1], "-c", f"\\copy stock FROM '{file}' CSV HEADER", check=False)
    assert failed.returncode != 0
    assert all(part in failed.stderr for part in ["line 4", "column units", '"plenty"']), failed.stderr
    assert psql(members[2], "-c", "SELECT count(*) FROM stock").stdout == "0\n"


def test_one_query_string_is_one_transaction(members):
    psql(members[0], "-c", "CREATE TABLE seat (id INTEGER PRIMARY KEY)")
    script = "INSERT INTO seat VALUES (1), (2), (3); INSERT INTO seat VALUES (2)"
    assert "duplicate key" in psql(members[0], "-c", script, check=False).stderr
    assert psql(members[1], "-c", "SELECT count(*) FROM seat").stdout == "0\n"
