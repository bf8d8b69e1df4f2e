"""Kindred, as a client sees it: loaded by one COPY, asked over the wire, and written to before every run."""

import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.rows import TupleRow

from bench.data import BUYER, SQL_TYPES, TRADE, Dataset, Table
from bench.measure import Figures, Job, answer, difference
from bench.members import cluster

Connection = psycopg.Connection[TupleRow]

COPY_CHUNK_BYTES = 1 << 18


@dataclass
class KindredFigures(Figures):
    rows_sent: dict[str, int] = field(default_factory=dict)
    copy_seconds: float = 0
    # Of `trade`: its plain Arrow columns, its primary copies, and how many times each row is held.
    arrow_bytes: int = 0
    primary_bytes: int = 0
    copies: float = 0
    # How much all members' resident memory grew between the start of the COPY and the last query.
    resident_bytes: int = 0


def measure(job: Job, binary: Path, size: int, member_threads: int) -> KindredFigures:
    figures = KindredFigures(subprocess.check_output([binary, "--version"], text=True).split()[-1])
    dataset = job.dataset
    figures.arrow_bytes = dataset.rows(TRADE).nbytes
    with cluster(binary, size, member_threads, dataset.cache) as members, members[0].connect() as connection:
        for table in job.tables():
            resident_before = sum(member.resident_bytes() for member in members)
            figures.copy_seconds = load(connection, dataset, table)
        time_queries(connection, job, figures)
        figures.resident_bytes = sum(member.resident_bytes() for member in members) - resident_before

        for query in job.queries:
            last_line = connection.execute(f"EXPLAIN ANALYZE {query.sql}").fetchall()[-1][0]
            figures.rows_sent[query.name] = int(last_line.removeprefix("Rows sent between members: "))
        copies = "SELECT role, sum(bytes) FROM kindred.partitions WHERE table_name = 'trade' GROUP BY role"
        by_role = {role: int(total) for role, total in connection.execute(copies)}
        figures.primary_bytes = by_role["primary"]
        figures.copies = sum(by_role.values()) / figures.primary_bytes
    return figures


def load(connection: Connection, dataset: Dataset, table: Table) -> float:
    """Creates and fills a table. Returns the seconds that its COPY took."""
    columns = ", ".join(f"{column.name} {SQL_TYPES[column.type]}" for column in dataset.rows(table).schema)
    key = "id" if table == BUYER else f"id, {table.buyer}"
    connection.execute(
        f"CREATE TABLE {table.name} ({columns}, PRIMARY KEY ({key})) WITH (affinity = '{table.buyer}')"
    )
    return copy_csv(connection, table.name, dataset.csv_file(table))


def copy_csv(connection: Connection, table: str, path: Path) -> float:
    """Returns the seconds that it took."""
    with path.open("rb") as file:
        start = time.perf_counter()
        with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copy:
            while chunk := file.read(COPY_CHUNK_BYTES):
                copy.write(chunk)
        return time.perf_counter() - start


def time_queries(connection: Connection, job: Job, figures: Figures) -> None:
    written: Counter[Table] = Counter()
    for query in job.queries:
        trades = job.dataset.rows(query.table)
        for _ in range(job.runs):
            written[query.table] += 1
            model = trades.slice(written[query.table], 1).to_pylist()[0]
            row = model | {"id": trades.num_rows + written[query.table], "order_quantity": 0}
            insert = f"INSERT INTO {query.table.name} VALUES ({', '.join(['%s'] * len(row))})"
            psycopg.ClientCursor(connection).execute(insert, list(row.values()))

            rows = answer(decoded_rows(connection, figures.time(query, partial(fetch, connection))))
            if query.counts_rows:
                rows[0][0] -= written[query.table]
            if problem := difference(figures.answers.setdefault(query.name, rows), rows):
                raise RuntimeError(f"Kindred's answer to {query.name} changed between runs: {problem}")


def fetch(connection: Connection, sql: str) -> pq.abc.PGresult:
    """Returns once libpq holds every row, as text, and before Python has made an object of any."""
    return connection.pgconn.exec_(sql.encode())


def decoded_rows(connection: Connection, result: pq.abc.PGresult) -> list[TupleRow]:
    if result.status != pq.ExecStatus.TUPLES_OK:
        raise RuntimeError(result.error_message.decode())
    transformer = Transformer(connection)
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)
