//! Roles across connections, members and crashes. `sql/cases` has what one connection can show.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::harness::{Member, cluster, crash_and_restart, eventually};
use crate::session::{Session, reported};

async fn sign_in(member: &Member, user: &str, password: &str, options: &str) -> Result<Session, String> {
    let session =
        Session::connect(member.client_config().user(user).password(password).options(options)).await;
    session.map_err(|error| reported(&error).code().code().to_owned())
}

async fn refusal(member: &Member, user: &str, password: &str) -> String {
    sign_in(member, user, password, "").await.err().expect("it signed in")
}

#[tokio::test]
async fn passwords_and_limits_hold_on_every_member_and_after_a_crash() {
    let mut members = cluster::<3>().await;
    let admin = members[0].connect().await;
    admin.run("CREATE USER ann PASSWORD 'it''s ü'; CREATE ROLE staff PASSWORD 'p'; CREATE USER mute").await;
    let ann = sign_in(&members[1], "ann", "it's ü", "").await.unwrap();
    assert_eq!(ann.row("SELECT current_user, current_setting('is_superuser')").await, "ann|off");
    assert_eq!(refusal(&members[2], "staff", "p").await, "28000");
    assert_eq!(refusal(&members[2], "mute", "p").await, "28P01");
    for wish in ["-c role=kindred", "-c session_authorization=kindred"] {
        assert_eq!(sign_in(&members[2], "ann", "it's ü", wish).await.err().unwrap(), "42501");
    }
    assert_eq!(ann.failure("SET SESSION AUTHORIZATION kindred").await, "42501");

    // As psql's \password sends it.
    ann.run(&format!("ALTER USER ann PASSWORD '{}'", kindred_wire::scram_verifier("new"))).await;
    assert_eq!(refusal(&members[2], "ann", "it's ü").await, "28P01");
    admin.run("ALTER USER ann CONNECTION LIMIT 1").await;
    assert_eq!(refusal(&members[1], "ann", "new").await, "53300");
    drop(ann);
    eventually("the seat is free", async || sign_in(&members[1], "ann", "new", "").await.is_ok()).await;
    admin.run("ALTER USER ann CONNECTION LIMIT -1 VALID UNTIL '2001-01-01'").await;
    assert_eq!(refusal(&members[1], "ann", "new").await, "28P01");
    admin.run("ALTER USER ann VALID UNTIL 'infinity'; REVOKE CONNECT ON DATABASE kindred FROM PUBLIC").await;
    assert_eq!(refusal(&members[1], "ann", "new").await, "42501");
    admin
        .run(
            "GRANT CONNECT ON DATABASE kindred TO ann;
             ALTER DATABASE kindred SET app.a = 'database'; ALTER DATABASE kindred SET app.b = 'database';
             ALTER ROLE ann SET app.b = 'role'; ALTER ROLE ann SET app.c = 'role';
             ALTER ROLE ann IN DATABASE kindred SET app.c = 'both'; ALTER ROLE ann SET app.d = 'role';
             ALTER ROLE ann SET statement_timeout = '7min'",
        )
        .await;

    crash_and_restart(&mut members).await;
    let ann = sign_in(&members[2], "ann", "new", "-c app.d=client").await.unwrap();
    let settings = ["app.a", "app.b", "app.c", "app.d", "statement_timeout"]
        .map(|name| format!("current_setting('{name}')"));
    assert_eq!(ann.row(&format!("SELECT {}", settings.join(", "))).await, "database|role|both|client|7min");
    members[0].connect().await.run("DROP OWNED BY ann; DROP USER ann").await;
    assert_eq!(ann.failure("SELECT 1").await, "42501");
    assert_eq!(refusal(&members[1], "ann", "new").await, "28P01");
}

