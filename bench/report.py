"""Prints the figures as Markdown."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.kindred import KindredFigures
from bench.measure import Figures, Job
from bench.peers import PEERS
from bench.queries import Query


@dataclass
class Outcome:
    """Every engine's figures on one dataset: the peers by name, and Kindred by number of members."""

    job: Job
    peers: dict[str, Figures] = field(default_factory=dict)
    kindred: dict[int, KindredFigures] = field(default_factory=dict)

    def titled(self) -> dict[str, Figures]:
        peers = {PEERS[name].title: figures for name, figures in self.peers.items()}
        return peers | {kindred_title(size): figures for size, figures in self.kindred.items()}


def kindred_title(size: int) -> str:
    return f"Kindred, {size} member{'' if size == 1 else 's'}"


def print_report(outcomes: list[Outcome]) -> None:
    first = outcomes[0]
    versions = {title.split(",")[0]: figures.version for title, figures in first.titled().items()}
    print(
        f"{first.job.dataset.trades:,} trades on {first.job.threads} cores; "
        f"{', '.join(f'{engine} {version}' for engine, version in versions.items())}. "
        f"Times are medians of {first.job.runs} runs, in milliseconds. "
        "A ratio is the fastest peer's time over Kindred's."
    )
    as_loaded = [name for name in first.peers if not PEERS[name].by_buyer]
    at_best = [name for name in first.peers if PEERS[name].by_buyer]
    for heading, headline in [("Total spend", True), ("Other queries", False)]:
        cases = [(one, query) for one in outcomes for query in one.job.queries if query.headline == headline]
        if cases:
            print_times(f"{heading}, rows in random order", cases, as_loaded, as_loaded)
        if cases and at_best:
            # Sorting can slow a peer down, so its best may be its time on the rows as loaded.
            print_times(f"{heading}, peers at their best", cases, at_best, as_loaded + at_best)
    if first.kindred:
        print_rows_sent(outcomes)
        print_loading(outcomes)


def print_times(
    heading: str, cases: list[tuple[Outcome, Query]], shown: list[str], rivals: list[str]
) -> None:
    sizes = list(cases[0][0].kindred)
    compared = sizes if rivals else []
    rows, all_ratios = [], []
    for outcome, query in cases:
        engines = [outcome.peers[name] for name in shown] + list(outcome.kindred.values())
        fastest = min((outcome.peers[name].median(query) for name in rivals), default=0)
        ratios = [fastest / outcome.kindred[size].median(query) for size in compared]
        all_ratios.append(ratios)
        times = [f"{figures.median(query):.1f}" for figures in engines]
        rows.append([query.name, f"{outcome.job.dataset.buyers:,}", *times, *(f"{r:.2f}x" for r in ratios)])
    titles = [PEERS[name].title for name in shown] + [kindred_title(size) for size in sizes]
    if compared:
        means = [f"**{statistics.geometric_mean(ratios):.2f}x**" for ratios in zip(*all_ratios, strict=True)]
        rows.append(["**geometric mean**", "", *([""] * len(titles)), *means])
    print_table(heading, ["query", "buyers", *titles, *(f"ratio, {size}" for size in compared)], rows)


def print_rows_sent(outcomes: list[Outcome]) -> None:
    rows = (
        [query.name, f"{outcome.job.dataset.buyers:,}"]
        + [f"{figures.rows_sent[query.name]:,}" for figures in outcome.kindred.values()]
        for outcome in outcomes
        for query in outcome.job.queries
    )
    print_table(
        "Rows sent between members", ["query", "buyers", *map(kindred_title, outcomes[0].kindred)], rows
    )


def print_loading(outcomes: list[Outcome]) -> None:
    header = ["members", "buyers", "COPY, s", "first query, ms", "plain Arrow, MB", "one copy, MB"]
    rows = (
        [
            str(size),
            f"{outcome.job.dataset.buyers:,}",
            f"{figures.copy_seconds:.1f}",
            f"{figures.milliseconds[outcome.job.queries[0].name][0]:.1f}",
            f"{figures.arrow_bytes / 1e6:,.0f}",
            f"{figures.primary_bytes / 1e6:,.0f}",
            f"{figures.primary_bytes / figures.arrow_bytes:.2f}x",
            f"{figures.resident_bytes / figures.copies / figures.arrow_bytes:.2f}x",
        ]
        for outcome in outcomes
        for size, figures in outcome.kindred.items()
    )
    print_table(
        "Loading and memory of `trade`", [*header, "over Arrow", "RSS growth per copy over Arrow"], rows
    )


def print_table(heading: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {heading}\n")
    for row in [header, ["---"] + ["---:"] * (len(header) - 1), *rows]:
        print(f"| {' | '.join(row)} |")
