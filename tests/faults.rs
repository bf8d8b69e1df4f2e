//! The bank stays whole while members fail, are cut off, join and leave.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::bank::{Bank, seeded, some_time};
use crate::harness::{Member, eventually, settled};
use crate::network::{Calls, Network};
use crate::session::{Session, describe};

fn newcomer(name: &str, join: Option<&Member>) -> Member {
    let mut member = Member::new(name, join);
    member.set("KINDRED_PARTITIONS", 23);
    member.set("KINDRED_REBUILD_AFTER", "2s");
    member
}

async fn start(names: &[&str], mut prepare: impl AsyncFnMut(&mut Member)) -> Vec<Member> {
    let mut members: Vec<Member> = Vec::new();
    for name in names {
        let mut member = newcomer(name, members.first());
        prepare(&mut member).await;
        member.start().await;
        members.push(member);
    }
    members
}

async fn three() -> Vec<Member> {
    start(&["a", "b", "c"], async |_| {}).await
}

async fn leader(members: &[Member], session: &Session) -> usize {
    let mut names = Vec::new();
    eventually("a member leads", async || {
        names = session.rows("SELECT name FROM kindred.members WHERE is_leader").await;
        !names.is_empty()
    })
    .await;
    members.iter().position(|member| member.name == names[0]).unwrap()
}

/// Rows that no client touches, so that a move takes a while and a copy left behind shows.
async fn add_ballast(session: &Session) {
    session
        .run("CREATE TABLE ballast AS SELECT n, repeat('x', 500) AS text FROM generate_series(1, 23000) n")
        .await;
}

/// Checks the books, that primaries are even and copies agree, and that nobody keeps one besides.
async fn check(bank: &Bank, members: &[Member]) {
    let session = members[0].connect().await;
    settled(&session, members.len()).await;
    bank.check(&session).await;
    let spread =
        "SELECT count(*), max(primary_partitions) - min(primary_partitions) <= 1 FROM kindred.members";
    assert_eq!(session.row(spread).await, format!("{}|t", members.len()));
    let unlike =
        "SELECT table_name, partition FROM kindred.partitions GROUP BY 1, 2 HAVING min(rows) <> max(rows)";
    assert_eq!(session.rows(unlike).await, [""; 0]);
    let hoarders = "SELECT name FROM kindred.members
        WHERE memory_bytes > 300000 + (SELECT sum(bytes) FROM kindred.partitions WHERE member = name)";
    eventually("no copy is left behind", async || session.rows(hoarders).await.is_empty()).await;
}

#[tokio::test]
async fn backups_take_over_from_a_killed_leader_and_a_killed_follower_and_are_rebuilt() {
    let mut members = three().await;
    let bank = Bank::open(&members, 1).await;
    bank.endure(async {
        for offset in [0, 1] {
            let victim = (leader(&members, &members[0].connect().await).await + offset) % 3;
            let session = members[(victim + 1) % 3].connect().await;
            members[victim].kill();
            bank.must_serve(&session).await;
            settled(&session, 2).await;
            bank.all_succeed_again().await;
            members[victim].start().await;
            settled(&session, 3).await;
        }
    })
    .await;
    check(&bank, &members).await;
}

#[tokio::test]
async fn sigterm_fails_no_statement_on_the_other_members() {
    let mut members = start(&["a", "b", "c"], async |member| member.set("KINDRED_REBUILD_AFTER", "1h")).await;
    let bank = Bank::open(&members, 1).await;
    bank.endure(async {
        for stopped in &mut members {
            bank.failures_beside(None);
            assert_eq!(stopped.terminate().await.code(), Some(0));
            bank.all_succeed_again().await;
            assert_eq!(bank.failures_beside(Some(stopped)), [""; 0]);
            stopped.start().await;
            settled(&stopped.connect().await, 3).await;
            bank.all_succeed_again().await;
        }
    })
    .await;
    check(&bank, &members).await;
}

