//! Placement never changes an answer: random queries over random placed tables on three members
//! must agree with the same queries over keyless copies on one member, where no run is ever used.
//!
//! `KINDRED_SEEDS=100..200` tries other seeds. `KINDRED_REFERENCE_URL` names a PostgreSQL database,
//! with the C collation, to hold the keyless copies instead.

mod queries;
mod tables;

use std::env;
use std::ops::Range;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::harness::{cluster, sessions};
use crate::session::{Session, describe};
use queries::Query;
use tables::{Schema, Table};

const QUERIES_PER_ROUND: usize = 12;
const SINGLE_ROW_INSERTS: usize = 3;

#[tokio::test]
async fn placed_tables_answer_as_keyless_ones_do() {
    let (members, [alone]) = tokio::join!(cluster::<3>(), cluster());
    let sessions = sessions(&members).await;
    let reference = match env::var("KINDRED_REFERENCE_URL") {
        Ok(url) => Session::connect(&url.parse().unwrap()).await.unwrap(),
        Err(_) => alone.connect().await,
    };
    let mut failures = Vec::new();
    for seed in seeds() {
        let pair = Pair { placed: &sessions[seed as usize % sessions.len()], reference: &reference };
        failures.extend(pair.play(seed).await);
    }
    assert!(failures.is_empty(), "{}\n{} queries failed", failures.join("\n\n"), failures.len());
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("KINDRED_SEEDS") else { return 0..tables::SEEDS_FOR_EVERY_KEY };
    let (start, end) = text.split_once("..").expect("KINDRED_SEEDS looks like 100..200");
    start.parse().unwrap()..end.parse().unwrap()
}

struct Pair<'a> {
    placed: &'a Session,
    reference: &'a Session,
}

impl Pair<'_> {
    /// Queries the tables after one load, after more loads, and with a tail of single rows.
    async fn play(&self, seed: u64) -> Vec<String> {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut schema = Schema::random(seed, rng);
        for table in &schema.tables {
            tokio::join!(self.placed.run(&table.create_placed), self.reference.run(&table.create_keyless));
        }
        let mut failures = Vec::new();
        for round in 0..3 {
            // Every other seed reads its tail before it commits.
            let uncommitted = round == 2 && seed % 2 == 1;
            if uncommitted {
                self.placed.run("BEGIN").await;
            }
            for table in &mut schema.tables {
                self.load(table, round, rng).await;
            }
            for _ in 0..QUERIES_PER_ROUND {
                let query = Query::random(&schema, rng);
                if let Err(problem) = self.compare(&query).await {
                    failures.push(format!("seed {seed}, round {round}: {}\n{problem}\n{schema}", query.sql));
                    if uncommitted {
                        break;
                    }
                }
            }
            if uncommitted {
                self.placed.run("COMMIT").await;
            }
        }
        for table in &schema.tables {
            let drop = format!("DROP TABLE {}", table.name);
            tokio::join!(self.placed.run(&drop), self.reference.run(&drop));
        }
        failures
    }

    async fn load(&self, table: &mut Table, round: usize, rng: &mut StdRng) {
        if round == 2 {
            while let Some(insert) = table.next_insert() {
                tokio::join!(self.placed.run(&insert), self.reference.run(&insert));
            }
            return;
        }
        let loads = if round == 0 { 1 } else { rng.random_range(1..=3) };
        for left in (1..=loads).rev() {
            let bulk = table.rows_left().saturating_sub(SINGLE_ROW_INSERTS);
            let data = table.next_copy(if round == 0 { bulk * 9 / 10 } else { bulk / left });
            let copy = format!("COPY {} FROM STDIN", table.name);
            tokio::try_join!(self.placed.copy(&copy, &data), self.reference.copy(&copy, &data)).unwrap();
        }
    }

    async fn compare(&self, query: &Query) -> Result<(), String> {
        let (found, expected) = tokio::join!(answer(self.placed, query), answer(self.reference, query));
        let expected = expected.map_err(|error| format!("the reference failed: {error}"))?;
        let found = found?;
        match (0..found.len().max(expected.len())).find(|&row| found.get(row) != expected.get(row)) {
            None => Ok(()),
            Some(row) => Err(format!(
                "row {row} of {} is {:?}, but row {row} of the reference's {} is {:?}",
                found.len(),
                found.get(row),
                expected.len(),
                expected.get(row)
            )),
        }
    }
}

async fn answer(session: &Session, query: &Query) -> Result<Vec<Vec<String>>, String> {
    let mut rows = session.try_run(&query.sql).await.map_err(|error| describe(&error))?.rows;
    rows.iter_mut().flatten().for_each(respell);
    if !query.ordered {
        rows.sort();
    }
    Ok(rows)
}

/// A group of 1.0 and 1.00, or of 0 and -0, may be shown as either.
fn respell(value: &mut String) {
    if value.contains('.') && value.bytes().all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte)) {
        value.truncate(value.trim_end_matches('0').trim_end_matches('.').len());
    }
    if value == "-0" {
        value.remove(0);
    }
}
