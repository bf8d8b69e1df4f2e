//! The exact order of replies, and input that no driver would send.

use std::sync::atomic::Ordering;
use std::time::Duration;

use kindred_wire::Limits;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::Server;
use crate::raw::{Raw, bind, execute, message, packet, parse, query, run, startup, sync};

async fn logged_in() -> (Server, Raw) {
    let server = Server::start().await;
    let raw = Raw::login(server.address).await;
    (server, raw)
}

async fn cancel(server: &Server, key: &[u8]) {
    let request = packet(&[&[4, 210, 22, 46], key].concat());
    assert_eq!(Raw::open(server.address).await.ask(&[request]).await, "closed");
}

#[tokio::test]
async fn a_simple_query_is_one_transaction_that_stops_at_an_error() {
    let (server, mut raw) = logged_in().await;
    assert_eq!(
        raw.ask(&[query("numbers 2; notice; set a b")]).await,
        "T D:0 D:1 C:SELECT 2 N:22012 C:NOTICE C:SET S:a=b Z:I"
    );
    assert_eq!(server.events(), "numbers, stream dropped, notice, set, commit");
    assert_eq!(raw.ask(&[query("one; numbers 1 error; two")]).await, "C:ONE T D:0 E:22012 Z:I");
    assert_eq!(server.events(), "one, numbers, stream dropped, fail");
    assert_eq!(raw.ask(&[query(" ; ")]).await, "I Z:I");
    assert_eq!(raw.ask(&[query("BEGIN")]).await, "C:BEGIN Z:T");
    assert_eq!(raw.ask(&[query("error")]).await, "E:22012 Z:E");
}

#[tokio::test]
async fn a_failed_commit_is_reported() {
    let (_server, mut raw) = logged_in().await;
    assert_eq!(raw.ask(&[query("conflict")]).await, "E:40001 Z:I");
    assert_eq!(raw.ask(&[run("conflict"), sync()]).await, "1 2 E:40001 Z:I");
    let flushed = [run("conflict"), message(b'H', []), sync()];
    assert_eq!(raw.ask(&flushed).await, "1 2 C:CONFLICT E:40001 Z:I");
}

#[tokio::test]
async fn a_conflict_is_retried_unseen_but_not_for_ever_nor_after_rows_were_sent() {
    let (server, mut raw) = logged_in().await;
    raw.ask(&[query("rivals 2")]).await;
    assert_eq!(raw.ask(&[query("numbers 2")]).await, "T D:0 D:1 C:SELECT 2 Z:I");
    raw.ask(&[query("rivals 2")]).await;
    assert_eq!(raw.ask(&[run("numbers 2"), sync()]).await, "1 2 D:0 D:1 C:SELECT 2 Z:I");
    assert_eq!(server.events().matches("numbers").count(), 6);
    raw.ask(&[query("rivals 1000")]).await;
    assert!(raw.ask(&[query("numbers 20000")]).await.ends_with("D:19999 E:40001 Z:I"));
    assert_eq!(server.events().matches("numbers").count(), 1);
    assert_eq!(raw.ask(&[query("numbers 1")]).await, "T D:0 E:40001 Z:I");
    assert_eq!(server.events().matches("numbers").count(), 101);
}

#[tokio::test]
async fn an_error_skips_to_the_next_sync_of_a_pipeline() {
    let (server, mut raw) = logged_in().await;
    let pipeline = [run("one"), run("error"), run("two"), query("three"), sync(), run("four"), sync()];
    assert_eq!(raw.ask(&pipeline).await, "1 2 C:ONE 1 2 E:22012 Z:I");
    assert_eq!(raw.replies().await, "1 2 C:FOUR Z:I");
    assert_eq!(server.events(), "one, error, fail, four, commit");
}

