//! Members that miss writes, and how they catch up.

use std::path::Path;

use kindred_catalog::{Placement, SqlState, Table};

use crate::harness::{
    BULK, LOG_BYTES_MAX, Members, batch, begin, delete, drop_table, eventually, files_in, insert, keyed,
    named, pending, range, table, write,
};

fn bytes_in(folder: &Path) -> u64 {
    files_in(folder).iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
}

/// Writes about twice the log's limit to table `r`, and leaves it as it was.
async fn churn(members: &Members) {
    for _ in 0..10 {
        insert(&members[0], "r", -4000..0).await.unwrap();
        delete(&members[1], "r", -4000..0).await.unwrap();
    }
    for member in [0, 1] {
        eventually(async || bytes_in(&members.configs[member].data.join("log")) <= LOG_BYTES_MAX).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_member_does_not_hold_the_log_and_loses_nothing() {
    let mut members = Members::start(3).await;
    members.create(Table { backups: 0, ..keyed("lone") }).await;
    members.create(table("r", Placement::Replicated)).await;
    members.create(keyed("gone")).await;
    insert(&members[0], "gone", 0..BULK).await.unwrap();
    for round in 0..2 {
        // These commit once their only holder is dead, one before it is excused and one after.
        let first = round * 100;
        let in_time = pending(&members[0], "lone", first..first + 100).await.unwrap();
        let too_late = pending(&members[1], "lone", -100..0).await.unwrap();
        members.crash(2).await;
        in_time.commit().await.unwrap();
        churn(&members).await;
        assert_eq!(too_late.commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);

        let set_aside = members.configs[0].data.join("set-aside");
        let set_aside_bytes = bytes_in(&set_aside);
        insert(&members[1], "r", first..first + 100).await.unwrap();
        if round == 0 {
            let transaction = begin(&members[0]);
            drop_table(&transaction, "gone").await;
            transaction.commit().await.unwrap();
            members.create(keyed("new")).await;
            members.crash_all().await;
            members.restart(&[0, 1]).await;
        }
        churn(&members).await;
        assert!(set_aside_bytes > 0 && bytes_in(&set_aside) == set_aside_bytes);

        members.restart(&[2]).await;
        members.settle().await;
        insert(&members[2], "new", first..first + 100).await.unwrap();
        for _ in 0..2 {
            for name in ["lone", "r", "new"] {
                assert_eq!(members.ids(name).await, range(0..first + 100), "{name}");
            }
            members.crash(2).await;
            members.restart(&[2]).await;
            members.settle().await;
        }
        eventually(async || files_in(&set_aside).is_empty()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_write_does_without_a_backup_that_is_down() {
    let mut members = Members::start(3).await;
    members.create(table("r", Placement::Replicated)).await;
    insert(&members[0], "r", 0..10).await.unwrap();
    let dead = members[2].member_id();
    members.crash(2).await;
    eventually(async || members.live().all(|member| !member.is_up(dead))).await;
    insert(&members[1], "r", 10..BULK).await.unwrap();
    delete(&members[0], "r", 0..5).await.unwrap();
    let straddling = pending(&members[1], "r", BULK..2 * BULK).await.unwrap();
    members.restart(&[2]).await;
    members.settle().await;
    assert_eq!(members.ids("r").await, range(5..BULK));

    // It falls behind again while it serves, and mends itself.
    write(&straddling, "r", batch([4]), None).await.unwrap();
    straddling.commit().await.unwrap();
    members.settle().await;
    let state = members[2].state();
    assert_eq!(state.held_by(&named(&state, "r").unwrap(), dead).len(), 1);
    assert_eq!(members.ids("r").await, range(4..2 * BULK));

    // By then the rows are on its own disk.
    members.crash_all().await;
    members.restart(&[1, 2]).await;
    assert_eq!(members.ids("r").await, range(4..2 * BULK));
}
