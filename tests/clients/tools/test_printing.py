"""However an expression is bracketed, what `pg_get_expr` prints computes the same."""

import random

import psycopg

COLUMNS = ["a", "b", '"C d"']


def number(draw, depth):
    if depth == 0:
        return draw.choice([*COLUMNS, "2", "-1", "NULL::int4"])
    left, right = number(draw, depth - 1), number(draw, draw.randrange(depth))
    forms = [f"{left} {draw.choice('+-*&|')} {right}", f"- ({left})", f"coalesce({left}, {right})"]
    forms += [f"({left})::bigint", f"({condition(draw, depth - 1)})::int"]
    text = draw.choices(forms, [6, 1, 1, 1, 1])[0]
    return draw.choice([text, f"({text})", f"(({text}))"])


def condition(draw, depth):
    first, second, third = (number(draw, draw.randrange(depth + 1)) for _ in range(3))
    forms = [f"{first} < {second}", f"{first} IS NULL", f"{first} IS DISTINCT FROM {second}"]
    forms += [f"({first}) BETWEEN ({second}) AND ({third})", f"({first}) IN ({second}, {third})"]
    if depth > 0:
        left, right = condition(draw, depth - 1), condition(draw, depth - 1)
        forms = [
            f"{left} AND {right}",
            f"{left} OR {right}",
            f"NOT {left}",
            f"({left}) = ({right})",
            *forms[:1],
        ]
        forms += [f"({left}) IS NULL", f"({left}) IS NOT TRUE"]
    text = draw.choice(forms)
    return draw.choice([text, f"({text})"])


def test_printed_checks_compute_what_was_written(empty):
    draw = random.Random(6)
    written = [condition(draw, 3) for _ in range(80)]
    values = "(VALUES (-2), (0), (3), (NULL))"
    rows = f'{values} a (a), {values} b (b), {values} c ("C d") ORDER BY {", ".join(COLUMNS)}'
    checks = ", ".join(f"CONSTRAINT c{at:03} CHECK ({text})" for at, text in enumerate(written))
    empty.kindred.run(f'CREATE TABLE t (a INTEGER, b INTEGER, "C d" INTEGER, {checks})')
    printed = empty.kindred.run("""
        SELECT pg_get_expr(conbin, conrelid), pg_get_expr(conbin, conrelid, true) FROM pg_constraint
        WHERE conrelid = 't'::regclass ORDER BY conname""")
    with psycopg.connect(empty.postgres.url()) as connection:
        for text, forms in zip(written, printed, strict=True):
            answers = connection.execute(f"SELECT {text}, {', '.join(forms)} FROM {rows}")
            assert all(len(set(answer)) == 1 for answer in answers), (text, *forms)
