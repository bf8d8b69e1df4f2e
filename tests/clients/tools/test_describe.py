"""psql's commands, in versions 15 and 18, and the standard's views."""

import shutil

import pytest

SAME_AS_POSTGRES = [
    r"\d",
    r"\d customer",
    r"\d+ customer",
    r"\d+ sales.line",
    r"\d sales.order",
    r'\d+ "Audit Trail".*',
    r"\d big_spender",
    r"\d customer_id_seq",
    r"\d sales.order_id_seq",
    r"\d customer_active_names",
    r"\d+ sales.order_invoice",
    r"\dt",
    r"\dt sales.*",
    r"\dv",
    r"\di sales.*",
    r"\ds sales.*",
    r"\dn+ sales",
    r"\du kindred",
    r"\df",
    r"\dT+ sales.*",
    r"\dp sales.*",
    r"\dd sales.*",
    r"\dD",
    r"\dm",
    r"\dy",
]


@pytest.fixture(params=["15", "18"])
def psql(request, postgres_programs):
    program = postgres_programs / "bin" / "psql" if request.param == "18" else shutil.which("psql")
    return lambda database, *arguments, **rest: database.program(
        program, "-X", "-v", "ON_ERROR_STOP=1", *arguments, **rest
    )


def test_descriptions_are_those_of_postgres(psql, shop):
    script = "".join(f"\\echo '{command[1:]}'\n{command}\n" for command in SAME_AS_POSTGRES)
    assert psql(shop.kindred, given=script) == psql(shop.postgres, given=script)


def test_lists_name_what_there_is(psql, shop):
    def rows(command):
        return [line.split("|") for line in psql(shop.kindred, "-At", "-c", command).splitlines()]

    assert [row[0] for row in rows(r"\dn")] == ["Audit Trail", "kindred", "public", "sales"]
    assert [row[:3] for row in rows(rf"\l+ {shop.kindred.name}")] == [[shop.kindred.name, "kindred", "UTF8"]]
    [customer] = rows(r"\dt+")
    assert customer[-2].endswith(("bytes", "kB")) and customer[-1] == "People who buy"
    assert ["pg_catalog", "upper", "text", "text", "func"] in rows(r"\df upper")
    assert "FROM sales.spend WHERE total > 100;" in psql(shop.kindred, "-c", r"\d+ big_spender")


def test_a_script_is_one_transaction_and_files_go_both_ways(psql, empty, tmp_path):
    rows, back, script = tmp_path / "in.csv", tmp_path / "out.csv", tmp_path / "load.sql"
    rows.write_text('id,note\n1,"a, ""b"""\n2,\n')
    script.write_text(
        "CREATE TABLE note (id INTEGER PRIMARY KEY, note TEXT) WITH (affinity = 'note', backups = 2);\n"
        f"\\copy note FROM '{rows}' CSV HEADER\nSELECT 1 / :divisor;\n"
    )
    with pytest.raises(AssertionError, match="division by zero"):
        psql(empty.kindred, "-v", "divisor=0", "-1", "-f", script)
    psql(empty.kindred, "-v", "divisor=1", "-1", "-f", script)
    psql(empty.kindred, "-c", f"\\copy (SELECT * FROM note ORDER BY id) TO '{back}' CSV HEADER")
    assert back.read_text() == rows.read_text()
    assert "Options: affinity=note, backups=2" in psql(empty.kindred, "-c", r"\d+ note")


@pytest.mark.parametrize(
    ("view", "schema", "left_out"),
    [
        ("tables", "table_schema", "is_insertable_into"),
        ("columns", "table_schema", "is_updatable"),
        ("sequences", "sequence_schema", ""),
        ("table_constraints", "table_schema", ""),
        ("check_constraints", "constraint_schema", ""),
        ("key_column_usage", "table_schema", ""),
        ("referential_constraints", "constraint_schema", ""),
        ("constraint_column_usage", "table_schema", ""),
        ("constraint_table_usage", "table_schema", ""),
        ("view_table_usage", "view_schema", ""),
        ("view_column_usage", "view_schema", ""),
        ("table_privileges", "table_schema", ""),
        ("column_privileges", "table_schema", ""),
    ],
)
def test_the_standard_views_are_those_of_postgres(shop, view, schema, left_out):
    """PostgreSQL can write through a simple view, and says so in the columns that are left out."""
    names = shop.postgres.run(
        f"SELECT attname FROM pg_attribute WHERE attrelid = 'information_schema.{view}'::regclass"
    )
    columns = ", ".join(name for [name] in names if name != left_out)
    condition = f"{schema} IN ('public', 'sales', 'Audit Trail')"
    query = f"SELECT {columns} FROM information_schema.{view} WHERE {condition}"
    ours, theirs = (sorted(database.run(query), key=repr) for database in shop)
    assert ours == theirs != []


def test_every_system_relation_can_be_read_and_has_the_columns_of_postgres(shop):
    query = """
        SELECT c.oid::regclass::text, array_agg(attname::text ORDER BY attnum)
        FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
        WHERE relnamespace IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace) GROUP BY 1"""
    ours, theirs = (dict(database.run(query)) for database in shop)
    assert len(ours) > 100
    ours["pg_database"].remove("daticulocale")
    assert ours == {name: theirs[name] for name in ours}
    shop.kindred.run("".join(f"SELECT * FROM {name};" for name in ours))


def test_built_in_types_are_those_of_postgres(shop):
    query = """
        SELECT oid, typname, typlen, typbyval, typtype, typcategory, typispreferred, typinput::text,
               typreceive::text, typalign, typstorage, typcollation, format_type(oid, NULL),
               format_type(oid, -1)
        FROM pg_type WHERE oid < 10000"""
    ours, theirs = (set(database.run(query)) for database in shop)
    assert len(ours) > 50
    assert ours - theirs == set()
