//! The statement `COPY ... FROM`, and its binding to a table.
//!
//! The statement is read here because sqlparser knows only some of PostgreSQL's spellings of the
//! options, and takes any statements after a COPY for its data.

use datafusion::sql::sqlparser::ast::{Expr, ObjectName};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState, Table};
use kindred_planner::sql::{identifier, parse_error};

use super::format::{Argument, Format, Kind, Skipping};
use super::parser::{BlockParser, FileColumn};
use super::splitter::Splitter;
use crate::names::{missing_column, repeated_column};

/// A `COPY table [(columns)] FROM` whose options have been checked.
#[derive(Clone, Debug)]
pub struct CopyFrom {
    pub table: ObjectName,
    /// Empty for all of the table's columns.
    pub columns: Vec<String>,
    /// `None` for the client.
    pub file: Option<String>,
    pub condition: Option<Expr>,
    format: Format,
}

impl CopyFrom {
    /// Reads the next statement if it is a COPY.
    pub fn parse(parser: &mut Parser<'_>) -> Result<Option<Self>> {
        if !parser.parse_keyword(Keyword::COPY) {
            return Ok(None);
        }
        let table = parser.parse_object_name(false).map_err(parse_error)?;
        let columns =
            parser.parse_parenthesized_column_list(IsOptional::Optional, false).map_err(parse_error)?;
        parser.expect_keyword_is(Keyword::FROM).map_err(parse_error)?;
        let (file, options) = (file(parser)?, options(parser).map_err(parse_error)?);
        let condition = parser.parse_keyword(Keyword::WHERE).then(|| parser.parse_expr());
        Ok(Some(Self {
            table,
            columns: columns.iter().map(identifier).collect(),
            file,
            condition: condition.transpose().map_err(parse_error)?,
            format: Format::new(&options, true)?,
        }))
    }

    pub fn is_binary(&self) -> bool {
        self.format.kind == Kind::Binary
    }

    pub fn skipping(&self) -> Option<Skipping> {
        self.format.skipping
    }

    /// `zone` and `now` (microseconds since 1970) give dates and times their meaning.
    pub fn open(&self, table: &Table, zone: Zone, now: i64) -> Result<(Splitter, BlockParser)> {
        let positions = match self.columns.as_slice() {
            [] => (0..table.visible_columns().len()).collect(),
            names => positions_of(names, table)?,
        };
        let forced = |option: &str, argument: &Argument| match argument {
            Argument::AllColumns => Ok(positions.clone()),
            Argument::Columns(names) => {
                let forced = positions_of(names, table)?;
                match forced.iter().position(|position| !positions.contains(position)) {
                    None => Ok(forced),
                    Some(index) => Err(unreferenced(option, &names[index])),
                }
            }
            Argument::None | Argument::Text(_) => Ok(Vec::new()),
        };
        let force_null = forced("FORCE_NULL", &self.format.force_null)?;
        let force_not_null = forced("FORCE_NOT_NULL", &self.format.force_not_null)?;
        let columns = positions.iter().map(|&position| FileColumn {
            position,
            column: table.columns[position].clone(),
            force_null: force_null.contains(&position),
            force_not_null: force_not_null.contains(&position),
        });
        let parser = BlockParser::new(table, columns.collect(), self.format.clone(), zone, now);
        Ok((Splitter::new(table.name.clone(), &self.format, positions.len()), parser))
    }
}

pub(super) fn unreferenced(option: &str, column: &str) -> SqlError {
    SqlError::new(
        SqlState::INVALID_COLUMN_REFERENCE,
        format!("{option} column \"{column}\" not referenced by COPY"),
    )
}

/// `None` for the client.
pub(super) fn file(parser: &mut Parser<'_>) -> Result<Option<String>> {
    match parser.parse_one_of_keywords(&[Keyword::STDIN, Keyword::STDOUT, Keyword::PROGRAM]) {
        Some(Keyword::PROGRAM) => Err(SqlError::unsupported("COPY with a program on the member")
            .hint("Use psql's \\copy, which runs it on the client.")),
        Some(_) => Ok(None),
        None => string(parser).map(Some).map_err(parse_error),
    }
}

/// `(name argument, ...)`, or the older list of words, as in `CSV HEADER DELIMITER AS ';'`.
pub(super) fn options(parser: &mut Parser<'_>) -> Result<Vec<(String, Argument)>, ParserError> {
    let _ = parser.parse_keyword(Keyword::WITH);
    if parser.consume_token(&Token::LParen) {
        let options = parser.parse_comma_separated(|parser| Ok((name(parser)?, argument(parser)?)))?;
        return parser.expect_token(&Token::RParen).map(|_| options);
    }
    let mut options = Vec::new();
    while matches!(&parser.peek_token_ref().token, Token::Word(word) if word.keyword != Keyword::WHERE) {
        let word = name(parser)?;
        options.push(match word.as_str() {
            "using" | "with" => continue,
            "delimiters" => ("delimiter".to_owned(), Argument::Text(string(parser)?)),
            "csv" | "binary" => ("format".to_owned(), Argument::Text(word)),
            "header" | "freeze" => (word, Argument::None),
            "delimiter" | "null" | "quote" | "escape" | "encoding" => {
                let _ = parser.parse_keyword(Keyword::AS);
                (word, Argument::Text(string(parser)?))
            }
            "force" => {
                let not = if parser.parse_keyword(Keyword::NOT) { "not_" } else { "" };
                let option = format!("force_{not}{}", name(parser)?);
                let is_all = parser.consume_token(&Token::Mul);
                (
                    option,
                    if is_all {
                        Argument::AllColumns
                    } else {
                        Argument::Columns(parser.parse_comma_separated(name)?)
                    },
                )
            }
            _ => return parser.expected_ref("an option of COPY", parser.get_current_token()),
        });
    }
    Ok(options)
}

fn argument(parser: &mut Parser<'_>) -> Result<Argument, ParserError> {
    Ok(match parser.peek_token().token {
        Token::Comma | Token::RParen => Argument::None,
        Token::Word(_) => Argument::Text(name(parser)?),
        Token::Number(..) => Argument::Text(parser.next_token().to_string()),
        Token::Mul => parser.expect_token(&Token::Mul).map(|_| Argument::AllColumns)?,
        Token::LParen => {
            let columns = parser.parse_parenthesized_column_list(IsOptional::Mandatory, false)?;
            Argument::Columns(columns.iter().map(identifier).collect())
        }
        _ => Argument::Text(string(parser)?),
    })
}

fn name(parser: &mut Parser<'_>) -> Result<String, ParserError> {
    parser.parse_identifier().map(|name| identifier(&name))
}

fn string(parser: &mut Parser<'_>) -> Result<String, ParserError> {
    let next = parser.next_token();
    match next.token {
        Token::SingleQuotedString(text)
        | Token::EscapedStringLiteral(text)
        | Token::UnicodeStringLiteral(text) => Ok(text),
        Token::DollarQuotedString(text) => Ok(text.value),
        _ => parser.expected("a string", next),
    }
}

fn positions_of(names: &[String], table: &Table) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for name in names {
        let position = table.position(name).ok_or_else(|| missing_column(&table.name, name))?;
        if positions.contains(&position) {
            return Err(repeated_column(name));
        }
        positions.push(position);
    }
    Ok(positions)
}
