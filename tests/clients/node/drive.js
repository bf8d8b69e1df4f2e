// Drives node-postgres through the members whose URLs it is given.
const assert = require("node:assert/strict");
const { once } = require("node:events");
const { pipeline } = require("node:stream/promises");
const { Pool } = require("pg");
const copy = require("pg-copy-streams");
const Cursor = require("pg-cursor");

// The driver gives 64-bit integers and exact numbers as text.
const VALUES = {
  BOOLEAN: true,
  SMALLINT: -32768,
  INTEGER: 2147483647,
  BIGINT: "-9223372036854775808",
  REAL: 0.5,
  FLOAT8: 0.1,
  "NUMERIC(12, 2)": "-19.90",
  TEXT: "tab\t quote' back\\slash ünï 🙂",
  "VARCHAR(5)": "five!",
  "CHAR(4)": "ab  ",
  BYTEA: Buffer.from([0, 255, 92]),
  DATE: new Date("2024-02-29"),
  TIME: "23:59:01.0005",
  TIMESTAMP: new Date("1999-12-31T23:59:59.999Z"),
  TIMESTAMPTZ: new Date("2024-03-10T06:30:00Z"),
  UUID: "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
  JSON: { b: [1, null] },
  JSONB: { a: "é" },
  "INTEGER[]": [1, null, -3],
  "TEXT[]": ["a,b", "", 'q"', null],
};

async function main() {
  const pools = process.argv.slice(2).map((connectionString) => new Pool({ connectionString, max: 3 }));
  const [types, row] = [Object.keys(VALUES), Object.values(VALUES)];
  await pools[0].query(`CREATE TABLE node (${types.map((type, at) => `c${at} ${type}`)})`);
  const insert = { name: "insert", text: `INSERT INTO node VALUES (${row.map((_, at) => `$${at + 1}`)})` };
  await Promise.all(Array.from({ length: 12 }, (_, at) => pools[at % 3].query({ ...insert, values: row })));

  const [reader, writer] = await Promise.all([pools[1].connect(), pools[2].connect()]);
  await pipeline(reader.query(copy.to("COPY node TO STDOUT")), writer.query(copy.from("COPY node FROM STDIN")));
  const cursor = reader.query(new Cursor("SELECT * FROM node WHERE c0 = $1", [true], { rowMode: "array" }));
  assert.deepEqual(await cursor.read(20), Array(20).fill(row));
  assert.deepEqual(await cursor.read(20), Array(4).fill(row));
  await cursor.close();

  const { span } = (await reader.query("SELECT $1::interval AS span", ["1 day 2 hours"])).rows[0];
  assert.deepEqual({ ...span }, { days: 1, hours: 2 });
  await assert.rejects(reader.query("SELECT nope FROM node"), { code: "42703", position: "8" });

  await reader.query("LISTEN news");
  const [[note]] = await Promise.all([once(reader, "notification"), writer.query("NOTIFY news, 'hello'")]);
  assert.equal(note.payload, "hello");
  [reader, writer].forEach((client) => client.release());
  await Promise.all(pools.map((pool) => pool.end()));
}

main();
