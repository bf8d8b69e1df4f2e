//! Plays every file in `sql/cases`, on one member and on three. `KINDRED_CASE=joins` plays only
//! the files whose names contain that word.

use std::path::Path;
use std::{env, fmt};

use async_trait::async_trait;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Record, Runner};

use crate::harness::{Member, cluster, files};
use crate::session::{Session, describe};

#[tokio::test]
async fn on_one_member() {
    play_all(&cluster::<1>().await).await;
}

#[tokio::test]
async fn on_three_members() {
    play_all(&cluster::<3>().await).await;
}

async fn play_all(members: &[Member]) {
    let wanted = env::var("KINDRED_CASE").unwrap_or_default();
    let mut paths = files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../sql/cases"));
    paths.retain(|path| path.extension() == Some("slt".as_ref()));
    paths.retain(|path| !path.parent().unwrap().ends_with("pending"));
    paths.retain(|path| path.file_name().unwrap().to_string_lossy().contains(&wanted));
    paths.sort();
    assert!(!paths.is_empty(), "no case matches {wanted:?}");

    let mut failures = Vec::new();
    for (path, member) in paths.iter().zip(members.iter().cycle()) {
        let mut runner = Runner::new(|| async { Ok(member.connect().await) });
        for record in sqllogictest::parse_file(path).unwrap() {
            if matches!(record, Record::Halt { .. }) {
                break;
            }
            failures
                .extend(runner.run_async(record).await.err().map(|error| error.display(false).to_string()));
        }
    }
    assert!(failures.is_empty(), "{}\n{} records failed", failures.join("\n"), failures.len());
}

#[derive(Debug)]
pub struct Failure(tokio_postgres::Error);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(&self.0))
    }
}

impl std::error::Error for Failure {}

#[async_trait]
impl AsyncDB for Session {
    type Error = Failure;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Failure> {
        let mut answer = self.try_run(sql).await.map_err(Failure)?;
        for value in answer.rows.iter_mut().flatten().filter(|value| value.is_empty()) {
            value.push_str("(empty)");
        }
        Ok(match answer.column_count {
            Some(count) => DBOutput::Rows { types: vec![DefaultColumnType::Any; count], rows: answer.rows },
            None => DBOutput::StatementComplete(answer.count),
        })
    }

    async fn shutdown(&mut self) {}

    fn error_sql_state(error: &Failure) -> Option<String> {
        error.0.code().map(|state| state.code().to_owned())
    }
}
