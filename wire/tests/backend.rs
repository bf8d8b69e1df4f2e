//! A backend with a tiny language of its own, which records what the wire asks of it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};
use kindred_wire::{
    Backend, Command, CopyLayout, CopySink, Description, Notice, Outcome, Parameter, Rows, Session, Startup,
    Statement, TransactionStatus,
};
use parking_lot::Mutex;

pub const USER: &str = "kindred";
pub const PASSWORD: &str = "pass wörd";
const BATCH_ROWS: i64 = 1000;

static VERIFIER: LazyLock<String> = LazyLock::new(|| kindred_wire::scram_verifier(PASSWORD));

#[derive(Default)]
pub struct Fake {
    pub events: Mutex<Vec<String>>,
    pub batches_made: AtomicU64,
}

impl Fake {
    fn record(&self, event: impl Into<String>) {
        self.events.lock().push(event.into());
    }
}

/// Records an event when it is dropped.
struct OnDrop(Arc<Fake>, &'static str);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.record(self.1);
    }
}

#[async_trait]
impl Backend for Fake {
    async fn verifier(&self, user: &str) -> Result<Option<String>> {
        Ok((user == USER).then(|| VERIFIER.clone()))
    }

    async fn open(self: Arc<Self>, startup: Startup) -> Result<Box<dyn Session>> {
        if startup.database != USER {
            return Err(SqlError::new(SqlState::INVALID_CATALOG_NAME, "no such database"));
        }
        let zone = startup.settings.iter().rfind(|(name, _)| name == "timezone");
        Ok(Box::new(FakeSession {
            zone: zone.map_or(Ok(Zone::UTC), |(_, value)| Zone::parse(value))?,
            backend: OnDrop(self, "closed"),
            status: TransactionStatus::Idle,
            changed: startup.settings,
            notices: Vec::new(),
            commit_fails: false,
            rivals: 0,
        }))
    }
}

struct FakeSession {
    backend: OnDrop,
    zone: Zone,
    status: TransactionStatus,
    changed: Vec<(String, String)>,
    notices: Vec<Notice>,
    commit_fails: bool,
    /// How many more times a commit of `numbers` fails and may be retried.
    rivals: u32,
}

fn words(statement: &Statement) -> Vec<&str> {
    statement.parsed.downcast_ref::<String>().unwrap().split(' ').collect()
}

fn number_columns() -> Vec<(String, SqlType)> {
    vec![("n".to_owned(), SqlType::BigInt), ("half".to_owned(), SqlType::Double)]
}

fn batch_of(columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?)
}

fn division_by_zero() -> SqlError {
    SqlError::new(SqlState::DIVISION_BY_ZERO, "division by zero")
        .detail("A\0detail.")
        .hint("A hint.")
        .context("A place")
}

impl FakeSession {
    /// `count` rows, and then what `ending` says.
    fn numbers(&self, count: i64, ending: String) -> Outcome {
        let guard = OnDrop(self.backend.0.clone(), "stream dropped");
        let batches = stream::iter((0..count).step_by(BATCH_ROWS as usize)).map(move |start| {
            guard.0.batches_made.fetch_add(1, Ordering::Relaxed);
            let numbers = start..count.min(start + BATCH_ROWS);
            let halves: Float64Array =
                numbers.clone().map(|number| (number > 0).then_some(number as f64 / 2.0)).collect();
            batch_of(vec![Arc::new(Int64Array::from_iter_values(numbers)), Arc::new(halves)])
        });
        let ending = stream::once(async move {
            match ending.as_str() {
                "error" => Err(division_by_zero()),
                "panic" => panic!("a planned panic"),
                _ => batch_of(vec![Arc::new(Int64Array::new_null(0)), Arc::new(Float64Array::new_null(0))]),
            }
        });
        Outcome::Rows(Rows { columns: number_columns(), batches: batches.chain(ending).boxed(), tag: None })
    }
}

#[async_trait]
impl Session for FakeSession {
    async fn parse(&mut self, text: &str) -> Result<Vec<Statement>> {
        let texts = text.split(';').map(str::trim).filter(|text| !text.is_empty());
        let statement = |text: &str| Statement {
            parsed: Arc::new(text.to_owned()),
            ends_transaction: text == "COMMIT",
            rows_of: None,
            text: text.into(),
        };
        Ok(texts.map(statement).collect())
    }

