//! Pending rows as locks.

use kindred_storage::LockOutcome;

use crate::fixture::{Fixture, pairs, sorted, transaction};

#[test]
fn a_pending_key_blocks_until_its_writer_ends() {
    let mut fixture = Fixture::of_pairs(3);
    let [first, second, third] = [1, 2, 3].map(transaction);
    assert!(matches!(fixture.write(first, 1, &pairs(0..50)), LockOutcome::Locked));
    assert!(matches!(fixture.write(second, 1, &pairs(49..90)), LockOutcome::Blocked(by) if by == first));
    assert!(fixture.rows(fixture.latest()).is_empty());

    fixture.store.release(first);
    assert!(matches!(fixture.store.lock(second).unwrap(), LockOutcome::Locked));
    assert!(matches!(fixture.write(third, 1, &pairs([3, 60])), LockOutcome::Blocked(by) if by == second));

    fixture.commit_in_file(second);
    assert!(
        matches!(fixture.store.lock(third).unwrap(), LockOutcome::Duplicate(found) if found.position == 1)
    );
    fixture.store.release(third);
    assert_eq!(fixture.rows(fixture.latest()), sorted(pairs(49..90)));
}

#[test]
fn a_released_transaction_leaves_nothing() {
    let fixture = Fixture::of_pairs(3);
    fixture.write(transaction(1), 1, &pairs(0..500));
    fixture.store.stage(transaction(1), fixture.table.id).unwrap();
    assert!(fixture.store.memory_bytes() > 0 && fixture.files().len() == 1);

    fixture.store.release(transaction(1));
    assert_eq!(fixture.store.memory_bytes(), 0);
    assert!(fixture.files().is_empty() && fixture.store.transactions().is_empty());
}
