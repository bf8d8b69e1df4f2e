//! How many segments there are, and what they weigh.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::Int64Type;
use kindred_catalog::{ColumnId, CommitVersion, PartitionId, ReadView, SqlState, SqlType};
use kindred_storage::{Chunk, LockOutcome, Segment};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::fixture::{Fixture, pairs, sorted, table, transaction};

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

#[test]
fn a_large_segment_keeps_the_values_and_nulls_of_every_layout() {
    let types = [
        SqlType::BigInt,
        SqlType::Boolean,
        SqlType::Text,
        SqlType::Numeric(None),
        SqlType::Numeric(Some((12, 0))),
        SqlType::Uuid,
    ];
    let row = |id: usize| {
        let flag = if id % 2 == 1 { "t" } else { "f" }.to_owned();
        let uuid = format!("{id:08x}-0000-0000-0000-000000000000");
        let values = [id.to_string(), flag, "é".repeat(id % 4), format!("{id}.50"), id.to_string(), uuid];
        let or_null = |(value, at)| if at > 2 && id.is_multiple_of(at) { "null".to_owned() } else { value };
        values.into_iter().zip(2..).map(or_null).collect()
    };
    let rows: Vec<_> = (0..3001).rev().map(row).collect();
    let mut fixture = Fixture::new(table(&types, &[0], &[0]), 1);
    fixture.load(&rows);
    assert_eq!(fixture.rows(fixture.latest()), sorted(rows));
}

#[test]
fn a_load_that_is_regrouped_on_its_way_keeps_every_row() {
    let fixture = Fixture::new(table(&[SqlType::BigInt, SqlType::Text], &[0], &[0]), 3);
    let rows = 2500;
    let note = |id: i64| format!("{id:05}").repeat(7000);
    for first in (0..rows).step_by(500) {
        let ids = (first..first + 500).map(|id| id * 7 % rows);
        let notes = StringArray::from_iter_values(ids.clone().map(note));
        fixture.append(transaction(1), vec![Arc::new(Int64Array::from_iter_values(ids)), Arc::new(notes)], 0);
    }
    assert!(matches!(fixture.write(transaction(1), 1, &[]), LockOutcome::Locked));

    let segments = fixture.segments(ReadView { own_writes: Some((transaction(1), 2)), ..fixture.latest() });
    assert_eq!(segments.len(), 3);
    let mut found = Vec::new();
    for segment in segments {
        let ids = segment.column(ColumnId(0)).as_primitive::<Int64Type>().values();
        let notes = segment.column(ColumnId(1)).as_string::<i32>();
        assert!(ids.iter().zip(notes).all(|(&id, text)| text == Some(&note(id))));
        found.extend_from_slice(ids);
    }
    found.sort_unstable();
    assert!(found.into_iter().eq(0..rows));
}

/// Narrow keys are packed into one word to be sorted, so ranges on both sides of what fits are tried.
#[test]
fn integer_keys_of_any_range_come_out_in_order() {
    let rng = &mut StdRng::seed_from_u64(1);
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
            let columns = [first, second].map(|values| Arc::new(Int64Array::from(values)) as ArrayRef);
            for affinity in [&[0, 1][..], &[0]] {
                let chunk = Chunk { columns: columns.to_vec(), rows: expected.len() };
                let segment =
                    Segment::from_rows(&table(&[SqlType::BigInt; 2], affinity, &[]), vec![chunk]).unwrap();
                let values = |id| segment.column(ColumnId(id)).as_primitive::<Int64Type>().values().to_vec();
                let mut found: Vec<_> = values(0).into_iter().zip(values(1)).collect();
                assert!(values(0).is_sorted() && (affinity.len() == 1 || found.is_sorted()));
                found.sort_unstable();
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
fn large_segments_merge_only_once_no_reader_tells_them_apart() {
    let mut fixture = Fixture::of_pairs(1);
    for part in 0..3 {
        fixture.load(&pairs((0..5000).map(|key| key * 3 + part)));
    }
    let at = |version| ReadView { version: CommitVersion(version), own_writes: None };
    fixture.store.compact(CommitVersion(2)).unwrap();
    assert_eq!(fixture.segments(at(2)).iter().map(|segment| segment.rows()).collect::<Vec<_>>(), [10_000]);
    assert_eq!(fixture.segments(at(3)).len(), 2);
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
