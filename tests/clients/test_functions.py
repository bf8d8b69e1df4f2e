"""Compares every function, operator, cast and aggregate that Kindred shares with PostgreSQL.

The forms come from PostgreSQL's own catalog, so a new function is compared without being listed here, and
one that cannot be compared fails the test. Each runs over a table of edge values and over constants, and
must give PostgreSQL's values, result type and SQLSTATEs. KINDRED_EVERY_ROW=1 tries each row by itself too.
"""

import math
import os
import random
import re
from collections import Counter, defaultdict
from functools import cache
from itertools import product

import psycopg
import pytest
from edge_values import BY_ROLE, BY_TYPE, ROLES

SIDE, ARGUMENTS_MAX = 16, 7
EVERY_ROW = bool(os.environ.get("KINDRED_EVERY_ROW"))
KINDS = {name: (name, values) for name, values in BY_TYPE.items()} | BY_ROLE
NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
ROLES_BY_NAME = {name: roles for names, roles in ROLES.items() for name in names.split()}
REFUSED = ("42883", "0A000", "42704", "42601")
ORDER = " ORDER BY n DESC"
# How far floats may differ, as `math.isclose` takes it.
LAST_DIGITS, SUMMED = {"rel_tol": 1e-14}, {"rel_tol": 1e-6, "abs_tol": 1e-9}
BATCH = 25
FLOAT4, FLOAT8, INTERVAL = 700, 701, 1186

# These describe the server or the session, so only the types of their results can agree.
OF_THE_SERVER = re.compile(
    r"now|\w+_timestamp(?<!to_timestamp)(?<!make_timestamp)(?<!extract_timestamp)|version|current_\w+|session_user"
    r"|random\w*|gen_random_uuid|uuidv\d|any_value"
)
# These read or change the catalog or the session. The tests of those compare them.
OF_THE_CATALOG = re.compile(
    r"pg_\w+|has_\w+|\w+_description|to_reg\w+|reg(class|type|proc|procedure|namespace|role)|(next|curr|last|set)val"
    r"|acl\w+|enum_\w+|inet_\w+|format_type|oidvectortypes|set_config|current_setting|row_security_active"
    r"|txid_\w+|row_to_json|jsonb?_to_record(set)?"
)
# The differences that docs/sql.md lists, as they are spelled with constants.
DOCUMENTED = re.compile(
    r"""'Nowhere'.*infinity|^"right".*-2147483648|^"array_position".*, .*, \(NULL|'NaN'.* AS numeric\(12"""
    r"""|"char"\) AS char\(|oidvector\) AS \w+\[|^"to_char".*::interval.*IYYY"""
)
# An aggregate of any type sees these as it sees another type that is compared.
HELD_ALIKE = {
    "varchar",
    "varchar(3)",
    "name",
    '"char"',
    "char(3)",
    "time(1)",
    "timestamp(3)",
    "timestamptz(0)",
}
ANY_ITEM = ("anyelement", "anynonarray", "anycompatible", "anycompatiblenonarray")
ANY_ARRAY = ("anyarray", "anycompatiblearray")

TYPE_NAMES = """ARRAY(SELECT CASE WHEN t.typname = 'char' THEN '"char"'
    WHEN t.typname LIKE '\\_%' THEN substr(t.typname, 2) || '[]' ELSE t.typname END
    FROM unnest({}) WITH ORDINALITY AS a (oid, at) JOIN pg_type t USING (oid) ORDER BY at)"""
FUNCTIONS = f"""SELECT proname, prokind, proretset, provariadic <> 0, pronargdefaults,
    {TYPE_NAMES.format("proargtypes")},
    EXISTS (SELECT FROM pg_aggregate WHERE aggfnoid = p.oid AND aggkind <> 'n')
    FROM pg_proc p WHERE pronamespace = 'pg_catalog'::regnamespace ORDER BY oid"""
OPERATORS = f"SELECT oprname, {TYPE_NAMES.format('ARRAY[oprleft, oprright]')} FROM pg_operator ORDER BY oid"
FAILURES = """CREATE FUNCTION failures(query text, count int) RETURNS TABLE (n int, state text)
    LANGUAGE plpgsql AS $$
    BEGIN FOR at IN 0..count - 1 LOOP
        BEGIN EXECUTE query || ' WHERE n = ' || at;
        EXCEPTION WHEN OTHERS THEN n := at; state := SQLSTATE; RETURN NEXT; END;
    END LOOP; END $$"""


