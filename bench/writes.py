"""Times reads and writes by key beside PostgreSQL, and how Kindred holds up under steady updates."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psycopg

from bench import postgres
from bench.data import TRADE, Dataset
from bench.kindred import Connection, fetch, load
from bench.members import Member, cluster
from bench.options import CACHE, build_kindred, cores, positive
from bench.queries import queries
from bench.report import print_table

CLIENTS = 16
BUYERS = 5_000
SAMPLES = 10
PICK = r"\set id random(1, :rows)" + "\n"
BY_KEY = {
    "key reads": PICK + "SELECT owner, balance FROM account WHERE id = :id",
    "single inserts": (
        r"\set id random(1, 1000000000000000000)" + "\nINSERT INTO event VALUES (:id, :client_id, 'opened')"
    ),
    "key updates": PICK + "UPDATE account SET balance = balance + 1 WHERE id = :id",
}
TOTAL_SPEND = queries(BUYERS, untuned=False)[0].sql


@dataclass(frozen=True)
class Pgbench:
    program: Path
    rows: int

    def rate(self, url: str, script: str, seconds: float) -> float:
        """Statements a second. Any failed statement is an error."""
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(f"{script};\n")
            file.flush()
            load = ["-M", "prepared", "-c", str(CLIENTS), "-T", str(max(1, round(seconds)))]
            command = [str(self.program), "-n", *load, "-D", f"rows={self.rows}", "-f", file.name, url]
            report = subprocess.check_output(command, text=True)
        rate = re.search(
            r"number of failed transactions: 0 .*^tps = ([\d.]+)", report, re.DOTALL | re.MULTILINE
        )
        if not rate:
            raise RuntimeError(report)
        return float(rate[1])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run writes", description=__doc__)
    add, parts = parser.add_argument, ["keys", "steady"]
    add("--parts", nargs="+", choices=parts, default=parts, help="default: both")
    add("--rows", type=positive, default=1_000_000, help="accounts; default: %(default)s")
    add("--seconds", type=positive, default=10, help="of each run by key; default: %(default)s")
    add("--runs", type=positive, default=3, help="of each kind by key; default: %(default)s")
    add("--trades", type=positive, default=20_000_000, help="default: %(default)s")
    add("--steady-seconds", type=positive, default=600, help="default: %(default)s")
    add("--binary", type=Path, help="the kindred to time; default: build it with cargo")
    add("--postgres", type=Path, help="a folder with bin/postgres; default: install it with micromamba")
    add("--cache", type=Path, default=CACHE / "bench", help="for rows; default: %(default)s")
    return parser.parse_args()


def compare_by_key(arguments: argparse.Namespace, pgbench: Pgbench) -> None:
    with (
        postgres.server(arguments.postgres) as theirs,
        cluster(arguments.binary, 1, len(cores())) as [member],
    ):
        urls = [theirs, member.url]
        for url in urls:
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute("CREATE TABLE account (id BIGINT PRIMARY KEY, owner TEXT, balance BIGINT)")
                connection.execute("CREATE TABLE event (id BIGINT PRIMARY KEY, client INTEGER, kind TEXT)")
                rows = f"SELECT n, 'Owner ' || n, 0 FROM generate_series(1, {pgbench.rows}) n"
                connection.execute(f"INSERT INTO account {rows}")
                connection.execute("VACUUM ANALYZE")
        table = []
        for name, script in BY_KEY.items():
            print(name, file=sys.stderr)
            # The two take turns, so that a slow spell of the machine falls on both.
            runs = [
                [pgbench.rate(url, script, arguments.seconds) for url in urls] for _ in range(arguments.runs)
            ]
            reference, ours = map(statistics.median, zip(*runs, strict=True))
            table.append([name, f"{reference:,.0f}", f"{ours:,.0f}", f"{ours / reference:.2f}x"])
    print_table("Statements a second, by key", ["work", "PostgreSQL", "Kindred", "ratio"], table)


def spend_milliseconds(connection: Connection) -> float:
    def once() -> float:
        start = time.perf_counter()
        if fetch(connection, TOTAL_SPEND).ntuples == 0:
            raise RuntimeError("total spend gave no rows")
        return (time.perf_counter() - start) * 1000

    return statistics.median(once() for _ in range(15))


def restart_seconds(member: Member) -> float:
    """From the start of the process, after a kill -9, to the answer of total spend."""
    member.kill()
    start = time.perf_counter()
    member.spawn()
    member.await_ready()
    with member.connect() as connection:
        connection.execute(TOTAL_SPEND).fetchall()
    return time.perf_counter() - start


def update_steadily(arguments: argparse.Namespace, pgbench: Pgbench) -> None:
    dataset = Dataset(arguments.cache.absolute(), arguments.trades, BUYERS)
    rows: list[list[str]] = []

    def sample(moment: str, rate: float | None = None) -> None:
        memory, disk = member.resident_bytes() / 1e6, member.disk_bytes() / 1e6
        with member.connect() as connection:
            spend = spend_milliseconds(connection)
        rows.append(
            [moment, f"{rate:,.0f}" if rate else "", f"{memory:,.0f}", f"{disk:,.0f}", f"{spend:.1f}"]
        )
        print(*rows[-1], file=sys.stderr)

    with cluster(arguments.binary, 1, len(cores())) as [member]:
        with member.connect() as connection:
            load(connection, dataset, TRADE)
            sample("after one COPY")
            connection.execute("UPDATE trade SET bid_price = bid_price + 1 WHERE id % 10 = 0")
            sample("right after one UPDATE of a tenth")
            time.sleep(5)
            sample("5 s later")
            # pgbench must work out a trade's whole key, so the buyer becomes a function of the id.
            connection.execute(f"UPDATE trade SET buyer_id = id % {BUYERS} + 1")
        restarts = [restart_seconds(member)]
        sample("after moving every row, and a restart")
        script = (
            rf"\set id random(1, {arguments.trades})" + "\n" + rf"\set buyer :id % {BUYERS} + 1" + "\n"
            "UPDATE trade SET bid_price = bid_price + 1 WHERE id = :id AND buyer_id = :buyer"
        )
        seconds = arguments.steady_seconds / SAMPLES
        for done in range(1, SAMPLES + 1):
            sample(f"{done * seconds:.0f} s of key updates", pgbench.rate(member.url, script, seconds))
        restarts.append(restart_seconds(member))
    header = ["moment", "updates a second", "resident, MB", "disk, MB", "total spend, ms"]
    print_table(f"Updating {arguments.trades:,} trades", header, rows)
    print(
        f"\nA restart answered in {restarts[0]:.1f} s before the key updates, and {restarts[1]:.1f} s after."
    )


def main() -> None:
    arguments = parse_arguments()
    arguments.binary = (arguments.binary or build_kindred()).absolute()
    with postgres.installed(arguments.postgres) as arguments.postgres:
        pgbench = Pgbench(arguments.postgres / "bin" / "pgbench", arguments.rows)
        if "keys" in arguments.parts:
            compare_by_key(arguments, pgbench)
        if "steady" in arguments.parts:
            update_steadily(arguments, pgbench)


if __name__ == "__main__":
    main()
