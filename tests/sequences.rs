//! Sequences across members and crashes. `sql/cases/sequences.slt` has what one connection can show.

use futures::future::join_all;

use crate::harness::{cluster, crash_and_restart, eventually, sessions};
use crate::session::Session;

const NEXT: &str = "SELECT nextval('ticket')";

async fn next(session: &Session) -> i64 {
    session.row(NEXT).await.parse().unwrap()
}

#[tokio::test]
async fn values_increase_across_members_and_crashes() {
    let mut members = cluster::<3>().await;
    members[0].connect().await.run("CREATE SEQUENCE ticket").await;
    let mut last = 0;
    for victim in [Some(0), Some(1), None, Some(2)] {
        let connected = sessions(&members).await;
        for session in connected.iter().cycle().take(9) {
            let value = next(session).await;
            assert!(value > last, "{value} after {last}");
            last = value;
        }
        let many = "SELECT max(nextval('ticket')) FROM generate_series(1, 5000)";
        last = connected[1].row(many).await.parse().unwrap();
        match victim {
            Some(victim) => {
                members[victim].kill();
                let survivor = &connected[(victim + 1) % 3];
                eventually("the others agree on a leader", async || survivor.try_run(NEXT).await.is_ok())
                    .await;
                let value = survivor.row("SELECT currval('ticket')").await.parse().unwrap();
                assert!(value > last, "{value} after {last}");
                last = value;
                members[victim].start().await;
            }
            None => crash_and_restart(&mut members).await,
        }
    }
    members[0].connect().await.run("SELECT setval('ticket', 5)").await;
    crash_and_restart(&mut members).await;
    assert_eq!(next(&members[1].connect().await).await, 6);
}

#[tokio::test]
async fn rivals_get_distinct_values_and_each_remembers_its_own() {
    let members = cluster::<3>().await;
    let sessions = sessions(&members).await;
    sessions[0].run("CREATE SEQUENCE ticket").await;
    let drawn = join_all(sessions.iter().map(async |session| {
        let mut values = Vec::new();
        for _ in 0..20 {
            let rows = session.rows("SELECT nextval('ticket') FROM generate_series(1, 50)").await;
            assert_eq!(Some(&session.row("SELECT lastval()").await), rows.last());
            values.extend(rows.iter().map(|value| value.parse::<i64>().unwrap()));
        }
        values
    }));
    let mut drawn = drawn.await.concat();
    drawn.sort_unstable();
    drawn.dedup();
    assert_eq!(drawn.len(), 3000);
}

#[tokio::test]
async fn preparing_or_explaining_a_statement_calls_nothing() {
    let members = cluster::<1>().await;
    let [a] = sessions(&members).await;
    a.run("CREATE SEQUENCE ticket; CREATE TABLE issued (id BIGINT, n SERIAL)").await;
    for query in [NEXT, "VALUES (nextval('ticket'))", "SELECT setval('ticket', 9), pg_sleep(1e9)"] {
        a.client.prepare(query).await.unwrap();
        a.run(&format!("EXPLAIN {query}")).await;
    }
    let insert = a.client.prepare("INSERT INTO issued VALUES (nextval($1)) RETURNING id, n").await.unwrap();
    for expected in 1..=3 {
        let row = a.client.query_one(&insert, &[&"ticket"]).await.unwrap();
        assert_eq!((row.get(0), row.get(1)), (i64::from(expected), expected));
    }
}
