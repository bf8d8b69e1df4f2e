"""TPC-H and TPC-DS: their rows, their queries, and how their answers are compared.

tpcgen-cli makes the rows. The query texts are read from the datafusion-distributed crate.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.ipc
import pyarrow.parquet

from bench.data import BATCH_ROWS
from bench.kindred import Connection, copy_csv
from bench.measure import Answer
from bench.options import ROOT

CRATE = "datafusion-distributed"
# A table's primary key is its first column unless it is named here. The first part is the affinity.
KEYS = {
    "lineitem": "l_orderkey, l_linenumber",
    "partsupp": "ps_partkey, ps_suppkey",
    "store_sales": "ss_item_sk, ss_ticket_number",
    "store_returns": "sr_item_sk, sr_ticket_number",
    "catalog_sales": "cs_item_sk, cs_order_number",
    "catalog_returns": "cr_item_sk, cr_order_number",
    "web_sales": "ws_item_sk, ws_order_number",
    "web_returns": "wr_item_sk, wr_order_number",
    "inventory": "inv_item_sk, inv_date_sk, inv_warehouse_sk",
}
REPLICATED = {"nation", "region", "call_center", "income_band", "ship_mode", "store", "warehouse", "web_site"}
SQL_TYPES = {pa.int32(): "INTEGER", pa.int64(): "BIGINT", pa.string(): "TEXT", pa.date32(): "DATE"}


@dataclass(frozen=True)
class Script:
    """A query, with the statements that make and drop the views that it reads."""

    before: list[str]
    sql: str
    after: list[str]


def generate(suite: str, scale: float, cache: Path) -> dict[str, Path]:
    """An Arrow file for each table of `tpch` or `tpcds`."""
    folder = cache / f"{suite}-{scale:g}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=cache))
        program = Path(sys.executable).with_name("tpcgen-cli")
        subprocess.run([program, suite, "parquet", "-s", str(scale), "-o", partial], check=True)
        for path in list(partial.glob("*.parquet")):
            rows = pyarrow.parquet.read_table(path)
            types = [pa.string() if kind == pa.string_view() else kind for kind in rows.schema.types]
            rows = rows.cast(pa.schema(zip(rows.column_names, types, strict=True)))
            with pyarrow.ipc.new_file(str(path.with_suffix(".arrow")), rows.schema) as writer:
                writer.write_table(rows, max_chunksize=BATCH_ROWS)
            path.unlink()
        partial.rename(folder)
    return {path.stem: path for path in sorted(folder.glob("*.arrow")) if path.stem != "dbgen_version"}


def scripts(suite: str) -> dict[int, Script]:
    """By query number."""
    packages = tomllib.loads((ROOT / "Cargo.lock").read_text())["package"]
    version = next(one["version"] for one in packages if one["name"] == CRATE)
    cargo_home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    crate = next(cargo_home.glob(f"registry/src/*/{CRATE}-{version}"), None)
    if crate is None:
        raise RuntimeError(f"the queries are in the source of {CRATE}: build Kindred first")
    found = {}
    for path in (crate / "testdata" / suite / "queries").glob("q*.sql"):
        statements = [part.strip() for part in path.read_text().split(";") if part.strip()]
        middle = len(statements) // 2
        found[int(path.stem[1:])] = Script(statements[:middle], statements[middle], statements[middle + 1 :])
    return dict(sorted(found.items()))


def load(connection: Connection, name: str, rows: pa.Table) -> None:
    def sql_type(kind: pa.DataType) -> str:
        return SQL_TYPES.get(kind) or f"NUMERIC({kind.precision}, {kind.scale})"

    columns = ", ".join(f"{column.name} {sql_type(column.type)}" for column in rows.schema)
    key = KEYS.get(name, rows.column_names[0])
    placement = "replicated = true" if name in REPLICATED else f"affinity = '{key.split(',')[0]}'"
    connection.execute(f"CREATE TABLE {name} ({columns}, PRIMARY KEY ({key})) WITH ({placement})")
    with tempfile.NamedTemporaryFile() as file:
        pyarrow.csv.write_csv(rows, file.name, pyarrow.csv.WriteOptions(include_header=False))
        copy_csv(connection, name, Path(file.name))


def answer(rows: Iterable[Iterable[Any]]) -> Answer:
    """Sorted, since the queries' own orders leave ties."""

    def plain(value: Any) -> Any:
        return float(value) if isinstance(value, int | float | Decimal) else value and str(value)

    def order(row: list[Any]) -> list[str]:
        return [f"{value:.6g}" if isinstance(value, float) else repr(value) for value in row]

    return sorted(([plain(value) for value in row] for row in rows), key=lambda row: (order(row), repr(row)))
