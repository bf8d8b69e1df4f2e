//! The syntax of statements that begin, end and shape transactions.

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{Result, SqlError};

use crate::ddl::Words;
use crate::settings::{DEFERRABLE, ISOLATION, LEVELS, READ_ONLY};

/// A setting of the transaction, and its value.
pub type Mode = (&'static str, &'static str);

pub enum Control {
    Begin {
        tag: &'static str,
        modes: Vec<Mode>,
    },
    Commit {
        chains: bool,
    },
    RollBack {
        chains: bool,
    },
    Savepoint(String),
    Release(String),
    RollBackTo(String),
    SetTransaction(Vec<Mode>),
    /// SET SESSION CHARACTERISTICS.
    SetDefaults(Vec<Mode>),
}

impl Control {
    /// Reads nothing if the statement is of another kind.
    pub fn parse(parser: &mut Parser<'_>) -> Result<Option<Self>> {
        let mut words = Words(parser);
        Ok(Some(if words.take("begin") {
            words.skip_noise();
            Self::Begin { tag: "BEGIN", modes: words.modes(false)? }
        } else if words.take("start transaction") {
            Self::Begin { tag: "START TRANSACTION", modes: words.modes(false)? }
        } else if words.take("commit prepared")
            || words.take("rollback prepared")
            || words.take("prepare transaction")
        {
            return Err(SqlError::unsupported("two-phase commit"));
        } else if words.take("commit") || words.take("end") {
            Self::Commit { chains: words.chains() }
        } else if words.take("abort") {
            Self::RollBack { chains: words.chains() }
        } else if words.take("rollback") {
            if words.take("to") || words.take("work to") || words.take("transaction to") {
                Self::RollBackTo(words.savepoint()?)
            } else {
                Self::RollBack { chains: words.chains() }
            }
        } else if words.take("savepoint") {
            Self::Savepoint(words.name()?)
        } else if words.take("release") {
            Self::Release(words.savepoint()?)
        } else if words.take("set transaction")
            || words.take("set local transaction")
            || words.take("set session transaction")
        {
            if words.take("snapshot") {
                return Err(SqlError::unsupported("SET TRANSACTION SNAPSHOT"));
            }
            Self::SetTransaction(words.modes(true)?)
        } else if words.take("set session characteristics as transaction") {
            Self::SetDefaults(words.modes(true)?)
        } else {
            return Ok(None);
        }))
    }

    /// Whether a failed transaction accepts it.
    pub fn ends_transaction(&self) -> bool {
        matches!(self, Self::Commit { .. } | Self::RollBack { .. } | Self::RollBackTo(_))
    }
}

impl Words<'_, '_> {
    fn skip_noise(&mut self) {
        _ = self.take("work") || self.take("transaction");
    }

    fn chains(&mut self) -> bool {
        self.skip_noise();
        !self.take("and no chain") && self.take("and chain")
    }

    fn savepoint(&mut self) -> Result<String> {
        if matches!(self.0.peek_nth_token_ref(1).token, Token::Word(_)) {
            self.take("savepoint");
        }
        self.name()
    }

    fn modes(&mut self, mut needs_one: bool) -> Result<Vec<Mode>> {
        const OTHERS: [(&str, Mode); 4] = [
            ("read only", (READ_ONLY, "on")),
            ("read write", (READ_ONLY, "off")),
            ("deferrable", (DEFERRABLE, "on")),
            ("not deferrable", (DEFERRABLE, "off")),
        ];
        let mut modes = Vec::new();
        loop {
            let mode = if self.take("isolation level") {
                needs_one = true;
                LEVELS.iter().find(|(level, _)| self.take(level)).map(|&(level, _)| (ISOLATION, level))
            } else {
                OTHERS.iter().find(|(phrase, _)| self.take(phrase)).map(|&(_, mode)| mode)
            };
            match mode {
                Some(mode) => modes.push(mode),
                None if needs_one => return Err(self.unexpected()),
                None => return Ok(modes),
            }
            needs_one = self.0.consume_token(&Token::Comma);
        }
    }
}
