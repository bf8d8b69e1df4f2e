//! What an application sees through tokio-postgres.

use std::pin::pin;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures::SinkExt;
use kindred_wire::Limits;
use tokio_postgres::types::Type;
use tokio_postgres::{Error, SimpleQueryMessage};

use crate::Server;

fn state<T>(result: Result<T, Error>) -> String {
    result.err().unwrap().code().unwrap().code().to_owned()
}

#[tokio::test]
async fn a_wrong_password_and_an_unknown_user_fail_alike() {
    let server = Server::start().await;
    assert_eq!(state(server.connect_with(|config| config.password("guess")).await), "28P01");
    assert_eq!(state(server.connect_with(|config| config.user("nobody")).await), "28P01");
    assert_eq!(state(server.connect_with(|config| config.dbname("other")).await), "3D000");
    assert_eq!(server.events(), "");
}

#[tokio::test]
async fn a_large_result_arrives_whole_in_text_and_binary() {
    let server = Server::start().await;
    let client = server.connect().await;
    let expected: Vec<_> =
        (0..20_500).map(|number| (number, (number > 0).then_some(number as f64 / 2.0))).collect();
    let binary = client.query("numbers 20500", &[]).await.unwrap();
    assert!(binary.iter().map(|row| (row.get::<_, i64>("n"), row.get("half"))).eq(expected.iter().copied()));
    let text = client.simple_query("numbers 20500").await.unwrap();
    let rows = text.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => {
            Some((row.get(0)?.parse().unwrap(), row.get(1).map(|half| half.parse().unwrap())))
        }
        _ => None,
    });
    assert!(rows.eq(expected));
}

#[tokio::test]
async fn binary_parameters_come_back_unchanged() {
    let server = Server::start().await;
    let client = server.connect().await;
    let types = [Type::BOOL, Type::INT2, Type::FLOAT4, Type::VARCHAR, Type::TIMESTAMPTZ, Type::INT8];
    let echo = client.prepare_typed("echo", &types).await.unwrap();
    let (long, time) = ("é".repeat(500_000), UNIX_EPOCH + Duration::from_micros(1_234_567));
    let row = client.query_one(&echo, &[&true, &-2i16, &0.1f32, &long, &time, &None::<i64>]).await.unwrap();
    assert_eq!(
        (row.get(0), row.get(1), row.get(2), row.get(3), row.get(4), row.get(5)),
        (true, -2i16, 0.1f32, long, time, None::<i64>)
    );
}

#[tokio::test]
async fn every_field_of_an_error_arrives() {
    let server = Server::start().await;
    let error = server.connect().await.execute("error", &[]).await.unwrap_err();
    let error = error.as_db_error().unwrap();
    assert_eq!((error.severity(), error.message()), ("ERROR", "division by zero"));
    assert_eq!(
        (error.detail(), error.hint(), error.where_()),
        (Some("A\\0detail."), Some("A hint."), Some("A place"))
    );
}

#[tokio::test]
async fn copy_works_in_the_extended_protocol() {
    let server = Server::start().await;
    let client = server.connect().await;
    let copy = async |data: &str| {
        let mut sink = pin!(client.copy_in("copy").await?);
        sink.send(Bytes::from(data.repeat(100_000))).await?;
        sink.finish().await
    };
    assert_eq!(state(copy("!\n").await), "22P04");
    assert_eq!(copy("a\tb\n").await.unwrap(), 100_000);
}

#[tokio::test]
async fn a_connection_over_the_limit_is_refused_until_one_closes() {
    assert!(Limits::default().connections_max >= 1000);
    let server = Server::within(Limits { connections_max: 2, ..Limits::default() }).await;
    let (first, _second) = (server.connect().await, server.connect().await);
    assert_eq!(state(server.connect_with(|config| config).await), "53300");
    drop(first);
    server.sees("closed").await;
    server.connect().await.execute("fine", &[]).await.unwrap();
}
