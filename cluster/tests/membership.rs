//! Creating and joining a cluster.

use kindred_catalog::{PartitionId, Placement, SqlState};
use kindred_cluster::{Cluster, Config};
use tonic::transport::Endpoint;

use crate::harness::{
    BULK, Members, batch, begin, create, free_address, insert, keyed, named, range, start, table, write,
};

async fn refusal(config: Config) -> String {
    start(config).await.err().expect("the member should not start").message.clone()
}

#[tokio::test(flavor = "multi_thread")]
async fn late_members_take_their_share_and_every_replicated_table() {
    let mut members = Members::start(3).await;
    members.create(keyed("t")).await;
    members.create(table("r", Placement::Replicated)).await;
    insert(&members[0], "t", 0..BULK).await.unwrap();
    insert(&members[0], "r", 0..BULK).await.unwrap();
    members.add(members.next_config()).await;
    members.settle().await;
    members.drop_strays().await;

    let state = members[3].snapshot().await.unwrap().state;
    let held = |name| {
        let count = |member: &std::sync::Arc<Cluster>| {
            state.held_by(&named(&state, name).unwrap(), member.member_id()).len()
        };
        members.live().map(count).collect::<Vec<_>>()
    };
    assert_eq!((held("t"), held("r")), (vec![6; 4], vec![1; 4]));
    assert_eq!(state.catalog.role_named("kindred").unwrap().verifier.as_deref(), Some("verifier"));
    for name in ["t", "r"] {
        insert(&members[3], name, BULK..BULK + 9).await.unwrap();
        assert_eq!(members.ids(name).await, range(0..BULK + 9));
    }
    members.create(table("later", Placement::Replicated)).await;
    let state = members[0].state();
    assert_eq!(state.holders(&named(&state, "later").unwrap(), PartitionId(0)).len(), 4);

    let statuses = members[1].members().await;
    assert!(statuses.iter().all(|status| status.is_up));
    assert_eq!(statuses.iter().filter(|status| status.is_leader).count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_fails_a_transaction_that_placed_rows_by_the_old_map() {
    let mut members = Members::start(1).await;
    let transaction = begin(&members[0]);
    create(&transaction, keyed("t")).await;
    write(&transaction, "t", batch(0..BULK), None).await.unwrap();
    members.add(members.next_config()).await;
    assert_eq!(transaction.commit().await.unwrap_err().state, SqlState::SERIALIZATION_FAILURE);
    members.become_empty().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn members_can_all_start_at_once() {
    let members = Members::start(0).await;
    let first = members.next_config();
    let joiner = |name: &str| Config {
        data: first.data.with_file_name(name),
        name: name.to_owned(),
        peer_listen: free_address(),
        join: vec![free_address().to_string(), first.peer_listen.to_string()],
        ..first.clone()
    };
    let (a, b, c) = tokio::try_join!(start(joiner("a")), start(joiner("b")), start(first.clone())).unwrap();
    for member in [a, b, c] {
        assert_eq!(member.snapshot().await.unwrap().state.members.len(), 3);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn unfit_newcomers_are_told_why_and_can_try_again() {
    let mut members = Members::start(2).await;
    let fit = members.next_config();
    let cases = [
        (Config { secret: "guess".to_owned(), ..fit.clone() }, "the cluster secret does not match"),
        (Config { name: "m0".to_owned(), ..fit.clone() }, "a member named \"m0\" already exists"),
        (
            Config { advertise: Some(free_address().to_string()), ..fit.clone() },
            "could not reach this member",
        ),
        (Config { join: Vec::new(), may_create: false, ..fit.clone() }, "belongs to no cluster"),
        (Config { data: members.configs[0].data.clone(), ..fit.clone() }, "is locked"),
    ];
    for (config, reason) in cases {
        let message = refusal(Config { peer_listen: free_address(), ..config }).await;
        assert!(message.contains(reason), "{message}");
    }
    members.add(fit).await;
    assert_eq!(members[0].snapshot().await.unwrap().state.members.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_peer_port_serves_nothing_without_the_secret() {
    let members = Members::start(1).await;
    let request =
        || http::Request::post("http://member/any.Service/Method").body(tonic::body::Body::empty()).unwrap();
    let plain = Endpoint::from_shared(format!("http://{}", members[0].address())).unwrap().connect_lazy();
    tower::ServiceExt::oneshot(plain, request()).await.unwrap_err();
    let proven = members[0].channel(members[0].member_id()).unwrap();
    assert!(tower::ServiceExt::oneshot(proven, request()).await.unwrap().status().is_success());
}

#[tokio::test(flavor = "multi_thread")]
async fn another_cluster_at_a_members_address_is_not_taken_for_it() {
    let (mut members, mut others) = (Members::start(3).await, Members::start(0).await);
    members.crash(2).await;
    others.add(Config { peer_listen: members.configs[2].peer_listen, ..others.next_config() }).await;
    members.create(keyed("t")).await;
    assert!(!members[0].members().await[2].is_up);
    assert_eq!(others[0].snapshot().await.unwrap().state.catalog.tables().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_created_once_and_served_later() {
    let mut members = Members::start(0).await;
    let config = members.next_config();
    assert!(!Cluster::exists(&config.data));
    Cluster::create(config.clone()).await.unwrap();
    assert!(Cluster::exists(&config.data));
    Cluster::create(config.clone()).await.unwrap_err();

    let (peer_listen, partition_count) = (free_address(), 99);
    members
        .add(Config { peer_listen, partition_count, may_create: false, first_user_verifier: None, ..config })
        .await;
    members.add(members.next_config()).await;
    let state = members[1].snapshot().await.unwrap().state;
    assert_eq!(state.partition_map.partition_count(), crate::harness::PARTITIONS);
    assert_eq!(state.members[0].address, peer_listen.to_string());
}
