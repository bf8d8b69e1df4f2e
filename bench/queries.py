"""The timed queries. Every engine gets the same text.

Invariant: another trade of quantity 0 that otherwise repeats an existing one changes no answer but
the row count. Kindred is given such a trade before every timed run.
"""

from dataclasses import dataclass

from bench.data import TRADE, TRADE_NUMERIC, TRADE_TEXT_KEY, Table

# With more buyers than this, a query with a row per buyer returns only the top 100.
ALL_ROWS_MAX = 10_000
SPEND = "SUM(bid_price * order_quantity) AS total_spend"


@dataclass(frozen=True)
class Query:
    name: str
    sql: str
    table: Table = TRADE
    headline: bool = False
    counts_rows: bool = False


def queries(buyers: int, *, untuned: bool) -> list[Query]:
    top = " ORDER BY total_spend DESC LIMIT 100" if buyers > ALL_ROWS_MAX else ""
    per_buyer = f"GROUP BY buyer_id{top}"
    joined = "trade t JOIN buyer b ON b.id = t.buyer_id"
    headline = [
        Query("total spend", f"SELECT buyer_id, {SPEND} FROM trade {per_buyer}", headline=True),
        Query(
            "joined", f"SELECT b.id, b.name, {SPEND} FROM {joined} GROUP BY b.id, b.name{top}", headline=True
        ),
    ]
    several = "SUM(order_quantity), MIN(bid_price), MAX(bid_price)"
    condition = "trade_type = 'limit' AND order_quantity > 500"
    others = [
        Query("filter", f"SELECT buyer_id, {SPEND} FROM trade WHERE {condition} {per_buyer}"),
        Query("four aggregates", f"SELECT buyer_id, {several}, {SPEND} FROM trade {per_buyer}"),
        Query(
            "text key",
            f"SELECT buyer_code, {SPEND} FROM trade_text_key GROUP BY buyer_code{top}",
            TRADE_TEXT_KEY,
        ),
        Query("NUMERIC price", f"SELECT buyer_id, {SPEND} FROM trade_numeric {per_buyer}", TRADE_NUMERIC),
        Query("by symbol", f"SELECT symbol, {SPEND} FROM trade GROUP BY symbol"),
        Query("one buyer", f"SELECT buyer_id, {SPEND} FROM trade WHERE buyer_id = 42 GROUP BY buyer_id"),
        Query("count(*)", "SELECT count(*) FROM trade", counts_rows=True),
    ]
    return headline + others if untuned else headline