    async fn describe(&mut self, statement: &Statement, declared: &[Option<SqlType>]) -> Result<Description> {
        Ok(match words(statement)[0] {
            "numbers" | "stale" => Description { parameters: Vec::new(), columns: Some(number_columns()) },
            "echo" => {
                let parameters: Vec<_> =
                    declared.iter().map(|of| of.unwrap_or(SqlType::Numeric(Some((3, 1))))).collect();
                Description {
                    columns: Some(parameters.iter().map(|&of| ("echo".to_owned(), of)).collect()),
                    parameters,
                }
            }
            _ => Description::default(),
        })
    }

    async fn execute(&mut self, statement: &Statement, parameters: &[Parameter]) -> Result<Outcome> {
        let backend = self.backend.0.clone();
        let words = words(statement);
        backend.record(words[0]);
        match words[..] {
            ["numbers", count, ref ending @ ..] => {
                self.commit_fails = self.rivals > 0;
                return Ok(self.numbers(count.parse().unwrap(), ending.concat()));
            }
            ["echo" | "stale"] => {
                let columns =
                    parameters.iter().map(|parameter| ("echo".to_owned(), parameter.sql_type)).collect();
                let batch = batch_of(parameters.iter().map(|parameter| parameter.value.clone()).collect());
                return Ok(Outcome::Rows(Rows {
                    columns,
                    batches: stream::iter([batch]).boxed(),
                    tag: None,
                }));
            }
            ["copy"] => {
                let sink = Box::new(LineCounter(0, OnDrop(backend, "sink dropped")));
                return Ok(Outcome::CopyIn(CopyLayout { columns: 2, is_binary: false }, sink));
            }
            ["deallocate", name] => {
                return Ok(Command::Deallocate((name != "all").then(|| name.to_owned())).into());
            }
            ["sleep"] => {
                let _guard = OnDrop(backend, "sleep dropped");
                std::future::pending().await
            }
            ["error"] => return Err(division_by_zero()),
            ["panic"] => panic!("a planned panic"),
            ["rivals", count] => self.rivals = count.parse().unwrap(),
            ["conflict"] => self.commit_fails = true,
            ["notice"] => self.notices.push(Notice::Notice(division_by_zero())),
            ["set", name, value] => self.changed.push((name.to_owned(), value.to_owned())),
            ["BEGIN"] => self.status = TransactionStatus::Open,
            ["COMMIT"] => self.status = TransactionStatus::Idle,
            _ => {}
        }
        Ok(Outcome::Done(words[0].to_uppercase()))
    }

    async fn commit_implicit(&mut self) -> Result<()> {
        self.backend.0.record("commit");
        if std::mem::take(&mut self.commit_fails) {
            Err(SqlError::new(SqlState::SERIALIZATION_FAILURE, "conflict"))
        } else {
            Ok(())
        }
    }

    async fn fail(&mut self) {
        self.backend.0.record("fail");
        if self.status == TransactionStatus::Open {
            self.status = TransactionStatus::Failed;
        }
    }

    async fn prepare_retry(&mut self) -> bool {
        self.rivals.checked_sub(1).map(|left| self.rivals = left).is_some()
    }

    fn transaction_status(&self) -> TransactionStatus {
        self.status
    }

    fn zone(&self) -> Zone {
        self.zone.clone()
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    fn take_changed_settings(&mut self) -> Vec<(String, String)> {
        std::mem::take(&mut self.changed)
    }
}

/// Counts lines, and refuses an exclamation mark.
struct LineCounter(u64, OnDrop);

#[async_trait]
impl CopySink for LineCounter {
    async fn write(&mut self, data: Bytes) -> Result<()> {
        self.0 += data.iter().filter(|&&byte| byte == b'\n').count() as u64;
        if data.contains(&b'!') {
            Err(SqlError::new(SqlState::BAD_COPY_FILE_FORMAT, "bad row"))
        } else {
            Ok(())
        }
    }

    async fn finish(self: Box<Self>) -> Result<u64> {
        self.1.0.record("finished");
        Ok(self.0)
    }
}
