"""A local cluster of real `kindred serve` processes, for the benchmark and the client tests."""

import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg.rows import TupleRow


class Member:
    """One process. It picks free ports, and keeps its peer address across restarts."""

    def __init__(self, command: list[str], folder: Path, password: str) -> None:
        self.command = [*command, "--name", folder.name, "--data", str(folder)]
        self.folder = folder
        self.log = folder.with_suffix(".log")
        self.password = password
        self.addresses = {"peer": "127.0.0.1:0"}

    def spawn(self) -> None:
        ports = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--peer-listen", self.addresses["peer"]]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.command, *ports, "--supervised"],
                env=os.environ | {"KINDRED_PASSWORD": self.password, "KINDRED_CLUSTER_SECRET": self.password},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def await_ready(self) -> None:
        for line in self.process.stdout or []:
            if line.startswith("Ready:"):
                self.addresses = dict(pair.split("=") for pair in line.split()[1:])
                return
        raise RuntimeError(f"the member did not start:\n{self.log.read_text()}")

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    @property
    def url(self) -> str:
        return f"postgresql://kindred:{self.password}@{self.addresses['sql']}/kindred?sslmode=disable"

    def connect(self) -> psycopg.Connection[TupleRow]:
        return psycopg.connect(self.url, autocommit=True)

    def disk_bytes(self) -> int:
        # A file may go while it is being counted, which du reports and survives.
        usage = subprocess.run(["du", "-sk", str(self.folder)], capture_output=True, check=False)
        return 1024 * int(usage.stdout.split()[0])

    def resident_bytes(self) -> int:
        return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)]))


def add_member(members: list[Member], binary: Path, threads: int, folder: Path, password: str) -> None:
    join = ["--join", members[0].addresses["peer"]] if members else []
    command = [str(binary), "serve", "--threads", str(threads), *join]
    member = Member(command, folder / f"member-{len(members) + 1}", password)
    member.spawn()
    members.append(member)
    member.await_ready()


@contextmanager
def cluster(
    binary: Path, size: int, threads: int | list[int], parent: Path | None = None
) -> Iterator[list[Member]]:
    """Runs `size` members in a temporary folder under `parent`. A list gives each its own `threads`."""
    members: list[Member] = []
    password = secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="kindred-", dir=parent) as folder:
        try:
            for own_threads in threads if isinstance(threads, list) else [threads] * size:
                add_member(members, binary, own_threads, Path(folder), password)
            yield members
        finally:
            for member in members:
                member.kill()
