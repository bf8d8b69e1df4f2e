//! PostgreSQL's binary format: a header, then rows of a field count and fields that follow their
//! lengths, then a count of -1.

use bytes::{Buf, BytesMut};
use kindred_catalog::{Result, SqlError};

use super::bad_format;

pub(super) const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
pub(super) const TRAILER: [u8; 2] = [0xff; 2];

/// Drops the header, and says whether all of it has come.
pub(super) fn take_header(pending: &mut BytesMut, is_last: bool) -> Result<bool> {
    let incomplete = |message: &str| if is_last { Err(bad_format(message)) } else { Ok(false) };
    let unrecognized = "COPY file signature not recognized";
    let Some(mut rest) = pending.get(SIGNATURE.len()..) else { return incomplete(unrecognized) };
    if !pending.starts_with(SIGNATURE) {
        return Err(bad_format(unrecognized));
    }
    let Ok(flags) = rest.try_get_u32() else { return incomplete("invalid COPY file header (missing flags)") };
    if flags >> 16 != 0 {
        return Err(bad_format("unrecognized critical flags in COPY file header"));
    }
    let Ok(extension) = rest.try_get_u32() else {
        return incomplete("invalid COPY file header (missing length)");
    };
    if extension > u32::from(u16::MAX) {
        return Err(bad_format("invalid COPY file header (wrong length)"));
    }
    let Some(rest) = rest.get(extension as usize..) else {
        return incomplete("invalid COPY file header (wrong length)");
    };
    pending.advance(pending.len() - rest.len());
    Ok(true)
}

/// The length and number of the whole rows that `bytes` begins with, and whether the trailer follows them.
pub(super) fn whole_rows(bytes: &[u8], columns: usize) -> (usize, u64, Result<bool>) {
    let (mut rest, mut rows) = (bytes, 0);
    loop {
        let length = bytes.len() - rest.len();
        match rest.try_get_i16() {
            Ok(-1) => return (length, rows, Ok(true)),
            Ok(count) if count as usize != columns => {
                return (
                    length,
                    rows,
                    Err(bad_format(format!("row field count is {count}, expected {columns}"))),
                );
            }
            Ok(_) => {}
            Err(_) => return (length, rows, Ok(false)),
        }
        for _ in 0..columns {
            match field(&mut rest) {
                Ok(_) => {}
                Err(Flaw::Short) => return (length, rows, Ok(false)),
                Err(flaw) => return (length, rows, Err(flaw.into())),
            }
        }
        rows += 1;
    }
}

pub(super) enum Flaw {
    Short,
    BadSize,
}

impl From<Flaw> for SqlError {
    fn from(flaw: Flaw) -> Self {
        bad_format(match flaw {
            Flaw::Short => "unexpected EOF in COPY data",
            Flaw::BadSize => "invalid field size",
        })
    }
}

/// Takes the next field, which is `None` for NULL.
#[inline]
pub(super) fn field<'a>(rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Flaw> {
    match rest.try_get_i32().map_err(|_| Flaw::Short)? {
        -1 => Ok(None),
        length @ 0.. => rest.split_off(..length as usize).map(Some).ok_or(Flaw::Short),
        _ => Err(Flaw::BadSize),
    }
}
