"""The other engines. Each runs inside this process, holds its own copy of the rows, and answers in Arrow."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import chdb.session
import datafusion
import duckdb
import pyarrow as pa
import pyarrow.ipc

from bench.measure import Figures, Job, answer

# A loaded engine: its version, and a function that runs a query to its last row.
Loaded = tuple[str, Callable[[str], pa.Table]]


@contextmanager
def load_duckdb(job: Job, by_buyer: bool) -> Iterator[Loaded]:
    with duckdb.connect(config={"threads": job.threads}) as database:
        database.execute("SET enable_progress_bar = false")
        for table in job.tables():
            database.from_arrow(job.dataset.rows(table, by_buyer=by_buyer)).create(table.name)
        yield duckdb.__version__, lambda sql: database.sql(sql).to_arrow_table()


@contextmanager
def load_datafusion(job: Job, by_buyer: bool) -> Iterator[Loaded]:
    context = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(job.threads))
    for table in job.tables():
        with pa.OSFile(str(job.dataset.arrow_file(table, by_buyer=by_buyer))) as file:
            rows = pyarrow.ipc.open_file(file).read_all()
        share = -(-rows.num_rows // job.threads)
        streams = [rows.slice(start, share).to_batches() for start in range(0, rows.num_rows, share)]
        context.register_record_batches(table.name, streams)
    yield datafusion.__version__, lambda sql: context.sql(sql).to_arrow_table()


@contextmanager
def load_clickhouse(job: Job, by_buyer: bool, *, merge_tree: bool = False) -> Iterator[Loaded]:
    with (
        tempfile.TemporaryDirectory(dir=job.dataset.cache) as folder,
        chdb.session.Session(folder) as session,
    ):
        session.query(
            f"SET max_threads = {job.threads}, max_insert_threads = 1, input_format_parallel_parsing = 0,"
            " schema_inference_make_columns_nullable = 0, output_format_arrow_compression_method = 'none',"
            f" optimize_aggregation_in_order = {int(merge_tree)}"
        )
        for table in job.tables():
            engine = f"MergeTree ORDER BY {table.buyer}" if merge_tree else "Memory"
            session.query(
                f"CREATE TABLE {table.name} ENGINE = {engine} AS SELECT * FROM file({{path:String}}, Arrow)",
                params={"path": str(job.dataset.arrow_file(table, by_buyer=by_buyer))},
            )
            if merge_tree:
                session.query(f"OPTIMIZE TABLE {table.name} FINAL")
        version = session.query("SELECT version()", "TSV").data().strip()
        yield version, lambda sql: pyarrow.ipc.open_file(session.query(sql, "Arrow").bytes()).read_all()


@dataclass(frozen=True)
class Peer:
    title: str
    load: Callable[[Job, bool], AbstractContextManager[Loaded]]
    # Whether it is handed rows already sorted by buyer. The sort is not timed.
    by_buyer: bool = False

    def measure(self, job: Job) -> Figures:
        with self.load(job, self.by_buyer) as (version, run):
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
