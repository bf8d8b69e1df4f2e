//! A client connection, with answers as text.

use std::ops::Range;

use bytes::Bytes;
use futures::SinkExt;
use tokio_postgres::error::DbError;
use tokio_postgres::{Client, Config, Error, NoTls, SimpleQueryMessage};

use crate::harness::patiently;

/// Odd, so that a COPY's messages end in the middle of rows and characters.
const COPY_MESSAGE_BYTES: usize = 8191;

pub struct Session {
    pub client: Client,
}

pub struct Answer {
    /// `None` if the statement returns no rows.
    pub column_count: Option<usize>,
    pub rows: Vec<Vec<String>>,
    /// The number in the command tag.
    pub count: u64,
}

impl Session {
    pub async fn connect(config: &Config) -> Result<Self, Error> {
        let (client, connection) = patiently("connecting", config.connect(NoTls)).await?;
        tokio::spawn(connection);
        Ok(Self { client })
    }

    pub async fn try_run(&self, sql: &str) -> Result<Answer, Error> {
        let mut answer = Answer { column_count: None, rows: Vec::new(), count: 0 };
        for message in patiently(sql, self.client.simple_query(sql)).await? {
            match message {
                SimpleQueryMessage::RowDescription(columns) => answer.column_count = Some(columns.len()),
                SimpleQueryMessage::Row(row) => {
                    answer
                        .rows
                        .push((0..row.len()).map(|at| row.get(at).unwrap_or("NULL").to_owned()).collect());
                }
                SimpleQueryMessage::CommandComplete(count) => answer.count = count,
                _ => {}
            }
        }
        Ok(answer)
    }

    pub async fn run(&self, sql: &str) -> Answer {
        self.try_run(sql).await.unwrap_or_else(|error| panic!("{sql:.500}\n{}", describe(&error)))
    }

    /// Each row's values, joined by `|`.
    pub async fn rows(&self, sql: &str) -> Vec<String> {
        self.run(sql).await.rows.iter().map(|row| row.join("|")).collect()
    }

    pub async fn row(&self, sql: &str) -> String {
        let [row] = self.rows(sql).await.try_into().unwrap_or_else(|rows| panic!("{sql}\ngave {rows:?}"));
        row
    }

    /// The SQLSTATE of a statement that must fail.
    pub async fn failure(&self, sql: &str) -> String {
        let error = self.try_run(sql).await.err().unwrap_or_else(|| panic!("{sql:.500}\ndid not fail"));
        reported(&error).code().code().to_owned()
    }

    pub async fn copy(&self, sql: &str, data: &str) -> Result<u64, Error> {
        patiently(sql, async {
            let mut sink = Box::pin(self.client.copy_in(sql).await?);
            for message in data.as_bytes().chunks(COPY_MESSAGE_BYTES) {
                sink.send(Bytes::copy_from_slice(message)).await?;
            }
            sink.as_mut().finish().await
        })
        .await
    }

    /// Creates `buyer` and `trade`, and loads `trades` rows that are dealt round `buyers` buyers.
    pub async fn load_trading(&self, buyers: u64, trades: u64) {
        self.run(
            "CREATE TABLE buyer (id BIGINT PRIMARY KEY, name TEXT);
             CREATE TABLE trade (id BIGINT, buyer_id BIGINT, order_quantity INTEGER NOT NULL,
                 bid_price DOUBLE PRECISION, PRIMARY KEY (id, buyer_id)) WITH (affinity = 'buyer_id')",
        )
        .await;
        let names = lines(0..buyers, |id| format!("{id}\tbuyer {id}"));
        assert_eq!(self.copy("COPY buyer FROM STDIN", &names).await.unwrap(), buyers);
        assert_eq!(self.copy(COPY_TRADES, &trade_lines(0..trades, buyers)).await.unwrap(), trades);
    }

    /// The plan of a query that has been run, and the rows that it sent between members.
    pub async fn analyze(&self, sql: &str) -> (String, u64) {
        let plan = self.rows(&format!("EXPLAIN ANALYZE {sql}")).await.join("\n");
        let sent = plan.rsplit_once("\nRows sent between members: ").and_then(|(_, sent)| sent.parse().ok());
        let sent = sent.unwrap_or_else(|| panic!("no count ends the plan:\n{plan}"));
        (plan, sent)
    }
}

pub const COPY_TRADES: &str = "COPY trade FROM STDIN (FORMAT csv)";

/// Trades that each cost 3.
pub fn trade_lines(ids: Range<u64>, buyers: u64) -> String {
    lines(ids, |id| format!("{id},{},2,1.5", id % buyers))
}

pub fn lines(numbers: Range<u64>, line: impl Fn(u64) -> String) -> String {
    numbers.map(|number| line(number) + "\n").collect()
}

/// The server's report, where the error must be one.
pub fn reported(error: &Error) -> &DbError {
    error.as_db_error().unwrap_or_else(|| panic!("the server did not report this error: {error:?}"))
}

/// An error with all that the server said about it.
pub fn describe(error: &Error) -> String {
    match error.as_db_error() {
        Some(report) => format!("{} {report}\n{}", report.code().code(), report.where_().unwrap_or_default()),
        None => format!("{error:?}"),
    }
}
