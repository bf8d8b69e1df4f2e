//! Small steps of parsing, by the spelling of words, since sqlparser lacks some as keywords.

use datafusion::sql::sqlparser::ast::{Expr, ObjectName};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::{identifier, parse_error};

use crate::names::syntax_error;

/// The words that PostgreSQL takes as names only in quotes.
pub const RESERVED: &str = "all analyse analyze and any array as asc asymmetric both case cast check collate column \
    constraint create current_catalog current_date current_role current_time current_timestamp current_user default \
    deferrable desc distinct do else end except false fetch for foreign from grant group having in initially intersect \
    into lateral leading limit localtime localtimestamp not null offset on only or order placing primary references \
    returning select session_user some symmetric system_user table then to trailing true union unique user using \
    variadic when where window with";

pub struct Words<'a, 'b>(pub &'a mut Parser<'b>);

impl Words<'_, '_> {
    /// Whether the words of `phrase` come next.
    pub fn sees(&self, phrase: &str) -> bool {
        phrase.split(' ').enumerate().all(|(ahead, wanted)| match &self.0.peek_nth_token_ref(ahead).token {
            Token::Word(word) => word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted),
            Token::LParen => wanted == "(",
            Token::RParen => wanted == ")",
            Token::Comma => wanted == ",",
            Token::Eq => wanted == "=",
            Token::Period => wanted == ".",
            Token::Minus => wanted == "-",
            Token::Plus => wanted == "+",
            _ => false,
        })
    }

    pub fn take(&mut self, phrase: &str) -> bool {
        let is_next = self.sees(phrase);
        if is_next {
            phrase.split(' ').for_each(|_| self.0.advance_token());
        }
        is_next
    }

    pub fn take_any(&mut self, phrases: &[&'static str]) -> Option<&'static str> {
        phrases.iter().copied().find(|phrase| self.take(phrase))
    }

    /// The value that goes with the phrase that comes next.
    pub fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Result<T> {
        let chosen = choices.iter().find(|(phrase, _)| self.take(phrase));
        chosen.map(|&(_, value)| value).ok_or_else(|| self.unexpected())
    }

    pub fn expect(&mut self, phrase: &str) -> Result<()> {
        self.choose(&[(phrase, ())])
    }

    /// Refuses these clauses of PostgreSQL's, should one come next.
    pub fn refuse(&mut self, phrases: &[&'static str]) -> Result<()> {
        self.take_any(phrases).map_or(Ok(()), |phrase| Err(SqlError::unsupported(phrase.to_uppercase())))
    }

    pub fn is_at_end(&self) -> bool {
        matches!(self.0.peek_token_ref().token, Token::EOF | Token::SemiColon)
    }

    pub fn unexpected(&self) -> SqlError {
        match &self.0.peek_token_ref().token {
            Token::EOF => syntax_error("syntax error at end of input"),
            token => syntax_error(format!("syntax error at or near \"{token}\"")),
        }
    }

    fn sees_name(&self) -> bool {
        matches!(self.0.peek_token_ref().token, Token::Word(_))
            && !RESERVED.split(' ').any(|word| self.sees(word))
    }

    pub fn name(&mut self) -> Result<String> {
        if !self.sees_name() {
            return Err(self.unexpected());
        }
        Ok(identifier(&self.0.parse_identifier().map_err(parse_error)?))
    }

    pub fn object_name(&mut self) -> Result<ObjectName> {
        if !self.sees_name() {
            return Err(self.unexpected());
        }
        self.0.parse_object_name(false).map_err(parse_error)
    }

    pub fn text(&mut self) -> Result<String> {
        if matches!(self.0.peek_token_ref().token, Token::Word(_)) {
            return Err(self.unexpected());
        }
        let value = self.0.parse_value().map_err(parse_error)?;
        value
            .value
            .clone()
            .into_string()
            .ok_or_else(|| syntax_error(format!("syntax error at or near \"{value}\"")))
    }

    pub fn sees_integer(&self) -> bool {
        matches!(self.0.peek_token_ref().token, Token::Number(..) | Token::Minus | Token::Plus)
    }

    pub fn integer(&mut self) -> Result<i64> {
        let sign = self.take_any(&["-", "+"]).unwrap_or_default();
        let Token::Number(digits, _) = &self.0.peek_token_ref().token else { return Err(self.unexpected()) };
        let text = format!("{sign}{}", digits.replace('_', ""));
        self.0.advance_token();
        text.parse().map_err(|_| match text.contains(['.', 'e', 'E']) {
            true => SqlError::new(
                SqlState::INVALID_TEXT_REPRESENTATION,
                format!("invalid input syntax for type bigint: \"{text}\""),
            ),
            false => SqlError::new(
                SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
                format!("value \"{text}\" is out of range for type bigint"),
            ),
        })
    }

    pub fn expression(&mut self) -> Result<Box<Expr>> {
        self.0.parse_expr().map(Box::new).map_err(parse_error)
    }

    /// One item or more, with commas between them.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn bracketed<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect("(")?;
        let items = self.list(item)?;
        self.expect(")").map(|()| items)
    }

    /// Names in brackets, if a bracket comes next.
    pub fn optional_names(&mut self) -> Result<Vec<String>> {
        if self.sees("(") { self.bracketed(Self::name) } else { Ok(Vec::new()) }
    }

    /// Whether CASCADE comes next, rather than RESTRICT or nothing.
    pub fn cascades(&mut self) -> bool {
        self.take_any(&["cascade", "restrict"]) == Some("cascade")
    }
}
