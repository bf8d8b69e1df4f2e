//! Seeded histories of writes, aborts and compactions, against a list of rows.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use kindred_catalog::keys::KeyBytes;
use kindred_catalog::{CommitVersion, ReadView, SqlType, Table};
use kindred_storage::{LockOutcome, Segment};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::fixture::{Fixture, Row, sorted, table, transaction};

const TYPES: [SqlType; 9] = [
    SqlType::SmallInt,
    SqlType::BigInt,
    SqlType::Real,
    SqlType::Double,
    SqlType::Numeric(None),
    SqlType::Numeric(Some((12, 1))),
    SqlType::Text,
    SqlType::Date,
    SqlType::Uuid,
];

/// A value as it prints. Some that print differently are equal.
fn value(rng: &mut StdRng, sql_type: SqlType, spread: i32) -> String {
    let number = rng.random_range(-spread..spread);
    match sql_type {
        SqlType::Real | SqlType::Double if rng.random_ratio(1, 20) => {
            ["NaN", "-0", "0", "-Infinity"].choose(rng).unwrap().to_string()
        }
        SqlType::Numeric(None) => format!("{number}{}", ["", ".0", ".00", ".5"].choose(rng).unwrap()),
        SqlType::Numeric(_) => format!("{number}.5"),
        SqlType::Text => format!("{}{number}", "é".repeat(rng.random_range(0..2))),
        SqlType::Date => format!("{}-01-01", 1970 + number),
        SqlType::Uuid => format!("{number:08x}-0000-0000-0000-000000000000"),
        _ => number.to_string(),
    }
}

fn keys(columns: &[ArrayRef]) -> Vec<Vec<u8>> {
    if columns.is_empty() {
        Vec::new()
    } else {
        KeyBytes::encode(columns).unwrap().iter().map(Vec::from).collect()
    }
}

fn check_shape(table: &Table, segment: &Segment) {
    let keys_of = |positions: &[usize]| {
        keys(
            &positions
                .iter()
                .map(|&position| segment.column(table.columns[position].id).clone())
                .collect::<Vec<_>>(),
        )
    };
    assert!(segment.rows() > 0);
    assert!(keys_of(&table.sort_columns()).is_sorted());
    let (run_keys, mut start, mut by_runs) = (keys(segment.run_keys()), 0, Vec::new());
    assert!(run_keys.is_sorted_by(|a, b| a < b));
    assert_eq!(run_keys.len(), segment.run_ends().len());
    for (key, &end) in run_keys.iter().zip(segment.run_ends()) {
        by_runs.extend((std::mem::replace(&mut start, end)..end).map(|_| key.clone()));
    }
    assert_eq!(by_runs, keys_of(table.affinity()));
}

fn run(seed: u64) -> (usize, usize) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let types: Vec<_> = (0..3).map(|_| *TYPES.choose(rng).unwrap()).collect();
    let shapes: [(&[usize], &[usize]); 6] =
        [(&[0], &[0]), (&[1], &[0, 1]), (&[2, 0], &[0, 1, 2]), (&[0], &[]), (&[], &[1, 0]), (&[], &[])];
    let (affinity, key) = shapes[seed as usize % shapes.len()];
    let mut fixture = Fixture::new(table(&types, affinity, key), 3);
    let spread = [400, 400, 20, 8][key.len()];
    let (mut history, mut horizon) = (vec![Vec::<Row>::new()], 0);
    let (mut taken, mut commits, mut duplicates) = (HashSet::new(), 0, 0);

    for sequence in 0..30 {
        let transaction = transaction(sequence);
        let (mut written, mut held, mut failed) = (Vec::new(), taken.clone(), false);
        for statement in 1..=rng.random_range(1..4) {
            let row = |rng: &mut StdRng| -> Row {
                let cell = |column| match !key.contains(&column) && rng.random_ratio(1, 10) {
                    true => "null".to_owned(),
                    false => value(rng, types[column], spread),
                };
                (0..3).map(cell).collect()
            };
            let rows: Vec<_> = (0..*[1, 1, 3, 25].choose(rng).unwrap()).map(|_| row(rng)).collect();
            let columns = fixture.columns(&rows);
            let new_keys = keys(&key.iter().map(|&column| columns[column].clone()).collect::<Vec<_>>());
            let expected = new_keys.into_iter().position(|key| !held.insert(key));
            match fixture.write(transaction, statement, &rows) {
                LockOutcome::Locked => assert_eq!(expected, None, "seed {seed}"),
                LockOutcome::Duplicate(found) => {
                    assert_eq!(expected, Some(found.position as usize), "seed {seed}")
                }
                LockOutcome::Blocked(_) => panic!("seed {seed}: blocked with no other transaction"),
            }
            if expected.is_some() {
                (failed, duplicates) = (true, duplicates + 1);
                break;
            }
            let own = ReadView { own_writes: Some((transaction, statement)), ..fixture.latest() };
            let earlier = sorted([&history[history.len() - 1][..], &written].concat());
            assert_eq!(fixture.rows(own), earlier, "seed {seed}");
            written.extend(rows);
        }
        if !failed && rng.random_ratio(4, 5) {
            if rng.random_ratio(1, 8) {
                fixture.commit_in_file(transaction)
            } else {
                fixture.commit_in_record(&written)
            }
            history.push(sorted([&history[history.len() - 1][..], &written].concat()));
            (taken, commits) = (held, commits + 1);
        }
        fixture.store.release(transaction);
        if rng.random_ratio(1, 4) {
            horizon = rng.random_range(horizon..history.len());
            fixture.store.compact(CommitVersion(horizon as u64)).unwrap();
        }
        let version = rng.random_range(horizon..history.len());
        let view = ReadView { version: CommitVersion(version as u64), own_writes: None };
        assert_eq!(fixture.rows(view), history[version], "seed {seed}");
        fixture.segments(view).iter().for_each(|segment| check_shape(&fixture.table, segment));
    }
    (commits, duplicates)
}

#[test]
fn every_view_sees_what_the_model_does() {
    let (commits, duplicates): (Vec<_>, Vec<_>) = (0..60).map(run).unzip();
    assert!(commits.iter().sum::<usize>() > 500 && duplicates.iter().sum::<usize>() > 200);
}
