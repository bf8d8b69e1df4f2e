//! Races between transactions and copies that move or fail over, each in the order that would do harm.

use std::time::Duration;

use kindred_catalog::codec::Zone;
use kindred_catalog::{PartitionId, Placement, SqlState, Table};
use kindred_cluster::{Config, Isolation, Wait};
use kindred_storage::{Intent, LockMode, LockName, Visible};

use crate::harness::{
    BULK, Members, batch, begin, delete, erase, eventually, files_in, insert, keyed, keys, named, pending,
    range, table, write,
};

/// Three members, and a replicated table `r` whose primary is the first.
async fn three() -> Members {
    let members = Members::start(3).await;
    members.create(table("r", Placement::Replicated)).await;
    members
}

/// Adds a member that has no room, so that its copies stay incoming.
async fn add_full_member(members: &mut Members) {
    members.add(Config { memory_bytes_max: 0, ..members.next_config() }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_locks_of_a_deposed_primary_count_for_nothing() {
    let mut members = three().await;
    let (small, large) = (pending(&members[1], "r", [-1]).await, pending(&members[1], "r", 0..BULK).await);
    let advisory = begin(&members[1]);
    let name = LockName::Advisory { database: Default::default(), key: 1, is_pair: false };
    assert!(advisory.statement().await.unwrap().lock_advisory(name, true, Wait::Skip).await.unwrap());
    members.crash(0).await;
    eventually(async || insert(&members[2], "r", [-1]).await.is_ok()).await;
    for transaction in [small, large] {
        assert_eq!(transaction.unwrap().commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
    }
    assert!(
        begin(&members[2]).statement().await.unwrap().lock_advisory(name, true, Wait::Skip).await.unwrap()
    );
    advisory.check().unwrap_err();
    assert_eq!(members.ids("r").await, [-1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hand_over_waits_for_locks_and_later_claims_follow_it() {
    let mut members = Members::start(3).await;
    members.create(keyed("t")).await;
    members.create(table("r", Placement::Replicated)).await;
    let transaction = pending(&members[1], "r", [1]).await.unwrap();
    let (stopping, id) = (members[0].clone(), members[0].member_id());
    let leads = |name| {
        let state = members[1].state();
        let table = named(&state, name).unwrap();
        state.partitions(&table).any(|partition| state.holders(&table, partition)[0] == id)
    };
    let finish = async {
        eventually(async || !leads("t")).await;
        assert!(leads("r"));
        write(&transaction, "t", batch(0..50), None).await.unwrap();
        transaction.commit().await.unwrap();
    };
    tokio::join!(stopping.step_aside(), finish);
    assert!(!leads("r") && stopping.leader() != Some(id));
    members.crash(0).await;
    assert_eq!((members.ids("t").await, members.ids("r").await), (range(0..50), vec![1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_write_that_was_routed_before_a_move_is_refused_rather_than_left_on_one_copy() {
    let mut members = Members::start(1).await;
    members.create(table("r", Placement::Replicated)).await;
    let load = pending(&members[0], "r", 0..BULK).await.unwrap();
    members.add(members.next_config()).await;
    members.settle().await;
    // Its own rows are only where it sent them.
    let statement = load.statement().await.unwrap();
    let readers = statement.readers().of(&named(statement.state(), "r").unwrap(), PartitionId(0));
    assert_eq!(readers.unwrap(), [members[0].member_id()]);
    assert_eq!(load.commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
    assert!(members.ids("r").await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_that_comes_in_sync_while_a_large_write_is_pending_gets_its_rows_or_starts_again() {
    let mut members = three().await;
    insert(&members[0], "r", -10..0).await.unwrap();
    let unaware = pending(&members[0], "r", 0..BULK).await.unwrap();
    members.add(members.next_config()).await;
    let aware = pending(&members[3], "r", BULK..2 * BULK).await.unwrap();
    members.settle().await;
    aware.commit().await.unwrap();
    let state = members[3].state();
    assert!(state.moving_partitions().is_empty());
    assert_eq!(state.held_by(&named(&state, "r").unwrap(), members[3].member_id()).len(), 1);

    unaware.commit().await.unwrap();
    members.settle().await;
    members.crash_all().await;
    members.restart(&[1, 2, 3]).await;
    assert_eq!(members.ids("r").await, range(-10..2 * BULK));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_primary_does_not_vouch_for_keys_from_before_it_had_them() {
    let mut members = Members::start(1).await;
    members.create(Table { backups: 0, ..keyed("t") }).await;
    insert(&members[0], "t", 0..50).await.unwrap();
    let mut readers = Vec::new();
    for _ in 0..50 {
        let transaction = begin(&members[0]);
        transaction.set_isolation(Isolation::RepeatableRead);
        readers.push(transaction.statement().await.unwrap());
    }
    delete(&members[0], "t", 0..50).await.unwrap();
    members.add(members.next_config()).await;
    members.settle().await;
    let table = named(readers[0].state(), "t").unwrap();
    // The copies that were given up still serve the snapshot.
    assert_eq!(readers[0].read(&table, &keys(0..50)).await.unwrap().present.len(), 50);
    for (id, reader) in (0..).zip(&readers) {
        let locked = reader.lock(&table, &keys([id]), LockMode::Update, Wait::Never, false).await;
        assert_eq!(locked.err().unwrap().state, SqlState::SERIALIZATION_FAILURE);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_move_outlives_a_crash_of_its_target_its_source_and_everyone() {
    let mut members = Members::start(3).await;
    members.create(keyed("t")).await;
    members.create(Table { backups: 0, ..keyed("lone") }).await;
    for name in ["t", "lone"] {
        insert(&members[0], name, 0..BULK).await.unwrap();
    }
    add_full_member(&mut members).await;
    // Each restart gives the newcomer room for a little more.
    for (round, crashed) in (0..).zip([&[3][..], &[0, 3], &[0, 1, 2, 3]]) {
        assert!(!members[3].state().moving_partitions().is_empty());
        for &member in crashed {
            members.crash(member).await;
        }
        members.configs[3].memory_bytes_max = [200_000, 400_000, u64::MAX][round as usize];
        members.restart(crashed).await;
        eventually(async || members[3].store().memory_bytes() > [50_000, 160_000, 400_000][round as usize])
            .await;
        eventually(async || insert(&members[1], "t", [BULK + round]).await.is_ok()).await;
    }
    members.settle().await;
    members.drop_strays().await;
    assert_eq!((members.ids("t").await, members.ids("lone").await), (range(0..BULK + 3), range(0..BULK)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_staggered_start_drops_no_copy_and_a_lost_member_gets_its_own_back() {
    let mut members = Members::start(0).await;
    for _ in 0..3 {
        members.add(Config { rebuild_after: Duration::from_millis(1), ..members.next_config() }).await;
    }
    members.create(Table { backups: 2, ..keyed("t") }).await;
    insert(&members[0], "t", 0..BULK).await.unwrap();
    let (map, late) = (members[0].state().partition_map.clone(), members[2].member_id());
    members.crash_all().await;
    members.restart(&[0, 1]).await;
    eventually(async || members[0].state().partition_map != map).await;
    eventually(async || delete(&members[0], "t", 0..5).await.is_ok()).await;
    let state = members[0].state();
    assert_eq!(state.held_by(&named(&state, "t").unwrap(), late).len(), 12);

    members.restart(&[2]).await;
    members.settle().await;
    assert_eq!((&members[0].state().partition_map, members.ids("t").await), (&map, range(5..BULK)));
}

#[tokio::test(flavor = "multi_thread")]
async fn removal_spares_last_copies_and_the_last_member_and_leaves_no_file() {
    let mut members = three().await;
    members.create(Table { backups: 0, ..keyed("lone") }).await;
    insert(&members[0], "lone", 0..BULK).await.unwrap();
    let dead = members[2].member_id();
    members.crash(2).await;
    eventually(async || !members[0].state().is_up(dead)).await;
    let refusal = members[0].remove_member("m2").await.unwrap_err();
    assert!(refusal.detail.as_ref().unwrap().contains("\"lone\""), "{refusal:?}");

    members.restart(&[2]).await;
    for leaver in [2, 0] {
        members[1].remove_member(&format!("m{leaver}")).await.unwrap();
        members[leaver].removed().await;
        members.crash(leaver).await;
        assert_eq!(members.ids("lone").await, range(0..BULK));
    }
    let refusal = members[1].remove_member("m1").await.unwrap_err();
    assert_eq!(refusal.state, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE);

    // What it then gives to a newcomer leaves its disk too.
    let rows = members.configs[1].data.join("rows");
    let on_disk =
        || files_in(&rows).iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>();
    let before = on_disk();
    for _ in 0..3 {
        let join = vec![members.configs[1].peer_listen.to_string()];
        members.add(Config { join, ..members.next_config() }).await;
    }
    members.settle().await;
    eventually(async || 2 * on_disk() <= before + 1000).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_lands_after_its_table_is_replaced_is_refused() {
    let members = three().await;
    let late = begin(&members[1]);
    erase(&late.statement().await.unwrap(), "r", [1]).await.unwrap();
    // As when the writer's member is out of reach, so that its lock on the table is not seen.
    let alter = begin(&members[0]);
    let mut statement = alter.statement().await.unwrap();
    let renamed = Table { name: "s".to_owned(), ..Table::clone(&named(statement.state(), "r").unwrap()) };
    statement.put(kindred_catalog::Object::Table(renamed.into())).unwrap();
    alter.commit().await.unwrap();
    assert_eq!(late.commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
}

#[tokio::test(flavor = "multi_thread")]
async fn compaction_stops_at_the_oldest_snapshot_of_any_member() {
    let members = three().await;
    let unpinned = members[1].snapshot().await.unwrap().view();
    insert(&members[0], "r", 0..BULK).await.unwrap();
    let pinned = members[1].snapshot().await.unwrap();
    delete(&members[0], "r", 0..BULK).await.unwrap();
    let (table, view) = (named(&pinned.state, "r").unwrap().id, pinned.view());
    let rows =
        |view| members[0].read(table, PartitionId(0), &view).map(|all| all.iter().map(Visible::rows).sum());
    eventually(async || rows(unpinned).is_err()).await;
    assert_eq!(rows(view), Ok(BULK as usize));
    drop(pinned);
    eventually(async || rows(view).is_err_and(|error| error.state == SqlState::SERIALIZATION_FAILURE)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_that_restarts_after_another_member_sent_it_rows_fails_the_write() {
    let mut members = three().await;
    let statement = begin(&members[0]).statement().await.unwrap();
    let table = named(statement.state(), "r").unwrap();
    let mut writer = statement.writer(&table, Intent::Insert, Zone::UTC).await.unwrap();
    let rows = futures::stream::iter([Ok(batch(0..BULK))]);
    let receipt = members[1].append_for(&writer.ticket().await.unwrap(), rows).await.unwrap();
    members.crash(2).await;
    members.restart(&[2]).await;
    members.settle().await;
    writer.add_receipt(&receipt).unwrap();
    assert_eq!(writer.finish().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
}
