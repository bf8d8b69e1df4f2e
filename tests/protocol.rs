//! The extended protocol with binary values, streaming, and statements too large or deep to take.

use std::time::{Duration, SystemTime};

use futures::StreamExt;
use tokio_postgres::NoTls;
use tokio_postgres::types::Type;

use crate::harness::{cluster, patiently, sessions};
use crate::session::{lines, reported};

#[tokio::test]
async fn parameters_are_typed_by_their_place_and_travel_in_binary() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run("CREATE TABLE t (k BIGINT PRIMARY KEY, b BOOL, s INT2, i INT4, r REAL, d FLOAT8, v TEXT, at TIMESTAMPTZ)").await;
    let insert = a.client.prepare("INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7, $8)").await.unwrap();
    let types = [
        Type::INT8,
        Type::BOOL,
        Type::INT2,
        Type::INT4,
        Type::FLOAT4,
        Type::FLOAT8,
        Type::TEXT,
        Type::TIMESTAMPTZ,
    ];
    assert_eq!(insert.params(), types);
    let at = SystemTime::UNIX_EPOCH + Duration::from_micros(1_700_000_000_123_456);
    let text = "'); DROP TABLE t; -- ü";
    for key in 0..10_i64 {
        let done = a
            .client
            .execute(&insert, &[&key, &true, &i16::MIN, &None::<i32>, &0.1_f32, &0.1_f64, &text, &at])
            .await;
        assert_eq!(done.unwrap(), 1);
    }

    let select = b.client.prepare("SELECT * FROM t WHERE k = $1 AND at <= $2").await.unwrap();
    assert!(select.columns().iter().map(|column| column.type_()).eq(&types));
    for key in 0..10_i64 {
        let row = b.client.query_one(&select, &[&key, &at]).await.unwrap();
        assert_eq!((row.get(0), row.get(1), row.get(2), row.get(3)), (key, true, i16::MIN, None::<i32>));
        assert_eq!((row.get(4), row.get(5), row.get(6), row.get(7)), (0.1_f32, 0.1_f64, text, at));
    }
    assert!(b.client.query(&select, &[&None::<i64>, &at]).await.unwrap().is_empty());

    let ratio = b.client.prepare("SELECT 10 / k FROM t WHERE k = $1 LIMIT $2").await.unwrap();
    let error = b.client.query(&ratio, &[&0_i64, &1_i64]).await.unwrap_err();
    assert_eq!(reported(&error).code().code(), "22012");
    assert_eq!(b.client.query_one(&ratio, &[&5_i64, &1_i64]).await.unwrap().get::<_, i64>(0), 2);
}

#[tokio::test]
async fn a_portal_hands_out_one_snapshot_in_pieces() {
    let members = cluster::<3>().await;
    let [mut a, b, _] = sessions(&members).await;
    a.load_trading(100, 2500).await;
    let transaction = a.client.transaction().await.unwrap();
    let portal = transaction.bind("SELECT id FROM trade ORDER BY id", &[]).await.unwrap();
    let mut ids: Vec<i64> = Vec::new();
    for (step, expected) in [1000, 1000, 500, 0].into_iter().enumerate() {
        let rows = transaction.query_portal(&portal, 1000).await.unwrap();
        assert_eq!(rows.len(), expected);
        ids.extend(rows.iter().map(|row| row.get::<_, i64>(0)));
        b.run(&format!("INSERT INTO trade VALUES ({}, 0, 2, 1.5)", 2500 + step)).await;
    }
    assert!(ids.into_iter().eq(0..2500));
}

#[tokio::test]
async fn an_endless_result_streams_and_can_be_canceled() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(1000, 5000).await;
    let endless = "SELECT x.id, y.id, z.id FROM trade x, buyer y, buyer z";
    let mut rows = Box::pin(a.client.simple_query_raw(endless).await.unwrap());
    assert_eq!(patiently("the first rows", rows.by_ref().take(100).map(Result::unwrap).count()).await, 100);

    a.client.cancel_token().cancel_query(NoTls).await.unwrap();
    let mut errors = rows.filter_map(|row| std::future::ready(row.err()));
    let error = patiently("the cancellation", errors.next()).await.unwrap();
    assert_eq!(reported(&error).code().code(), "57014");
    for session in [a, b] {
        assert_eq!(session.row("SELECT count(*) FROM trade").await, "5000");
    }
}

#[tokio::test]
async fn long_statements_run_and_absurdly_deep_ones_are_refused() {
    let members = cluster::<3>().await;
    let [a, _, _] = sessions(&members).await;
    a.load_trading(0, 0).await;
    let values = lines(1..10_000, |id| format!(", ({id}, 'buyer {id}')"));
    assert_eq!(a.run(&format!("INSERT INTO buyer VALUES (0, NULL) {values}")).await.count, 10_000);
    let list = lines(1..2000, |id| format!(", {}", id * 2));
    assert_eq!(a.row(&format!("SELECT count(*) FROM buyer WHERE id IN (0 {list})")).await, "2000");
    let choices = lines(1..100, |id| format!(" OR name = 'buyer {id}'"));
    assert_eq!(a.row(&format!("SELECT count(*) FROM buyer WHERE id = 0 {choices}")).await, "100");

    let nested = format!("SELECT {}1{}", "(".repeat(100_000), ")".repeat(100_000));
    let chained = format!("SELECT id{} FROM buyer", " + 1".repeat(200_000));
    let united = format!("SELECT 1{}", " UNION SELECT 1".repeat(100_000));
    for statement in [nested, chained, united] {
        assert_eq!(a.failure(&statement).await, "54001");
    }
    assert_eq!(a.row("SELECT count(*) FROM buyer").await, "10000");
}
