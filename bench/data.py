"""The benchmark's tables. Their rows come from a fixed seed, and are cached as Arrow and CSV files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.ipc

SEED = 271
SYMBOLS = 500
BATCH_ROWS = 1 << 16
YEAR_START = np.datetime64("2025-01-01", "us")
YEAR_MICROSECONDS = 365 * 86_400 * 10**6

SQL_TYPES = {
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE PRECISION",
    pa.decimal128(12, 2): "NUMERIC(12, 2)",
    pa.string(): "TEXT",
    pa.timestamp("us"): "TIMESTAMP",
}


@dataclass(frozen=True)
class Table:
    name: str
    # The column that names the buyer: Kindred's affinity, and the order of the peers' sorted copies.
    buyer: str


BUYER = Table("buyer", "id")
TRADE = Table("trade", "buyer_id")
TRADE_TEXT_KEY = Table("trade_text_key", "buyer_code")
TRADE_NUMERIC = Table("trade_numeric", "buyer_id")


@dataclass(frozen=True)
class Dataset:
    cache: Path
    trades: int
    buyers: int

    @property
    def folder(self) -> Path:
        return self.cache / f"{self.trades}-trades-{self.buyers}-buyers"

    def arrow_file(self, table: Table, *, by_buyer: bool = False) -> Path:
        def write(path: Path) -> None:
            rows = self.rows(table).sort_by(table.buyer) if by_buyer else self._generate(table)
            with pyarrow.ipc.new_file(str(path), rows.schema) as writer:
                writer.write_table(rows, max_chunksize=BATCH_ROWS)

        return self._cached(f"{table.name}{'-sorted' if by_buyer else ''}.arrow", write)

    def csv_file(self, table: Table) -> Path:
        # No value needs quotes, and PostgreSQL's own CSV output would have none.
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        return self._cached(
            f"{table.name}.csv", lambda path: pyarrow.csv.write_csv(self.rows(table), str(path), options)
        )

    def rows(self, table: Table, *, by_buyer: bool = False) -> pa.Table:
        return mapped(self.arrow_file(table, by_buyer=by_buyer))

    def _cached(self, name: str, write: Callable[[Path], None]) -> Path:
        path = self.folder / name
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f"{name}.partial")
            write(partial)
            partial.rename(path)
        return path

    def _generate(self, table: Table) -> pa.Table:
        if table == BUYER:
            ids = pa.array(np.arange(1, self.buyers + 1))
            return pa.table({"id": ids, "name": labelled("Buyer ", ids)})
        if table == TRADE:
            return self._generate_trades()
        rows = self.rows(TRADE).select(["id", "buyer_id", "order_quantity", "bid_price"])
        if table == TRADE_TEXT_KEY:
            return rows.set_column(1, "buyer_code", labelled("buyer-", rows["buyer_id"]))
        return rows.set_column(3, "bid_price", rows["bid_price"].cast(pa.decimal128(12, 2)))

    def _generate_trades(self) -> pa.Table:
        """No column is in any order, not even `id`."""
        random, count = np.random.default_rng(SEED), self.trades
        symbols = pa.array([f"S{index:03}" for index in range(SYMBOLS)])
        offsets = random.integers(YEAR_MICROSECONDS, size=count).astype("timedelta64[us]")
        columns = {
            "id": random.permutation(count) + 1,
            "buyer_id": random.integers(1, self.buyers + 1, size=count),
            "symbol": symbols.take(random.integers(SYMBOLS, size=count)),
            "order_quantity": random.integers(1, 1001, size=count, dtype=np.int32),
            "bid_price": random.integers(100, 100_000, size=count) / 100,
            "trade_type": pa.array(["market", "limit"]).take(random.integers(2, size=count)),
            "trade_time": YEAR_START + offsets,
        }
        return pa.table(columns)


def mapped(arrow_file: Path) -> pa.Table:
    """Maps a file, without reading it."""
    return pyarrow.ipc.open_file(pa.memory_map(str(arrow_file))).read_all()


def labelled(prefix: str, numbers: pa.Array) -> pa.Array:
    return pc.call_function("binary_join_element_wise", [prefix, numbers.cast(pa.string()), ""])
