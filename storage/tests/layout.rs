//! How many segments there are, and what they weigh.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use kindred_catalog::{ColumnId, CommitVersion, PartitionId, ReadView, SqlState, SqlType};
use kindred_storage::Intent;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::fixture::{DELETE, Fixture, claim, pairs, sorted, table, transaction};

#[test]
fn a_load_leaves_one_lean_segment_per_partition() {
    const ROWS: usize = 30_000;
    let row = |row: usize| {
        let id = row * 7919 % ROWS;
        vec![id.to_string(), (id % 500).to_string(), format!("{id:06}")]
    };
    let rows: Vec<_> = (0..ROWS).map(row).collect();
    let plain_bytes = ROWS * (8 + 4 + 4 + 6);
    for (affinity, key) in [(&[1][..], &[0, 1][..]), (&[0], &[0]), (&[2], &[2])] {
        let mut fixture =
            Fixture::new(table(&[SqlType::BigInt, SqlType::Integer, SqlType::Text], affinity, key), 5);
        fixture.load(&rows);
        assert_eq!(fixture.segments(fixture.latest()).len(), 5);
        assert_eq!(fixture.files().len(), 1);
        let bytes = fixture.store.memory_bytes();
        assert!((plain_bytes..plain_bytes * 21 / 20).contains(&bytes), "{bytes} bytes for {plain_bytes}");
    }
}

/// Narrow keys are packed into one word to be sorted, so ranges on both sides of what fits are tried.
#[test]
fn integer_keys_of_any_range_come_out_in_order() {
    let rng = &mut StdRng::seed_from_u64(1);
    let fixtures =
        [&[0, 1][..], &[0]].map(|affinity| Fixture::new(table(&[SqlType::BigInt; 2], affinity, &[0, 1]), 1));
    for first_bits in 0..=64 {
        for second_bits in
            [0, 1, 64].into_iter().chain((55..=59_u32).map(|sum| sum.saturating_sub(first_bits)))
        {
            let mut column = |bits: u32| {
                let span = u64::MAX.unbounded_shr(64 - bits);
                let least = i64::MIN.wrapping_add_unsigned(rng.random_range(0..=u64::MAX - span));
                let offsets = [span, 0].into_iter().chain((0..98).map(|_| rng.random_range(0..=span)));
                offsets.map(|offset| least.wrapping_add_unsigned(offset)).collect::<Vec<_>>()
            };
            let (first, second) = (column(first_bits), column(second_bits));
            let mut expected: Vec<_> = first.iter().copied().zip(second.iter().copied()).collect();
            expected.sort_unstable();
            expected.dedup();
            let mut rows: Vec<_> = expected.iter().map(|(a, b)| vec![a.to_string(), b.to_string()]).collect();
            rows.shuffle(rng);
            for fixture in &fixtures {
                let writer = transaction(1);
                fixture.write(writer, 1, &rows);
                let segment = fixture
                    .segments(ReadView { own_writes: Some((writer, 2)), ..fixture.latest() })
                    .remove(0);
                fixture.store.release(writer);
                let values = |id| segment.column(ColumnId(id)).as_primitive::<Int64Type>().values().to_vec();
                let found: Vec<_> = values(0).into_iter().zip(values(1)).collect();
                assert_eq!(found, expected);
            }
        }
    }
}

#[test]
fn single_rows_leave_a_short_tail_and_the_large_segment_alone() {
    let mut fixture = Fixture::of_pairs(1);
    fixture.load(&pairs(0..20_000));
    let (loaded_at, large) = (fixture.latest(), fixture.segments(fixture.latest()).remove(0));
    for key in 20_000..22_000 {
        fixture.commit_in_record(&pairs([key]));
        // An old reader holds the horizon back all along.
        fixture.store.compact(loaded_at.version).unwrap();
        let segments = fixture.segments(fixture.latest());
        assert!(segments.len() <= 5 && Arc::ptr_eq(&segments[0], &large));
    }
    assert_eq!(fixture.segments(loaded_at).len(), 1);
    assert_eq!(fixture.rows(fixture.latest()), sorted(pairs(0..22_000)));
}

