//! The extended protocol with binary values, streaming, and statements too large or deep to take.

use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::future::try_join_all;
use tokio_postgres::NoTls;
use tokio_postgres::binary_copy::{BinaryCopyInWriter, BinaryCopyOutStream};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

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

#[tokio::test]
async fn every_type_travels_in_binary_through_parameters_and_copy() {
    const SAMPLES: &str = "true a, 1::int2 b, 2 c, 3::int8 d, 0.5::real e, 0.1::float8 f, -19.90::numeric(9, 2) g, \
        1e40::numeric h, 'ü'::text i, 'x'::varchar(3) j, 'y'::char(3) k, '\\x00ff'::bytea l, date '2024-02-29' m, \
        time '23:59:01.5' n, timestamp '1999-12-31 23:59' o, timestamptz '2024-03-10 06:30+01' p, interval '1 day 2s' q, \
        'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid r, '[1, 2]'::json s, '{\"a\": 1}'::jsonb t, ARRAY[1, NULL] u";
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run(&format!("CREATE TABLE every AS SELECT {SAMPLES}")).await;
    let select = a.client.prepare("SELECT * FROM every").await.unwrap();
    let types: Vec<_> = select.columns().iter().map(|column| column.type_().clone()).collect();
    let row = a.client.query_one(&select, &[]).await.unwrap();
    let values: Vec<Raw> = (0..row.len()).map(|at| row.get(at)).collect();
    let parameters: Vec<_> = values.iter().map(|value| value as &(dyn ToSql + Sync)).collect();
    let marks: Vec<_> = (1..=values.len()).map(|number| format!("${number}")).collect();
    let insert = b.client.prepare(&format!("INSERT INTO every VALUES ({})", marks.join(", "))).await.unwrap();
    // Requests that are awaited together go out as one pipeline.
    try_join_all((0..3).map(|_| b.client.execute(&insert, &parameters))).await.unwrap();

    let out = a.client.copy_out("COPY every TO STDOUT (FORMAT binary)").await.unwrap();
    let copied: Vec<_> = BinaryCopyOutStream::new(out, &types).map(Result::unwrap).collect().await;
    assert_eq!(copied.len(), 4);
    assert!(copied.iter().all(|row| (0..types.len()).all(|at| row.get::<Raw>(at).0 == values[at].0)));
    let sink = b.client.copy_in("COPY every FROM STDIN (FORMAT binary)").await.unwrap();
    let mut writer = Box::pin(BinaryCopyInWriter::new(sink, &types));
    writer.as_mut().write(&parameters).await.unwrap();
    assert_eq!(writer.as_mut().finish().await.unwrap(), 1);
    assert_eq!(a.rows("SELECT * FROM every").await, vec![a.row(&format!("SELECT {SAMPLES}")).await; 5]);
}

/// A value of any type, as the protocol carries it.
#[derive(Debug)]
struct Raw(Vec<u8>);

type Failure = Box<dyn std::error::Error + Sync + Send>;

impl FromSql<'_> for Raw {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Failure> {
        Ok(Self(raw.to_vec()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for Raw {
    fn to_sql(&self, _: &Type, out: &mut bytes::BytesMut) -> Result<IsNull, Failure> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
