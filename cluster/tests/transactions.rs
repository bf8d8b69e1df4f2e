//! What transactions see, and what they keep from each other.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array, StringArray};
use futures::future::join_all;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Placement, SqlState};
use kindred_storage::{Chunk, Intent};
use tokio::time::timeout;

use crate::harness::{
    BULK, Members, PARTITIONS, batch, begin, create, drop_table, insert, keyed, keyless, named, pending,
    range, table, write,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_is_seen_whole_through_every_member_and_old_snapshots_stay() {
    let members = Members::start(3).await;
    members.create(keyed("t")).await;
    members.create(table("r", Placement::Replicated)).await;
    for name in ["t", "r"] {
        let mut old = Vec::new();
        for (round, ids) in
            [0..1, 1..50, 50..BULK, BULK..BULK + 1, BULK + 1..3 * BULK].into_iter().enumerate()
        {
            insert(&members[round % 3], name, ids.clone()).await.unwrap();
            old.push((begin(&members[(round + 1) % 3]).statement().await.unwrap(), ids.end));
        }
        // Gives compaction its chance to do harm.
        tokio::time::sleep(Duration::from_secs(1)).await;
        for (statement, end) in old {
            assert_eq!(members.ids_at(&statement, name).await, range(0..end));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_load_leaves_one_segment_per_copy() {
    const ROWS: i64 = 100_000;
    let members = Members::start(3).await;
    members.create(keyed("t")).await;
    let transaction = begin(&members[1]);
    let statement = transaction.statement().await.unwrap();
    let table = &named(statement.state(), "t").unwrap();
    let mut writer = statement.writer(table, Intent::Insert, Zone::UTC).await.unwrap();
    for start in (0..ROWS).step_by(5000) {
        writer.write(batch((start..start + 5000).map(|id| id * 7919 % ROWS)), None).await.unwrap();
    }
    assert_eq!(writer.finish().await.unwrap(), ROWS as u64);
    transaction.commit().await.unwrap();

    let snapshot = members[0].snapshot().await.unwrap();
    assert_eq!(members.ids("t").await, range(0..ROWS));
    for member in members.live() {
        for partition in snapshot.state.held_by(table, member.member_id()) {
            assert_eq!(member.store().read(table.id, partition, &snapshot.view()).unwrap().len(), 1);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_sees_its_own_tables_and_rows_and_an_abort_leaves_nothing() {
    let members = Members::start(3).await;
    for (commits, rows) in [(false, BULK), (true, 20), (true, BULK)] {
        let transaction = begin(&members[2]);
        for table in [keyed("t"), table("r", Placement::Replicated)] {
            let name = table.name.clone();
            create(&transaction, table).await;
            assert!(members.ids_at(&transaction.statement().await.unwrap(), &name).await.is_empty());
            for ids in [0..5, 5..rows, rows..rows + 1] {
                write(&transaction, &name, batch(ids.clone()), None).await.unwrap();
                assert_eq!(
                    members.ids_at(&transaction.statement().await.unwrap(), &name).await,
                    range(0..ids.end)
                );
            }
            assert!(named(&members[0].snapshot().await.unwrap().state, &name).is_none());
        }
        if commits {
            transaction.commit().await.unwrap();
            assert_eq!(members.ids("t").await, range(0..rows + 1));
            assert_eq!(members.ids("r").await, range(0..rows + 1));
            let transaction = begin(&members[0]);
            write(&transaction, "t", batch([-1]), None).await.unwrap();
            drop_table(&transaction, "t").await;
            drop_table(&transaction, "r").await;
            transaction.commit().await.unwrap();
        } else {
            drop(transaction);
        }
        members.become_empty().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn violations_name_the_first_bad_row_and_load_nothing() {
    let members = Members::start(3).await;
    members.create(keyed("t")).await;
    insert(&members[0], "t", 0..30).await.unwrap();

    for rows in [10, BULK] {
        let ids: Vec<_> = (100..100 + rows).chain([17, 100]).chain(0..10).collect();
        let lines = Some((2..).take(ids.len()).collect());
        let error = write(&begin(&members[1]), "t", batch(ids), lines).await.unwrap_err();
        assert_eq!(error.state, SqlState::UNIQUE_VIOLATION);
        assert_eq!(error.message, "duplicate key value violates unique constraint \"t_pkey\"");
        assert_eq!(error.detail.as_deref(), Some("Key (id)=(17) already exists."));
        assert_eq!(error.context, Some(format!("COPY t, line {}", rows + 2)));
    }

    let ids: ArrayRef = Arc::new(Int64Array::from(vec![Some(40), Some(41), None]));
    let notes: ArrayRef = Arc::new(StringArray::from(vec![Some("a"), None, Some("c")]));
    let rows = Chunk { columns: vec![ids, notes], rows: 3 };
    let transaction = pending(&members[2], "t", [50]).await.unwrap();
    let error = write(&transaction, "t", rows, None).await.unwrap_err();
    assert_eq!(error.state, SqlState::NOT_NULL_VIOLATION);
    assert_eq!(error.message, "null value in column \"note\" of relation \"t\" violates not-null constraint");
    assert_eq!((error.detail.as_deref(), &error.context), (Some("Failing row contains (41, null)."), &None));
    transaction.commit().await.unwrap_err();
    assert_eq!(members.ids("t").await, range(0..30));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_inserter_waits_for_the_first() {
    let members = Members::start(3).await;
    members.create(keyed("t")).await;
    for (key, first_commits) in [(1, true), (2, false)] {
        let first = pending(&members[0], "t", [key]).await.unwrap();
        let mut second = Box::pin(insert(&members[1], "t", [key]));
        timeout(Duration::from_millis(1200), &mut second).await.unwrap_err();
        if first_commits {
            first.commit().await.unwrap();
            assert_eq!(second.await.unwrap_err().state, SqlState::UNIQUE_VIOLATION);
        } else {
            drop(first);
            second.await.unwrap();
        }
    }
    assert_eq!(members.ids("t").await, [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn exactly_one_of_many_rival_statements_wins() {
    let members = Members::start(3).await;
    members.create(keyed("t")).await;
    for start in (0..200).step_by(20) {
        let outcomes =
            join_all((0..6).map(|rival| insert(&members[rival % 3], "t", start..start + 20))).await;
        let losses: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| error.state).collect();
        assert_eq!(losses, [SqlState::UNIQUE_VIOLATION; 5]);
    }
    assert_eq!(members.ids("t").await, range(0..200));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadlock_across_members_has_one_victim() {
    let members = Members::start(3).await;
    members.create(keyed("t")).await;
    let holding = join_all((0..3).map(|member| pending(&members[member], "t", [member as i64]))).await;
    let outcomes = join_all(holding.into_iter().zip([1, 2, 0]).map(|(transaction, next)| async move {
        write(&transaction.unwrap(), "t", batch([next]), None).await.err().map(|error| error.state)
    }));
    assert_eq!(outcomes.await.into_iter().flatten().collect::<Vec<_>>(), [SqlState::DEADLOCK_DETECTED]);
    members.become_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_later_of_two_clashing_catalog_changes_fails() {
    let members = Members::start(2).await;
    let creator = begin(&members[1]);
    create(&creator, keyed("t")).await;
    write(&creator, "t", batch(0..BULK), None).await.unwrap();
    members.create(keyed("t")).await;
    assert_eq!(creator.commit().await.unwrap_err().state, SqlState::DUPLICATE_TABLE);

    let inserter = pending(&members[1], "t", 0..5).await.unwrap();
    let replacer = begin(&members[0]);
    drop_table(&replacer, "t").await;
    create(&replacer, keyed("t")).await;
    replacer.commit().await.unwrap();
    assert_eq!(inserter.commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
    members.become_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn keyless_rows_spread_evenly_even_one_at_a_time() {
    let members = Members::start(3).await;
    members.create(keyless(table("s", Placement::Spread))).await;
    for row in 0..3 * usize::from(PARTITIONS) {
        insert(&members[row % 3], "s", [7]).await.unwrap();
    }
    insert(&members[0], "s", 0..BULK).await.unwrap();

    let snapshot = members[1].snapshot().await.unwrap();
    let tables: Vec<_> = snapshot.state.catalog.tables().cloned().collect();
    let sizes = members[1].copy_sizes(&snapshot.state, &tables, snapshot.view()).await.unwrap();
    let rows: Vec<_> = sizes.iter().map(|size| size.rows).collect();
    assert_eq!(rows, [3 + BULK as u64 / u64::from(PARTITIONS); 2 * PARTITIONS as usize]);
}
