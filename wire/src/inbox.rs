//! Reads the client's messages.
//!
//! Invariants: memory grows with the bytes that have arrived, never with the length that a message
//! claims; and a body is read only within its own message, so a bad one cannot disturb the next.

use bytes::{Buf, Bytes, BytesMut};
use kindred_catalog::codec::text_of;
use kindred_catalog::{Result, SqlError, SqlState};
use tokio::io::AsyncReadExt;

use crate::tls::Reader;
use crate::{Flow, Stop, violation};

/// The most that a client may send in one message before it has logged in, as in PostgreSQL.
const LOGIN_MESSAGE_BYTES_MAX: usize = 10_000;
/// Reads start small, so that idle connections cost little, and grow while they come back full.
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

pub(crate) struct Inbox {
    socket: Reader,
    buffer: BytesMut,
    read_bytes: usize,
    message_bytes_max: usize,
    /// How much is still to come of a message that was too large.
    skip_bytes: usize,
}

pub(crate) struct Message {
    pub tag: u8,
    /// An error if the message was too large, and is being skipped.
    pub body: Result<Body>,
}

impl Inbox {
    pub fn new(socket: Reader, message_bytes_max: usize) -> Self {
        Self { socket, buffer: BytesMut::new(), read_bytes: READ_BYTES_MIN, message_bytes_max, skip_bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Whether the next message has arrived, and is a Sync.
    pub fn has_sync_next(&self) -> bool {
        self.buffer.starts_with(b"S\0\0\0\x04")
    }

    /// Frees the room that large messages needed, if nothing is waiting in it.
    pub fn shrink(&mut self) {
        if self.buffer.is_empty() && self.read_bytes > READ_BYTES_MIN {
            (self.buffer, self.read_bytes) = (BytesMut::new(), READ_BYTES_MIN);
        }
    }

    /// A message from before login. The first ones have no tag.
    pub async fn login_message(&mut self, tag: Option<u8>) -> Flow<Body> {
        if let Some(expected) = tag {
            self.fill(1).await?;
            match self.buffer.get_u8() {
                b'X' => return Err(Stop::Closed),
                tag if tag == expected => {}
                tag => {
                    return Err(violation(format!("expected SASL response, got message type {tag}")).into());
                }
            }
        }
        self.fill(4).await?;
        let length = (self.buffer.get_u32() as usize)
            .checked_sub(4)
            .filter(|&length| length <= LOGIN_MESSAGE_BYTES_MAX);
        let length = length.ok_or_else(|| violation("invalid length of startup packet"))?;
        self.fill(length).await?;
        Ok(Body(self.buffer.split_to(length).freeze()))
    }

    /// The next message. Dropping the future loses nothing.
    pub async fn message(&mut self) -> Flow<Message> {
        self.fill(5).await?;
        let (tag, length) = (self.buffer[0], (&self.buffer[1..]).get_i32());
        if !b"QPBDECHSXFdcf".contains(&tag) {
            return Err(Stop::Fatal(violation(format!("invalid frontend message type {tag}"))));
        }
        let length = usize::try_from(i64::from(length) - 4)
            .map_err(|_| Stop::Fatal(violation("invalid message length")))?;
        if length > self.message_bytes_max {
            self.skip_bytes = 5 + length;
            self.skip();
            let message =
                format!("a message of {length} bytes is over the limit of {}", self.message_bytes_max);
            let error = SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Send large data with COPY, in smaller pieces.");
            return Ok(Message { tag, body: Err(error) });
        }
        self.fill(5 + length).await?;
        self.buffer.advance(5);
        Ok(Message { tag, body: Ok(Body(self.buffer.split_to(length).freeze())) })
    }

    /// Resolves when the client hangs up. What it sends meanwhile is kept, up to a bound.
    pub async fn hang_up(&mut self) {
        while self.buffer.len() < READ_BYTES_MAX {
            if self.read().await.is_err() {
                return;
            }
        }
        std::future::pending().await
    }

    fn skip(&mut self) {
        let length = self.skip_bytes.min(self.buffer.len());
        self.buffer.advance(length);
        self.skip_bytes -= length;
    }

    async fn fill(&mut self, length: usize) -> Flow {
        while self.buffer.len() < length {
            self.read().await?;
        }
        Ok(())
    }

    async fn read(&mut self) -> Flow {
        if self.buffer.capacity() - self.buffer.len() < self.read_bytes / 4 {
            self.buffer.reserve(self.read_bytes);
        }
        match self.socket.read_buf(&mut self.buffer).await? {
            0 => return Err(Stop::Closed),
            count if count >= self.read_bytes / 2 => {
                self.read_bytes = (self.read_bytes * 2).min(READ_BYTES_MAX)
            }
            _ => {}
        }
        self.skip();
        Ok(())
    }
}

/// What is left to read of one message.
pub(crate) struct Body(pub Bytes);

impl Body {
    pub fn byte(&mut self) -> Result<u8> {
        self.0.try_get_u8().map_err(|_| too_short())
    }

    pub fn int16(&mut self) -> Result<u16> {
        self.0.try_get_u16().map_err(|_| too_short())
    }

    pub fn int32(&mut self) -> Result<i32> {
        self.0.try_get_i32().map_err(|_| too_short())
    }

    /// Text that ends with a zero byte.
    pub fn text(&mut self) -> Result<String> {
        let text = std::ffi::CStr::from_bytes_until_nul(&self.0)
            .map_err(|_| violation("invalid string in message"))?;
        let text = text_of(text.to_bytes())?.to_owned();
        self.0.advance(text.len() + 1);
        Ok(text)
    }

    /// Bytes that follow their length, or `None` for a length of -1.
    pub fn value(&mut self) -> Result<Option<Bytes>> {
        match self.int32()? {
            -1 => Ok(None),
            length => match usize::try_from(length) {
                Ok(length) if length <= self.0.len() => Ok(Some(self.0.split_to(length))),
                _ => Err(too_short()),
            },
        }
    }

    /// Items that follow their count.
    pub fn list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.int16()?).map(|_| item(self)).collect()
    }

    pub fn end(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(violation("invalid message format")) }
    }
}

fn too_short() -> SqlError {
    violation("insufficient data left in message")
}
