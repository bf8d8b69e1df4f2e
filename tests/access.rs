//! Who may connect, and who may join.

use std::os::unix::fs::PermissionsExt;

use crate::harness::{Member, cluster, crash_and_restart, refusal};
use crate::session::{Session, reported};

#[tokio::test]
async fn every_member_demands_the_password_that_created_the_cluster() {
    let [a] = cluster().await;
    let mut b = Member::new("b", Some(&a));
    let mut command = b.command();
    command.env("KINDRED_PASSWORD", "too late to count");
    b.start_with(command).await;

    for member in [&a, &b] {
        assert_eq!(member.data().metadata().unwrap().permissions().mode() & 0o777, 0o700);
        assert_eq!(member.connect().await.row("SELECT current_user").await, "kindred");
        let config = || member.client_config();
        let attempts = [
            (config().password("too late to count").clone(), "28P01"),
            (config().user("nobody").clone(), "28P01"),
            (config().dbname("elsewhere").clone(), "3D000"),
        ];
        for (config, state) in attempts {
            let error = Session::connect(&config).await.err().expect("it connected");
            assert_eq!(reported(&error).code().code(), state);
        }
    }
}

#[tokio::test]
async fn a_default_password_and_secret_are_private_and_the_url_is_shown_once() {
    let mut a = Member::new("a", None);
    let without_secrets = |member: &Member| {
        let mut command = member.command();
        command.env_remove("KINDRED_PASSWORD").env_remove("KINDRED_CLUSTER_SECRET");
        command
    };
    a.start_with(without_secrets(&a)).await;
    let url =
        a.output().split_whitespace().find(|word| word.starts_with("postgresql://")).unwrap().to_owned();
    let [password, secret] = ["password", "cluster-secret"].map(|name| {
        let path = a.data().join(name);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        std::fs::read_to_string(path).unwrap().trim().to_owned()
    });
    assert!(url.contains(&password) && !a.output().contains(&secret));

    a.kill();
    a.start_with(without_secrets(&a)).await;
    assert!(!a.output().contains(&password));

    let mut b = Member::new("b", Some(&a));
    assert!(refusal(without_secrets(&b)).await.contains("KINDRED_CLUSTER_SECRET"));
    let mut command = without_secrets(&b);
    command.env("KINDRED_CLUSTER_SECRET", secret);
    b.start_with(command).await;
    let session = Session::connect(&url.parse().unwrap()).await.unwrap();
    assert_eq!(session.row("SELECT count(*) FROM kindred.members").await, "2");
}

#[tokio::test]
async fn a_wrong_secret_or_a_taken_name_cannot_join() {
    let [a] = cluster().await;
    let stranger = Member::new("stranger", Some(&a));
    let mut command = stranger.command();
    command.env("KINDRED_CLUSTER_SECRET", "a guess");
    assert!(refusal(command).await.contains("secret"));

    let twin = Member::new("a", Some(&a));
    assert!(refusal(twin.command()).await.contains("\"a\""));
    assert_eq!(a.connect().await.rows("SELECT name FROM kindred.members").await, ["a"]);
}

#[tokio::test]
async fn early_members_share_the_partitions_and_a_late_one_holds_none() {
    let members = cluster::<3>().await;
    let first = members[0].connect().await;
    first.load_trading(50, 500).await;
    first.run("CREATE TABLE region (id INTEGER PRIMARY KEY) WITH (replicated = true)").await;
    first.run("INSERT INTO region VALUES (1), (2)").await;
    let mut late = Member::new("late", Some(&members[1]));
    late.start().await;

    let session = late.connect().await;
    let shares = "SELECT primary_partitions, name = 'late' FROM kindred.members ORDER BY 1";
    assert_eq!(session.rows(shares).await, ["0|t", "90|f", "90|f", "91|f"]);
    session.run("INSERT INTO trade VALUES (500, 1, 2, 1.5); INSERT INTO region VALUES (3)").await;

    let mut members = Vec::from(members);
    members.push(late);
    crash_and_restart(&mut members).await;
    let counts = "SELECT count(*), count(r.id) FROM trade t LEFT JOIN region r ON r.id = t.buyer_id";
    for member in &members {
        assert_eq!(member.connect().await.row(counts).await, "501|31");
    }
}
