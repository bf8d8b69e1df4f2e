-- An application in three schemas, with one of each kind of object that a dump or a tool reads.
CREATE SCHEMA sales;
CREATE SCHEMA "Audit Trail";
CREATE TYPE sales.status AS ENUM ('new', 'paid', 'it''s lost');
CREATE SEQUENCE sales.invoice_number AS integer START 1000 INCREMENT 10 MAXVALUE 999999 CYCLE;

CREATE TABLE customer (
    id SERIAL PRIMARY KEY,
    email VARCHAR(80) NOT NULL UNIQUE,
    name TEXT DEFAULT 'nobody',
    country CHAR(2) DEFAULT 'NZ',
    tags TEXT[],
    profile JSONB DEFAULT '{}',
    is_active BOOLEAN NOT NULL DEFAULT true,
    joined TIMESTAMPTZ DEFAULT now()
);
CREATE TABLE sales."order" (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id INTEGER NOT NULL REFERENCES customer ON DELETE CASCADE,
    invoice INTEGER DEFAULT nextval('sales.invoice_number'),
    status sales.status NOT NULL DEFAULT 'new',
    total NUMERIC(12, 2) DEFAULT 0,
    placed DATE
);
CREATE TABLE sales.line (
    order_id BIGINT REFERENCES sales."order" DEFERRABLE INITIALLY DEFERRED,
    position SMALLINT,
    quantity INTEGER CHECK (quantity > 0 AND quantity <= 1000),
    price DOUBLE PRECISION,
    PRIMARY KEY (order_id, position)
);
CREATE TABLE "Audit Trail"."Event" ("When" TIMESTAMP, who UUID, took INTERVAL, payload BYTEA);

CREATE INDEX ON sales."order" (customer_id, placed DESC);
CREATE INDEX customer_active_names ON customer (lower(name)) INCLUDE (email) WHERE is_active;
CREATE UNIQUE INDEX order_invoice ON sales."order" (invoice);

CREATE VIEW sales.spend AS
    SELECT c.id, c.email, sum(o.total) AS total
    FROM customer c JOIN sales."order" o ON o.customer_id = c.id GROUP BY c.id, c.email;
CREATE VIEW big_spender AS SELECT * FROM sales.spend WHERE total > 100;

COMMENT ON SCHEMA sales IS 'What was sold';
COMMENT ON TABLE customer IS 'People who buy';
COMMENT ON COLUMN customer.email IS 'It''s how we reach them';
COMMENT ON VIEW sales.spend IS 'Totals';
COMMENT ON INDEX sales.order_invoice IS 'One each';
COMMENT ON CONSTRAINT line_quantity_check ON sales.line IS 'No bulk orders';
COMMENT ON TYPE sales.status IS 'Stages';

INSERT INTO customer (email, name, tags, profile, joined) VALUES
    ('ada@example.com', 'Ada', '{new,"b, c"}', '{"likes": [1, 2]}', '2026-01-02 03:04:05+00'),
    ('bo@example.com', E'tab\there\\', NULL, NULL, NULL);
INSERT INTO sales."order" (customer_id, status, total, placed) VALUES
    (1, 'paid', 120.50, '2026-02-01'), (1, 'it''s lost', 5, '2026-02-02'), (2, DEFAULT, DEFAULT, NULL);
INSERT INTO sales.line VALUES (1, 1, 3, 40.1), (1, 2, 1, 0.2), (2, 1, 1, 5);
INSERT INTO "Audit Trail"."Event" VALUES
    ('2026-03-04 05:06:07', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '1 day 02:00', '\x00ff');
