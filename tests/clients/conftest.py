"""These tests drive the binary that KINDRED_BINARY names, with clients that Kindred does not control."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from bench import postgres as reference
from bench.members import Member, cluster


@pytest.fixture(scope="session")
def binary() -> Path:
    return Path(os.environ.get("KINDRED_BINARY", "target/debug/kindred")).resolve(strict=True)


@pytest.fixture(scope="module")
def members(binary: Path) -> Iterator[list[Member]]:
    with cluster(binary, size=3, threads=1) as started:
        yield started


@pytest.fixture(scope="session")
def postgres() -> Iterator[str]:
    """The URL of a PostgreSQL 18. KINDRED_POSTGRES may name a folder that holds bin/postgres."""
    given = os.environ.get("KINDRED_POSTGRES")
    with reference.installed(Path(given) if given else None) as prefix, reference.server(prefix) as url:
        yield url
