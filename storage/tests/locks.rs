//! Pending rows as locks.

use kindred_catalog::{CommitVersion, ObjectId};
use kindred_storage::{Claim, Intent, LoadOutcome, LockMode, LockName};

use crate::fixture::{DELETE, Fixture, claim, pairs, sorted, transaction};

#[test]
fn a_pending_key_blocks_until_its_writer_ends() {
    let mut fixture = Fixture::of_pairs(3);
    let [first, second, third] = [1, 2, 3].map(transaction);
    assert!(matches!(fixture.write(first, 1, &pairs(0..50)), LoadOutcome::Claimed(_)));
    assert!(matches!(fixture.write(second, 1, &pairs(49..90)), LoadOutcome::Blocked(by) if by == first));
    assert!(fixture.rows(fixture.latest()).is_empty());

    fixture.store.release(first);
    assert!(matches!(fixture.claim_again(claim(second, 1, Intent::Insert)), LoadOutcome::Claimed(_)));
    assert!(matches!(fixture.write(third, 1, &pairs([3, 60])), LoadOutcome::Blocked(by) if by == second));

    fixture.commit_in_file(second);
    assert!(
        matches!(fixture.claim_again(claim(third, 1, Intent::Insert)), LoadOutcome::Duplicate(found) if found.position == 1)
    );
    fixture.store.release(third);
    assert_eq!(fixture.rows(fixture.latest()), sorted(pairs(49..90)));
}

#[test]
fn a_released_transaction_leaves_nothing() {
    let fixture = Fixture::of_pairs(3);
    fixture.write(transaction(1), 1, &pairs(0..500));
    fixture.store.stage(transaction(1), &[fixture.table.id]).unwrap();
    assert!(fixture.store.memory_bytes() > 0 && fixture.files().len() == 1);

    fixture.store.release(transaction(1));
    assert_eq!(fixture.store.memory_bytes(), 0);
    assert!(fixture.files().is_empty() && fixture.store.transactions().is_empty());
}

#[test]
fn a_foreign_keys_lock_finds_a_row_whose_update_is_half_applied() {
    let mut fixture = Fixture::of_pairs(1);
    fixture.commit_in_record(&pairs([1]));
    let (table, key) = (fixture.table.id, fixture.encode(DELETE, &pairs([1])));
    fixture
        .store
        .claim_rows(&claim(transaction(1), 1, Intent::Delete(LockMode::NoKeyUpdate)), table, &key, false)
        .unwrap();
    fixture.store.commit_rows(table, &key, true, CommitVersion(2)).unwrap();

    let check =
        Claim { since: Some(fixture.version), ..claim(transaction(2), 1, Intent::Lock(LockMode::KeyShare)) };
    let found = fixture.store.claim_rows(&check, table, &key, false).unwrap().found;
    assert!(found[0].row.is_some() && !found[0].is_changed);
}

#[test]
fn a_wish_for_a_whole_table_holds_off_new_writers() {
    let store = Fixture::of_pairs(1).store;
    let [writer, changer, newcomer] = [1, 2, 3].map(transaction);
    let lock = |who, statement, is_exclusive| {
        store.lock_name(who, statement, LockName::Table(ObjectId(9)), is_exclusive).unwrap()
    };
    assert_eq!(lock(writer, 1, false), None);
    assert_eq!(lock(changer, 1, true), Some(writer));
    assert_eq!((lock(newcomer, 1, false), lock(writer, 2, false)), (Some(changer), None));
    store.release(writer);
    assert_eq!(lock(changer, 1, true), None);
    store.roll_back(changer, 0, 1, false).unwrap();
    assert_eq!(lock(newcomer, 1, false), None);
}