#[tokio::test]
async fn a_prepared_statement_follows_every_change_of_rights() {
    let members = cluster::<2>().await;
    let admin = members[0].connect().await;
    admin
        .run(
            "CREATE USER ann PASSWORD 'p'; CREATE ROLE staff ROLE ann; CREATE ROLE guest ROLE ann;
             CREATE TABLE doc (id INTEGER PRIMARY KEY, tenant TEXT); INSERT INTO doc VALUES (1, 'a'), (2, 'b');
             GRANT SELECT, UPDATE ON doc TO staff; CREATE POLICY own ON doc USING (tenant = current_setting('app.tenant'))",
        )
        .await;
    let ann = sign_in(&members[1], "ann", "p", "-c app.tenant=a").await.unwrap();
    let mut prepared = Vec::new();
    for sql in ["SELECT tenant FROM doc WHERE id = $1", "UPDATE doc SET tenant = tenant WHERE id = $1"] {
        prepared.push(ann.client.prepare(sql).await.unwrap());
    }
    let steps = [
        (&ann, "SELECT 1", "1"),
        (&ann, "SET ROLE guest", "42501"),
        (&ann, "SET ROLE staff", "1"),
        (&admin, "REVOKE staff FROM ann", "42501"),
        (&ann, "RESET ROLE", "42501"),
        (&admin, "GRANT ALL ON doc TO PUBLIC", "1"),
        (&admin, "ALTER TABLE doc ENABLE ROW LEVEL SECURITY", "0"),
        (&ann, "SET app.tenant = 'b'", "1"),
        (&ann, "RESET app.tenant", "0"),
        (&admin, "ALTER ROLE ann BYPASSRLS", "1"),
        (&admin, "REVOKE USAGE ON SCHEMA public FROM PUBLIC", "42P01"),
    ];
    for (session, change, expected) in steps {
        session.run(change).await;
        for statement in &prepared {
            let outcome = match ann.client.execute(statement, &[&2]).await {
                Ok(rows) => rows.to_string(),
                Err(error) => reported(&error).code().code().to_owned(),
            };
            assert_eq!(outcome, expected, "after {change}");
        }
    }
}

#[tokio::test]
async fn loads_errors_and_system_views_show_no_hidden_row() {
    let [member] = cluster().await;
    let admin = member.connect().await;
    admin
        .run(
            "CREATE USER ann PASSWORD 'p';
             CREATE TABLE pay (id INTEGER PRIMARY KEY, grade INTEGER NOT NULL CHECK (grade > 0), secret TEXT, UNIQUE (grade, secret));
             CREATE TABLE slip (pay INTEGER REFERENCES pay);
             INSERT INTO pay VALUES (4711, 1, 'hush'), (4712, 2, 'hush'); INSERT INTO slip VALUES (4711)",
        )
        .await;
    let ann = sign_in(&member, "ann", "p", "").await.unwrap();
    let known =
        "SELECT (SELECT count(*) FROM kindred.balance), (SELECT count(*) > 0 FROM kindred.partitions), rows
                 FROM kindred.cluster_balance";
    let advice = "SELECT count(*) FROM kindred.advise_affinity('pay')";
    assert_eq!(ann.failure("COPY pay (id, grade) FROM STDIN").await, "42501");
    assert_eq!(ann.row(known).await, "0|f|0");
    for sql in [advice, "COPY pay TO STDOUT", "DECLARE c CURSOR WITH HOLD FOR SELECT * FROM pay"] {
        assert_eq!(ann.failure(sql).await, "42501", "{sql}");
    }

    admin.run("GRANT INSERT (id, grade), UPDATE (grade), DELETE ON pay TO ann").await;
    for sql in [
        "UPDATE pay SET grade = 0",
        "UPDATE pay SET grade = NULL",
        "UPDATE pay SET grade = 3",
        "DELETE FROM pay",
    ] {
        let error = ann.try_run(sql).await.err().expect(sql);
        assert_eq!((&reported(&error).code().code()[..2], reported(&error).detail()), ("23", None), "{sql}");
    }
    assert_eq!(ann.failure("COPY pay (id, secret) FROM STDIN").await, "42501");
    assert_eq!(ann.copy("COPY pay (id, grade) FROM STDIN", "5\t5\n").await.unwrap(), 1);

    admin.run("GRANT SELECT ON pay TO ann").await;
    assert_eq!(ann.row(known).await, "1|t|3");
    ann.run(advice).await;
    admin.run("ALTER TABLE pay ENABLE ROW LEVEL SECURITY").await;
    assert_eq!(ann.failure("COPY pay (id, grade) FROM STDIN").await, "0A000");
    assert_eq!(ann.row(known).await, "0|f|0");
    assert_eq!(ann.failure(advice).await, "42501");
    admin.run("GRANT pg_monitor TO ann").await;
    assert_eq!(ann.row(known).await, "2|t|4");
    assert_eq!(ann.failure(advice).await, "42501");
}

#[tokio::test]
async fn concurrent_grants_never_undo_each_other() {
    let [member] = cluster().await;
    let (first, second) = (member.connect().await, member.connect().await);
    first.run("CREATE ROLE ann; CREATE ROLE bo; CREATE TABLE doc (id INTEGER)").await;
    first.run("BEGIN; GRANT SELECT ON doc TO ann").await;
    second.run("GRANT SELECT ON doc TO bo").await;
    assert_eq!(first.failure("COMMIT").await, "40001");
    first.run("BEGIN; GRANT SELECT ON doc TO ann").await;
    second.run("DROP ROLE ann").await;
    assert_eq!(first.failure("COMMIT").await, "40001");
    assert_eq!(first.row("SET ROLE bo; SELECT count(*) FROM doc").await, "0");
}