#[tokio::test]
async fn a_leader_that_is_paused_for_ten_seconds_wakes_to_no_stale_read() {
    let members = three().await;
    let bank = Bank::open(&members, 1).await;
    bank.endure(async {
        let paused = leader(&members, &members[0].connect().await).await;
        let (frozen, session) = (members[paused].connect().await, members[(paused + 1) % 3].connect().await);
        members[paused].signal(Signal::STOP);
        let meanwhile = async {
            for _ in 0..2 {
                bank.must_serve(&session).await;
            }
        };
        tokio::join!(meanwhile, sleep(Duration::from_secs(10)));
        // The read is in its socket before it wakes.
        let wake = async {
            sleep(Duration::from_millis(100)).await;
            members[paused].signal(Signal::CONT);
        };
        tokio::join!(bank.is_served(&frozen), wake);
    })
    .await;
    check(&bank, &members).await;
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_is_cut_off_either_way_serves_nothing_stale_and_catches_up() {
    let network = Network::default();
    let members = start(&["a", "b", "c"], async |member| network.add(member).await).await;
    let bank = Bank::open(&members, 1).await;
    members[0].connect().await.run("CREATE TABLE held AS SELECT n FROM generate_series(1, 50) n").await;
    bank.endure(async {
        for (offset, calls) in [(0, Calls::All), (0, Calls::Outgoing), (1, Calls::Incoming)] {
            let victim = (leader(&members, &members[0].connect().await).await + offset) % 3;
            let (lonely, session) =
                (members[victim].connect().await, members[(victim + 1) % 3].connect().await);
            let locker = members[victim].connect().await;
            locker.run("BEGIN; UPDATE held SET n = n + 1").await;
            network.cut(&members[victim], calls);
            assert_eq!(session.run("UPDATE held SET n = n + 1").await.count, 50, "{calls:?}");
            bank.must_serve(&session).await;
            assert_eq!(bank.is_served(&lonely).await, [false; 2], "{calls:?}");
            network.heal();
            settled(&session, 3).await;
            bank.all_succeed_again().await;
        }
    })
    .await;
    check(&bank, &members).await;
}

/// The table has no key, so nothing but the commit protocol keeps the row from doubling.
#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_arrives_after_its_coordinator_gave_up_on_it_counts_once_at_most() {
    let network = Network::default();
    let members = start(&["a", "b", "c"], async |member| network.add(member).await).await;
    let follower = &members[(leader(&members, &members[0].connect().await).await + 1) % 3];
    let session = follower.connect().await;
    session.run("CREATE TABLE note (n BIGINT)").await;
    session.run("BEGIN; INSERT INTO note VALUES (1)").await;
    network.cut(follower, Calls::Outgoing);
    assert_eq!(session.failure("COMMIT").await, "08007");
    network.heal();
    // A coordinator's commits are decided in turn.
    eventually("a later one commits", async || session.try_run("INSERT INTO note VALUES (2)").await.is_ok())
        .await;
    assert_eq!(session.row("SELECT count(*) <= 1 FROM note WHERE n = 1").await, "t");
}

#[tokio::test]
async fn three_grow_to_five_and_back_while_sources_targets_and_leaders_are_killed() {
    let (mut members, mut rng) = (three().await, seeded());
    let bank = Bank::open(&members, 1).await;
    add_ballast(&members[0].connect().await).await;
    bank.endure(async {
        // The first newcomer is killed as it fills. For the second it is the leader, which is also a source.
        for name in ["d", "e"] {
            let leader = leader(&members, &members[0].connect().await).await;
            members.push(newcomer(name, members.first()));
            let (count, target) = (members.len(), members.len() - 1);
            members[target].start().await;
            bank.add_branch(&members[target]);
            let victim = &mut members[if name == "d" { target } else { leader }];
            some_time(&mut rng, 400).await;
            victim.kill();
            victim.start().await;
            settled(&members[0].connect().await, count).await;
        }
        // First the leader leaves, and is killed as the source. Then a follower, and a target is killed.
        for offset in [0, 1] {
            let count = members.len();
            let mut leaver =
                members.remove((leader(&members, &members[0].connect().await).await + offset) % count);
            let (session, call) =
                (members[0].connect().await, format!("CALL kindred.remove_member('{}')", leaver.name));
            let kill = async {
                some_time(&mut rng, 400).await;
                if offset == 0 {
                    return leaver.kill();
                }
                members[1].kill();
                members[1].start().await;
            };
            tokio::join!(session.run(&call), kill);
            assert_eq!(session.row("SELECT count(*) FROM kindred.members").await, (count - 1).to_string());
            settled(&session, count - 1).await;
        }
    })
    .await;
    check(&bank, &members).await;
    assert_eq!(members[0].connect().await.row("SELECT count(*) FROM ballast").await, "23000");
}

