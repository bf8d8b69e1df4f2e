//! The syntax of statements that begin, end and shape transactions.

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{Result, SqlError};
use kindred_planner::sql::{identifier, parse_error};

use crate::names::syntax_error;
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

struct Words<'a, 'b>(&'a mut Parser<'b>);

impl Words<'_, '_> {
    /// Reads all the words of `phrase`, or none.
    fn take(&mut self, phrase: &str) -> bool {
        let is_next = |(ahead, wanted): (usize, &str)| {
            matches!(&self.0.peek_nth_token_ref(ahead).token,
                Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted))
        };
        let is_there = phrase.split(' ').enumerate().all(is_next);
        if is_there {
            phrase.split(' ').for_each(|_| self.0.advance_token());
        }
        is_there
    }

    fn skip_noise(&mut self) {
        _ = self.take("work") || self.take("transaction");
    }

    fn chains(&mut self) -> bool {
        self.skip_noise();
        !self.take("and no chain") && self.take("and chain")
    }

    fn name(&mut self) -> Result<String> {
        match self.0.peek_token_ref().token {
            Token::Word(_) => Ok(identifier(&self.0.parse_identifier().map_err(parse_error)?)),
            _ => Err(self.unexpected()),
        }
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

    fn unexpected(&self) -> SqlError {
        match &self.0.peek_token_ref().token {
            Token::EOF => syntax_error("syntax error at end of input"),
            token => syntax_error(format!("syntax error at or near \"{token}\"")),
        }
    }
}
