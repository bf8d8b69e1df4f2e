"""These tests drive the binary that KINDRED_BINARY names, with clients that Kindred does not control."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from bench import postgres as reference
from bench.members import Member, cluster
from bench.options import CACHE


@pytest.fixture(scope="session")
def binary() -> Path:
    return Path(os.environ.get("KINDRED_BINARY", "target/debug/kindred")).resolve(strict=True)


@pytest.fixture(scope="module")
def members(binary: Path) -> Iterator[list[Member]]:
    with cluster(binary, size=3, threads=1) as started:
        yield started


@pytest.fixture(scope="session")
def postgres_programs() -> Iterator[Path]:
    """The folder that holds PostgreSQL 18's bin/. KINDRED_POSTGRES may name one."""
    given = os.environ.get("KINDRED_POSTGRES")
    with reference.installed(Path(given) if given else None) as prefix:
        yield prefix


@pytest.fixture(scope="session")
def postgres(postgres_programs: Path) -> Iterator[str]:
    """The URL of a PostgreSQL 18."""
    with reference.server(postgres_programs) as url:
        yield url


@pytest.fixture(scope="session")
def node_modules() -> Path:
    """Installs node-postgres."""
    folder = CACHE / "node"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).parent / "node" / "package.json", folder)
    subprocess.run(["npm", "install", "--silent", "--no-audit", "--ignore-scripts"], cwd=folder, check=True)
    return folder / "node_modules"