#[tokio::test]
async fn joins_and_removals_raise_no_error_but_40001_and_a_member_can_remove_itself() {
    let mut members = three().await;
    let bank = Bank::open(&members, 1).await;
    bank.endure(async {
        members.push(newcomer("d", members.first()));
        members[3].start().await;
        settled(&members[3].connect().await, 4).await;
        let mut leaver = members.remove(0);
        let session = leaver.connect().await;
        assert_eq!(session.failure("CALL kindred.remove_member('nobody')").await, "42704");
        let called = session.client.execute("CALL kindred.remove_member($1)", &[&"a"]).await;
        called.unwrap_or_else(|error| panic!("{}", describe(&error)));
        assert_eq!(leaver.exit_status().await.code(), Some(0));
        bank.all_succeed_again().await;
        let failures = bank.failures_beside(Some(&leaver));
        assert!(failures.iter().all(|failure| failure.contains(": 40001 ")), "{failures:#?}");
        assert!(crate::harness::refusal(leaver.command()).await.contains("was removed"));
    })
    .await;
    check(&bank, &members).await;
}

#[tokio::test]
async fn a_member_that_starts_with_an_empty_folder_takes_its_old_place() {
    let mut members = three().await;
    let bank = Bank::open(&members, 1).await;
    bank.endure(async {
        members[0].kill();
        std::fs::remove_dir_all(members[0].data()).unwrap();
        let mut init = crate::harness::kindred();
        init.args(["init", "--peer-listen", &members[0].addresses.peer.to_string(), "--data"])
            .arg(members[0].data());
        init.envs(members[0].command().get_envs().filter_map(|(name, value)| Some((name, value?))));
        let refusal = tokio::task::spawn_blocking(move || init.output().unwrap()).await.unwrap();
        assert!(String::from_utf8_lossy(&refusal.stderr).contains("cannot create a cluster"), "{refusal:?}");

        members[0].join = Some(members[1].addresses.peer);
        members[0].start().await;
        let session = members[0].connect().await;
        let names =
            async || session.rows("SELECT name FROM kindred.members ORDER BY 1").await == ["a", "b", "c"];
        eventually("its earlier self is removed", names).await;
    })
    .await;
    check(&bank, &members).await;
}

#[tokio::test]
async fn five_members_with_two_backups_lose_two_at_once() {
    let mut members = start(&["a", "b", "c", "d", "e"], async |_| {}).await;
    let bank = Bank::open(&members, 2).await;
    bank.endure(async {
        let lost = members.drain(..2).map(|member| member.name.clone()).collect::<Vec<_>>();
        let session = members[0].connect().await;
        bank.must_serve(&session).await;
        for name in lost {
            session.run(&format!("CALL kindred.remove_member('{name}')")).await;
        }
    })
    .await;
    check(&bank, &members).await;
}

#[tokio::test]
async fn a_rebuild_stops_short_of_the_memory_that_writes_need() {
    // Each holds two thirds of 12 MB.
    let mut members = start(&["a", "b", "c"], async |member| member.set("KINDRED_MEMORY", "11MB")).await;
    let (bank, session) = (Bank::open(&members, 1).await, members[0].connect().await);
    let survives = async || session.row("SELECT survives_member_loss FROM kindred.health").await == "t";
    assert!(survives().await);
    add_ballast(&session).await;
    eventually("the warning comes", async || !survives().await).await;

    members[2].kill();
    let gives_up =
        async || members[..2].iter().all(|member| member.output().contains("could not take on more copies"));
    eventually("the rebuild stops", gives_up).await;
    assert_eq!(session.row("SELECT max(memory_bytes) < 0.8 * 11e6 FROM kindred.members").await, "t");
    let health = "SELECT under_replicated_partitions > 0, unavailable_partitions FROM kindred.health";
    assert_eq!(session.row(health).await, "t|0");
    bank.endure(bank.must_serve(&session)).await;
    session.run("DROP TABLE ballast").await;
    join_all(members.iter_mut().map(async |member| {
        member.kill();
        member.set("KINDRED_MEMORY", "1GiB");
        member.start().await;
    }))
    .await;
    check(&bank, &members).await;
}

#[tokio::test]
async fn copies_keep_to_different_zones_so_that_a_whole_zone_can_fail() {
    let zone = async |member: &mut Member| member.set("KINDRED_ZONE", member.name[..1].to_owned());
    let mut members = start(&["x1", "y1", "z1"], zone).await;
    let bank = Bank::open(&members, 1).await;
    for name in ["x2", "y2"] {
        let mut member = newcomer(name, members.first());
        zone(&mut member).await;
        member.start().await;
        members.push(member);
    }
    check(&bank, &members).await;
    let session = members[2].connect().await;
    let crowded = "SELECT partition FROM kindred.partitions JOIN kindred.members ON name = member
                   WHERE table_name = 'account' GROUP BY partition HAVING count(DISTINCT zone) < 2";
    assert_eq!(session.rows(crowded).await, [""; 0]);
    members.retain(|member| !member.name.starts_with('x'));
    bank.must_serve(&session).await;
    bank.check(&session).await;
}
