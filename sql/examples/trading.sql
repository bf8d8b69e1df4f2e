-- Buyers and their trades. Run it on an empty database with: psql URL -f sql/examples/trading.sql
-- `kindred demo` runs the steps of this file by name, with generated rows in place of the sample.

-- step: tables
-- A table is placed by its primary key, unless it names an affinity.
CREATE TABLE buyer (id BIGINT PRIMARY KEY, name TEXT);

-- Equal affinity values share a partition, so every trade lives beside its buyer.
CREATE TABLE trade (
    id BIGINT, buyer_id BIGINT, symbol TEXT, order_quantity INTEGER,
    bid_price DOUBLE PRECISION, trade_type TEXT, trade_time TIMESTAMP,
    PRIMARY KEY (id, buyer_id)
) WITH (affinity = 'buyer_id', backups = 1);

-- step: sample
INSERT INTO buyer VALUES (1, 'Ada'), (2, 'Bo'), (3, 'Cy'), (4, 'Di');

INSERT INTO trade VALUES
    (1, 1, 'ACME', 100, 12.50, 'limit',  '2025-03-03 09:30:00'),
    (2, 2, 'BOLT',  20, 80.25, 'market', '2025-03-03 09:31:12'),
    (3, 1, 'BOLT',  10, 80.50, 'market', '2025-03-03 09:35:40'),
    (4, 3, 'CORK', 500,  3.75, 'limit',  '2025-03-03 10:02:05'),
    (5, 2, 'ACME',  40, 12.75, 'limit',  '2025-03-03 11:15:59'),
    (6, 1, 'CORK', 200,  3.50, 'market', '2025-03-03 15:59:30');

-- step: trade_by_id
-- The same rows placed by id, which scatters each buyer's trades over all the members.
CREATE TABLE trade_by_id WITH (affinity = 'id') AS SELECT * FROM trade;

-- step: total_spend
SELECT buyer_id, SUM(bid_price * order_quantity) AS total_spend FROM trade GROUP BY buyer_id;

-- step: balance
SELECT table_name, rows, min_rows, max_rows, empty_partitions, round(member_skew::NUMERIC, 2) AS member_skew
FROM kindred.balance ORDER BY table_name;

-- step: save_totals
CREATE TABLE buyer_total_spend WITH (affinity = 'buyer_id') AS
    SELECT buyer_id, SUM(bid_price * order_quantity) AS total_spend FROM trade GROUP BY buyer_id;

-- step: top_buyers
SELECT b.name, round(s.total_spend::NUMERIC, 2) AS total_spend, kindred.partition_of(b.id) AS partition
FROM buyer b JOIN buyer_total_spend s ON s.buyer_id = b.id
ORDER BY s.total_spend DESC LIMIT 5;

-- step: explain
-- A plan says where each step runs, and ends with the number of rows that crossed the network.
EXPLAIN ANALYZE
SELECT b.id, b.name, SUM(t.bid_price * t.order_quantity) AS total_spend
FROM trade t JOIN buyer b ON b.id = t.buyer_id GROUP BY b.id, b.name;
