//! The bank's members are killed at random moments.
//!
//! `KINDRED_TEST_ROUNDS` makes it that many times longer, and freezes members too.
//! `KINDRED_TEST_SEED` picks other moments.

use futures::future::join_all;
use rand::Rng;
use rand::rngs::StdRng;
use rustix::process::Signal;

use crate::bank::{Bank, TOTALS, seeded, setting, some_time};
use crate::harness::{Member, eventually, settled};
use crate::power::Power;
use crate::process::MemberProcess;

async fn survive_crashes(size: usize, power: Option<Power>) {
    let command = |member: &Member| {
        let mut command = member.command();
        command.envs([
            ("KINDRED_PARTITIONS", "13"),
            ("KINDRED_LOG_MIB", "1"),
            ("KINDRED_REBUILD_AFTER", "2s"),
        ]);
        power.iter().for_each(|power| power.watch(member, &mut command));
        command
    };
    let start = async |member: &mut Member| member.start_with(command(member)).await;
    let mut members: Vec<Member> = Vec::new();
    for name in &["a", "b", "c"][..size] {
        let mut member = Member::new(name, members.first());
        start(&mut member).await;
        members.push(member);
    }
    let (clients, mut rng) = (Bank::open(&members, 1).await.without_rest(), seeded());
    let chaos = async {
        let cut_power =
            |member: &Member, rng: &mut StdRng| power.iter().for_each(|power| power.cut(member, rng));
        for round in 0..4 * setting("KINDRED_TEST_ROUNDS") as usize {
            clients.all_succeed_again().await;
            some_time(&mut rng, 500).await;
            // Each member in turn, and then all at once.
            let victims = if round % 4 < size { &mut members[round % 4..][..1] } else { &mut members[..] };
            if round >= 4 && victims.len() < size && rng.random_ratio(1, 3) {
                victims[0].signal(Signal::STOP);
                some_time(&mut rng, 12_000).await;
                victims[0].signal(Signal::CONT);
                continue;
            }
            victims.iter_mut().for_each(Member::kill);
            victims.iter().for_each(|member| cut_power(member, &mut rng));
            if victims.len() < size {
                some_time(&mut rng, 5000).await;
            }
            if rng.random() {
                let starting = victims.iter().map(|member| MemberProcess::spawn(command(member)).unwrap());
                let starting: Vec<_> = starting.collect();
                some_time(&mut rng, 1500).await;
                drop(starting);
                victims.iter().for_each(|member| cut_power(member, &mut rng));
            }
            join_all(victims.iter_mut().map(&start)).await;
        }
    };
    clients.endure(chaos).await;

    // With a member down, its partitions are read from their other copies.
    clients.check(&members[0].connect().await).await;
    for down in (0..size).filter(|_| size > 1) {
        let session = members[(down + 1) % size].connect().await;
        settled(&session, size).await;
        members[down].kill();
        eventually("reads go on", async || session.try_run(TOTALS).await.is_ok()).await;
        clients.check(&session).await;
        start(&mut members[down]).await;
    }
}

#[tokio::test]
async fn three_members_killed_at_random_keep_each_acknowledged_write_once() {
    survive_crashes(3, None).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn so_they_do_when_all_that_was_not_synced_is_lost() {
    survive_crashes(3, Some(Power::new())).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn and_so_does_one_member() {
    survive_crashes(1, Some(Power::new())).await;
}
