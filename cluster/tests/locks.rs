//! Deletes, savepoints, isolation levels and locks on tables.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array, StringArray};
use kindred_catalog::{Placement, SqlState};
use kindred_cluster::{Isolation, Wait};
use kindred_storage::{Chunk, Intent, LockMode};
use tokio::time::timeout;

use crate::harness::{
    BULK, Members, act, batch, begin, delete, erase, insert, keyed, keys, named, pending, range, table, write,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_rollback_to_a_savepoint_reaches_every_copy_and_frees_its_locks() {
    let mut members = Members::start(3).await;
    members.create(keyed("t")).await;
    // The second round's deletes are too many for a commit record.
    for rows in [20, 2 * BULK] {
        insert(&members[0], "t", 0..rows).await.unwrap();
        let transaction = begin(&members[1]);
        let next = async || transaction.statement().await.unwrap();
        erase(&next().await, "t", 0..5).await.unwrap();
        let savepoint = transaction.savepoint();
        erase(&next().await, "t", 5..rows).await.unwrap();
        write(&transaction, "t", batch(-3..7), None).await.unwrap();
        assert_eq!(members.ids_at(&next().await, "t").await, range(-3..7));
        write(&transaction, "t", batch(6..rows), None).await.unwrap_err();

        transaction.roll_back_to(&savepoint).await.unwrap();
        assert_eq!(members.ids_at(&next().await, "t").await, range(5..rows));
        delete(&members[2], "t", [rows - 1]).await.unwrap();
        erase(&next().await, "t", 10..rows).await.unwrap();
        write(&transaction, "t", batch([4]), None).await.unwrap();
        transaction.commit().await.unwrap();
        assert_eq!(members.ids("t").await, range(4..10));
        members.crash_all().await;
        members.restart(&[0, 1, 2]).await;
        assert_eq!(members.ids("t").await, range(4..10));
        delete(&members[2], "t", 4..10).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_newer_than_the_snapshot_fails_as_the_level_says() {
    let members = Members::start(2).await;
    members.create(keyed("t")).await;
    insert(&members[0], "t", 0..9).await.unwrap();
    let levels = [
        (Isolation::ReadCommitted, SqlState::STALE_STATEMENT),
        (Isolation::RepeatableRead, SqlState::SERIALIZATION_FAILURE),
    ];
    for ((isolation, state), id) in levels.into_iter().zip(0..) {
        for end in [9, 2 * BULK] {
            let transaction = begin(&members[0]);
            transaction.set_isolation(isolation);
            let (savepoint, statement) = (transaction.savepoint(), transaction.statement().await.unwrap());
            delete(&members[1], "t", [id]).await.unwrap();
            insert(&members[1], "t", [id]).await.unwrap();
            assert_eq!(erase(&statement, "t", 0..end).await.unwrap_err().state, state);

            // A redo keeps the locks.
            transaction.redo(&savepoint).await.unwrap();
            let rival = begin(&members[1]).statement().await.unwrap();
            let table = named(rival.state(), "t").unwrap();
            assert_eq!(
                rival.lock(&table, &keys([id, -1]), LockMode::Share, Wait::Skip, true).await.unwrap().skipped,
                [0]
            );
            transaction.roll_back().await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_serializable_writer_fails_if_what_it_read_has_changed() {
    let members = Members::start(2).await;
    members.create(keyed("t")).await;
    let transactions = [0, 1].map(|member| begin(&members[member]));
    for (transaction, id) in transactions.iter().zip(0..) {
        transaction.set_isolation(Isolation::Serializable);
        let statement = transaction.statement().await.unwrap();
        assert!(
            statement
                .read(&named(statement.state(), "t").unwrap(), &keys([1 - id]))
                .await
                .unwrap()
                .present
                .is_empty()
        );
        write(transaction, "t", batch([id]), None).await.unwrap();
    }
    let [first, second] = transactions;
    first.commit().await.unwrap();
    assert_eq!(second.commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_on_a_table_waits_for_writers_and_goes_with_its_savepoint() {
    let members = Members::start(2).await;
    members.create(keyed("t")).await;
    let writer = pending(&members[1], "t", [1]).await.unwrap();
    let changer = begin(&members[0]);
    let (savepoint, statement) = (changer.savepoint(), changer.statement().await.unwrap());
    let table = named(statement.state(), "t").unwrap();
    let mut locked = Box::pin(statement.lock_table(&table));
    assert!(timeout(Duration::from_millis(700), &mut locked).await.is_err());
    writer.commit().await.unwrap();
    assert_eq!(members.ids_at(&locked.await.unwrap(), "t").await, [1]);

    let late = begin(&members[1]);
    late.set_lock_timeout(Some(Duration::from_millis(50)));
    assert_eq!(write(&late, "t", batch([2]), None).await.unwrap_err().state, SqlState::LOCK_NOT_AVAILABLE);
    changer.roll_back_to(&savepoint).await.unwrap();
    insert(&members[1], "t", [2]).await.unwrap();
    write(&changer, "t", batch([3]), None).await.unwrap();
    changer.commit().await.unwrap();
    assert_eq!(members.ids("t").await, [1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_whose_affinity_is_null_can_be_deleted() {
    let members = Members::start(1).await;
    let mut table = table("t", Placement::Affinity(vec![1]));
    table.columns[1].nullable = true;
    members.create(table).await;
    let (id, note): (ArrayRef, ArrayRef) =
        (Arc::new(Int64Array::from(vec![1])), Arc::new(StringArray::new_null(1)));
    let (row, key) = (vec![id.clone(), note.clone()], vec![note, id]);
    for (intent, columns, left) in [(Intent::Insert, row, 1), (Intent::Delete(LockMode::Update), key, 0)] {
        let transaction = begin(&members[0]);
        act(&transaction.statement().await.unwrap(), "t", intent, Chunk { columns, rows: 1 }, None)
            .await
            .unwrap();
        transaction.commit().await.unwrap();
        assert_eq!(members.ids("t").await.len(), left);
    }
}
