//! The demo's buyers and trades: random, yet the same on every run.

use std::fmt::{self, Write};

use anyhow::Result;
use bytes::Bytes;
use futures::SinkExt;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio_postgres::Client;

use super::screen;

const SEED: u64 = 271;
const TRADES_PER_BUYER: u32 = 1000;
const ROWS_PER_MESSAGE: usize = 4096;
const SYMBOLS: [&str; 8] = ["ACME", "BOLT", "CORK", "DUNE", "ECHO", "FERN", "GLOW", "HIVE"];

/// Fills `buyer` and `trade`, and returns the number of buyers.
pub async fn load(client: &Client, trades: u32) -> Result<u32> {
    let buyers = trades.div_ceil(TRADES_PER_BUYER);
    copy(client, "buyer", buyers, |id, text| writeln!(text, "{id}\tBuyer {id}")).await?;
    let mut rng = SmallRng::seed_from_u64(SEED);
    let trade = |id, text: &mut String| {
        let mut up_to = |most: u32| rng.random_range(1..=most);
        let (buyer, quantity, cents) = (up_to(buyers), up_to(1000), 99 + up_to(50_000));
        let (symbol, kind) = (SYMBOLS[up_to(8) as usize - 1], if up_to(2) == 1 { "market" } else { "limit" });
        write!(text, "{id}\t{buyer}\t{symbol}\t{quantity}\t{}.{:02}\t{kind}\t", cents / 100, cents % 100)?;
        let (month, day, hour, minute) = (up_to(12), up_to(28), 8 + up_to(8), up_to(59));
        writeln!(text, "2025-{month:02}-{day:02} {hour:02}:{minute:02}:00")
    };
    copy(client, "trade", trades, trade).await?;
    Ok(buyers)
}

/// One COPY of the rows with ids from 1 to `count`.
async fn copy(
    client: &Client,
    table: &str,
    count: u32,
    mut write_row: impl FnMut(u32, &mut String) -> fmt::Result,
) -> Result<()> {
    let progress = screen::progress_bar(format!("Loading {table}"), count.into());
    let mut sink = Box::pin(client.copy_in(&format!("COPY {table} FROM STDIN")).await?);
    for first in (1..=count).step_by(ROWS_PER_MESSAGE) {
        let mut text = String::new();
        (first..=count).take(ROWS_PER_MESSAGE).try_for_each(|id| write_row(id, &mut text))?;
        sink.send(Bytes::from(text)).await?;
        progress.set_position(first.into());
    }
    drop(progress);
    screen::spinning("Sorting and committing", sink.as_mut().finish()).await?;
    Ok(())
}