/// Each fails on a hidden row, and on no other.
const RISKS: [&str; 4] = ["@.body::INTEGER", "12 / @.size", "12 / (@.tenant - 2)", "@.id * 1000000"];
/// `{T}` is the table, and `{A}` and `{B}` are expressions on its rows as `a` and `b`.
const SHAPES: [&str; 15] = [
    "SELECT a.id FROM {T} a JOIN single s ON s.n = {A}",
    "SELECT a.id FROM {T} a, single s WHERE s.n + a.id = {A}",
    "SELECT a.id FROM {T} a WHERE EXISTS (SELECT 1 FROM single s WHERE s.n = {A})",
    "SELECT a.id FROM {T} a WHERE {A} > 3",
    "SELECT a.id FROM {T} a WHERE a.id < 30 AND ({A} > 3 OR a.size = 1)",
    "SELECT a.tenant, sum({A}) FROM {T} a GROUP BY a.tenant HAVING 12 / (a.tenant - 2) <> 0",
    "SELECT {A}, count(*) FROM {T} a GROUP BY 1",
    "SELECT a.id, b.id FROM {T} a JOIN {T} b ON a.tenant = b.tenant AND {A} = {B}",
    "SELECT a.id, b.id FROM {T} a LEFT JOIN {T} b ON a.id = b.id AND {B} > 3",
    "SELECT a.id FROM {T} a WHERE {A} IN (SELECT {B} FROM {T} b WHERE b.tenant = a.tenant)",
    "SELECT a.id, (SELECT max({B}) FROM {T} b WHERE b.size = a.size) FROM {T} a",
    "SELECT a.id FROM (SELECT * FROM {T} UNION ALL SELECT * FROM {T}) a WHERE {A} > 3",
    "SELECT a.id FROM {T} a ORDER BY {A}, a.id LIMIT 3",
    "SELECT a.id, rank() OVER (PARTITION BY a.tenant ORDER BY {A}) FROM {T} a",
    "SELECT a.id FROM {T} a WHERE a.tenant = 2 AND a.id = 5000 AND {A} > 0",
];
const POLICIES: [&str; 4] = [
    "tenant <> 2",
    "tenant::TEXT <> '2'",
    "tenant IN (SELECT tenant FROM seat)",
    "size = 1 OR EXISTS (SELECT 1 FROM seat WHERE seat.tenant = doc.tenant)",
];

#[tokio::test]
async fn a_table_under_policies_answers_as_if_its_hidden_rows_were_not_there() {
    let (members, rng) = (cluster::<2>().await, &mut StdRng::seed_from_u64(6));
    let session = members[0].connect().await;
    session
        .run(
            "CREATE ROLE ann; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO ann;
             CREATE TABLE doc (tenant INTEGER, id INTEGER, body TEXT, size INTEGER, PRIMARY KEY (tenant, id));
             INSERT INTO doc SELECT 3 + n % 5, n, (n % 7)::TEXT, 1 + n % 3 FROM generate_series(1, 40) n;
             CREATE TABLE shown AS SELECT * FROM doc; CREATE TABLE single WITH (replicated = true) AS SELECT 4 AS n;
             CREATE TABLE seat AS SELECT n AS tenant FROM generate_series(3, 500) n;
             INSERT INTO doc VALUES (2, 5000, 'secret', 0), (2, 5001, 'secret', 0);
             ALTER TABLE doc ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON doc USING (false)",
        )
        .await;
    let placements = ["affinity = 'tenant'", "affinity = 'id'", "affinity = 'tenant'", "replicated = true"];
    for (round, (policy, placement)) in POLICIES.into_iter().zip(placements).enumerate() {
        session
            .run(&format!(
                "RESET ROLE; ALTER TABLE doc SET ({placement}); ALTER POLICY own ON doc USING ({policy});
                 CREATE OR REPLACE VIEW some_docs AS SELECT * FROM doc WHERE {policy}; SET ROLE ann"
            ))
            .await;
        for shape in SHAPES.iter().skip(round % 3).step_by(3) {
            let [on_a, on_b] = ["a", "b"].map(|alias| RISKS.choose(rng).unwrap().replace('@', alias));
            let answer = async |table: &str| {
                let sql = shape.replace("{T}", table).replace("{A}", &on_a).replace("{B}", &on_b);
                let mut rows = session.rows(&sql).await;
                rows.sort();
                rows
            };
            let guarded = *["doc", "doc", "some_docs"].choose(rng).unwrap();
            assert_eq!(
                answer(guarded).await,
                answer("shown").await,
                "{guarded}, {policy}: {shape}, {on_a}, {on_b}"
            );
        }
    }
}