@cache
def value(kind, position, row):
    """The first two arguments meet in every pair, and later ones at random."""
    values = [*KINDS[kind][1], None]
    assert len(values) <= SIDE, kind
    at = (
        (row % SIDE, row // SIDE)[position]
        if position < 2
        else random.Random(row * 9 + position).randrange(99)
    )
    return values[at % len(values)]


def constant(kind, text):
    quoted = "NULL" if text is None else "'" + text.replace("'", "''") + "'"
    return f"({quoted}::{KINDS[kind][0] if kind in KINDS else kind})"


def over_columns(template, kinds):
    return template.format(*(f"c{NUMBERS[kind]}_{at}" for at, kind in enumerate(kinds)))


def answer(connection, query):
    """The types and rows of the result as text, or the SQLSTATE."""
    try:
        result = connection.execute(query.encode()).pgresult
    except psycopg.Error as error:
        assert error.sqlstate, f"{query}: {error}"
        return error.sqlstate
    columns = range(result.nfields)
    rows = [[result.get_value(row, column) for column in columns] for row in range(result.ntuples)]
    return [result.ftype(column) for column in columns], rows


def agree(ours, theirs, tolerance):
    if ours == theirs or isinstance(ours, str) or isinstance(theirs, str):
        return ours == theirs

    def same(oid, one, other):
        are_floats = oid in (FLOAT4, FLOAT8) and one and other and tolerance
        return one == other or are_floats and math.isclose(float(one), float(other), **tolerance)

    alike = ours[0] == theirs[0] and len(ours[1]) == len(theirs[1])
    return alike and all(
        all(map(same, ours[0], one, other)) for one, other in zip(ours[1], theirs[1], strict=True)
    )


class Pair:
    """A connection to each, and the differences found so far."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs, self.differences, self.compared = ours, theirs, [], 0
        self.types = {}
        # Outputs that should not fail, by the rest of their query.
        self.waiting = defaultdict(list)

    def prepare(self, forms, options):
        """Makes the table `edges`, with a column for each kind and position that `forms` read."""
        columns = sorted({(kind, at) for _, kinds in forms for at, kind in enumerate(kinds)})
        spelled = "".join(f", c{NUMBERS[kind]}_{at} {KINDS[kind][0]}" for kind, at in columns)
        rows = [[row, *(value(kind, at, row) for kind, at in columns)] for row in range(SIDE * SIDE)]
        for connection, suffix in ((self.ours, options), (self.theirs, "")):
            connection.execute("DROP TABLE IF EXISTS edges")
            connection.execute(f"CREATE TABLE edges (n int PRIMARY KEY{spelled}) {suffix}")
            with connection.cursor().copy("COPY edges FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)

    def has_type(self, name):
        if name not in self.types:
            self.types[name] = answer(self.ours, f"SELECT NULL::{name}") not in REFUSED
        return self.types[name]

    def knows(self, template, types):
        call = template.replace(ORDER, "").format(*(constant(name, None) for name in types))
        return answer(self.ours, f"SELECT {call} WHERE false") not in REFUSED

    def check(self, query, tolerance=None):
        ours, theirs = answer(self.ours, query), answer(self.theirs, query)
        if agree(ours, theirs, tolerance):
            return True
        if not isinstance(ours, str) and not isinstance(theirs, str) and ours[0] == theirs[0]:
            unequal = [pair for pair in zip(ours[1], theirs[1], strict=False) if pair[0] != pair[1]]
            ours, theirs = unequal[0] if unequal else (len(ours[1]), len(theirs[1]))
        self.differences.append(f"{query[:200]}\n    gave {str(ours)[:200]}\n    not  {str(theirs)[:200]}")
        return False

    def check_together(self, outputs, rest, tolerance=None):
        for start in range(0, len(outputs), BATCH):
            batch = outputs[start : start + BATCH]
            query = f"SELECT {', '.join(batch)} {rest}"
            theirs = answer(self.theirs, query)
            # An error in one output would hide the others.
            if isinstance(theirs, str) or not agree(answer(self.ours, query), theirs, tolerance):
                for output in batch:
                    self.check(f"SELECT {output} {rest}", tolerance)

    def compare(self, template, kinds, source="{} FROM edges"):
        """`template` has a `{}` for each argument, and `source` one for the call."""
        self.compared += 1
        count = SIDE ** min(len(kinds), 2)
        tolerance = LAST_DIGITS if re.match(r'"(cbrt|a(sin|cos|tan)h)"|\|\|/', template) else None
        call = source.format(over_columns(template, kinds))
        order = "ORDER BY n, ordinality" if "ORDINALITY" in source else "ORDER BY n"
        failures, theirs = {}, answer(self.theirs, f"SELECT n, {call} WHERE n < {count} {order}")
        if isinstance(theirs, str):
            failures = dict(self.theirs.execute("SELECT * FROM failures(%s, %s)", [f"SELECT {call}", count]))

        def is_among(rows):
            return f"substr('{''.join('01'[row in rows] for row in range(count))}', n + 1, 1) = '1'"

        def among(rows):
            return f"SELECT n, {call} WHERE {is_among(rows)} {order}"

        def spelled(row):
            return template.format(*(constant(kind, value(kind, at, row)) for at, kind in enumerate(kinds)))

        compared = {row for row in range(count) if not DOCUMENTED.search(spelled(row))}
        good, failures = compared - set(failures), {row: failures[row] for row in compared & set(failures)}
        theirs = answer(self.theirs, among(good)) if isinstance(theirs, str) else theirs
        # PostgreSQL can choose no form for these types, though Kindred may.
        if theirs == "42725":
            return
        # Kindred has no infinite intervals.
        if theirs[0][1] == INTERVAL:
            good -= {int(n) for n, result, *_ in theirs[1] if result and b"infinity" in result}
        chance = random.Random(template)
        alone = list(
            {state: row for row, state in chance.sample(sorted(failures.items()), len(failures))}.values()
        )
        sample = chance.sample(sorted(good), min(len(good), 2))
        if EVERY_ROW or tolerance or "ORDINALITY" in source:
            alone += [*failures, *good] if EVERY_ROW else sample
            if good:
                self.check(among(good), tolerance)
        elif good:
            output = over_columns(template, kinds)
            guarded = output if len(good) == count else f"CASE WHEN {is_among(good)} THEN {output} END"
            self.waiting[f"FROM edges WHERE n < {count} ORDER BY n"].append(guarded)
            self.waiting[""] += map(spelled, sample)
        for call in dict.fromkeys(map(spelled, alone)):
            if not self.check(
                f"SELECT * FROM {call}" if "ORDINALITY" in source else f"SELECT {call}", tolerance
            ):
                break

    def finish(self, at_least):
        for rest, outputs in self.waiting.items():
            self.check_together(outputs, rest)
        assert not self.differences, "\n".join([*self.differences, f"{len(self.differences)} differences"])
        assert self.compared >= at_least


@pytest.fixture(scope="module")
def reference(postgres):
    with psycopg.connect(postgres, autocommit=True) as first:
        first.execute("DROP DATABASE IF EXISTS functions")
        first.execute(
            "CREATE DATABASE functions TEMPLATE template0 ENCODING utf8"
            " LOCALE_PROVIDER builtin BUILTIN_LOCALE 'C.UTF-8'"
        )
    with psycopg.connect(postgres, dbname="functions", autocommit=True, prepare_threshold=None) as connection:
        connection.execute(FAILURES)
        yield connection


@pytest.fixture
def pair(members, reference):
    with members[0].connect() as ours:
        ours.prepare_threshold = None
        for connection in (ours, reference):
            connection.execute("SET TIME ZONE 'America/New_York'")
        yield Pair(ours, reference)


def instances(types):
    """Lists of concrete types, in place of those that stand for any type."""
    if not any(name.startswith("any") for name in types):
        return [types]
    has_arrays = any(name in ANY_ARRAY for name in types)
    items = (
        ["int4", "text", "numeric"]
        if has_arrays
        else list(BY_TYPE)
        if len(types) == 1
        else ["int4", "text", "bool", "char(3)", "jsonb"]
    )
    stands_for = dict.fromkeys(("any", *ANY_ITEM), "{}") | dict.fromkeys(ANY_ARRAY, "{}[]")
    return [[stands_for.get(name, name).format(item) for name in types] for item in items]


def kinds_of(name, types):
    roles, seen, kinds = ROLES_BY_NAME.get(name, {}), Counter(), []
    if name == "to_char":
        is_number = types[0] in ("int4", "int8", "float4", "float8", "numeric")
        roles = (
            {"text": "digits", "numeric": "exact", "float8": "float", "float4": "float", "int8": "small8"}
            if is_number
            else {"text": "calendar"}
        )
    for own in types:
        listed = roles.get(own, own).split()
        kinds.append(listed[min(seen[own], len(listed) - 1)])
        seen[own] += 1
    return kinds


def shared(pair, candidates):
    """Of (name, template, types), the templates and kinds of those that Kindred knows."""
    forms = []
    for name, template, types in dict.fromkeys(
        (name, template, tuple(types)) for name, template, types in candidates
    ):
        # Most of PostgreSQL's functions take types that Kindred lacks, such as `internal`.
        if (
            OF_THE_CATALOG.fullmatch(name)
            or not all(pair.has_type(own) for own in types)
            or not pair.knows(template, types)
        ):
            continue
        if not all(own in BY_TYPE for own in types) or len(types) > ARGUMENTS_MAX:
            if not any(own.startswith("reg") for own in types):
                pair.differences.append(f"{name}{types} has no edge values")
        elif OF_THE_SERVER.fullmatch(name):
            pair.check(f"SELECT {template.format(*(constant(own, None) for own in types))} LIMIT 0")
        else:
            forms.append((template, kinds_of(name, types)))
    return forms


def calls(reference, wanted_kind, wanted_sets=False):
    for name, kind, is_set, is_variadic, defaults, types, is_ordered in reference.execute(
        FUNCTIONS
    ).fetchall():
        if (kind, is_set) != (wanted_kind, wanted_sets):
            continue
        shapes = [types[: len(types) - dropped] for dropped in range(defaults + 1)]
        if is_variadic:
            shapes = [types[:-1] + [types[-1].removesuffix("[]")] * count for count in (1, 2)]
        for own in (instance for shape in shapes for instance in instances(shape)):
            slots = [f"{{{at}}}" for at in range(len(own))]
            if is_ordered:
                yield name, f"{name}({'0.4' * (len(own) - 1)}) WITHIN GROUP (ORDER BY {{0}})", own[-1:]
            else:
                order = ORDER if name.endswith("_agg") else ""
                yield name, f'"{name}"({", ".join(slots) or ("*" if kind == "a" else "")}{order})', own


REPLICATED = "WITH (replicated = true)"


def test_functions(pair):
    forms = shared(pair, calls(pair.theirs, "f"))
    pair.prepare(forms, REPLICATED)
    for form in forms:
        pair.compare(*form)
    pair.finish(at_least=400)


def test_functions_that_return_rows(pair):
    forms = shared(pair, calls(pair.theirs, "f", wanted_sets=True))
    pair.prepare(forms, REPLICATED)
    for template, kinds in forms:
        pair.compare(template, kinds, "f.* FROM edges, LATERAL {} WITH ORDINALITY AS f")
    pair.finish(at_least=30)


def test_operators(pair):
    candidates = []
    for symbol, types in pair.theirs.execute(OPERATORS).fetchall():
        template = f"{{}} {symbol} {{}}" if len(types) == 2 else f"{symbol} {{}}"
        candidates += [(symbol, template, own) for own in instances(types)]
        if types == ["numeric", "numeric"]:
            candidates += [
                (symbol, template, ["numeric(12,2)", other]) for other in ("numeric(12,2)", "int4")
            ]
    forms = shared(pair, candidates)
    pair.prepare(forms, REPLICATED)
    for form in forms:
        pair.compare(*form)
    pair.finish(at_least=400)


def test_casts(pair):
    pair.prepare([("", [kind]) for kind in BY_TYPE], REPLICATED)
    for source, target in product(BY_TYPE, BY_TYPE):
        template = f"CAST({{}} AS {target})"
        probe = f"SELECT {template.format(constant(source, None))}"
        if isinstance(answer(pair.theirs, probe), str):
            pair.check(probe)
        else:
            pair.compare(template, [source])
    pair.finish(at_least=400)


def test_aggregates(pair):
    """Over groups of one repeated value, and mixed groups in which no two spellings are equal."""
    candidates = calls(pair.theirs, "a")
    forms = shared(pair, (call for call in candidates if not set(call[2]) & HELD_ALIKE))
    pair.prepare(forms, "")
    outputs = [f"{over_columns(*form)} FILTER (WHERE n <> 3)" for form in forms]
    for rest in (
        f"FROM edges WHERE n < 48 GROUP BY n % {SIDE} ORDER BY n % {SIDE}",
        f"FROM edges WHERE n < 96 AND n % {SIDE} IN (1, 3, 5, 6, 7) GROUP BY n / 32 ORDER BY n / 32",
    ):
        pair.check_together(outputs, rest, SUMMED)
    pair.compared = len(outputs)
    pair.finish(at_least=150)
