//! Functions of `BYTEA`, its encodings as text, and hashes.

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use kindred_catalog::codec::bytes::{from_escapes, from_hex};
use kindred_catalog::codec::text_of;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};
use md5::{Digest, Md5};
use sha2::{Sha224, Sha256, Sha384, Sha512};

use super::arithmetic::out_of_range;
use super::json::invalid;
use super::kinds::{BigInt, Bytea, Integer, Text, check_length};
use super::overloads::{Overload, overloads};
use super::text::negative_length;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);
/// The bytes in one line of base 64.
const LINE_BYTES: usize = 57;

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "||"(left: Bytea, right: Bytea) -> Bytea = [left, right].concat();
    total "length"(bytes: Bytea) -> Integer = bytes.len() as i32;
    total "octet_length"(bytes: Bytea) -> Integer = bytes.len() as i32;
    "bit_length"(bytes: Bytea) -> Integer = i32::try_from(bytes.len() * 8).map_err(|_| out_of_range(SqlType::Integer))?;
    total "bit_count"(bytes: Bytea) -> BigInt = bytes.iter().map(|byte| i64::from(byte.count_ones())).sum::<i64>();
    total "substr"(bytes: Bytea, start: Integer) -> Bytea = tail(bytes, start);
    "substr"(bytes: Bytea, start: Integer, count: Integer) -> Bytea = slice(bytes, start, count)?;
    total "substring"(bytes: Bytea, start: Integer) -> Bytea = tail(bytes, start);
    "substring"(bytes: Bytea, start: Integer, count: Integer) -> Bytea = slice(bytes, start, count)?;
    "overlay"(bytes: Bytea, new: Bytea, start: Integer) -> Bytea = overlay(bytes, new, start, new.len() as i32)?;
    "overlay"(bytes: Bytea, new: Bytea, start: Integer, count: Integer) -> Bytea = overlay(bytes, new, start, count)?;
    total "position"(bytes: Bytea, part: Bytea) -> Integer = memchr::memmem::find(bytes, part).map_or(0, |at| at as i32 + 1);
    total "btrim"(bytes: Bytea, set: Bytea) -> Bytea = trim_end(trim_start(bytes, set), set);
    total "ltrim"(bytes: Bytea, set: Bytea) -> Bytea = trim_start(bytes, set);
    total "rtrim"(bytes: Bytea, set: Bytea) -> Bytea = trim_end(bytes, set);
    total "reverse"(bytes: Bytea) -> Bytea = bytes.iter().rev().copied().collect::<Vec<_>>();
    "get_byte"(bytes: Bytea, at: Integer) -> Integer = i32::from(bytes[index(at.into(), bytes.len())?]);
    "get_bit"(bytes: Bytea, at: BigInt) -> Integer = i32::from(bytes[index(at, bytes.len() * 8)? / 8] >> (at % 8) & 1);
    "set_byte"(bytes: Bytea, at: Integer, new: Integer) -> Bytea = {
        let mut changed = bytes.to_vec();
        changed[index(at.into(), bytes.len())?] = new as u8;
        changed
    };
    "set_bit"(bytes: Bytea, at: BigInt, new: Integer) -> Bytea = {
        let (mut changed, byte) = (bytes.to_vec(), index(at, bytes.len() * 8)? / 8);
        if !matches!(new, 0 | 1) {
            return Err(invalid("new bit must be 0 or 1"));
        }
        changed[byte] = bytes[byte] & !(1 << (at % 8)) | (new as u8) << (at % 8);
        changed
    };
    "encode"(bytes: Bytea, format: Text) -> Text = encode(bytes, format)?;
    "decode"(text: Text, format: Text) -> Bytea = decode(text, format)?;
    "convert_to"(text: Text, encoding: Text) -> Bytea = require_utf8(encoding).map(|()| text)?;
    "convert_from"(bytes: Bytea, encoding: Text) -> Text = require_utf8(encoding).and_then(|()| text_of(bytes))?;
    total "md5"(bytes: Bytea) -> Text = hex::encode(Md5::digest(bytes));
    total "sha224"(bytes: Bytea) -> Bytea = Sha224::digest(bytes);
    total "sha256"(bytes: Bytea) -> Bytea = Sha256::digest(bytes);
    total "sha384"(bytes: Bytea) -> Bytea = Sha384::digest(bytes);
    total "sha512"(bytes: Bytea) -> Bytea = Sha512::digest(bytes);
    total "crc32"(bytes: Bytea) -> BigInt = i64::from(crc32fast::hash(bytes));
};

fn tail(bytes: &[u8], start: i32) -> &[u8] {
    bytes.get(start.max(1) as usize - 1..).unwrap_or_default()
}

fn slice(bytes: &[u8], start: i32, count: i32) -> Result<&[u8]> {
    if count < 0 {
        return Err(negative_length());
    }
    let (rest, kept) = (tail(bytes, start), i64::from(count) + i64::from(start.min(1)) - 1);
    Ok(&rest[..rest.len().min(kept.max(0) as usize)])
}

fn overlay(bytes: &[u8], new: &[u8], start: i32, count: i32) -> Result<Vec<u8>> {
    let before = slice(bytes, 1, start.saturating_sub(1))?;
    let end = start.checked_add(count).ok_or_else(|| out_of_range(SqlType::Integer))?;
    Ok([before, new, tail(bytes, end)].concat())
}

fn trim_start<'a>(bytes: &'a [u8], set: &[u8]) -> &'a [u8] {
    &bytes[bytes.iter().take_while(|byte| set.contains(byte)).count()..]
}

fn trim_end<'a>(bytes: &'a [u8], set: &[u8]) -> &'a [u8] {
    &bytes[..bytes.iter().rposition(|byte| !set.contains(byte)).map_or(0, |last| last + 1)]
}

fn index(at: i64, length: usize) -> Result<usize> {
    usize::try_from(at).ok().filter(|&at| at < length).ok_or_else(|| {
        SqlError::new(
            SqlState::ARRAY_SUBSCRIPT_ERROR,
            format!("index {at} out of valid range, 0..{}", length as i64 - 1),
        )
    })
}

fn unknown_format(format: &str) -> SqlError {
    invalid(format!("unrecognized encoding: \"{format:.60}\""))
}

fn encode(bytes: &[u8], format: &str) -> Result<String> {
    check_length(bytes.len() / 3 * 4)?;
    let line = |bytes: &[u8]| BASE64.encode(bytes) + if bytes.len() == LINE_BYTES { "\n" } else { "" };
    let escape = |&byte: &u8| match byte {
        b'\\' => "\\\\".to_owned(),
        1..128 => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    Ok(match format.to_ascii_lowercase().as_str() {
        "hex" => hex::encode(bytes),
        "base64" => bytes.chunks(LINE_BYTES).map(line).collect(),
        "escape" => bytes.iter().map(escape).collect(),
        _ => return Err(unknown_format(format)),
    })
}

fn decode(text: &str, format: &str) -> Result<Vec<u8>> {
    match format.to_ascii_lowercase().as_str() {
        "hex" => from_hex(text),
        "base64" => BASE64
            .decode(text.replace([' ', '\t', '\n', '\r'], ""))
            .map_err(|_| invalid("invalid base64 sequence")),
        "escape" => from_escapes(text),
        _ => Err(unknown_format(format)),
    }
}

fn require_utf8(encoding: &str) -> Result<()> {
    match encoding.to_ascii_lowercase().replace(['-', '_'], "").as_str() {
        "utf8" | "unicode" => Ok(()),
        _ => Err(SqlError::unsupported(format_args!("encoding \"{encoding:.60}\""))),
    }
}
