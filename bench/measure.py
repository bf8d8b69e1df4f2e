"""What is measured of every engine, and how two engines' answers are compared."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from bench.data import BUYER, TRADE, Dataset, Table
from bench.queries import Query

Result = TypeVar("Result")
# Every number is a float, so that engines need not agree on the types of their sums.
Answer = list[list[Any]]

# Engines add floats in different orders.
RELATIVE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    queries: list[Query]
    runs: int
    threads: int

    def tables(self) -> list[Table]:
        """In the order of loading: `trade` is last, so that timing starts when its load ends."""
        others = dict.fromkeys(query.table for query in self.queries if query.table != TRADE)
        return [BUYER, *others, TRADE]


@dataclass
class Figures:
    """One engine on one dataset. The dictionaries are by query name."""

    version: str
    milliseconds: dict[str, list[float]] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)

    def median(self, query: Query) -> float:
        return statistics.median(self.milliseconds[query.name])

    def time(self, query: Query, run: Callable[[str], Result]) -> Result:
        start = time.perf_counter()
        result = run(query.sql)
        self.milliseconds.setdefault(query.name, []).append((time.perf_counter() - start) * 1000)
        return result


def answer(rows: Iterable[Iterable[Any]]) -> Answer:
    return sorted([value if isinstance(value, str) else float(value) for value in row] for row in rows)


def difference(left: Answer, right: Answer, tolerance: float = 0) -> str | None:
    """The first way in which two answers differ, if any. Numbers may be `tolerance` apart."""
    if len(left) != len(right):
        return f"{len(left)} rows against {len(right)}"
    for ours, theirs in zip(left, right, strict=True):
        if len(ours) != len(theirs) or not all(map(partial(same_value, tolerance), ours, theirs)):
            return f"{ours} against {theirs}"
    return None


def same_value(tolerance: float, left: object, right: object) -> bool:
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=RELATIVE_TOLERANCE, abs_tol=tolerance)
    return left == right
