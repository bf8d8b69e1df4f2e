//! Copies that have missed commits.

use kindred_catalog::{PartitionId, SqlState, SqlType};
use kindred_storage::Intent;

use crate::fixture::{DELETE, Fixture, table};

#[test]
fn a_large_copy_is_refused_until_it_is_refilled_page_by_page() {
    let rows =
        |keys: &[i64]| keys.iter().map(|key| vec![key.to_string(), "x".repeat(100_000)]).collect::<Vec<_>>();
    let [mut primary, mut backup] =
        [(); 2].map(|()| Fixture::new(table(&[SqlType::BigInt, SqlType::Text], &[], &[0]), 1));
    let (id, partition) = (primary.table.id, PartitionId(0));
    for part in 0..2 {
        primary.load(&rows(&Vec::from_iter((0..90).map(|key| 2 * key + part))));
    }
    primary.commit_in_record_all(&[(DELETE, rows(&[0, 82, 83, 179])), (Intent::Insert, rows(&[82]))]);
    for _ in 0..3 {
        backup.advance(|store, table, version| store.fall_behind(table, partition, version));
    }
    let refusal = |backup: &Fixture, view| backup.store.read(id, partition, &view).unwrap_err().state;
    let before = backup.latest();
    assert_eq!(refusal(&backup, before), SqlState::SERIALIZATION_FAILURE);

    // One commit is both in the pages and kept by the copy, and one comes after the pages.
    let refill = backup.store.refill(id, partition).unwrap();
    [&mut primary, &mut backup].into_iter().for_each(|member| member.commit_in_record(&rows(&[500])));
    let (version, (chunks, pages)) = (primary.version, primary.pages(partition, primary.version));
    [&mut primary, &mut backup]
        .into_iter()
        .for_each(|member| member.commit_in_record_all(&[(DELETE, rows(&[7]))]));
    refill.finish(chunks, version).unwrap();

    assert!(pages > 2 && backup.copies_behind().is_empty());
    assert!(backup.rows(backup.latest()) == primary.rows(primary.latest()));
    assert_eq!(refusal(&backup, before), SqlState::SERIALIZATION_FAILURE);
}
