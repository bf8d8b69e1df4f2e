//! Plays the files in `sql/schedules`: three connections take turns, at each isolation level.
//!
//! ```text
//! == a title, which starts a schedule on new connections and a new table `account`
//! a: SQL                      must succeed
//! a: SQL -> 1|100, 2|100      must give these rows, or `none`
//! a: SQL -> error 40001
//! a: SQL -> x / y / z         by level, from READ COMMITTED up
//! b: SQL -> waits             must wait, until a later line with no SQL takes its answer
//! ```

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::timeout;

use crate::harness::{Member, cluster, files};
use crate::session::{Session, reported};

const LEVELS: [&str; 3] = ["read committed", "repeatable read", "serializable"];
const SETUP: &str = "DROP TABLE IF EXISTS account;
    CREATE TABLE account (id INTEGER PRIMARY KEY, balance INTEGER NOT NULL);
    INSERT INTO account VALUES (1, 100), (2, 100)";
/// Gives a statement the chance to reach its lock. The answers are the same if it is later than that.
const HEAD_START: Duration = Duration::from_millis(100);

#[tokio::test]
async fn on_one_member() {
    play_all(&cluster::<1>().await).await;
}

#[tokio::test]
async fn on_three_members() {
    play_all(&cluster::<3>().await).await;
}

async fn play_all(members: &[Member]) {
    let paths = files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../sql/schedules"));
    assert!(!paths.is_empty());
    for path in paths {
        for schedule in std::fs::read_to_string(path).unwrap().split("\n== ").skip(1) {
            for level in 0..LEVELS.len() {
                play(members, schedule, level).await;
            }
        }
    }
}

async fn play(members: &[Member], schedule: &str, level: usize) {
    let mut sessions = HashMap::new();
    for (name, member) in ["a", "b", "c"].into_iter().zip(members.iter().cycle().skip(level)) {
        let session = member.connect().await;
        session.run(&format!("SET default_transaction_isolation = '{}'", LEVELS[level])).await;
        sessions.insert(name, Rc::new(session));
    }
    sessions["a"].run(SETUP).await;
    let (title, steps) = schedule.split_once('\n').unwrap();
    let mut waiting = HashMap::<_, LocalBoxFuture<String>>::new();
    for step in steps.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let place = format!("{title}, at {}:\n{step}", LEVELS[level]);
        let (name, rest) = step.split_once(':').unwrap();
        let (sql, expected) = rest
            .split_once(" -> ")
            .map_or((rest, None), |(sql, answers)| (sql, answers.split(" / ").cycle().nth(level)));
        let mut answer = match sql.trim() {
            "" => waiting.remove(name).unwrap(),
            sql => answer_of(sessions[name].clone(), sql).boxed_local(),
        };
        match expected {
            Some("waits") => {
                assert_eq!(timeout(HEAD_START, &mut answer).await.ok(), None, "{place}");
                waiting.insert(name, answer);
            }
            Some(expected) if expected != "ok" => assert_eq!(answer.await, expected, "{place}"),
            _ => assert_eq!(answer.await.strip_prefix("error "), None, "{place}"),
        }
    }
    assert!(waiting.is_empty(), "{title} leaves a statement waiting");
    for session in sessions.values() {
        session.run("ROLLBACK; SELECT pg_advisory_unlock_all()").await;
    }
}

async fn answer_of(session: Rc<Session>, sql: &str) -> String {
    match session.try_run(sql).await {
        Ok(answer) if answer.rows.is_empty() => "none".to_owned(),
        Ok(answer) => answer.rows.iter().map(|row| row.join("|")).collect::<Vec<_>>().join(", "),
        Err(error) => format!("error {}", reported(&error).code().code()),
    }
}
