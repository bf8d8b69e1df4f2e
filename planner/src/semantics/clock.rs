//! Times of day, overlapping periods, and the functions that read the clock.

use arrow::datatypes::IntervalMonthDayNano as Span;
use kindred_catalog::Result;
use kindred_catalog::codec::Zone;
use uuid::Builder;

use super::datetime::{
    DAY, SECOND, add_in_zone, at_time, interval, is_finite, make_date, midnight, negate, timestamp,
};
use super::kinds::{
    ArrayOf, BigInt, Boolean, Date, Double, Integer, Interval, NamedZone, SmallInt, Time, Timestamp,
    TimestampTz, Uuid,
};
use super::overloads::{Overload, overloads};

pub(super) static OVERLOADS: &[Overload] = overloads! {
    total "+"(time: Time, span: Interval) -> Time = (time + span.nanoseconds / 1000).rem_euclid(DAY);
    total "+"(span: Interval, time: Time) -> Time = (time + span.nanoseconds / 1000).rem_euclid(DAY);
    total "-"(time: Time, span: Interval) -> Time = (time - span.nanoseconds / 1000).rem_euclid(DAY);
    "-"(end: Time, start: Time) -> Interval = interval(0, 0, end - start)?;
    "+"(date: Date, time: Time) -> Timestamp = on_date(date, time)?;
    "+"(time: Time, date: Date) -> Timestamp = on_date(date, time)?;
    "make_time"(hour: Integer, minute: Integer, second: Double) -> Time = at_time(0, hour, minute, second)?;
    "make_timestamptz at"(
        year: Integer, month: Integer, day: Integer, hour: Integer, minute: Integer, second: Double, zone: NamedZone
    ) -> TimestampTz = zone.to_instant(at_time(make_date(year, month, day)?, hour, minute, second)?)?;
    "date_add"(time: TimestampTz, span: Interval, zone: NamedZone) -> TimestampTz = add_in_zone(time, span, &zone)?;
    "date_subtract"(time: TimestampTz, span: Interval, zone: NamedZone) -> TimestampTz =
        add_in_zone(time, negate(span)?, &zone)?;
    "timezone"(offset: Interval, time: TimestampTz) -> Timestamp = shifted(time, offset)?;
    "timezone"(offset: Interval, time: Timestamp) -> TimestampTz = shifted(time, negate(offset)?)?;
    total "overlaps of"(bounds: ArrayOf<BigInt>) -> Boolean => overlaps([bounds[0], bounds[1]], [bounds[2], bounds[3]]);

    volatile "clock_timestamp"() -> TimestampTz = now();
    volatile "uuidv7"() -> Uuid = {
        // The first random bits count the fraction of a millisecond, so that later values sort later.
        let (now, mut bytes) = (now(), rand::random::<[u8; 10]>());
        bytes[..2].copy_from_slice(&((now % 1000 * 4096 / 1000) as u16).to_be_bytes());
        Builder::from_unix_timestamp_millis(now as u64 / 1000, &bytes).into_uuid()
    };
    total "uuid_extract_version"(id: Uuid) -> SmallInt => is_standard(id).then(|| id.get_version_num() as i16);
    total "uuid_extract_timestamp"(id: Uuid) -> TimestampTz => {
        let (seconds, nanoseconds) = match id.get_timestamp().filter(|_| is_standard(id) && id.get_version_num() != 6) {
            Some(time) => time.to_unix(),
            None => return Ok(None),
        };
        Some((seconds as i64).wrapping_mul(SECOND) + i64::from(nanoseconds / 1000))
    };
};

/// Microseconds since 1970, by this member's clock.
pub(crate) fn now() -> i64 {
    chrono::Utc::now().timestamp_micros()
}

fn is_standard(id: uuid::Uuid) -> bool {
    id.get_variant() == uuid::Variant::RFC4122
}

fn on_date(date: i32, time: i64) -> Result<i64> {
    midnight(date).and_then(|start| if is_finite(start) { timestamp(date.into(), time) } else { Ok(start) })
}

fn shifted(time: i64, offset: Span) -> Result<i64> {
    if is_finite(time) && (offset.months != 0 || offset.days != 0) {
        return Err(super::json::invalid("an interval as a time zone must not include months or days"));
    }
    add_in_zone(time, Span::new(0, 0, offset.nanoseconds - offset.nanoseconds % 1_000_000_000), &Zone::UTC)
}

/// A period holds its start and not its end, unless the two are one. Either may be unknown.
fn overlaps(first: [Option<i64>; 2], second: [Option<i64>; 2]) -> Option<bool> {
    let ordered = |period: [Option<i64>; 2]| {
        Some((
            period.into_iter().flatten().min()?,
            period[0].zip(period[1]).map(|(one, other)| one.max(other)),
        ))
    };
    let (first, second) = (ordered(first)?, ordered(second)?);
    let (earlier, later) = if first.0 <= second.0 { (first, second) } else { (second, first) };
    if earlier.0 == later.0 {
        return earlier.1.and(later.1).map(|_| true);
    }
    if later.0 < earlier.1? { Some(true) } else { later.1.map(|_| false) }
}
