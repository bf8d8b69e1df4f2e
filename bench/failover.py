"""Times how long writes stop when a member is killed, and how long a fourth member takes to get its share."""

import argparse
import itertools
import os
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from bench.data import TRADE, Dataset
from bench.kindred import Connection, load
from bench.members import Member, add_member, cluster
from bench.options import CACHE, build_kindred, positive

POLL_SECONDS = 0.05
IDLE_SECONDS = 10
# So many rows reach a primary on every member.
WRITE = "INSERT INTO beat SELECT %s, n FROM generate_series(1, 50) n"
HEALTH = "SELECT members_up, moving_partitions, under_replicated_partitions FROM kindred.health"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run failover", description=__doc__)
    add = parser.add_argument
    add("--trades", type=positive, default=20_000_000, help="default: %(default)s")
    add("--buyers", type=positive, default=5_000, help="default: %(default)s")
    add("--kills", type=positive, default=5, help="of the leader, and of a follower; default: %(default)s")
    add("--idle", type=positive, nargs="*", default=[3, 10, 20], help="sizes of idle clusters to measure")
    add("--binary", type=Path, help="the kindred to time; default: build it with cargo")
    add("--cache", type=Path, default=CACHE / "bench", help="for rows and members; default: %(default)s")
    return parser.parse_args()


def await_settled(connection: Connection, size: int) -> None:
    while connection.execute(HEALTH).fetchone() != (size, 0, 0):
        time.sleep(POLL_SECONDS)


@contextmanager
def writing(member: Member) -> Iterator[list[float]]:
    """Writes through `member` meanwhile, and gives the seconds that each write took. None may fail."""
    seconds: list[float] = []
    is_done = threading.Event()

    def write(connection: Connection) -> None:
        for beat in itertools.count():
            start = time.perf_counter()
            connection.execute(WRITE, [beat])
            seconds.append(time.perf_counter() - start)
            if is_done.wait(POLL_SECONDS / 10):
                return

    with member.connect() as connection, ThreadPoolExecutor(1) as thread:
        connection.execute("CREATE TABLE beat (beat BIGINT, n BIGINT) WITH (affinity = 'n')")
        writer = thread.submit(write, connection)
        try:
            time.sleep(0.5)
            yield seconds
        finally:
            is_done.set()
        writer.result()
        if connection.execute("SELECT count(*) FROM beat").fetchone() != (50 * len(seconds),):
            raise RuntimeError("a write was lost or doubled")
        connection.execute("DROP TABLE beat")


def time_kill(members: list[Member], *, of_leader: bool) -> float:
    """The seconds that the slowest write took."""
    with members[0].connect() as connection:
        await_settled(connection, len(members))
        query = "SELECT name FROM kindred.members WHERE is_leader = %s"
        name = connection.execute(query, [of_leader]).fetchall()[0][0]
    victim = next(member for member in members if member.folder.name == name)
    with writing(next(member for member in members if member is not victim)) as seconds:
        victim.kill()
        killed_at, deadline = len(seconds), time.monotonic() + 60
        while len(seconds) < killed_at + 10 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    victim.spawn()
    victim.await_ready()
    return max(seconds)


def time_join(binary: Path, dataset: Dataset) -> None:
    dataset.csv_file(TRADE)
    with cluster(binary, 3, 1, dataset.cache) as members, members[0].connect() as connection:
        load(connection, dataset, TRADE)
        with writing(members[1]) as seconds:
            start = time.perf_counter()
            add_member(members, binary, 1, members[0].folder.parent, members[0].password)
            await_settled(connection, 4)
            elapsed = time.perf_counter() - start
        moved = "SELECT sum(rows), sum(bytes) FROM kindred.partitions WHERE member = %s"
        rows, size = connection.execute(moved, [members[3].folder.name]).fetchall()[0]
        if connection.execute("SELECT count(*) FROM trade").fetchone() != (dataset.trades,):
            raise RuntimeError("trades were lost or doubled")
    print(f"\nA fourth member joined {dataset.trades:,} trades in {elapsed:.1f} s.")
    print(f"It took {rows:,} rows in {int(size) >> 20:,} MiB.")
    print(f"The slowest write meanwhile took {1000 * max(seconds):.0f} ms.")


def cpu_seconds(member: Member) -> float:
    fields = Path(f"/proc/{member.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_idle(binary: Path, size: int, parent: Path) -> str:
    """What members cost each other: pings go between every pair, and the leader's heartbeats to all."""
    with cluster(binary, size, 1, parent) as members:
        time.sleep(2)
        before = [cpu_seconds(member) for member in members]
        time.sleep(IDLE_SECONDS)
        used = [
            100 * (cpu_seconds(one) - then) / IDLE_SECONDS for one, then in zip(members, before, strict=True)
        ]
        resident = statistics.median(member.resident_bytes() for member in members) / (1 << 20)
        start = sum(map(cpu_seconds, members))
        with writing(members[0]) as seconds:
            time.sleep(IDLE_SECONDS)
        busy = sum(map(cpu_seconds, members)) - start - sum(used) / 100 * (IDLE_SECONDS + 0.5)
    commit = 1000 * busy / len(seconds)
    return f"| {size} | {used[0]:.1f}% | {statistics.median(used):.1f}% | {resident:.0f} | {commit:.1f} |"


def main() -> None:
    arguments = parse_arguments()
    binary, cache = (arguments.binary or build_kindred()).absolute(), arguments.cache.absolute()
    cache.mkdir(parents=True, exist_ok=True)
    print("| `kill -9` of | slowest write, median (s) | worst (s) |\n| --- | --- | --- |")
    with cluster(binary, 3, 1, cache) as members:
        for title, of_leader in [("the leader", True), ("a follower", False)]:
            pauses = [time_kill(members, of_leader=of_leader) for _ in range(arguments.kills)]
            print(f"| {title} | {statistics.median(pauses):.2f} | {max(pauses):.2f} |", flush=True)
    time_join(binary, Dataset(cache, arguments.trades, arguments.buyers))
    print("\n| members | idle leader's core | idle member's core | resident MiB | CPU ms per commit |")
    print("| --- | --- | --- | --- | --- |")
    for size in arguments.idle:
        print(measure_idle(binary, size, cache), flush=True)


if __name__ == "__main__":
    main()
