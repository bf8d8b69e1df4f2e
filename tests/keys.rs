//! Statements by key answer as the planner does, and a prepared one follows every change that it should.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tokio_postgres::types::Type;

use crate::harness::{cluster, sessions};
use crate::session::{Session, reported};

const KEYS: [(&str, &[&str]); 6] = [
    ("SMALLINT", &["1", "-2", "'3'", "70000", "1.0", "1.5", "NULL", "'x'"]),
    ("VARCHAR(2)", &["'a'", "'ab'", "''", "'abc'", "'a '", "1", "NULL"]),
    ("NUMERIC", &["1", "'2.50'", "2.5", "'1.000'", "'NaN'", "-0.0"]),
    ("NUMERIC(4, 1)", &["1", "'2.5'", "'2.54'", "2.50", "'123456'"]),
    ("DOUBLE PRECISION", &["'0'", "'NaN'", "1.5", "'-0'", "2"]),
    ("DATE", &["'2024-01-02'", "'infinity'", "'2024-02-29'", "'2024-02-30'", "'2024-01-02 10:00'"]),
];

async fn outcome(session: &Session, sql: &str) -> Result<(Vec<Vec<String>>, u64), String> {
    let answer = session.try_run(sql).await.map_err(|error| reported(&error).code().code().to_owned())?;
    Ok((answer.rows, answer.count))
}

#[tokio::test]
async fn statements_by_key_do_what_planned_ones_do() {
    let members = cluster::<3>().await;
    let sessions = sessions(&members).await;
    let placements = ["", "WITH (replicated = true)", "WITH (affinity = 'n')"];
    for (seed, (key_type, keys)) in KEYS.into_iter().enumerate() {
        let rng = &mut StdRng::seed_from_u64(seed as u64);
        for table in ["keyed", "planned"] {
            let columns =
                format!("k {key_type} PRIMARY KEY, n INTEGER DEFAULT 7 CHECK (n < 12), note VARCHAR(3)");
            sessions[0].run(&format!("CREATE TABLE {table} ({columns}) {}", placements[seed % 3])).await;
        }
        for _ in 0..40 {
            let (key, other) = (keys.choose(rng).unwrap(), keys.choose(rng).unwrap());
            let more = ["", "", " AND n > 7", " AND note IS NULL"].choose(rng).unwrap();
            // `{by}` and `{alias}` keep the second table's statements off the key path.
            let statement = match rng.random_range(0..8) {
                0 | 1 => format!("INSERT INTO {{t}} {{alias}} (k, note) VALUES ({key}, 'new') RETURNING *"),
                2 => format!("SELECT n * 2, t.k, note FROM {{t}} t WHERE {{by}}(k = {key}{more})"),
                3 => format!("SELECT * FROM {{t}} WHERE {{by}}({key} = k{more}) FOR UPDATE"),
                4 | 5 => format!(
                    "UPDATE {{t}} SET n = n + 2, note = NULL WHERE {{by}}(k = {key}{more}) RETURNING n"
                ),
                6 => format!("UPDATE {{t}} SET k = {other} WHERE {{by}}(k = {key}{more})"),
                _ => format!("DELETE FROM {{t}} WHERE {{by}}(k = {key}{more}) RETURNING k"),
            };
            let spelt = |table, by, alias| {
                statement.replace("{t}", table).replace("{by}", by).replace("{alias}", alias)
            };
            let (keyed, planned) = (spelt("keyed", "", ""), spelt("planned", "NOT NOT ", "AS t"));
            let session = sessions.choose(rng).unwrap();
            assert_eq!(
                outcome(session, &keyed).await,
                outcome(session, &planned).await,
                "{key_type}: {keyed}"
            );
        }
        let all = async |table| sessions[1].rows(&format!("SELECT * FROM {table} ORDER BY k")).await;
        assert_eq!(all("keyed").await, all("planned").await, "{key_type}");
        sessions[0].run("DROP TABLE keyed, planned").await;
    }
}

#[tokio::test]
async fn a_prepared_statement_follows_definitions_and_settings() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run("CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER); INSERT INTO t VALUES (1, 10)").await;
    let select = a.client.prepare_typed("SELECT n FROM t WHERE id = $1", &[Type::INT8]).await.unwrap();
    let update = a.client.prepare("UPDATE t SET n = n + $1 WHERE id = $2").await.unwrap();
    let n_of = async |id: Option<i64>| {
        a.client.query_opt(&select, &[&id]).await.unwrap().map(|row| row.get::<_, i32>(0))
    };
    assert_eq!(
        [n_of(Some(1)).await, n_of(Some((1 << 32) + 1)).await, n_of(None).await],
        [Some(10), None, None]
    );
    assert_eq!(a.client.execute(&update, &[&5, &1]).await.unwrap(), 1);

    b.run("ALTER TABLE t ADD CHECK (n < 20), ADD COLUMN note TEXT DEFAULT 'kept'").await;
    let refused = a.client.execute(&update, &[&5, &1]).await.unwrap_err();
    assert_eq!(reported(&refused).code().code(), "23514");
    assert_eq!(a.client.execute(&update, &[&1, &1]).await.unwrap(), 1);
    assert_eq!(b.row("SELECT n = 16 AND note = 'kept' FROM t").await, "t");

    b.run("CREATE SCHEMA other; CREATE TABLE other.t (n INTEGER, id INTEGER PRIMARY KEY); INSERT INTO other.t VALUES (99, 1)").await;
    assert_eq!(n_of(Some(1)).await, Some(16));
    a.run("SET search_path = other").await;
    assert_eq!(n_of(Some(1)).await, Some(99));
}
