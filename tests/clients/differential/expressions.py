"""Random expressions that cannot fail, and whose value does not depend on how an equal one is spelt."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from .tables import TYPES, value

# `{int}` stands for any expression of that family, and `{same}` for one of the result's.
FORMS = {
    "int": [
        "({int}::BIGINT + {int})",
        "({int}::BIGINT - {int})",
        "({int}::BIGINT % 100 * ({int} % 7))",
        "({int} / nullif({int}, 0))",
        "({int} % 3)",
        "abs({int})",
        "length({text})",
        "({exact} % 1000)::INTEGER",
        "extract(day FROM {time})::INTEGER",
        "({bool})::INTEGER",
        "cardinality({list})",
        "({list})[2]",
    ],
    "exact": [
        "({exact} + {int})",
        "({exact} - {exact})",
        "({exact} * {exact})",
        "round({exact} / nullif({exact}, 0), 3)",
        "round({exact}, 1)",
        "floor({exact})",
        "{int}::NUMERIC",
    ],
    "float": ["({float} + {int} % 100)", "(- {float})", "({float} - {float})", "({int} % 100)::FLOAT8"],
    "text": [
        "({text} || {text})",
        "upper({text})",
        "left({text}, 1)",
        "trim({text})",
        "{int}::TEXT",
        "concat({text}, {int})",
        "to_char({time}, 'YYYY-MM')",
        "{padded}::TEXT",
        "jsonb_typeof({document} -> 'a')",
    ],
    "time": ["date_trunc('month', {time})", "({time} + INTERVAL '36 hours')", "{time}::DATE"],
    "bool": [
        "({bool} AND {bool})",
        "({bool} OR {bool})",
        "(NOT {bool})",
        "({bool} IS NOT TRUE)",
        "({text} LIKE 'a%')",
        "({int} BETWEEN {int} AND 5)",
        "({int} IN (0, 1, {int}))",
        "({int} NOT IN (2, {int}))",
        "({int} < {exact})",
        "({int} = {float})",
        "(({int}, {text}) < ({int}, {text}))",
        "({int} = ANY ({list} || 3))",
    ],
    "list": ["ARRAY[({int} % 100)::INTEGER, 1]"],
}
FOR_ALL = [
    "coalesce({same}, {same})",
    "CASE WHEN {bool} THEN {same} ELSE {same} END",
    "CASE WHEN {bool} THEN {same} END",
    "nullif({same}, {same})",
    "greatest({same}, {same})",
]
COMPARISONS = ["=", "=", "=", "<>", "<", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"]
AGGREGATES = {
    "int": [
        "count(*)",
        "count({any})",
        "count(DISTINCT {any})",
        "sum(({int} % 1000)::INTEGER)",
        "sum(DISTINCT ({int} % 1000)::INTEGER)",
        "min({int})",
        "max({int})",
        "percentile_disc(0.4) WITHIN GROUP (ORDER BY {int})",
        "rank(1, 'b') WITHIN GROUP (ORDER BY {int} DESC, {text})",
        "dense_rank(2) WITHIN GROUP (ORDER BY {int} NULLS FIRST)",
        "mode() WITHIN GROUP (ORDER BY {int})",
    ],
    "exact": ["sum({exact})", "sum({int}::BIGINT)", "avg({int})", "min({exact})", "var_pop({int})"],
    "float": [
        "sum({float}::FLOAT8)",
        "max({float})",
        "percentile_cont(0.5) WITHIN GROUP (ORDER BY {int} % 100)",
    ],
    "text": ["min({text})", "max({text})", "left(string_agg(DISTINCT {text}, ','), 30)"],
    "bool": ["bool_and({bool})", "bool_or({bool})"],
    "time": ["min({time})", "max({time})"],
    "list": ["array_agg(DISTINCT ({int} % 5)::INTEGER)"],
}


@dataclass(frozen=True)
class Column:
    sql: str
    family: str
    is_affinity: bool = False


@dataclass
class Expressions:
    random: Random
    columns: list[Column]
    # Makes a subquery of a family, or gives None where there may be none.
    subquery: Callable[["Expressions", str], str | None] = lambda _scope, _family: None

    def family(self) -> str:
        return self.random.choice(self.columns).family if self.columns else "int"

    def column(self, family: str | None = None) -> Column | None:
        """Most often an affinity column, since placement turns on those."""
        found = [column for column in self.columns if family in (None, column.family)]
        weights = [6 if column.is_affinity else 1 for column in found]
        return self.random.choices(found, weights)[0] if found else None

    def constant(self, family: str) -> str:
        text = "NULL" if self.random.random() < 0.05 else value(self.random, family)
        return f"{text}::{self.random.choice(TYPES[family])}"

    def of(self, family: str, depth: int = 2) -> str:
        draw, column = self.random.random(), self.column(family)
        if depth > 0 and draw < 0.12 and (subquery := self.subquery(self, family)):
            return subquery
        if family == "bool" and depth >= 0 and draw < 0.65:
            return self.comparison(depth)
        if depth > 0 and (draw > 0.6 or not column):
            return self.filled(self.random.choice(FORMS.get(family, []) * 2 + FOR_ALL), family, depth - 1)
        return column.sql if column and self.random.random() < 0.85 else self.constant(family)

    def comparison(self, depth: int) -> str:
        family = self.family()
        if self.random.random() < 0.2:
            return f"({self.of(family, depth - 1)} IS {self.random.choice(['', 'NOT '])}NULL)"
        right = self.constant(family) if self.random.random() < 0.4 else self.of(family, depth - 1)
        return f"({self.of(family, depth - 1)} {self.random.choice(COMPARISONS)} {right})"

    def filled(self, form: str, family: str, depth: int) -> str:
        def fill(hole: re.Match[str]) -> str:
            return self.of({"same": family, "any": self.family()}.get(hole[1], hole[1]), depth)

        return re.sub(r"\{(\w+)\}", fill, form)

    def aggregate(self, family: str | None = None, is_window: bool = False) -> Column:
        family = family or self.random.choice(["int", "int", *AGGREGATES])
        forms = [
            form for form in AGGREGATES[family] if not is_window or not re.search("DISTINCT|WITHIN", form)
        ]
        if not forms:
            return self.aggregate("int", is_window)
        form = self.random.choice(forms)
        if self.random.random() < 0.2 and not form.startswith("left"):
            form += " FILTER (WHERE {bool})"
        return Column(self.filled(form, family, self.random.randrange(2)), family)