#[tokio::test]
async fn a_portal_is_read_in_pieces_and_ends_with_its_transaction() {
    let (_server, mut raw) = logged_in().await;
    let first = [parse("s", "numbers 3", &[]), bind("p", "s", &[]), execute("p", 2), sync()];
    raw.ask(&[query("BEGIN")]).await;
    assert_eq!(raw.ask(&first).await, "1 2 D:0 D:1 s Z:T");
    assert_eq!(raw.ask(&[execute("p", 2), execute("p", 2), sync()]).await, "D:2 C:SELECT 1 C:SELECT 0 Z:T");
    assert_eq!(raw.ask(&[query("COMMIT")]).await, "C:COMMIT Z:I");
    assert_eq!(raw.ask(&[execute("p", 0), sync()]).await, "E:34000 Z:I");
    assert_eq!(raw.ask(&[bind("p", "s", &[]), execute("p", 1), sync()]).await, "2 D:0 s Z:I");
    assert_eq!(raw.ask(&[execute("p", 0), sync()]).await, "E:34000 Z:I");
    assert_eq!(raw.ask(&[run("once"), execute("", 0), sync()]).await, "1 2 C:ONCE E:55000 Z:I");
}

#[tokio::test]
async fn statements_are_described_kept_and_closed() {
    let (_server, mut raw) = logged_in().await;
    let describe = |target: &str| message(b'D', format!("{target}\0"));
    assert_eq!(
        raw.ask(&[parse("a", "numbers 1", &[]), describe("Sa"), parse("b", "", &[]), describe("Sb"), sync()])
            .await,
        "1 t T 1 t n Z:I"
    );
    assert_eq!(raw.ask(&[bind("", "b", &[]), describe("P"), execute("", 0), sync()]).await, "2 n I Z:I");
    assert_eq!(raw.ask(&[parse("a", "other", &[]), sync()]).await, "E:42P05 Z:I");
    assert_eq!(raw.ask(&[bind("p", "a", &[]), bind("p", "a", &[]), sync()]).await, "2 E:42P03 Z:I");
    assert_eq!(raw.ask(&[message(b'C', "Sa\0"), bind("", "a", &[]), sync()]).await, "3 E:26000 Z:I");
    assert_eq!(raw.ask(&[query("deallocate b; deallocate b")]).await, "C:DEALLOCATE E:26000 Z:I");
    assert_eq!(
        raw.ask(&[parse("c", "x", &[]), run("deallocate all"), describe("Sc"), sync()]).await,
        "1 1 2 C:DEALLOCATE ALL E:26000 Z:I"
    );
    assert_eq!(raw.ask(&[parse("", "one; two", &[]), sync()]).await, "E:42601 Z:I");
    assert_eq!(raw.ask(&[run("stale"), sync()]).await, "1 2 E:0A000 Z:I");
    raw.send(&[parse("", "flushed", &[]), message(b'H', [])]).await;
    assert_eq!(raw.reply().await, "1");
}

#[tokio::test]
async fn text_parameters_are_read_in_the_sessions_zone_with_no_modifier() {
    let server = Server::start().await;
    let mut raw = Raw::open(server.address).await;
    raw.authenticate("TimeZone\0Asia/Tokyo\0options\0-c a=b\\ c --d-e=f\0").await;
    assert_eq!(raw.replies().await, "R K S:a=b c S:d_e=f S:timezone=Asia/Tokyo Z:I");
    let echo =
        |oid, values: &[&str]| [parse("", "echo", &[oid]), bind("", "", values), execute("", 0), sync()];
    assert_eq!(
        raw.ask(&echo(1184, &["2024-01-01T00:00:00Z"])).await,
        "1 2 D:2024-01-01 09:00:00+09 C:SELECT 1 Z:I"
    );
    assert_eq!(raw.ask(&echo(0, &["1234.567"])).await, "1 2 D:1234.567 C:SELECT 1 Z:I");
    assert_eq!(raw.ask(&echo(23, &["x"])).await, "1 E:22P02 Z:I");
    assert_eq!(raw.ask(&echo(25, &["a\0b"])).await, "1 E:22021 Z:I");
    assert_eq!(raw.ask(&echo(23, &["1", "2"])).await, "1 E:08P01 Z:I");
    assert_eq!(raw.ask(&echo(869, &["::1"])).await, "E:0A000 Z:I");
}

