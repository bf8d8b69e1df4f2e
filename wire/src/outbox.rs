//! Gathers the server's messages, so that a whole reply usually costs one write.

use bytes::BytesMut;
use kindred_catalog::{Result, SqlError, SqlType};
use pgwire::messages::Message;
use pgwire::messages::data::{FieldDescription, RowDescription};
use pgwire::messages::response::{CommandComplete, ErrorResponse, NoticeResponse};
use tokio::io::AsyncWriteExt;

use crate::Flow;
use crate::rows::Formats;
use crate::session::Notice;
use crate::tls::Writer;

/// Enough to make a write worth its cost, and little enough that the client reads one piece of a
/// large result while the next is being encoded.
pub(crate) const FLUSH_BYTES: usize = 64 << 10;

pub(crate) struct Outbox {
    socket: Writer,
    buffer: Vec<u8>,
    scratch: BytesMut,
    flushes: u64,
}

/// A point between two messages.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    flushes: u64,
    length: usize,
}

impl Outbox {
    pub fn new(socket: Writer) -> Self {
        Self { socket, buffer: Vec::new(), scratch: BytesMut::new(), flushes: 0 }
    }

    pub fn push(&mut self, message: &impl Message) {
        self.scratch.clear();
        match message.encode(&mut self.scratch) {
            Ok(()) => self.buffer.extend_from_slice(&self.scratch),
            Err(error) => tracing::warn!(%error, "left out a message that is too large for the protocol"),
        }
    }

    /// Appends whole messages, or nothing at all if `write` fails or panics.
    pub fn push_with<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<T>) -> Result<T> {
        struct Undo<'a>(&'a mut Vec<u8>, usize);
        impl Drop for Undo<'_> {
            fn drop(&mut self) {
                self.0.truncate(self.1);
            }
        }
        let length = self.buffer.len();
        let mut undo = Undo(&mut self.buffer, length);
        let written = write(undo.0)?;
        undo.1 = usize::MAX;
        Ok(written)
    }

    pub fn mark(&self) -> Mark {
        Mark { flushes: self.flushes, length: self.buffer.len() }
    }

    /// Whether the client has been sent nothing since `mark`.
    pub fn can_rewind(&self, mark: Mark) -> bool {
        self.flushes == mark.flushes
    }

    pub fn rewind(&mut self, mark: Mark) {
        self.buffer.truncate(mark.length);
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= FLUSH_BYTES
    }

    /// Waits until the socket has taken everything, which is what holds back a fast query.
    pub async fn flush(&mut self) -> Flow {
        self.flushes += 1;
        self.socket.write_all(&self.buffer).await?;
        self.socket.flush().await?;
        self.buffer.clear();
        self.buffer.shrink_to(2 * FLUSH_BYTES);
        Ok(())
    }

    /// Sends what is left, and ends the connection in good order.
    pub async fn close(&mut self) -> Flow {
        self.flush().await?;
        Ok(self.socket.shutdown().await?)
    }

    pub fn complete(&mut self, tag: String) {
        self.push(&CommandComplete::new(tag));
    }

    pub fn describe_rows(&mut self, columns: &[(String, SqlType)], formats: &Formats) {
        let describe = |(index, (name, sql_type)): (usize, &(String, SqlType))| {
            let (size, format) = (sql_type.size(), formats.is_binary(index).into());
            FieldDescription::new(name.clone(), 0, 0, sql_type.oid(), size, sql_type.modifier(), format)
        };
        self.push(&RowDescription::new(columns.iter().enumerate().map(describe).collect()));
    }

    pub fn error(&mut self, severity: &str, error: &SqlError) {
        self.push(&ErrorResponse::new(fields_of(severity, error)));
    }

    /// A statement's error, with the text that it came in and the name of the schema that it is about.
    pub fn statement_error(&mut self, error: &SqlError, text: &str, schema: Option<String>) {
        let mut fields = fields_of("ERROR", error);
        let place = error.place.filter(|_| !text.is_empty());
        fields.extend(place.map(|place| (b'P', position_of(place, text).to_string())));
        fields.extend(schema.map(|name| (b's', name)));
        self.push(&ErrorResponse::new(fields));
    }

    pub fn notice(&mut self, notice: &Notice) {
        self.push(&NoticeResponse::new(match notice {
            Notice::Notice(notice) => fields_of("NOTICE", notice),
            Notice::Warning(warning) => fields_of("WARNING", warning),
        }));
    }
}

fn fields_of(severity: &str, error: &SqlError) -> Vec<(u8, String)> {
    let fields = [
        (b'S', Some(severity)),
        (b'V', Some(severity)),
        (b'C', Some(error.state.as_str())),
        (b'M', Some(error.message.as_str())),
        (b'D', error.detail.as_deref()),
        (b'H', error.hint.as_deref()),
        (b'W', error.context.as_deref()),
        (b't', error.table.as_ref().map(|(_, name)| name.as_str())),
        (b'c', error.column.as_deref()),
        (b'n', error.constraint.as_deref()),
    ];
    // A zero byte would end the field, and let quoted text pass for another.
    fields.into_iter().filter_map(|(code, text)| Some((code, text?.replace('\0', "\\0")))).collect()
}

/// Counts characters, from 1.
fn position_of((line, column): (u64, u64), text: &str) -> usize {
    let earlier = text.split_inclusive('\n').take(line.saturating_sub(1) as usize).flat_map(str::chars);
    (earlier.count() + column as usize).min(text.chars().count() + 1)
}
