//! Counters, which must never repeat a value or go back.

use std::collections::BTreeSet;

use futures::future::join_all;
use kindred_catalog::ObjectId;
use kindred_cluster::Counter;

use crate::harness::Members;

#[tokio::test(flavor = "multi_thread")]
async fn values_keep_their_order_through_every_member_and_every_change_of_leader() {
    let mut members = Members::start(3).await;
    let up = Counter { id: ObjectId(100), start: 5, step: 2 };
    let down = Counter { id: ObjectId(101), start: -1, step: -1 };
    for (member, expected) in members.live().zip([5, 11, 17]) {
        assert_eq!(member.take_values(up, 3).await.unwrap(), expected);
    }
    let (mut greatest, mut least) = (21, 0);
    for round in 0..3 {
        let leader = members[0].leader().unwrap();
        let leader = members.live().position(|member| member.member_id() == leader).unwrap();
        let follower = members[(leader + 1) % 3].clone();
        // These are under way when the leader dies, and each takes more than is reserved ahead.
        let clients = join_all((0..4).map(async |_| {
            let mut firsts = Vec::new();
            for _ in 0..10 {
                firsts.push(follower.take_values(up, 700).await.unwrap());
            }
            assert!(firsts.is_sorted());
            firsts
        }));
        let (firsts, ()) = tokio::join!(clients, members.crash(leader));
        let firsts = BTreeSet::from_iter(firsts.concat());
        assert_eq!(firsts.len(), 40);
        for first in firsts {
            assert!(first > greatest && first % 2 == 1);
            greatest = first + 2 * 699;
        }
        members.restart(&[leader]).await;
        if round == 1 {
            members.crash_all().await;
            members.restart(&[0, 1, 2]).await;
        }
        for member in members.live() {
            let (higher, lower) =
                (member.take_values(up, 1).await.unwrap(), member.take_values(down, 1).await.unwrap());
            assert!(higher > greatest && lower < least);
            (greatest, least) = (higher, lower);
        }
    }

    members[1].set_next_value(up, 7).await.unwrap();
    members.crash_all().await;
    members.restart(&[0, 1, 2]).await;
    assert_eq!(members[2].take_values(up, 0).await.unwrap(), 7);
    assert_eq!(members[0].take_values(up, 1).await.unwrap(), 7);
}
