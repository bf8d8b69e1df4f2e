import os
import re
import sys
from pathlib import Path

from databases import Database

from bench.options import ROOT


def test_the_snippets_in_the_manual_run(members, postgres_programs, node_modules, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{postgres_programs / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("NODE_PATH", str(node_modules))
    commands = {
        "sh": ["bash", "-e"],
        "python": [sys.executable],
        "java": ["java", "-cp", "/usr/share/java/postgresql.jar"],
        "js": ["node"],
    }
    database, printed = Database.at(members[1].url), []
    for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs" / "clients.md").read_text()):
        if language in commands:
            file = Path(f"snippet.{language}")
            file.write_text(code)
            printed.append(database.program(*commands[language], file))
    assert sum("13.75" in text for text in printed) == 5
    assert database.run("SELECT total::float8, (SELECT count(*) FROM trade_keys) FROM spend") == [(13.75, 2)]
