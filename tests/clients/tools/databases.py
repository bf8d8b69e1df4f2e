import os
import subprocess
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import psycopg


@dataclass(frozen=True)
class Database:
    host: str
    port: int
    user: str
    password: str
    name: str

    @classmethod
    def at(cls, url: str) -> Self:
        parts = psycopg.conninfo.conninfo_to_dict(url)
        return cls(parts["host"], int(parts["port"]), parts["user"], parts["password"], parts["dbname"])

    def url(self, scheme: str = "postgresql") -> str:
        return f"{scheme}://{self.user}:{self.password}@{self.host}:{self.port}/{self.name}"

    def as_user(self, user: str) -> Self:
        return replace(self, user=user)

    def create(self, name: str) -> Self:
        self.run(f"CREATE DATABASE {name}")
        return replace(self, name=name)

    def run(self, sql: str) -> list[tuple]:
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def program(self, *command: object, given: str = "", **variables: str) -> str:
        """Runs a program that finds the database through the `PG*` variables, and gives its output."""
        variables |= {"PGHOST": self.host, "PGPORT": str(self.port), "PGDATABASE": self.name}
        variables |= {"PGUSER": self.user, "PGPASSWORD": self.password}
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | variables,
            input=given,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


class Pair(NamedTuple):
    kindred: Database
    postgres: Database