#[tokio::test]
async fn copy_finishes_fails_or_is_abandoned() {
    let (server, mut raw) = logged_in().await;
    let (data, done) = (|text: &str| message(b'd', text), || message(b'c', []));
    assert_eq!(raw.ask(&[query("copy; after")]).await, "G");
    assert_eq!(raw.ask(&[data("a\nb"), sync(), data("\n"), done()]).await, "C:COPY 2 C:AFTER Z:I");
    assert_eq!(server.events(), "copy, finished, sink dropped, after, commit");
    raw.ask(&[query("copy")]).await;
    assert_eq!(raw.ask(&[data("!"), data("a\n"), done()]).await, "E:22P04 Z:I");
    raw.ask(&[run("copy"), sync()]).await;
    assert_eq!(raw.ask(&[data("a\n"), message(b'f', "gave up\0"), sync()]).await, "E:57014 Z:I");
    assert_eq!(server.events(), "copy, sink dropped, fail, copy, sink dropped, fail");
    raw.ask(&[query("copy")]).await;
    drop(raw);
    server.sees("closed").await;
    assert_eq!(server.events(), "copy, sink dropped, closed");
}

#[tokio::test]
async fn a_panic_fails_only_its_statement() {
    let (_server, mut raw) = logged_in().await;
    assert_eq!(raw.ask(&[query("panic")]).await, "E:XX000 Z:I");
    assert_eq!(raw.ask(&[run("numbers 1 panic"), sync()]).await, "1 2 D:0 E:XX000 Z:I");
    assert_eq!(raw.ask(&[query("fine")]).await, "C:FINE Z:I");
}

#[tokio::test]
async fn a_cancel_needs_the_secret_and_a_running_statement() {
    let (server, mut raw) = logged_in().await;
    cancel(&server, &raw.key).await;
    assert_eq!(raw.ask(&[query("fine")]).await, "C:FINE Z:I");
    raw.ask(&[query("copy")]).await;
    cancel(&server, &[&raw.key[..7], &[!raw.key[7]]].concat()).await;
    assert_eq!(raw.ask(&[message(b'c', [])]).await, "C:COPY 0 Z:I");
    raw.send(&[query("sleep")]).await;
    server.sees("sleep").await;
    cancel(&server, &raw.key).await;
    assert_eq!(raw.replies().await, "E:57014 Z:I");
    assert!(server.events().ends_with("sleep, sleep dropped, fail"));
}

