//! Crashes, restarts and damage.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use futures::future::join_all;
use kindred_catalog::{PartitionId, Placement, ReadView, SqlState, Table};
use kindred_cluster::Config;

use crate::harness::{
    BULK, Members, eventually, files_in, free_address, insert, keyed, keyless, named, pending, range, start,
    table,
};

#[tokio::test(flavor = "multi_thread")]
async fn acknowledged_rows_outlive_every_member_and_others_do_not() {
    let mut members = Members::start(3).await;
    members.create(keyed("t")).await;
    for (round, order) in [[2, 1, 0], [1, 0, 2]].into_iter().enumerate() {
        let first = round as i64 * (BULK + 10);
        insert(&members[0], "t", first..first + BULK).await.unwrap();
        insert(&members[1], "t", first + BULK..first + BULK + 10).await.unwrap();
        std::mem::forget(pending(&members[2], "t", -BULK..0).await.unwrap());
        members.crash_all().await;

        members.configs[0].join = vec![free_address().to_string()];
        members.configs[1].join.clear();
        members.configs[2].peer_listen = free_address();
        members.restart(&order[..2]).await;
        assert_eq!(members.ids("t").await, range(0..first + BULK + 10));
        members.restart(&order[2..]).await;
        assert_eq!(members.ids("t").await, range(0..first + BULK + 10));
        assert_eq!(insert(&members[2], "t", [5]).await.unwrap_err().state, SqlState::UNIQUE_VIOLATION);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_needs_a_dead_member_fails_and_the_rest_goes_on() {
    let mut members = Members::start(3).await;
    members.create(Table { backups: 0, ..keyed("t") }).await;
    members.create(table("r", Placement::Replicated)).await;
    let dead = members[2].member_id();
    members.crash(2).await;
    eventually(async || !members[0].answers(dead)).await;

    for ids in [0..100, 0..BULK] {
        let error = insert(&members[0], "t", ids).await.unwrap_err();
        assert_eq!(
            (error.state, error.message.as_str()),
            (SqlState::SYSTEM_ERROR, "could not reach member \"m2\"")
        );
    }
    eventually(async || !members[1].is_up(dead)).await;
    // A small write needs only its primary and a majority: the log brings it to the other copies.
    insert(&members[1], "r", 0..10).await.unwrap();

    let stranded = pending(&members[0], "r", [10]).await.unwrap();
    members.crash(1).await;
    assert_eq!(stranded.commit().await.unwrap_err().state, SqlState::TRANSACTION_RESOLUTION_UNKNOWN);
    // A leader still answers until its lease ends.
    eventually(async || members[0].snapshot().await.is_err_and(|error| error.message.contains("majority")))
        .await;

    members.restart(&[1, 2]).await;
    members.settle().await;
    assert!(members.ids("t").await.is_empty());
    // Whichever way the stranded commit goes, its key ends up there once.
    if let Err(error) = insert(&members[2], "r", [10]).await {
        assert_eq!(error.state, SqlState::UNIQUE_VIOLATION);
    }
    assert_eq!(members.ids("r").await, range(0..11));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_coordinators_locks_are_freed() {
    let mut members = Members::start(3).await;
    members.create(table("r", Placement::Replicated)).await;
    let stranded = pending(&members[2], "r", 0..BULK).await.unwrap();
    let statement = stranded.statement().await.unwrap();
    let table = named(statement.state(), "r").unwrap();
    let view = statement.view;
    std::mem::forget((stranded, statement));
    members.crash(2).await;
    insert(&members[1], "r", [3]).await.unwrap();
    eventually(async || members.live().all(|member| member.store().transactions().is_empty())).await;
    assert_eq!(members.ids("r").await, [3]);

    // Had it only been frozen, it would be refused rather than shown a table without its own rows.
    let view = ReadView { version: members[0].snapshot().await.unwrap().version, ..view };
    assert_eq!(
        members[0].read(table.id, PartitionId(0), &view).unwrap_err().state,
        SqlState::SERIALIZATION_FAILURE
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_that_restarts_does_not_grant_a_lock_twice() {
    let mut members = Members::start(3).await;
    members.create(table("r", Placement::Replicated)).await;
    let first = pending(&members[1], "r", [1]).await.unwrap();
    members.crash(0).await;
    members.restart(&[0]).await;
    insert(&members[2], "r", [1]).await.unwrap();
    assert_eq!(first.commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
    assert_eq!(members.ids("r").await, [1]);
}

/// The table has no key, so nothing but the commit protocol keeps a retried row from doubling.
#[tokio::test(flavor = "multi_thread")]
async fn commits_in_flight_when_the_leader_dies_count_once_or_not_at_all() {
    let mut members = Members::start(3).await;
    members.create(keyless(keyed("t"))).await;
    let (coordinators, done) = ([members[1].clone(), members[2].clone()], AtomicBool::new(false));
    let commits = AtomicUsize::new(0);
    let clients = join_all((0..8).map(async |client: i64| {
        let mut outcomes = Vec::new();
        for id in (client * 1_000_000..).take_while(|_| !done.load(Ordering::Relaxed)) {
            let outcome = insert(&coordinators[client as usize % 2], "t", [id]).await;
            commits.fetch_add(outcome.is_ok().into(), Ordering::Relaxed);
            outcomes.push((id, outcome));
        }
        outcomes
    }));
    let chaos = async {
        let some_more_commit = async || {
            let before = commits.load(Ordering::Relaxed);
            eventually(async || commits.load(Ordering::Relaxed) > before + 30).await;
        };
        some_more_commit().await;
        members.crash(0).await;
        members.restart(&[0]).await;
        some_more_commit().await;
        done.store(true, Ordering::Relaxed);
    };
    let (outcomes, ()) = tokio::join!(clients, chaos);

    let ids = members.ids("t").await;
    let present = BTreeSet::from_iter(ids.iter().copied());
    assert!(!ids.is_empty() && present.len() == ids.len());
    for (id, outcome) in outcomes.concat() {
        if !outcome.as_ref().is_err_and(|error| error.state == SqlState::TRANSACTION_RESOLUTION_UNKNOWN) {
            assert_eq!(present.contains(&id), outcome.is_ok(), "{id}: {outcome:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_within_its_limit_is_purged_but_not_past_a_member_that_is_away() {
    const STEP: i64 = 1000;
    let mut members = Members::start(3).await;
    members.create(table("r", Placement::Replicated)).await;
    let log = members.configs[0].data.join("log");
    let first_file =
        || files_in(&log).into_iter().find(|path| path.extension().is_some_and(|end| end == "wal"));
    let oldest = first_file();
    members.crash(2).await;
    for step in 0..12 {
        insert(&members[1], "r", step * STEP..(step + 1) * STEP).await.unwrap();
    }
    eventually(async || members.configs[..2].iter().all(|config| config.data.join("checkpoint").exists()))
        .await;
    assert_eq!(first_file(), oldest);
    members.restart(&[2]).await;
    eventually(async || first_file() != oldest).await;

    // The newcomer starts from a checkpoint, and so does everyone after the crash.
    members.add(members.next_config()).await;
    insert(&members[3], "r", [12 * STEP]).await.unwrap();
    members.crash_all().await;
    members.restart(&[3, 2, 1, 0]).await;
    assert_eq!(members.ids("r").await, range(0..12 * STEP + 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_torn_log_is_mended_and_damage_stops_the_member_with_the_files_name() {
    let mut members = Members::start(1).await;
    members.create(keyed("t")).await;
    insert(&members[0], "t", 0..BULK).await.unwrap();
    for id in BULK..BULK + 5 {
        insert(&members[0], "t", [id]).await.unwrap();
    }
    members.crash(0).await;
    let data = members.configs[0].data.clone();
    let log = files_in(&data.join("log")).pop().unwrap();

    // The log's files end in zeros.
    let written = |bytes: &[u8]| bytes.iter().rposition(|&byte| byte != 0).unwrap() + 1;
    let whole = fs::read(&log).unwrap();
    fs::write(&log, &whole[..written(&whole) - 9]).unwrap();
    members.restart(&[0]).await;
    assert_eq!(members.ids("t").await, range(0..BULK + 4));

    // This time the file has its length, but not all of its last write.
    insert(&members[0], "t", [BULK + 4]).await.unwrap();
    members.crash(0).await;
    let mut whole = fs::read(&log).unwrap();
    let end = written(&whole);
    whole[end - 30..end].fill(0);
    fs::write(&log, whole).unwrap();
    members.restart(&[0]).await;
    assert_eq!(members.ids("t").await, range(0..BULK + 4));

    // And this time a later sector reached the disk without an earlier one.
    insert(&members[0], "t", BULK + 4..BULK + 200).await.unwrap();
    members.crash(0).await;
    let mut whole = fs::read(&log).unwrap();
    let sector = written(&whole) / 512 - 2;
    whole[sector * 512..][..512].fill(0);
    fs::write(&log, whole).unwrap();
    members.restart(&[0]).await;
    assert_eq!(members.ids("t").await, range(0..BULK + 4));
    members.crash(0).await;

    let flip_middle: fn(&mut [u8]) = |bytes| bytes[bytes.len() / 2] ^= 0x10;
    let flip_last_write: fn(&mut [u8]) = |bytes| bytes[bytes.len() - 3] ^= 0x10;
    let blank_early_sector: fn(&mut [u8]) = |bytes| bytes[512..1024].fill(0);
    for (path, damage) in [
        (log.clone(), flip_middle),
        (log.clone(), flip_last_write),
        (log, blank_early_sector),
        (files_in(&data.join("rows")).remove(0), flip_middle),
        (data.join("identity"), flip_middle),
    ] {
        let whole = fs::read(&path).unwrap();
        let mut damaged = whole.clone();
        damage(&mut damaged[..written(&whole)]);
        fs::write(&path, damaged).unwrap();
        let error =
            start(Config { peer_listen: free_address(), ..members.configs[0].clone() }).await.err().unwrap();
        assert_eq!(error.state, SqlState::DATA_CORRUPTED);
        assert!(error.message.contains(path.file_name().unwrap().to_str().unwrap()), "{error}");
        fs::write(&path, whole).unwrap();
    }
    members.restart(&[0]).await;
    assert_eq!(members.ids("t").await, range(0..BULK + 4));
}
