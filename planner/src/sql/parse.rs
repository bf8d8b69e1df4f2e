//! Text to syntax trees that are shallow enough to walk and drop on a 64 MiB stack.

use datafusion::sql::sqlparser::ast::{Expr, Ident, ObjectName, Statement};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan};
use kindred_catalog::{Result, SqlError, SqlState};

use super::dialect::KindredDialect;

const NESTING_MAX: usize = 200;
/// The parser reads `a OR b OR ...` in a loop, but the tree is as deep as the chain is long.
const CHAIN_TOKENS_MAX: usize = 200_000;
const SET_OPERATIONS_MAX: usize = 5_000;
/// The parser's hook for these copies the left operand, so a chain of them takes quadratic time.
const DISTINCT_TEST_WORK_MAX: usize = 20_000_000;
const IDENTIFIER_BYTES_MAX: usize = 63;

pub fn parse(text: &str) -> Result<Vec<Statement>> {
    parse_each(text, |parser| parser.parse_statement().map_err(parse_error))
}

/// Like `parse`, for a caller that reads some statements itself.
pub fn parse_each<T>(text: &str, statement: impl Fn(&mut Parser<'_>) -> Result<T>) -> Result<Vec<T>> {
    let dialect = KindredDialect::for_text(text);
    let tokens = super::tokens::tokenize(&dialect, text)?;
    check_chains(&tokens)?;
    let tokens = super::writes::respell(tokens)?;
    let mut parser =
        Parser::new(&dialect).with_recursion_limit(NESTING_MAX).with_tokens_with_locations(tokens);
    let mut statements = Vec::new();
    loop {
        while parser.consume_token(&Token::SemiColon) {}
        if parser.peek_token_ref().token == Token::EOF {
            return Ok(statements);
        }
        statements.push(statement(&mut parser).map_err(|error| at_next_token(error, &parser))?);
        let next = &parser.peek_token_ref().token;
        if !matches!(next, Token::SemiColon | Token::EOF) && *parser.get_current_token() != Token::EOF {
            return Err(at_next_token(syntax_error_near(next), &parser));
        }
    }
}

fn at_next_token(error: SqlError, parser: &Parser<'_>) -> SqlError {
    match parser.peek_token_ref() {
        _ if !error.message.starts_with("syntax error at") => error,
        TokenWithSpan { token: Token::EOF, .. } => error.at(u64::MAX, 1),
        TokenWithSpan { span, .. } => error.at(span.start.line, span.start.column),
    }
}

/// Points an error at the name that it is about.
pub(super) fn at_name(error: SqlError, name: Option<&Ident>) -> SqlError {
    let start = name.map_or(Location::empty(), |name| name.span.start);
    error.at(start.line, start.column)
}

/// Points an error at its expression, if that begins with a name or is a literal.
pub(super) fn at_expression(error: SqlError, expr: &Expr) -> SqlError {
    match expr {
        Expr::Identifier(name) => at_name(error, Some(name)),
        Expr::CompoundIdentifier(names) => at_name(error, names.first()),
        Expr::Function(call) => at_name(error, call.name.0.first().and_then(|part| part.as_ident())),
        Expr::Value(value) => error.at(value.span.start.line, value.span.start.column),
        _ => error,
    }
}

/// The name that an identifier stands for: folded to lower case unless quoted, and cut to 63 bytes.
pub fn identifier(ident: &Ident) -> String {
    let name = &ident.value[..ident.value.floor_char_boundary(IDENTIFIER_BYTES_MAX)];
    if ident.quote_style.is_some() { name.to_owned() } else { name.to_ascii_lowercase() }
}

/// The schema, if one is given, and the name.
pub(super) fn qualified_name(name: &ObjectName) -> Result<(Option<String>, String)> {
    let parts: Option<Vec<_>> = name.0.iter().map(|part| part.as_ident().map(identifier)).collect();
    match parts.as_deref() {
        Some([name]) => Ok((None, name.clone())),
        Some([schema, name]) => Ok((Some(schema.clone()), name.clone())),
        _ => Err(SqlError::unsupported(format_args!("the cross-database reference {name}"))),
    }
}

pub fn syntax_error(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::SYNTAX_ERROR, message)
}

pub(super) fn syntax_error_near(text: impl std::fmt::Display) -> SqlError {
    syntax_error(format!("syntax error at or near \"{text}\""))
}

pub(super) fn too_complex() -> SqlError {
    SqlError::new(SqlState::STATEMENT_TOO_COMPLEX, "statement is too complex")
        .hint("Nest less deeply, or split it into several statements.")
}

pub fn parse_error(error: ParserError) -> SqlError {
    match error {
        ParserError::RecursionLimitExceeded => too_complex(),
        ParserError::TokenizerError(detail) | ParserError::ParserError(detail) => {
            let found =
                detail.split_once("found: ").map(|(_, rest)| rest.split(" at Line: ").next().unwrap_or(rest));
            let place =
                detail.rsplit_once(" at Line: ").and_then(|(_, place)| place.split_once(", Column: "));
            let (line, column) = place
                .and_then(|(line, column)| line.parse().ok().zip(column.parse().ok()))
                .unwrap_or_default();
            match found {
                Some("EOF") => syntax_error("syntax error at end of input").at(u64::MAX, 1),
                Some(token) => syntax_error_near(token),
                None => syntax_error("syntax error"),
            }
            .at(line, column)
            .detail(detail)
        }
    }
}

/// An upper bound on the depth of the tree inside one pair of brackets.
#[derive(Default)]
struct Chain {
    /// Tokens since the last comma, and the deepest bracket among them.
    tokens: usize,
    inner: usize,
    deepest: usize,
}

fn check_chains(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut open, mut chain) = (Vec::new(), Chain::default());
    let (mut set_operations, mut distinct_test_work) = (0, 0);
    for token in tokens {
        match &token.token {
            Token::Whitespace(_) => continue,
            Token::LParen | Token::LBracket => open.push(std::mem::take(&mut chain)),
            Token::RParen | Token::RBracket => {
                let inner = chain.deepest;
                chain = open.pop().unwrap_or_default();
                chain.inner = chain.inner.max(inner);
            }
            Token::Comma => (chain.tokens, chain.inner) = (0, 0),
            Token::SemiColon => (chain, set_operations, distinct_test_work) = (Chain::default(), 0, 0),
            Token::Word(word) => match word.keyword {
                Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT => set_operations += 1,
                Keyword::DISTINCT | Keyword::COLLATE => distinct_test_work += chain.tokens + chain.inner,
                _ => {}
            },
            _ => {}
        }
        chain.tokens += 1;
        chain.deepest = chain.deepest.max(chain.tokens + chain.inner);
        if open.len() > NESTING_MAX
            || chain.deepest > CHAIN_TOKENS_MAX
            || set_operations > SET_OPERATIONS_MAX
            || distinct_test_work > DISTINCT_TEST_WORK_MAX
        {
            return Err(too_complex());
        }
    }
    Ok(())
}
