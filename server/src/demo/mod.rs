//! `kindred demo`: the whole idea on a throw-away cluster of real processes.
//!
//! It is an ordinary client of its members, and its SQL is that of `sql/examples/trading.sql`.

mod budget;
mod members;
mod rows;
mod screen;

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{HumanBytes, HumanCount};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::flags::DemoFlags;
use crate::stop;
use members::Members;
pub use members::ThrowAwayFolder;
pub use screen::progress_bar;
use screen::{Grid, spinning};

const EXAMPLE: &str = include_str!("../../../sql/examples/trading.sql");
const TIMED_RUNS: usize = 5;

/// Like `println`, but a closed pipe is an error and not a panic.
macro_rules! say {
    ($($text:tt)*) => { writeln!(std::io::stdout(), $($text)*)? };
}

pub async fn run(flags: &DemoFlags) -> Result<()> {
    tokio::select! {
        () = stop::requested(false)? => Ok(()),
        outcome = show(flags) => outcome,
    }
}

async fn show(flags: &DemoFlags) -> Result<()> {
    let budget = budget::bytes()?;
    let members = spinning("Starting members", Members::start(flags.members)).await?;
    say!("Started {members}. They share {} of memory.", HumanBytes(budget));
    tokio::select! {
        outcome = tour(&members, flags) => outcome,
        error = budget::exceeded(members.process_ids(), budget) => Err(error),
    }
}

async fn tour(members: &Members, flags: &DemoFlags) -> Result<()> {
    let (client, connection) = tokio_postgres::connect(&members.url(), NoTls).await?;
    tokio::spawn(connection);
    let steps = async {
        load(&client, flags.trades).await?;
        compare(&client).await?;
        save_totals(&client).await
    };
    steps.await.map_err(|error| members.explain(error))?;
    if !flags.exit {
        say!("\nThe cluster is yours until Ctrl-C, which deletes it:\n\n    psql {}\n", members.url());
        std::future::pending::<()>().await;
    }
    Ok(())
}

async fn load(client: &Client, trades: u32) -> Result<()> {
    client.batch_execute(&step("tables")?).await?;
    let start = Instant::now();
    let buyers = rows::load(client, trades).await?;
    let (trades, buyers, took) = (HumanCount(trades.into()), HumanCount(buyers.into()), start.elapsed());
    say!("Loaded {trades} trades of {buyers} buyers into `trade`, placed by buyer_id, in {took:.1?}.");
    spinning("Placing the same trades by id", client.batch_execute(&step("trade_by_id")?)).await?;
    say!("Copied them into `trade_by_id`, placed by id.");
    Ok(())
}

async fn compare(client: &Client) -> Result<()> {
    let total_spend = step("total_spend")?;
    say!("\nTotal spend per buyer:\n\n{}", screen::indented(total_spend.lines()));
    let mut figures = Grid::new(["table", "placed by", "median time", "rows sent between members"]);
    let mut plans = Vec::new();
    for (table, affinity) in [("trade", "buyer_id"), ("trade_by_id", "id")] {
        let sql = total_spend.replace("FROM trade ", &format!("FROM {table} "));
        let time = spinning("Running the query", median_time(client, &sql)).await?;
        let mut plan = query(client, &format!("EXPLAIN ANALYZE {sql}")).await?.into_first_column();
        let sent = plan.pop().and_then(|line| line.strip_prefix("Rows sent between members: ")?.parse().ok());
        let sent = HumanCount(sent.context("the plan does not count the rows sent")?);
        figures.push([table, affinity, &format!("{:.1} ms", time.as_secs_f64() * 1e3), &sent.to_string()]);
        plans.push(plan);
    }
    say!("{figures}");
    let captions = [
        "Placed by buyer_id, a buyer's trades lie together, and are summed where they live:",
        "Placed by id, they are scattered, and partial sums must be brought together:",
    ];
    for (caption, plan) in captions.iter().zip(plans) {
        say!("{caption}\n\n{}", screen::indented(plan));
    }
    say!("How evenly the rows fill the partitions:\n\n{}", query(client, &step("balance")?).await?);
    Ok(())
}

async fn save_totals(client: &Client) -> Result<()> {
    let save = step("save_totals")?;
    client.batch_execute(&save).await?;
    say!("The totals are saved beside their buyers:\n\n{}", screen::indented(save.lines()));
    write!(std::io::stdout(), "{}", query(client, &step("top_buyers")?).await?)?;
    Ok(())
}

/// The SQL under the example's `-- step: NAME` line, without its comments.
fn step(name: &str) -> Result<String> {
    let text = EXAMPLE.split("-- step: ").find_map(|step| step.strip_prefix(name)?.strip_prefix('\n'));
    let lines = text.with_context(|| format!("the example has no step \"{name}\""))?.trim().lines();
    Ok(lines.filter(|line| !line.starts_with("--")).collect::<Vec<_>>().join("\n"))
}

async fn median_time(client: &Client, sql: &str) -> Result<Duration> {
    let mut times = [Duration::ZERO; TIMED_RUNS];
    for time in &mut times {
        let start = Instant::now();
        client.simple_query(sql).await?;
        *time = start.elapsed();
    }
    times.sort();
    Ok(times[TIMED_RUNS / 2])
}

async fn query(client: &Client, sql: &str) -> Result<Grid> {
    let mut grid = Grid::default();
    for message in client.simple_query(sql).await? {
        match message {
            SimpleQueryMessage::RowDescription(columns) => {
                grid = Grid::new(columns.iter().map(|column| column.name()))
            }
            SimpleQueryMessage::Row(row) => {
                grid.push((0..row.len()).map(|at| row.get(at).unwrap_or_default()))
            }
            _ => {}
        }
    }
    Ok(grid)
}
