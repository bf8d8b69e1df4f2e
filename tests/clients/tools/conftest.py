"""Tools that read the catalog. Where it can, a test does the same on PostgreSQL and compares the results."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from databases import Database, Pair

from bench.members import cluster

SHOP = Path(__file__).with_name("shop.sql")


@pytest.fixture(scope="package")
def new_pair(binary: Path, postgres: str) -> Iterator[Callable[[], Pair]]:
    """Makes an empty database of one name and owner on three members and on PostgreSQL."""
    names = (f"tools_{number}" for number in itertools.count())
    with cluster(binary, size=3, threads=1) as members:
        ours = itertools.cycle([Database.at(member.url) for member in members])
        theirs = Database.at(postgres)
        theirs.run(
            f"CREATE USER kindred SUPERUSER CREATEDB CREATEROLE BYPASSRLS PASSWORD '{theirs.password}'"
        )

        def make() -> Pair:
            name = next(names)
            return Pair(next(ours).create(name), theirs.as_user("kindred").create(name))

        yield make


@pytest.fixture
def empty(new_pair: Callable[[], Pair]) -> Pair:
    return new_pair()


@pytest.fixture(scope="package")
def shop(new_pair: Callable[[], Pair]) -> Pair:
    """Tests leave it as it is."""
    pair = new_pair()
    for database in pair:
        database.run(SHOP.read_text())
    return pair
