use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use kindred_catalog::SqlType;
use kindred_catalog::keys::{KeyBytes, as_integers};
use kindred_catalog::numeric::Numeric;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::column;

/// Groups of equal values, in ascending order.
fn check_order(sql_type: SqlType, groups: &[&[&str]]) {
    let keys = KeyBytes::encode(&[column(sql_type, &groups.concat())]).unwrap();
    let ranks: Vec<_> = groups.iter().enumerate().flat_map(|(rank, group)| vec![rank; group.len()]).collect();
    for (left, left_rank) in keys.iter().zip(&ranks) {
        for (right, right_rank) in keys.iter().zip(&ranks) {
            assert_eq!(
                left.cmp(right),
                left_rank.cmp(right_rank),
                "{sql_type}: groups {left_rank} and {right_rank}"
            );
        }
    }
}

#[test]
fn keys_sort_as_sql_does_with_null_last() {
    check_order(SqlType::BigInt, &[&["-9223372036854775808"], &["-1"], &["0"], &["256"], &["NULL", "NULL"]]);
    check_order(SqlType::Boolean, &[&["f"], &["t"], &["NULL"]]);
    check_order(SqlType::Text, &[&[""], &["Z"], &["a"], &["a "], &["é"], &["NULL"]]);
    check_order(
        SqlType::Date,
        &[&["-infinity"], &["0001-01-01 BC"], &["2000-01-01"], &["infinity"], &["NULL"]],
    );
    check_order(SqlType::Numeric(Some((10, 2))), &[&["-1"], &["0"], &["0.01", "0.005"], &["NULL"]]);
    for sql_type in [SqlType::Real, SqlType::Double, SqlType::Numeric(None)] {
        let negative: [&[&str]; 4] = [&["-inf"], &["-10.5"], &["-10", "-1e1"], &["0", "-0.0"]];
        let positive: [&[&str]; 6] =
            [&["0.01"], &["1", "1.00"], &["1.01"], &["inf"], &["NaN", "nan"], &["NULL"]];
        check_order(sql_type, &[&negative[..], &positive].concat());
    }
}

#[test]
fn composite_keys_sort_column_by_column() {
    let mut random = StdRng::seed_from_u64(3);
    let mut row = || {
        let number = BigDecimal::new(random.random_range(-120..120).into(), random.random_range(-2..4));
        let word: String = (0..random.random_range(0..3)).map(|_| random.random_range('a'..='b')).collect();
        (word, Numeric::Finite(number), random.random_range(-2..2))
    };
    let rows: Vec<_> = (0..400).map(|_| row()).collect();
    let keys = KeyBytes::encode(&[
        column(SqlType::Text, &rows.iter().map(|row| &row.0).collect::<Vec<_>>()),
        column(SqlType::Numeric(None), &rows.iter().map(|row| row.1.to_string()).collect::<Vec<_>>()),
        column(SqlType::Integer, &rows.iter().map(|row| row.2.to_string()).collect::<Vec<_>>()),
    ])
    .unwrap();
    let mut ties = 0;
    for (left, left_key) in rows.iter().zip(keys.iter()) {
        for (right, right_key) in rows.iter().zip(keys.iter()) {
            assert_eq!(left_key.cmp(right_key), left.cmp(right), "{left:?} and {right:?}");
            ties += usize::from(left.cmp(right) == Ordering::Equal);
        }
    }
    assert!(ties > rows.len());
}

#[test]
fn integers_of_every_width_share_one_form() {
    let columns = [SqlType::SmallInt, SqlType::Integer, SqlType::BigInt]
        .map(|sql_type| column(sql_type, &["-7", "300"]));
    let keys = columns.each_ref().map(|column| KeyBytes::encode(std::slice::from_ref(column)).unwrap());
    assert!(keys.iter().all(|other| other.iter().eq(keys[0].iter())));
    assert!(columns.iter().all(|column| as_integers(column).unwrap() == [-7, 300]));
    assert_eq!(as_integers(&column(SqlType::Integer, &["1", "NULL"])), None);
}
