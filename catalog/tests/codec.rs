use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date32Array, Float32Array, Float64Array, IntervalMonthDayNanoArray, TimestampMicrosecondArray,
};
use arrow::datatypes::IntervalMonthDayNano;
use kindred_catalog::codec::calendar::{DATES, TIMESTAMPS};
use kindred_catalog::codec::{ColumnBuilder, ColumnWriter, Zone};
use kindred_catalog::numeric::{self, Numeric};
use kindred_catalog::{Result, SqlState, SqlType};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::column;

fn text(column: &ArrayRef, row: usize, zone: &Zone) -> String {
    let mut out = Vec::new();
    ColumnWriter::new(column, zone.clone()).unwrap().write_text(row, &mut out);
    String::from_utf8(out).unwrap()
}

fn binary(column: &ArrayRef, row: usize) -> Vec<u8> {
    let mut out = Vec::new();
    ColumnWriter::new(column, Zone::UTC).unwrap().write_binary(row, &mut out);
    out
}

fn from_text(sql_type: SqlType, zone: &Zone, input: &str) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(sql_type, zone.clone(), 1);
    builder.push_text(input).map(|()| builder.finish())
}

fn from_binary(sql_type: SqlType, input: &[u8]) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(sql_type, Zone::UTC, 1);
    builder.push_binary(input).map(|()| builder.finish())
}

fn every_type() -> impl Iterator<Item = SqlType> {
    let modified =
        [SqlType::Numeric(Some((10, 2))), SqlType::Numeric(Some((38, 0))), SqlType::Numeric(Some((50, 3)))];
    let more = [SqlType::Numeric(Some((2, 4))), SqlType::Numeric(Some((3, 3))), SqlType::Varchar(Some(3))];
    (0..3000).filter_map(SqlType::from_oid).chain(modified).chain(more)
}

