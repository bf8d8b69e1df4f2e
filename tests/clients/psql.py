import subprocess

from bench.members import Member


def psql(member: Member, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    """Runs psql until its first error, with rows printed as `a|b`."""
    command = ["psql", member.url, "-X", "-At", "-v", "ON_ERROR_STOP=1", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert not check or done.returncode == 0, done.stderr
    return done
