//! Roles across connections, members and crashes. `sql/cases` has what one connection can show.

use crate::harness::{Member, cluster, crash_and_restart, eventually};
use crate::session::{Session, reported};

async fn sign_in(member: &Member, user: &str, password: &str, options: &str) -> Result<Session, String> {
    let session = Session::connect(member.client_config().user(user).password(password).options(options)).await;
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
    let settings = ["app.a", "app.b", "app.c", "app.d", "statement_timeout"].map(|name| format!("current_setting('{name}')"));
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
    let copy = async |sql| ann.copy(sql, "5\t5\n").await.map_err(|error| reported(&error).code().code().to_owned());
    let known = "SELECT (SELECT count(*) FROM kindred.balance), (SELECT count(*) > 0 FROM kindred.partitions), rows
                 FROM kindred.cluster_balance";
    let advice = "SELECT count(*) FROM kindred.advise_affinity('pay')";
    assert_eq!(copy("COPY pay (id, grade) FROM STDIN").await.unwrap_err(), "42501");
    assert_eq!(ann.row(known).await, "0|f|0");
    for sql in [advice, "COPY pay TO STDOUT", "DECLARE c CURSOR WITH HOLD FOR SELECT * FROM pay"] {
        assert_eq!(ann.failure(sql).await, "42501", "{sql}");
    }

    admin.run("GRANT INSERT (id, grade), UPDATE (grade), DELETE ON pay TO ann").await;
    for sql in ["UPDATE pay SET grade = 0", "UPDATE pay SET grade = NULL", "UPDATE pay SET grade = 3", "DELETE FROM pay"] {
        let error = ann.try_run(sql).await.err().expect(sql);
        assert_eq!((&reported(&error).code().code()[..2], reported(&error).detail()), ("23", None), "{sql}");
    }
    assert_eq!(copy("COPY pay (id, secret) FROM STDIN").await.unwrap_err(), "42501");
    assert_eq!(copy("COPY pay (id, grade) FROM STDIN").await, Ok(1));

    admin.run("GRANT SELECT ON pay TO ann").await;
    assert_eq!(ann.row(known).await, "1|t|3");
    ann.run(advice).await;
    admin.run("ALTER TABLE pay ENABLE ROW LEVEL SECURITY").await;
    assert_eq!(copy("COPY pay (id, grade) FROM STDIN").await.unwrap_err(), "0A000");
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
