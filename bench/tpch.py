"""Times TPC-H on Kindred and its peers, checks their answers against DuckDB's, and prints Markdown.

One engine runs at a time, and all are held to the same cores. Each query runs once before it is timed.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench import kindred, tpc
from bench.data import mapped
from bench.measure import Figures, Result, difference
from bench.members import cluster
from bench.options import CACHE, build_kindred, cores, positive
from bench.peers import PEERS, Source
from bench.queries import Query
from bench.report import kindred_title, print_table

RIVALS = ["duckdb", "clickhouse", "datafusion"]
# Peers round decimal quotients to a few places, and ClickHouse does so to the dividend's two.
TOLERANCES = {"ClickHouse": 0.01, "DataFusion": 1e-6}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run tpch", description=__doc__)
    add = parser.add_argument
    add("--scale", type=float, default=1, help="default: %(default)s")
    add("--queries", type=positive, nargs="+", default=range(1, 23), help="default: all")
    add("--peers", nargs="*", choices=RIVALS[1:], default=RIVALS[1:], help="beside DuckDB; default: all")
    add("--members", type=positive, nargs="+", default=[1, 3], help="cluster sizes; default: %(default)s")
    add("--runs", type=positive, default=5, help="timed runs of each query; default: %(default)s")
    add("--threads", type=positive, default=len(cores()), help="cores for each engine; default: all")
    add("--binary", type=Path, help="the kindred to time; default: build it with cargo")
    add("--cache", type=Path, default=CACHE / "bench", help="for the rows; default: %(default)s")
    return parser.parse_args()


def measure(
    arguments: argparse.Namespace, run: Callable[[str], Result], rows_of: Callable[[Result], Any]
) -> Figures:
    figures, scripts = Figures(""), tpc.scripts("tpch")
    for number in arguments.queries:
        script = scripts[number]
        query = Query(str(number), script.sql)
        for statement in script.before:
            run(statement)
        figures.answers[query.name] = tpc.answer(rows_of(run(query.sql)))
        for _ in range(arguments.runs):
            figures.time(query, run)
        for statement in script.after:
            run(statement)
    return figures


def measure_peer(name: str, files: dict[str, Path], arguments: argparse.Namespace) -> Figures:
    sources = [Source(table, path) for table, path in files.items()]
    with PEERS[name].load(sources, arguments.threads) as (_, run):
        # Left to themselves, these two read 0.06 as a float and get query 6 wrong.
        if name == "datafusion":
            run("SET datafusion.sql_parser.parse_float_as_decimal = true")
        spell = with_decimal_literals if name == "clickhouse" else str
        return measure(
            arguments, lambda sql: run(spell(sql)), lambda rows: map(dict.values, rows.to_pylist())
        )


@cache
def with_decimal_literals(sql: str) -> str:
    return re.sub(r"\d+\.(\d+)", lambda number: f"toDecimal64('{number[0]}', {len(number[1])})", sql)


def measure_kindred(size: int, files: dict[str, Path], arguments: argparse.Namespace) -> Figures:
    threads = -(-arguments.threads // size)
    with cluster(arguments.binary, size, threads, arguments.cache) as members, members[0].connect() as client:
        for table, path in files.items():
            tpc.load(client, table, mapped(path))
        return measure(arguments, partial(kindred.fetch, client), partial(kindred.decoded_rows, client))


def print_report(peers: dict[str, Figures], ours: dict[str, Figures], arguments: argparse.Namespace) -> None:
    rows, all_ratios = [], []
    for query in (Query(str(number), "") for number in arguments.queries):
        fastest = min(figures.median(query) for figures in peers.values())
        all_ratios.append([fastest / figures.median(query) for figures in ours.values()])
        times = [f"{figures.median(query):.1f}" for figures in (peers | ours).values()]
        rows.append([query.name, *times, *(f"{ratio:.2f}x" for ratio in all_ratios[-1])])
    summaries: dict[str, Callable[[list[float]], float]] = {
        "**geometric mean**": statistics.geometric_mean,
        "**worst**": min,
    }
    for title, summary in summaries.items():
        ratios = [f"**{summary(list(ratios)):.2f}x**" for ratios in zip(*all_ratios, strict=True)]
        rows.append([title, *[""] * len(peers | ours), *ratios])
    print(
        f"Times are medians of {arguments.runs} runs on {arguments.threads} cores, in milliseconds. "
        "A ratio is the fastest peer's time over Kindred's."
    )
    header = ["query", *peers, *ours, *(f"ratio, {size}" for size in arguments.members)]
    print_table(f"TPC-H, scale {arguments.scale:g}", header, rows)


def main() -> None:
    arguments = parse_arguments()
    arguments.binary = (arguments.binary or build_kindred()).absolute()
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores()[: arguments.threads])
    files = tpc.generate("tpch", arguments.scale, arguments.cache.absolute())
    peers = {}
    for name in [RIVALS[0], *arguments.peers]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peers[PEERS[name].title] = process.submit(measure_peer, name, files, arguments).result()
    ours = {kindred_title(size): measure_kindred(size, files, arguments) for size in arguments.members}
    for title, figures in (peers | ours).items():
        for query, expected in peers["DuckDB"].answers.items():
            if problem := difference(figures.answers[query], expected, TOLERANCES.get(title, 0)):
                sys.exit(f"{title} and DuckDB disagree on query {query}: {problem}")
    print_report(peers, ours, arguments)


if __name__ == "__main__":
    main()
