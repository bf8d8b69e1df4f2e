"""Times Kindred and its peers on the same rows, checks that their answers agree, and prints Markdown.

One engine runs at a time, in a process of its own, and all are held to the same cores.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import kindred
from bench.data import Dataset
from bench.measure import Figures, Job, difference
from bench.options import CACHE, build_kindred, cores, positive
from bench.peers import PEERS
from bench.queries import queries
from bench.report import Outcome, kindred_title, print_report


def parse_arguments() -> argparse.Namespace:
    cache = CACHE / "bench"
    engines = ["kindred", *PEERS]
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    add = parser.add_argument
    add("--trades", type=positive, default=20_000_000, help="default: %(default)s")
    add("--buyers", type=positive, nargs="+", default=[5_000, 1_000_000], help="default: %(default)s")
    add("--engines", nargs="+", choices=engines, default=engines, help="default: all")
    add("--members", type=positive, nargs="+", default=[1, 3], help="cluster sizes; default: %(default)s")
    add("--runs", type=positive, default=15, help="timed runs of each query; default: %(default)s")
    add("--threads", type=positive, default=len(cores()), help="cores for each engine; default: all")
    add("--member-threads", type=positive, help="default: the members share --threads, rounding up")
    add("--untuned", action="store_true", help="also time queries other than total spend")
    add("--binary", type=Path, help="the kindred to time; default: build it with cargo")
    add("--reuse-peers", action="store_true", help="take peers' figures from the last like run, if any")
    add("--cache", type=Path, default=cache, help="for rows and peers' figures; default: %(default)s")
    return parser.parse_args()


def measure_peer(name: str, job: Job, *, reuse: bool) -> Figures:
    saved = job.dataset.folder / f"{name}-{job.threads}-threads-{job.runs}-runs.json"
    if reuse and saved.exists():
        figures = Figures(**json.loads(saved.read_text()))
        if all(query.name in figures.answers for query in job.queries):
            return figures
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(PEERS[name].measure, job).result()
    saved.write_text(json.dumps(dataclasses.asdict(figures)))
    return figures


def measure_all(job: Job, arguments: argparse.Namespace) -> Outcome:
    def announce(step: str) -> None:
        print(f"{job.dataset.buyers:,} buyers: {step}", file=sys.stderr)

    announce("preparing rows")
    peers = [name for name in PEERS if name in arguments.engines]
    sizes = arguments.members if "kindred" in arguments.engines else []
    for table in job.tables():
        job.dataset.arrow_file(table, by_buyer=any(PEERS[name].by_buyer for name in peers))
        if sizes:
            job.dataset.csv_file(table)
    os.sync()

    outcome = Outcome(job)
    for name in peers:
        announce(PEERS[name].title)
        outcome.peers[name] = measure_peer(name, job, reuse=arguments.reuse_peers)
    for size in sizes:
        announce(kindred_title(size))
        threads = arguments.member_threads or -(-job.threads // size)
        outcome.kindred[size] = kindred.measure(job, arguments.binary, size, threads)
    return outcome


def check_answers(outcome: Outcome) -> None:
    (first_title, first), *others = outcome.titled().items()
    for title, figures in others:
        for query in outcome.job.queries:
            if problem := difference(figures.answers[query.name], first.answers[query.name]):
                sys.exit(f"{title} and {first_title} disagree on {query.sql}: {problem}")


def main() -> None:
    arguments = parse_arguments()
    if "kindred" in arguments.engines:
        arguments.binary = (arguments.binary or build_kindred()).absolute()
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores()[: arguments.threads])
    outcomes = []
    for buyers in arguments.buyers:
        dataset = Dataset(arguments.cache.absolute(), arguments.trades, buyers)
        job = Job(dataset, queries(buyers, untuned=arguments.untuned), arguments.runs, arguments.threads)
        outcomes.append(measure_all(job, arguments))
        check_answers(outcomes[-1])
    print_report(outcomes)


if __name__ == "__main__":
    main()