#[test]
fn large_segments_merge_and_old_readers_still_see_their_rows() {
    let mut fixture = Fixture::of_pairs(1);
    for part in 0..3 {
        fixture.load(&pairs((0..5000).map(|key| key * 3 + part)));
    }
    let at = |version| ReadView { version: CommitVersion(version), own_writes: None };
    fixture.store.compact(CommitVersion(2)).unwrap();
    assert_eq!(fixture.rows(at(2)), sorted(pairs((0..15_000).filter(|key| key % 3 < 2))));
    assert_eq!(fixture.segments(at(3)).len(), 1);
    let too_old = fixture.store.read(fixture.table.id, PartitionId(0), &at(1)).unwrap_err();
    assert_eq!(too_old.state, SqlState::SERIALIZATION_FAILURE);
    assert!(fixture.store.read(fixture.table.id, PartitionId(0), &at(4)).is_err());
    assert!(fixture.store.read(fixture.table.id, PartitionId(1), &at(3)).is_err());

    fixture.store.compact(CommitVersion(3)).unwrap();
    assert_eq!(fixture.segments(at(3)).len(), 1);
    assert_eq!(fixture.rows(at(3)), sorted(pairs(0..15_000)));
}

#[test]
fn a_dropped_table_stays_for_its_readers_and_then_goes() {
    let mut fixture = Fixture::of_pairs(2);
    fixture.load(&pairs(0..100));
    let before = fixture.latest();
    fixture.advance(|store, table, version| store.drop_table(table, version));
    fixture.store.compact(before.version).unwrap();
    assert_eq!(fixture.rows(before).len(), 100);

    fixture.store.compact(fixture.version).unwrap();
    assert_eq!(fixture.store.memory_bytes(), 0);
    assert!(fixture.store.wants_checkpoint());
    fixture.store.checkpoint(fixture.version).unwrap().save(|_| Ok(())).unwrap();
    assert!(fixture.files().is_empty());
}

#[test]
fn steady_updates_leave_memory_and_files_flat() {
    // The first table is all tail, and the second has large segments.
    for (rows, partitions) in [(6000, 3), (12_000, 1)] {
        let mut fixture = Fixture::of_pairs(partitions);
        fixture.load(&pairs(0..rows));
        let (memory_bytes, file_bytes) = (fixture.store.memory_bytes(), fixture.file_bytes());
        let rng = &mut StdRng::seed_from_u64(1);
        for round in 1..=40 {
            if round % 8 == 0 {
                let writer = transaction(round);
                fixture.claim_load(claim(writer, 1, DELETE), &pairs(0..rows));
                fixture.write(writer, 1, &pairs(0..rows));
                fixture.commit_in_file(writer);
            }
            for _ in 0..100 {
                let row = pairs([rng.random_range(0..rows)]);
                fixture.commit_in_record_all(&[(DELETE, row.clone()), (Intent::Insert, row)]);
            }
            fixture.store.compact(fixture.version).unwrap();
            fixture.checkpoint();
            assert!(fixture.store.memory_bytes() < memory_bytes * 5 / 4, "round {round}");
            assert!(fixture.file_bytes() < file_bytes * 5 / 2, "round {round}");
        }
        assert_eq!(fixture.rows(fixture.latest()), sorted(pairs(0..rows)));
    }
}

#[test]
fn deletes_that_land_during_a_merge_are_kept() {
    const ROWS: i64 = 20_000;
    let mut fixture = Fixture::of_pairs(1);
    fixture.load(&pairs(0..ROWS));
    let (store, is_done) = (fixture.store.clone(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                store.compact(CommitVersion(u64::MAX)).unwrap();
            }
        });
        for key in (0..ROWS).step_by(20) {
            fixture.commit_in_record_all(&[
                (DELETE, pairs(key..key + 10)),
                (Intent::Insert, pairs(key..key + 5)),
            ]);
        }
        is_done.store(true, Ordering::Relaxed);
    });
    assert_eq!(
        fixture.rows(fixture.latest()),
        sorted(pairs((0..ROWS).filter(|key| !(5..10).contains(&(key % 20)))))
    );
}