#[test]
fn values_are_read_and_written_as_postgresql_does() {
    let cases = std::fs::read_to_string("tests/codec_cases.txt").unwrap();
    let (mut sql_type, mut zone, mut wrong, mut count) = (SqlType::Text, Zone::UTC, Vec::new(), 0);
    for line in cases.lines().filter(|line| !line.is_empty() && !line.starts_with("# ")) {
        if let Some(heading) = line.strip_prefix("== ") {
            let (name, zone_name) = heading.split_once(" in ").unwrap_or((heading, "UTC"));
            sql_type = every_type().find(|candidate| candidate.to_string() == name).unwrap();
            zone = Zone::parse(zone_name).unwrap();
            continue;
        }
        let (input, expected) = line.split_once('|').unwrap();
        let actual = match from_text(sql_type, &zone, input) {
            Ok(value) => {
                assert_eq!(*value.data_type(), sql_type.arrow());
                let bytes = binary(&value, 0);
                assert_eq!(&from_binary(sql_type, &bytes).unwrap(), &value, "{line}");
                format!("{}|{}", text(&value, 0, &zone), hex::encode(bytes))
            }
            Err(error) => format!("{}: {}", error.state.as_str(), error.message),
        };
        count += 1;
        if actual != expected {
            wrong.push(format!("{sql_type} in {zone}: {input:?} gave {actual}, not {expected}"));
        }
    }
    assert!(count > 300 && wrong.is_empty(), "{} of {count} differ:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
fn random_values_survive_text_and_binary() {
    let mut random = StdRng::seed_from_u64(1);
    let zone = Zone::parse("australia/lord_howe").unwrap();
    for _ in 0..3000 {
        let instant = random.random_range(TIMESTAMPS) >> random.random_range(0..20);
        let interval =
            IntervalMonthDayNano::new(random.random(), random.random(), random.random::<i64>() / 1000 * 1000);
        let values: [ArrayRef; 6] = [
            Arc::new(Float64Array::from(vec![f64::from_bits(
                random.random_range(0..f64::INFINITY.to_bits()),
            )])),
            Arc::new(Float32Array::from(vec![-f32::from_bits(
                random.random_range(0..f32::INFINITY.to_bits()),
            )])),
            Arc::new(Date32Array::from(vec![
                random.random_range(DATES) as i32 >> random.random_range(0..20),
            ])),
            Arc::new(TimestampMicrosecondArray::from(vec![instant])),
            Arc::new(TimestampMicrosecondArray::from(vec![instant]).with_timezone_utc()),
            Arc::new(IntervalMonthDayNanoArray::from(vec![interval])),
        ];
        for value in values {
            let sql_type = SqlType::from_arrow(value.data_type()).unwrap();
            assert_eq!(&from_text(sql_type, &zone, &text(&value, 0, &zone)).unwrap(), &value);
            assert_eq!(&from_binary(sql_type, &binary(&value, 0)).unwrap(), &value);
        }
    }
}

#[test]
fn junk_is_refused_without_a_panic_or_a_trace() {
    let pieces = [
        "0",
        "1",
        "12",
        "1999",
        "99999999999999999999",
        "2147483647",
        "-",
        "+",
        ".",
        ":",
        "/",
        " ",
        "T",
        "P",
        "J",
        "e",
        "x",
        "_",
        "é",
        "Jan",
        "pm",
        "BC",
        "years",
        "ago",
        "UTC",
        "{",
        "\0",
    ];
    let mut random = StdRng::seed_from_u64(2);
    for sql_type in every_type() {
        let mut builder = ColumnBuilder::new(sql_type, Zone::parse("Europe/Paris").unwrap(), 0);
        let mut accepted = 0;
        for _ in 0..3000 {
            let input: String = (0..random.random_range(0..8))
                .map(|_| pieces[random.random_range(0..pieces.len())])
                .collect();
            let bytes: Vec<u8> = (0..random.random_range(0..18))
                .map(|_| [0, 0, 1, 0x7f, 0x80, 0xff][random.random_range(0..6)])
                .collect();
            for result in [builder.push_text(&input), builder.push_binary(&bytes)] {
                accepted += usize::from(result.is_ok());
                assert!(result.err().is_none_or(|error| error.state != SqlState::INTERNAL_ERROR));
            }
        }
        assert_eq!(builder.finish().len(), accepted);
    }
}

#[test]
fn what_arrow_cannot_hold_is_refused() {
    let state = |sql_type, input: &str| from_text(sql_type, &Zone::UTC, input).unwrap_err().state;
    assert_eq!(state(SqlType::Numeric(Some((10, 2))), "NaN"), SqlState::FEATURE_NOT_SUPPORTED);
    assert_eq!(state(SqlType::Interval, "infinity"), SqlState::FEATURE_NOT_SUPPORTED);
    assert_eq!(state(SqlType::Interval, "2562048 hours"), SqlState::INTERVAL_FIELD_OVERFLOW);
    assert_eq!(state(SqlType::Timestamp, "294247-01-01"), SqlState::DATETIME_FIELD_OVERFLOW);
    assert_eq!(state(SqlType::Text, "a\0b"), SqlState::CHARACTER_NOT_IN_REPERTOIRE);
    assert_eq!(
        state(SqlType::Numeric(None), &format!("0x{}", "f".repeat(1 << 20))),
        SqlState::NUMERIC_VALUE_OUT_OF_RANGE
    );
    assert_eq!(
        from_binary(SqlType::Text, b"a\xffb").unwrap_err().message,
        "invalid byte sequence for encoding \"UTF8\": 0xff"
    );
}

#[test]
fn now_and_today_follow_the_zone() {
    let zone = Zone::parse("Asia/Tokyo").unwrap();
    let read = |sql_type, input| {
        let mut builder = ColumnBuilder::new(sql_type, zone.clone(), 1).at(20 * 3_600_000_000);
        builder.push_text(input).unwrap();
        text(&builder.finish(), 0, &zone)
    };
    assert_eq!(read(SqlType::TimestampTz, "now"), "1970-01-02 05:00:00+09");
    assert_eq!(read(SqlType::Date, "today"), "1970-01-02");
    assert_eq!(read(SqlType::Timestamp, "yesterday 10:00"), "1970-01-01 10:00:00");
    assert_eq!(from_text(SqlType::Date, &zone, "today").unwrap_err().state, SqlState::FEATURE_NOT_SUPPORTED);
}

#[test]
fn zones_are_named_as_postgresql_names_them() {
    for (given, shown, offset) in [
        ("utc", "UTC", 0),
        ("america/new_york", "America/New_York", -18_000),
        ("-8", "<-08>+08", -28_800),
        ("5.5", "<+05:30>-05:30", 19_800),
        ("+05:30", "+05:30", -19_800),
        ("gmt-03:00", "GMT-03:00", 10_800),
    ] {
        let zone = Zone::parse(given).unwrap();
        assert_eq!((zone.to_string().as_str(), zone.offset_at_instant(0)), (shown, offset));
        assert_eq!(Zone::parse(shown).unwrap(), zone);
    }
    for unknown in ["", "Mars/Olympus", "200", "NaN", "UTC+3x"] {
        assert_eq!(Zone::parse(unknown).unwrap_err().state, SqlState::INVALID_PARAMETER_VALUE);
    }
}

#[test]
fn numerics_keep_their_scale_and_stay_within_limits() {
    for input in [
        "0",
        "0.000",
        "-12.50",
        "1000",
        "0.00010",
        "123456789012345678901234567890123456789012.5",
        "NaN",
        "-Infinity",
    ] {
        assert_eq!(Numeric::parse(input).unwrap().to_string(), input);
    }
    let mut bytes = Vec::new();
    numeric::encode_decimal(1250, 2, &mut bytes);
    assert_eq!(bytes, [4, 0x80, 0, 2, 13, 51, 0, 0, 2]);
    assert_eq!(numeric::decode_decimal(&bytes), Some((1250, 2)));
    assert_eq!(text(&column(SqlType::Numeric(None), &["1e131071"]), 0, &Zone::UTC).len(), 131_072);
    let too_large = Numeric::Finite("1e131072".parse().unwrap()).checked();
    assert_eq!(too_large.unwrap_err().state, SqlState::NUMERIC_VALUE_OUT_OF_RANGE);
}
