//! The PostgreSQL protocol, version 3.0, over the small traits in `session`.
//!
//! pgwire encodes the server's messages. Three jobs are done here instead: reading messages, since
//! pgwire's decoders replace bad UTF-8 and panic on short input; SCRAM, since its exchange needs
//! the salted password and only a verifier is stored; and rows, which go a batch at a time.

mod commands;
mod connection;
mod copy;
mod cursors;
mod extended;
mod inbox;
mod interrupt;
mod listing;
mod login;
mod mailbox;
mod named;
mod outbox;
mod retry;
mod rows;
mod scram;
mod server;
pub mod session;
mod tls;

use kindred_catalog::{SqlError, SqlState};

pub use copy::{CopyData, CopyLayout};
pub use cursors::{CursorOptions, Direction};
pub use interrupt::Interrupt;
pub use listing::{Entry, EntryKind, Listing};
pub use mailbox::Mailbox;
pub use scram::{is_scram_verifier, scram_verifier};
pub use server::{Limits, serve, serve_within};
pub use session::{
    Backend, Command, CopySink, Description, Notice, Outcome, Parameter, Rows, RowsOf, Savepoints, Session,
    Startup, Statement, TransactionStatus, in_failed_transaction,
};
pub use tls::{Tls, tls_provider};

/// Why a request stopped short.
enum Stop {
    /// The statement failed, and the connection goes on.
    Error(SqlError),
    /// The client is told why, and the connection ends.
    Fatal(SqlError),
    /// The client has gone.
    Closed,
}

type Flow<T = ()> = Result<T, Stop>;

impl From<SqlError> for Stop {
    fn from(error: SqlError) -> Self {
        Self::Error(error)
    }
}

impl From<std::io::Error> for Stop {
    fn from(_: std::io::Error) -> Self {
        Self::Closed
    }
}

fn violation(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::PROTOCOL_VIOLATION, message)
}
