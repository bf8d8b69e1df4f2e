import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def site(tmp_path):
    return shutil.copytree(Path(__file__).with_name("django_site"), tmp_path / "site")


def manage(database, site, *arguments):
    return database.program(
        sys.executable, "-m", "django", *arguments, "--settings=settings", PYTHONPATH=str(site)
    )


def test_migrations_run_both_ways_and_the_site_passes_its_tests(empty, site):
    database, models = empty.kindred, site / "library" / "models.py"
    manage(database, site, "makemigrations")
    manage(database, site, "test", "library")
    manage(database, site, "migrate", "library")
    database.run("INSERT INTO library_author (name, details) VALUES ('Keats', '{}')")
    changed = models.read_text().replace("max_length=40, unique=True", "max_length=60")
    models.write_text(
        changed.replace("    details =", "    born = models.IntegerField(default=7)\n    details =")
    )
    manage(database, site, "makemigrations")
    manage(database, site, "migrate", "library")
    assert database.run("SELECT name, born FROM library_author") == [("Keats", 7)]
    manage(database, site, "migrate", "library", "zero")
    assert database.run("SELECT tablename FROM pg_tables WHERE tablename LIKE 'library%'") == []


def test_inspectdb_writes_what_it_does_for_postgres(shop, site):
    ours, theirs = (manage(database, site, "inspectdb", "--include-views") for database in shop)
    assert ours == theirs
    assert "class Customer(models.Model):" in ours
