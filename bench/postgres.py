"""A throw-away PostgreSQL with its default durability, from conda-forge."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def installed(given: Path | None) -> Iterator[Path]:
    """The folder that holds `bin/postgres`: the given one, or else a new one that any user can read."""
    if given:
        yield given
        return
    if not shutil.which("micromamba"):
        raise SystemExit("Install micromamba, or name a folder that holds bin/postgres with --postgres.")
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        Path(folder).chmod(0o755)
        prefix = Path(folder, "programs")
        command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", "postgresql=18"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        yield prefix


@contextmanager
def server(prefix: Path) -> Iterator[str]:
    """Gives its URL."""
    with tempfile.TemporaryDirectory(prefix="postgres-") as name, socket.socket() as probe:
        folder, password = Path(name), os.urandom(16).hex()
        (folder / "password").write_text(password)
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()

        def run(program: str, *arguments: str) -> None:
            command = [str(prefix / "bin" / program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        locale = ["--encoding=UTF8", "--locale=C", "--locale-provider=builtin", "--builtin-locale=C.UTF-8"]
        run("initdb", "--username=postgres", "--auth=scram-sha-256", "--pwfile=password", *locale)
        options = f"-p {port} -k '' -c shared_buffers=2GB -c max_wal_size=8GB -c timezone=UTC -c jit=off"
        run("pg_ctl", "-w", "-l", "log", "-o", options, "start")
        try:
            yield f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres?sslmode=disable"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
