"""`tests/bi/run` installs the tools and runs these."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from bench.members import cluster
from bench.options import CACHE

HERE = Path(__file__).parent
TRADES = """
    INSERT INTO trade SELECT n, n % 5, n % 10 + 1, 2.5, TIMESTAMP '2026-01-01' + n * INTERVAL '1 hour'
    FROM generate_series({}, {}) n"""
SPEND = "SELECT buyer_id, sum(bid_price * order_quantity) FROM trade GROUP BY 1 ORDER BY 1"


@pytest.fixture
def member():
    binary = Path(os.environ.get("KINDRED_BINARY", "target/debug/kindred")).resolve(strict=True)
    with cluster(binary, size=3, threads=1) as members:
        with members[0].connect() as connection:
            connection.execute("""
                CREATE TABLE trade (id BIGINT, buyer_id BIGINT, order_quantity INTEGER,
                    bid_price DOUBLE PRECISION, trade_time TIMESTAMP, PRIMARY KEY (id, buyer_id))
                WITH (affinity = 'buyer_id')""")
            connection.execute(TRADES.format(0, 239))
        yield members[1]


def run(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_dbt_builds_a_view_a_table_and_an_incremental_model_twice(member, tmp_path):
    project = shutil.copytree(HERE / "dbt_project", tmp_path / "project")
    variables = {"PGPORT": member.addresses["sql"].split(":")[1], "PGPASSWORD": member.password}

    def dbt(*arguments):
        places = ["--project-dir", project, "--profiles-dir", project]
        run(CACHE / "dbt" / "bin" / "dbt", *arguments, *places, **variables)

    with member.connect() as connection:
        for count in (240, 300):
            dbt("build")
            spend = connection.execute("SELECT * FROM analytics.spend ORDER BY 1").fetchall()
            assert spend == connection.execute(SPEND).fetchall()
            assert connection.execute("SELECT count(*) FROM analytics.history").fetchone() == (count,)
            connection.execute(TRADES.format(count, count + 59))
    dbt("docs", "generate")
    assert len(json.loads((project / "target" / "catalog.json").read_text())["nodes"]) == 3


def test_superset_lists_tables_and_gets_the_rows_of_two_charts(member, tmp_path):
    settings = tmp_path / "superset_config.py"
    settings.write_text(f"SECRET_KEY = '{secrets.token_hex(32)}'\nWTF_CSRF_ENABLED = False\n")
    variables = {"SUPERSET_HOME": str(tmp_path), "SUPERSET_CONFIG_PATH": str(settings)}
    programs = CACHE / "superset" / "bin"
    run(programs / "superset", "db", "upgrade", **variables)
    answers = tmp_path / "answers.json"
    run(programs / "python", HERE / "drive_superset.py", answers, KINDRED_URL=member.url, **variables)
    seen = json.loads(answers.read_text())
    assert seen["tables"] == ["trade"]
    with member.connect() as connection:
        assert (
            sorted((row["buyer_id"], row["spend"]) for row in seen["spend"])
            == connection.execute(SPEND).fetchall()
        )
    assert len(seen["series"]) == 10 and sum(row["spend"] for row in seen["series"]) == 3300
