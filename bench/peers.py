"""The other engines. Each runs inside this process, holds its own copy of the rows, and answers in Arrow."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import chdb.session
import datafusion
import duckdb
import pyarrow as pa
import pyarrow.ipc

from bench.data import mapped
from bench.measure import Figures, Job, answer

# A loaded engine: its version, and a function that runs a query to its last row.
Loaded = tuple[str, Callable[[str], pa.Table]]


@dataclass(frozen=True)
class Source:
    """A table's Arrow file."""

    name: str
    path: Path
    sorted_by: str = ""


@contextmanager
def load_duckdb(sources: list[Source], threads: int) -> Iterator[Loaded]:
    with duckdb.connect(config={"threads": threads}) as database:
        database.execute("SET enable_progress_bar = false")
        for table in sources:
            database.from_arrow(mapped(table.path)).create(table.name)

        def run(sql: str) -> pa.Table:
            result = database.sql(sql)
            return pa.table({}) if result is None else result.to_arrow_table()

        yield duckdb.__version__, run


@contextmanager
def load_datafusion(sources: list[Source], threads: int) -> Iterator[Loaded]:
    context = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(threads))
    for table in sources:
        with pa.OSFile(str(table.path)) as file:
            rows = pyarrow.ipc.open_file(file).read_all()
        share = -(-rows.num_rows // threads)
        streams = [rows.slice(start, share).to_batches() for start in range(0, rows.num_rows, share)]
        context.register_record_batches(table.name, streams)
    yield datafusion.__version__, lambda sql: context.sql(sql).to_arrow_table()


@contextmanager
def load_clickhouse(sources: list[Source], threads: int, *, merge_tree: bool = False) -> Iterator[Loaded]:
    with (
        tempfile.TemporaryDirectory(dir=sources[0].path.parent) as folder,
        chdb.session.Session(folder) as session,
    ):
        session.query(
            f"SET max_threads = {threads}, max_insert_threads = 1, input_format_parallel_parsing = 0,"
            " schema_inference_make_columns_nullable = 0, output_format_arrow_compression_method = 'none',"
            f" join_use_nulls = 1, optimize_aggregation_in_order = {int(merge_tree)}"
        )
        for table in sources:
            engine = f"MergeTree ORDER BY {table.sorted_by}" if merge_tree else "Memory"
            session.query(
                f"CREATE TABLE {table.name} ENGINE = {engine} AS SELECT * FROM file({{path:String}}, Arrow)",
                params={"path": str(table.path)},
            )
            if merge_tree:
                session.query(f"OPTIMIZE TABLE {table.name} FINAL")
        version = session.query("SELECT version()", "TSV").data().strip()

        def run(sql: str) -> pa.Table:
            result = session.query(sql, "Arrow").bytes()
            return pyarrow.ipc.open_file(result).read_all() if result else pa.table({})

        yield version, run


@dataclass(frozen=True)
class Peer:
    title: str
    load: Callable[[list[Source], int], AbstractContextManager[Loaded]]
    # Whether it is handed rows already sorted by buyer. The sort is not timed.
    by_buyer: bool = False

    def measure(self, job: Job) -> Figures:
        file = partial(job.dataset.arrow_file, by_buyer=self.by_buyer)
        sources = [Source(table.name, file(table), table.buyer) for table in job.tables()]
        with self.load(sources, job.threads) as (version, run):
            figures = Figures(version)
            for query in job.queries:
                # This untimed run also warms the peer up. Kindred gets none.
                columns = [column.to_pylist() for column in run(query.sql).columns]
                figures.answers[query.name] = answer(zip(*columns, strict=True))
                for _ in range(job.runs):
                    figures.time(query, run)
            return figures


PEERS = {
    "duckdb": Peer("DuckDB", load_duckdb),
    "clickhouse": Peer("ClickHouse", load_clickhouse),
    "datafusion": Peer("DataFusion", load_datafusion),
    "duckdb-sorted": Peer("DuckDB, sorted", load_duckdb, by_buyer=True),
    "clickhouse-sorted": Peer("ClickHouse, sorted", load_clickhouse, by_buyer=True),
    "clickhouse-mergetree": Peer("ClickHouse, MergeTree", partial(load_clickhouse, merge_tree=True), True),
    "datafusion-sorted": Peer("DataFusion, sorted", load_datafusion, by_buyer=True),
}