#[tokio::test]
async fn a_client_that_hangs_up_stops_its_query() {
    let (server, mut raw) = logged_in().await;
    raw.send(&[query("sleep")]).await;
    server.sees("sleep").await;
    drop(raw);
    server.sees("closed").await;
    assert_eq!(server.events(), "sleep, sleep dropped, closed");
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_back_an_endless_result() {
    let (server, mut raw) = logged_in().await;
    raw.send(&[query("numbers 1000000000000")]).await;
    assert_eq!(raw.reply().await, "T");
    let mut batches = 0;
    while batches != server.backend.batches_made.load(Ordering::Relaxed) {
        batches = server.backend.batches_made.load(Ordering::Relaxed);
        assert!(batches < 5000, "the server ran ahead of the socket's buffers");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    drop(raw);
    server.sees("stream dropped").await;
}

#[tokio::test]
async fn shutdown_tells_idle_and_busy_clients() {
    let (server, mut idle) = logged_in().await;
    let mut busy = Raw::login(server.address).await;
    busy.send(&[query("sleep")]).await;
    server.sees("sleep").await;
    server.stop.send(()).unwrap();
    server.serving.await.unwrap();
    assert_eq!([idle.replies().await, busy.replies().await], ["E:57P01 closed"; 2]);
    assert_eq!(server.backend.events.lock().iter().filter(|event| *event == "closed").count(), 2);
}

#[tokio::test]
async fn nothing_is_served_before_login() {
    let server = Server::start().await;
    let user = || startup(0, "user\0kindred\0");
    for (sent, expected) in [
        (vec![b"GET / HTTP/1.1\r\n\r\n".to_vec()], "E:08P01 closed"),
        (vec![packet(&[0, 2, 0, 0])], "E:0A000 closed"),
        (vec![startup(0, "")], "E:28000 closed"),
        (vec![startup(0, "user\0kindred\0options\0-x\0")], "E:42601 closed"),
        (vec![user(), query("one")], "R E:08P01 closed"),
        (vec![user(), message(b'p', "password\0")], "R E:08P01 closed"),
        (vec![user(), b"p\x7f\0\0\0".to_vec()], "R E:08P01 closed"),
        (vec![startup(2, "user\0kindred\0"), message(b'X', [])], "v R closed"),
    ] {
        assert_eq!(Raw::open(server.address).await.ask(&sent).await, expected);
    }
    let mut raw = Raw::open(server.address).await;
    raw.send(&[packet(&[4, 210, 22, 47])]).await;
    assert_eq!(raw.byte().await, Some(b'N'));
    assert_eq!(server.events(), "");
}

#[tokio::test]
async fn an_unknown_user_gets_a_steady_salt() {
    let server = Server::start().await;
    let salt_of = async |user: &str| {
        let scram = ScramSha256::new(b"", ChannelBinding::unsupported());
        let challenge = Raw::open(server.address).await.challenge(&format!("user\0{user}\0"), &scram).await;
        String::from_utf8(challenge).unwrap().split_once(',').unwrap().1.to_owned()
    };
    assert_eq!(salt_of("nobody").await, salt_of("nobody").await);
    assert_ne!(salt_of("nobody").await, salt_of("somebody").await);
    assert_eq!(salt_of("nobody").await.len(), salt_of("kindred").await.len());
}

#[tokio::test]
async fn a_silent_client_is_dropped_at_the_login_timeout() {
    let server = Server::within(Limits { login_timeout: Duration::from_secs(3), ..Limits::default() }).await;
    let (mut silent, mut stalled) = (Raw::open(server.address).await, Raw::open(server.address).await);
    // Only its first bytes show whether a client could read an error that is not in TLS.
    assert_eq!(stalled.ask(&[100_u32.to_be_bytes().to_vec()]).await, "E:57014 closed");
    assert_eq!(silent.replies().await, "closed");
}

#[tokio::test]
async fn bad_messages_get_errors_and_the_connection_goes_on() {
    let server = Server::within(Limits { message_bytes_max: 1000, ..Limits::default() }).await;
    let mut raw = Raw::login(server.address).await;
    assert_eq!(raw.ask(&[query(&"x".repeat(50_000))]).await, "E:54000 Z:I");
    assert_eq!(raw.ask(&[message(b'Q', b"caf\xe9\0")]).await, "E:22021 Z:I");
    assert_eq!(raw.ask(&[message(b'F', [])]).await, "E:0A000 Z:I");
    let mut random = StdRng::seed_from_u64(5);
    for _ in 0..500 {
        let mut messages =
            [parse("", "echo", &[23]), bind("", "", &["1"]), message(b'D', "P\0"), execute("", 0), sync()];
        let damaged = &mut messages[random.random_range(0..4)];
        let mut body = damaged.split_off(5);
        let index = random.random_range(0..body.len());
        if random.random() {
            body.truncate(index)
        } else {
            body[index] = random.random()
        }
        *damaged = message(damaged[0], body);
        let replies = raw.ask(&messages).await;
        assert!(replies.ends_with("Z:I") && !replies.contains("XX000"), "{replies}");
    }
    assert_eq!(raw.ask(&[message(b'?', [])]).await, "E:08P01 closed");
}
