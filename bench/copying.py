"""Times COPY of a keyed table, in and out, on one durable member beside PostgreSQL."""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psycopg

from bench import postgres
from bench.data import SQL_TYPES, TRADE, Dataset
from bench.members import cluster
from bench.options import CACHE, build_kindred, cores, positive
from bench.report import print_table

BUYERS = 5_000
DIRECTIONS = ["CSV in", "CSV out"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run copying", description=__doc__)
    add = parser.add_argument
    add("--trades", type=positive, default=5_000_000, help="default: %(default)s")
    add("--runs", type=positive, default=3, help="default: %(default)s")
    add("--binary", type=Path, help="the kindred to time; default: build it with cargo")
    add("--postgres", type=Path, help="a folder with bin/postgres; default: install it with micromamba")
    add("--cache", type=Path, default=CACHE / "bench", help="for rows; default: %(default)s")
    return parser.parse_args()


def timed_copy(psql: Path, url: str, statement: str, source: Path, rows: int) -> float:
    """Runs a COPY through psql, throws its output away, and returns its seconds."""
    command = [str(psql), url, "-X", "-v", "ON_ERROR_STOP=1", "-o", "/dev/null", "-c", statement]
    with source.open("rb") as file:
        start = time.perf_counter()
        count = subprocess.check_output([*command, "-c", r"\echo :ROW_COUNT"], stdin=file)
        seconds = time.perf_counter() - start
    if int(count) != rows:
        raise SystemExit(f"{statement} moved {int(count):,} rows, not {rows:,}")
    return seconds


def round_trip(psql: Path, url: str, dataset: Dataset, options: str) -> list[float]:
    """The seconds that each of `DIRECTIONS` takes on a new table."""
    columns = ", ".join(f"{column.name} {SQL_TYPES[column.type]}" for column in dataset.rows(TRADE).schema)
    source, rows = dataset.csv_file(TRADE), dataset.trades
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE TABLE trade ({columns}, PRIMARY KEY (id, buyer_id)) {options}")
        loading = timed_copy(psql, url, "COPY trade FROM STDIN (FORMAT csv)", source, rows)
        # Or PostgreSQL's first read would pay for marking every row as committed.
        connection.execute("VACUUM trade")
        connection.execute("CHECKPOINT")
        unloading = timed_copy(psql, url, "COPY trade TO STDOUT (FORMAT csv)", source, rows)
        connection.execute("DROP TABLE trade")
    return [loading, unloading]


def main() -> None:
    arguments = parse_arguments()
    binary = (arguments.binary or build_kindred()).absolute()
    dataset = Dataset(arguments.cache, arguments.trades, BUYERS)
    with (
        postgres.installed(arguments.postgres) as prefix,
        postgres.server(prefix) as theirs,
        cluster(binary, 1, len(cores())) as [member],
    ):
        psql, reference, ours = prefix / "bin" / "psql", [], []
        for run in range(arguments.runs):
            print(f"run {run + 1}", file=sys.stderr)
            # The two take turns, so that a slow spell of the machine falls on both.
            reference.append(round_trip(psql, theirs, dataset, ""))
            ours.append(round_trip(psql, member.url, dataset, "WITH (affinity = 'buyer_id')"))
    table = []
    for at, direction in enumerate(DIRECTIONS):
        rates = [dataset.trades / statistics.median(run[at] for run in runs) for runs in (reference, ours)]
        table.append([direction, *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.2f}x"])
    print_table(
        f"Rows a second, of {dataset.trades:,} trades", ["COPY", "PostgreSQL", "Kindred", "ratio"], table
    )


if __name__ == "__main__":
    main()
