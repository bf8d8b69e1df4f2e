import re

import pytest

PLACED = """
    CREATE TABLE trade (id BIGINT PRIMARY KEY, "Buyer" BIGINT, price REAL)
        WITH (affinity = '"Buyer"', backups = 2);
    CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT) WITH (replicated = true);
    INSERT INTO trade SELECT n, n % 7, n FROM generate_series(1, 500) n;
    INSERT INTO product VALUES (1, 'tea');"""

# Each view's text names something that has changed since.
RENAMED = """
    CREATE TYPE mood AS ENUM ('calm');
    CREATE SEQUENCE counter;
    CREATE TABLE a (id INTEGER PRIMARY KEY, n INTEGER DEFAULT nextval('counter') + 1,
        m mood DEFAULT 'calm'::mood);
    INSERT INTO a (id) VALUES (1), (2);
    ALTER TABLE a ADD CONSTRAINT small CHECK (n < 3) NOT VALID;
    CREATE INDEX ON a ((n + 1));
    CREATE VIEW whole AS SELECT * FROM a;
    CREATE VIEW named (x, y) AS SELECT public.a.id, a.n FROM public.a WHERE m = 'calm'::mood;
    CREATE VIEW hidden AS WITH a AS (SELECT id + 10 AS id FROM a), b AS (SELECT 1) SELECT * FROM a;
    CREATE VIEW by_key AS SELECT id, n FROM whole UNION ALL SELECT id, id FROM hidden;
    CREATE TABLE keyed (id INTEGER PRIMARY KEY, name TEXT);
    CREATE VIEW grouped AS SELECT id, name, count(*) FROM keyed GROUP BY id;
    CREATE SCHEMA moved;
    ALTER TABLE a RENAME n TO "select";
    ALTER TABLE a ADD COLUMN n TEXT;
    ALTER TABLE a RENAME TO b;
    ALTER TABLE b SET SCHEMA moved;
    ALTER TYPE mood RENAME TO temper;
    ALTER SEQUENCE counter SET SCHEMA moved;"""


@pytest.fixture
def dump(postgres_programs):
    def run(database, *arguments, **variables):
        text = database.program(postgres_programs / "bin" / "pg_dump", *arguments, **variables)
        return re.sub(r"(?m)^(\\(un)?restrict |--).*\n", "", text)

    return run


@pytest.fixture
def restore(postgres_programs):
    psql = postgres_programs / "bin" / "psql"
    return lambda database, text: database.program(psql, "-X", "-v", "ON_ERROR_STOP=1", given=text)


def comparable(text):
    """Rows come in any order, and a view's query keeps the layout that it was written in."""
    return sorted(re.sub(r"(?s)(CREATE VIEW \S+ AS).*?;", r"\1", text).split())


def test_the_dump_is_that_of_postgres(shop, dump):
    assert comparable(dump(shop.kindred)) == comparable(dump(shop.postgres))


def test_each_restores_the_dump_of_the_other(shop, empty, dump, restore):
    restore(empty.kindred, dump(shop.postgres))
    restore(empty.postgres, dump(shop.kindred))
    assert (
        comparable(dump(empty.kindred)) == comparable(dump(empty.postgres)) == comparable(dump(shop.postgres))
    )
    for database in empty:
        assert database.run("SELECT email FROM big_spender") == [("ada@example.com",)]
        insert = 'INSERT INTO sales."order" (customer_id) VALUES (2) RETURNING id, invoice'
        assert database.run(insert) == [(4, 1030)]


def test_placement_is_kept_or_left_out(empty, new_pair, dump, restore, postgres_programs, tmp_path):
    empty.kindred.run(PLACED)
    copy, archive = new_pair().kindred, tmp_path / "archive"
    dump(empty.kindred, "--format=custom", "--file", archive)
    copy.program(postgres_programs / "bin" / "pg_restore", "--exit-on-error", "--dbname", copy.name, archive)
    assert copy.run("SELECT relname, reloptions FROM pg_class WHERE reloptions IS NOT NULL ORDER BY 1") == [
        ("product", ["replicated=true"]),
        ("trade", ['affinity="Buyer"', "backups=2"]),
    ]
    restore(empty.postgres, dump(empty.kindred, "--inserts", PGOPTIONS="-c kindred.show_placement=off"))
    for database in (copy, empty.postgres):
        assert database.run("SELECT count(*), sum(price) FROM trade") == [(500, 125250)]


def test_definitions_keep_their_meaning_after_renames(empty, new_pair, dump, restore):
    def contents(database):
        views = ["whole", "named", "hidden", "by_key", "grouped"]
        columns = """SELECT table_name, column_name, data_type FROM information_schema.columns
            WHERE table_schema = 'public'"""
        return [sorted(database.run(query)) for query in [columns, *(f"SELECT * FROM {v}" for v in views)]]

    for database in empty:
        database.run(RENAMED)
    for copy in new_pair():
        restore(copy, dump(empty.kindred))
        assert contents(copy) == contents(empty.postgres)
        assert copy.run("SELECT convalidated FROM pg_constraint WHERE conname = 'small'") == [(False,)]


def test_owners_grants_and_policies_are_dumped(empty, dump):
    for database in empty:
        database.run("""
            CREATE ROLE "dump reader";
            CREATE TABLE secret (id INTEGER PRIMARY KEY, tenant TEXT, note TEXT);
            CREATE SEQUENCE ticket;
            ALTER SEQUENCE ticket OWNER TO "dump reader";
            GRANT SELECT, UPDATE (note) ON secret TO "dump reader" WITH GRANT OPTION;
            ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO "dump reader";
            ALTER TABLE secret ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON secret FOR UPDATE TO "dump reader"
                USING (tenant = 'a') WITH CHECK (id > 0);""")
    assert dump(empty.kindred) == dump(empty.postgres)
