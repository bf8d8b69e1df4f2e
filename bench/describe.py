"""Times psql's `\\d` and its kin in a database with many tables, beside PostgreSQL."""

import argparse
import statistics
import subprocess
import time
from pathlib import Path

import psycopg

from bench import postgres
from bench.members import cluster
from bench.options import build_kindred, cores, positive
from bench.report import print_table

COMMANDS = [r"\d", r"\d table_1", r"\d+ table_1", r"\dt", r"\di"]
COLUMNS = """id BIGINT PRIMARY KEY, parent BIGINT REFERENCES table_0, name VARCHAR(80) NOT NULL, note TEXT,
    price NUMERIC(12, 2) CHECK (price >= 0), units INTEGER DEFAULT 0, ratio DOUBLE PRECISION,
    is_open BOOLEAN, day DATE, changed TIMESTAMPTZ DEFAULT now()"""


def create_tables(url: str, count: int) -> None:
    with psycopg.connect(url, autocommit=True) as connection:
        for number in range(count):
            table = f"table_{number}"
            connection.execute(f"CREATE TABLE {table} ({COLUMNS}); CREATE INDEX ON {table} (name)".encode())


def milliseconds(psql: Path, url: str, runs: int) -> list[float]:
    """For each command, the median from typing it in an open session until psql has printed the answer."""
    command = [str(psql), url, "-X", "-v", "ON_ERROR_STOP=1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as session:

        def once(text: str) -> float:
            assert session.stdin and session.stdout
            start = time.perf_counter()
            print(f"{text}\n\\echo answered", file=session.stdin, flush=True)
            if "answered\n" not in session.stdout:
                raise RuntimeError(f"{text} failed")
            return 1000 * (time.perf_counter() - start)

        return [statistics.median(once(text) for _ in range(runs)) for text in COMMANDS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run describe", description=__doc__)
    parser.add_argument("--tables", type=positive, default=1000)
    parser.add_argument("--runs", type=positive, default=21)
    parser.add_argument("--binary", type=Path, help="a kindred binary; by default, a fresh release build")
    parser.add_argument("--postgres", type=Path, help="a folder that holds bin/postgres")
    arguments = parser.parse_args()
    binary = (arguments.binary or build_kindred()).absolute()
    rows = []
    with postgres.installed(arguments.postgres) as prefix:

        def measure(engine: str, url: str) -> None:
            create_tables(url, arguments.tables)
            times = milliseconds(prefix / "bin" / "psql", url, arguments.runs)
            rows.append([engine, *(f"{own:.1f}" for own in times)])

        with cluster(binary, 3, len(cores())) as members:
            measure("Kindred, 3 members", members[-1].url)
        with postgres.server(prefix) as url:
            measure("PostgreSQL", url)
    print_table(
        f"Describing {arguments.tables:,} tables, ms", ["engine", *(f"`{c}`" for c in COMMANDS)], rows
    )


if __name__ == "__main__":
    main()
