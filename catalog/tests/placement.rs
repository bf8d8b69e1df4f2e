use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, FixedSizeBinaryArray, Int64Array};
use kindred_catalog::affinity::partitions_of;
use kindred_catalog::{MemberId, PartitionMap, SqlType};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::column;

const PARTITIONS: u16 = 271;

fn partition(values: &[(SqlType, &str)], partition_count: u16) -> u16 {
    let columns: Vec<_> = values.iter().map(|&(sql_type, value)| column(sql_type, &[value])).collect();
    partitions_of(&columns, partition_count).unwrap()[0].0
}

/// Stored rows sit where this hash put them, so these numbers can never change.
#[test]
fn the_hash_is_fixed() {
    let golden: [(&[(SqlType, &str)], u16); 11] = [
        (&[(SqlType::BigInt, "1")], 111),
        (&[(SqlType::Integer, "-42")], 79),
        (&[(SqlType::Boolean, "f")], 160),
        (&[(SqlType::Text, "NULL")], 64),
        (&[(SqlType::Text, "N14228")], 3),
        (&[(SqlType::Uuid, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")], 246),
        (&[(SqlType::Double, "0.1")], 200),
        (&[(SqlType::Numeric(None), "12.50")], 98),
        (&[(SqlType::Date, "1970-01-02")], 228),
        (&[(SqlType::TimestampTz, "1970-01-01 01:00:01+01")], 100),
        (&[(SqlType::BigInt, "7"), (SqlType::Text, "a")], 185),
    ];
    for (values, expected) in golden {
        assert_eq!(partition(values, PARTITIONS), expected, "{values:?}");
    }
}

#[test]
fn equal_values_hash_alike_whatever_their_type() {
    use SqlType::*;
    let (bare, cents, wide) = (Numeric(None), Numeric(Some((10, 2))), Numeric(Some((50, 3))));
    let groups: [&[(SqlType, &str)]; 8] = [
        &[
            (SmallInt, "10"),
            (Integer, "10"),
            (BigInt, "10"),
            (Real, "10"),
            (Double, "1e1"),
            (bare, "10.000"),
            (cents, "10"),
            (wide, "10"),
        ],
        &[(BigInt, "0"), (Double, "-0.0"), (Real, "0"), (bare, "-0.00"), (cents, "0")],
        &[(bare, "1.5"), (bare, "1.500"), (cents, "1.5"), (wide, "1.5")],
        &[(bare, "1e30"), (Numeric(Some((38, 2))), "1e30")],
        &[(Real, "NaN"), (Double, "-NaN"), (bare, "NaN")],
        &[(Text, "é"), (Varchar(Some(5)), "é")],
        &[(Date, "2024-02-29"), (Timestamp, "2024-02-29 00:00")],
        &[(Integer, "NULL"), (Text, "NULL"), (Uuid, "NULL"), (bare, "NULL")],
    ];
    let mut seen = BTreeSet::new();
    for group in groups {
        let found: BTreeSet<_> = group.iter().map(|&value| partition(&[value], u16::MAX)).collect();
        assert_eq!(found.len(), 1, "{group:?}");
        seen.extend(found);
    }
    assert_eq!(seen.len(), groups.len());
}

/// A fair draw of five million has a standard deviation of 135.6 rows, give or take 5.8.
fn check_spread(name: &str, mut keys: impl FnMut(std::ops::Range<i64>) -> ArrayRef) {
    const ROWS: i64 = 5_000_000;
    const BATCH_ROWS: i64 = 100_000;
    let mut counts = [0u32; PARTITIONS as usize];
    for start in (0..ROWS).step_by(BATCH_ROWS as usize) {
        for partition in partitions_of(&[keys(start..start + BATCH_ROWS)], PARTITIONS).unwrap() {
            counts[usize::from(partition.0)] += 1;
        }
    }
    let mean = ROWS as f64 / f64::from(PARTITIONS);
    let squares: f64 = counts.iter().map(|&count| (f64::from(count) - mean).powi(2)).sum();
    let deviation = (squares / f64::from(PARTITIONS)).sqrt();
    println!("{name}: standard deviation {deviation:.1}");
    assert!((118.0..154.0).contains(&deviation), "{name}: {deviation}");
}

#[test]
fn random_uuids_spread_like_a_fair_draw() {
    let mut random = SmallRng::seed_from_u64(4);
    check_spread("random UUIDs", |rows| {
        let uuids: Vec<u128> = rows
            .map(|_| {
                uuid::Builder::from_random_bytes(random.random::<u128>().to_le_bytes())
                    .into_uuid()
                    .to_u128_le()
            })
            .collect();
        Arc::new(FixedSizeBinaryArray::new(16, uuids.into(), None))
    });
}

#[test]
fn sequential_keys_spread_like_a_fair_draw() {
    check_spread("sequential keys", |rows| Arc::new(Int64Array::from_iter_values(rows)));
}

#[test]
fn multiples_of_the_partition_count_spread_like_a_fair_draw() {
    check_spread("multiples of 271", |rows| {
        Arc::new(Int64Array::from_iter_values(rows.map(|key| key * 271)))
    });
}

#[test]
fn the_map_deals_primaries_and_each_members_backups_evenly() {
    let is_even = |counts: Vec<usize>| counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1;
    for count in 1..=9 {
        let members: Vec<_> = (0..count).map(|id| MemberId(id * 7)).collect();
        let map = PartitionMap::even(PARTITIONS, &members);
        let mut backups_of: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for partition in map.partitions() {
            let owners = map.owners(partition, u8::MAX);
            assert_eq!(owners.iter().collect::<BTreeSet<_>>().len(), members.len());
            assert_eq!(map.owners(partition, 0), [map.primary(partition)]);
            backups_of.entry(owners[0]).or_default().push(owners.get(1).copied());
        }
        assert!(is_even(members.iter().map(|member| backups_of[member].len()).collect()));
        for (primary, backups) in backups_of.iter().filter(|_| count > 1) {
            let others = members.iter().filter(|&member| member != primary);
            assert!(is_even(
                others
                    .map(|&other| backups.iter().filter(|&&backup| backup == Some(other)).count())
                    .collect()
            ));
        }
    }
}
