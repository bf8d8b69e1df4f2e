"""Random queries. Whatever depends on an order is given a total one."""

from dataclasses import dataclass, field
from itertools import count
from random import Random

from .expressions import AGGREGATES, Column, Expressions
from .tables import Table

# PostgreSQL tries every pair for most of these queries.
PAIRS_MAX = 20_000
FRAMES = [
    "UNBOUNDED PRECEDING",
    "2 PRECEDING",
    "1 PRECEDING",
    "CURRENT ROW",
    "1 FOLLOWING",
    "UNBOUNDED FOLLOWING",
]


@dataclass
class Rows:
    """A query whose columns are c0, c1, ..., or an item of FROM."""

    sql: str
    columns: list[Column]
    rows: int


@dataclass
class Queries:
    random: Random
    tables: list[Table]
    named: list[Rows] = field(default_factory=list)
    numbers: count = field(default_factory=count)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def statement(self) -> tuple[str, bool]:
        """A query, and whether its rows are in order."""
        self.named, definitions, depth = [], [], self.random.choice([0, 1, 1, 2, 2, 3])
        while depth and self.chance(0.15):
            name = f"w{next(self.numbers)}"
            query = self.recursive(name, []) if self.chance(0.4) else self.query(depth - 1, [], 300)
            definitions.append(f"{name} AS ({query.sql})")
            self.named.append(Rows(name, query.columns, query.rows))
        query = self.query(depth, [], PAIRS_MAX)
        start = f"WITH RECURSIVE {', '.join(definitions)} " if definitions else ""
        if self.chance(0.3):
            return f"{start}SELECT * FROM ({query.sql}) q ORDER BY {self.total_order(query.columns)}", True
        return f"{start}SELECT * FROM ({query.sql}) q" if start else query.sql, False

    def total_order(self, columns: list[Column]) -> str:
        directions = ["", "", " DESC", " NULLS FIRST", " DESC NULLS LAST"]
        names = [column.sql for column in self.random.sample(columns, len(columns))]
        return ", ".join(name + self.random.choice(directions) for name in names)

    def query(self, depth: int, outer: list[Column], room: int, families: list[str] | None = None) -> Rows:
        if depth and self.chance(0.15):
            first = self.query(depth - 1, outer, room, families)
            second = self.query(depth - 1, outer, room, [column.family for column in first.columns])
            operator = self.random.choice(["UNION", "INTERSECT", "EXCEPT"]) + self.random.choice(["", " ALL"])
            query = Rows(f"({first.sql}) {operator} ({second.sql})", first.columns, first.rows + second.rows)
        else:
            query = self.select(depth, outer, room, families)
        if self.chance(0.15):
            rows, skip = self.random.choice([0, 1, 1, 1, 3, 3, 10]), self.random.choice(["", "", "OFFSET 2 "])
            order, limit = self.total_order(query.columns), f"FETCH FIRST {rows} ROWS ONLY"
            if self.chance(0.15):
                order, limit, skip, rows = "1", f"FETCH FIRST {rows} ROWS WITH TIES", "", query.rows
            return Rows(f"{query.sql} ORDER BY {order} {skip}{limit}", query.columns, min(rows, query.rows))
        return query

    def scope(self, columns: list[Column], depth: int, outer: list[Column], room: int) -> Expressions:
        def subquery(scope: Expressions, family: str) -> str | None:
            return self.subquery(scope, family, depth - 1, room) if depth > 0 else None

        return Expressions(self.random, columns + self.random.sample(outer, min(len(outer), 1)), subquery)

    def select(self, depth: int, outer: list[Column], room: int, families: list[str] | None) -> Rows:
        source = self.joined(depth, outer, room)
        room = max(room // max(source.rows, 1), 1)
        scope = self.scope(source.columns, depth, outer, room)
        terms = [scope.of("bool") for _ in range(self.random.choice([0, 0, 0, 1, 1, 2]))]
        if outer and self.chance(0.8):
            terms.append(self.link(source.columns, outer))
        if depth and self.chance(0.25):
            terms.append(self.subquery(scope, "bool", depth - 1, room))
        tail = f"FROM {source.sql}" + (f" WHERE {' AND '.join(terms)}" if terms else "")
        kind = self.random.choice(["plain", "plain", "group", "group", "window", "distinct", "first"])
        # An aggregate of nothing but outer columns would belong to the outer query.
        own = self.scope(source.columns, 0 if outer else depth, [], room)
        if kind == "group":
            values, clauses = self.grouped(own)
            tail += clauses
        else:
            picks = [scope.column() for _ in range(self.random.randint(1, 3))]
            values = [self.perhaps_computed(scope, pick) for pick in picks if pick]
        if kind == "window":
            values += [self.window(own, values) for _ in range(self.random.randint(1, 2))]
        if families:
            values = [Column(Expressions(self.random, values).of(family, 0), family) for family in families]
        columns = [Column(f"c{at}", one.family, one.is_affinity) for at, one in enumerate(values)]
        outputs = ", ".join(f"{one.sql} AS c{at}" for at, one in enumerate(values))
        if kind == "first":
            order = ", ".join(["c0", *([self.total_order(columns[1:])] if columns[1:] else [])])
            firsts = f"SELECT DISTINCT ON (c0) * FROM (SELECT {outputs} {tail}) every ORDER BY {order}"
            return Rows(f"SELECT * FROM ({firsts}) firsts", columns, source.rows)
        return Rows(f"SELECT {'DISTINCT ' * (kind == 'distinct')}{outputs} {tail}", columns, source.rows)

    def perhaps_computed(self, scope: Expressions, column: Column) -> Column:
        return Column(scope.of(column.family), column.family) if self.chance(0.35) else column

    def grouped(self, scope: Expressions) -> tuple[list[Column], str]:
        picks = [scope.column() for _ in range(self.random.choice([0, 1, 1, 1, 2, 3]))]
        keys = list(dict.fromkeys(pick for pick in picks if pick))
        if keys and self.chance(0.2):
            keys[0] = Column(f"({keys[0].sql} IS NULL)", "bool")
        values = keys + [scope.aggregate() for _ in range(self.random.randint(1, 3))]
        listed = ", ".join(key.sql for key in keys)
        if keys and self.chance(0.25):
            forms = ["ROLLUP ({0})", "CUBE ({0})", "GROUPING SETS (({0}), ({1}), ())", "{1}, ROLLUP ({0})"]
            values.append(Column(f"GROUPING({listed})", "int"))
            listed = self.random.choice(forms).format(listed, keys[-1].sql)
        having = f" HAVING {Expressions(self.random, values).of('bool', 1)}" if self.chance(0.25) else ""
        return values, (f" GROUP BY {listed}" if keys else "") + having

    def window(self, scope: Expressions, outputs: list[Column]) -> Column:
        """Rows that tie are alike in every column, so it does not matter which comes first."""
        scope, key, order = Expressions(self.random, scope.columns), scope.column(), scope.column()
        assert key and order
        partition = f"PARTITION BY {key.sql} " if self.chance(0.75) else ""
        start, end = sorted([self.random.randrange(len(FRAMES) - 1), self.random.randrange(1, len(FRAMES))])
        frame = f"BETWEEN {FRAMES[start]} AND {FRAMES[end]}"
        if self.chance(0.6) or any(" OVER " in output.sql for output in outputs):
            ranks = [Column(f"{name}()", "int") for name in ["rank", "dense_rank"]]
            call = self.random.choice(ranks) if self.chance(0.3) else scope.aggregate(is_window=True)
            frames = ["", f" GROUPS {frame}", f" RANGE {frame}" if order.family == "int" else ""]
            ordering = f"ORDER BY {self.total_order([order])}{self.random.choice(frames)}"
            return Column(f"{call.sql} OVER ({partition}{ordering * self.chance(0.7)})", call.family)
        forms = ["lag({})", "lead({}, 2)", "first_value({})", "last_value({})", "nth_value({}, 2)"]
        calls = [
            Column(self.random.choice(forms).format(order.sql), order.family),
            scope.aggregate(None, True),
        ]
        call = self.random.choice([*calls, Column("row_number()", "int"), Column("ntile(3)", "int")])
        over = f"{partition}ORDER BY {self.total_order(scope.columns)} ROWS {frame}"
        return Column(f"{call.sql} OVER ({over})", call.family)

    def link(self, left: list[Column], right: list[Column]) -> str:
        """A condition on both sides, most often that their affinities are equal."""
        first = Expressions(self.random, left).column()
        second = first and Expressions(self.random, right).column(first.family)
        if not first or not second:
            return self.link(left, right) if self.chance(0.8) else "true"
        operator = self.random.choice(["="] * 8 + ["<", "IS NOT DISTINCT FROM"])
        more = f" AND {self.link(left, right)}" if self.chance(0.15) else ""
        return f"{first.sql} {operator} {second.sql}{more}"

    def joined(self, depth: int, outer: list[Column], room: int) -> Rows:
        left = self.item(depth, outer, room)
        for _ in range(self.random.choice([0, 0, 1, 1, 2, 3])):
            kind = self.random.choice(["JOIN"] * 3 + ["LEFT JOIN"] * 2 + ["RIGHT JOIN", "FULL JOIN"])
            is_lateral = depth > 0 and kind in ("JOIN", "LEFT JOIN") and self.chance(0.15)
            rest = max(room // max(left.rows, 1), 1)
            right = self.item(depth, left.columns if is_lateral else outer, rest, is_lateral)
            condition = "true" if is_lateral else self.link(left.columns, right.columns)
            both = left.columns + right.columns
            if self.chance(0.3):
                condition += " AND " + self.scope(both, 0 if is_lateral else depth, [], 6).of("bool", 1)
            rows = max(left.rows * right.rows // 3, left.rows, right.rows)
            left = Rows(f"{left.sql} {kind} {right.sql} ON {condition}", left.columns + right.columns, rows)
        return left

    def item(self, depth: int, outer: list[Column], room: int, is_lateral: bool = False) -> Rows:
        if is_lateral or (depth and self.chance(0.3)):
            query = self.query(depth - 1, outer if is_lateral or self.chance(0.3) else [], room)
            source = Rows(f"{'LATERAL ' * is_lateral}({query.sql})", query.columns, query.rows)
        elif depth and self.chance(0.04):
            name = f"w{next(self.numbers)}"
            query = self.recursive(name, outer)
            source = Rows(f"(WITH RECURSIVE {name} AS ({query.sql}) SELECT * FROM {name})", query.columns, 60)
        elif self.named and self.chance(0.5):
            source = self.random.choice(self.named)
        else:
            fitting = [table for table in self.tables if table.rows <= max(room, 6)]
            table = self.random.choices(fitting, [min(table.rows, 20) + 1 for table in fitting])[0]
            columns = [Column(name, of, name in table.affinity) for name, of in table.columns.items()]
            source = Rows(table.name, columns, table.rows)
        alias = f"t{next(self.numbers)}"
        columns = [Column(f"{alias}.{one.sql}", one.family, one.is_affinity) for one in source.columns]
        return Rows(f"{source.sql} {alias}", columns, source.rows)

    def recursive(self, name: str, outer: list[Column]) -> Rows:
        named, self.named = self.named, []
        seed, other = self.item(0, [], 12), self.item(0, [], 12)
        self.named = named
        first, second = (Expressions(self.random, rows.columns).of("int", 0) for rows in (seed, other))
        previous = [Column(f"{name}.c0", "int")]
        union = self.random.choice(["UNION", "UNION ALL"])
        start = f" WHERE {self.link(seed.columns, outer)}" if outer else ""
        join = (
            f"{self.random.choice(['JOIN', 'LEFT JOIN'])} {other.sql} ON {self.link(previous, other.columns)}"
        )
        sql = (
            f"SELECT {first}::BIGINT AS c0, 0 AS c1 FROM {seed.sql}{start} {union} "
            f"SELECT {second}::BIGINT, {name}.c1 + 1 FROM {name} {join} WHERE {name}.c1 < 2"
        )
        return Rows(sql, [Column("c0", "int"), Column("c1", "int")], 60)

    def subquery(self, scope: Expressions, family: str, depth: int, room: int) -> str:
        outer = scope.columns if self.chance(0.65) else []
        room = room if outer else 300
        if family == "bool" and self.chance(0.35):
            return f"({self.random.choice(['', 'NOT '])}EXISTS ({self.query(depth, outer, room).sql}))"
        if family == "bool" and self.chance(0.8):
            families = [scope.family() for _ in range(self.random.choice([1, 1, 1, 2]))]
            operators = ["IN", "NOT IN"] * 2 + ["< ANY", ">= ALL", "<> ANY"]
            left = ", ".join(scope.of(one, 0) for one in families)
            return (
                f"(({left}) {self.random.choice(operators)} ({self.query(depth, outer, room, families).sql}))"
            )
        if family in AGGREGATES and self.chance(0.6):
            source = self.joined(depth, outer, room)
            condition = self.link(source.columns, outer) if outer else "true"
            aggregate = Expressions(self.random, source.columns).aggregate(family).sql
            return f"(SELECT {aggregate} FROM {source.sql} WHERE {condition})"
        if family == "list":
            query = self.query(depth, outer, room, ["int"])
            return f"ARRAY(SELECT (c0 % 9)::INTEGER FROM ({query.sql}) items ORDER BY c0 DESC LIMIT 4)"
        query = self.query(depth, outer, room, [family])
        return f"(SELECT * FROM ({query.sql}) t{next(self.numbers)} ORDER BY 1 LIMIT 1)"
