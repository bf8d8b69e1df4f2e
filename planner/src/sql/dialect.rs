//! sqlparser's PostgreSQL dialect, with PostgreSQL's own precedence where the two differ.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::{Expr, Ident, TypedString, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

const BASE: PostgreSqlDialect = PostgreSqlDialect {};

#[derive(Debug)]
pub(super) struct KindredDialect {
    /// The parser backtracks, so a mistake deep inside nested forms could take exponential time.
    operands_left: Cell<usize>,
}

impl KindredDialect {
    pub fn for_text(text: &str) -> Self {
        Self { operands_left: Cell::new(20_000 + 4 * text.len()) }
    }
}

macro_rules! as_base {
    ($($method:ident($($argument:ident: $kind:ty)?),)*) => {
        $(fn $method(&self $(, $argument: $kind)?) -> bool {
            BASE.$method($($argument)?)
        })*
    };
}

/// Whether a string follows the name of a type that the parser does not know, as in `mood 'happy'`.
fn starts_typed_literal(parser: &Parser) -> bool {
    let token = |ahead| &parser.peek_nth_token_ref(ahead).token;
    matches!(token(0), Token::Word(word) if matches!(word.keyword, Keyword::NoKeyword | Keyword::NAME))
        && matches!(token(if *token(1) == Token::Period { 3 } else { 1 }), Token::SingleQuotedString(_))
}

/// Whether a bracket has just opened on something like `(SELECT ...) UNION ...`, which the parser would
/// take for a value.
fn starts_set_operation(parser: &Parser) -> bool {
    if *parser.get_current_token() != Token::LParen || *parser.peek_token_ref() != Token::LParen {
        return false;
    }
    let tokens = (parser.index()..)
        .map(|index| &parser.token_at(index).token)
        .take_while(|token| **token != Token::EOF);
    let (mut tokens, mut depth) = (tokens.filter(|token| !matches!(token, Token::Whitespace(_))), 0);
    let is_among = |token: Option<&Token>, keywords: [Keyword; 3]| matches!(token, Some(Token::Word(word)) if keywords.contains(&word.keyword));
    if !is_among(
        tokens.clone().find(|token| **token != Token::LParen),
        [Keyword::SELECT, Keyword::WITH, Keyword::VALUES],
    ) {
        return false;
    }
    tokens.find(|token| {
        depth += i32::from(**token == Token::LParen) - i32::from(**token == Token::RParen);
        depth == 0
    });
    is_among(tokens.next(), [Keyword::UNION, Keyword::INTERSECT, Keyword::EXCEPT])
}

impl Dialect for KindredDialect {
    fn dialect(&self) -> TypeId {
        BASE.dialect()
    }

    /// A sign binds tighter than `^`, so `-2 ^ 2` is 4. Other prefixes bind more loosely than `+`.
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        let Some(left) = self.operands_left.get().checked_sub(1) else {
            return Some(Err(ParserError::RecursionLimitExceeded));
        };
        self.operands_left.set(left);
        if let Token::Word(word) = &parser.peek_token_ref().token
            && matches!(word.keyword, Keyword::SYMMETRIC | Keyword::ASYMMETRIC | Keyword::VARIADIC)
        {
            let prefix = Ident::new(&word.value);
            parser.advance_token();
            let low = parser.parse_subexpr(self.prec_value(Precedence::Between));
            return Some(low.map(|low| Expr::Prefixed { prefix, value: Box::new(low) }));
        }
        if starts_set_operation(parser) {
            return Some(parser.parse_query().map(Expr::Subquery));
        }
        if starts_typed_literal(parser) {
            return Some(parser.parse_data_type().and_then(|data_type| {
                Ok(Expr::TypedString(TypedString {
                    data_type,
                    value: parser.parse_value()?,
                    uses_odbc_syntax: false,
                }))
            }));
        }
        let (op, precedence) = match parser.peek_token_ref().token {
            Token::Minus => (UnaryOperator::Minus, Precedence::AtTz),
            Token::Plus => (UnaryOperator::Plus, Precedence::AtTz),
            Token::Tilde => (UnaryOperator::BitwiseNot, Precedence::PgOther),
            Token::AtSign => (UnaryOperator::PGAbs, Precedence::PgOther),
            Token::PGSquareRoot => (UnaryOperator::PGSquareRoot, Precedence::PgOther),
            Token::PGCubeRoot => (UnaryOperator::PGCubeRoot, Precedence::PgOther),
            _ => return None,
        };
        parser.advance_token();
        let operand = parser.parse_subexpr(self.prec_value(precedence));
        Some(operand.map(|operand| Expr::UnaryOp { op, expr: Box::new(operand) }))
    }

    /// The right side of `IS DISTINCT FROM` ends at the next `AND` or `OR`.
    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        if parser.parse_keyword(Keyword::COLLATE) {
            let collated = |collation| Expr::Collate { expr: Box::new(left.clone()), collation };
            return Some(parser.parse_object_name(false).map(collated));
        }
        let node = if parser.parse_keywords(&[Keyword::IS, Keyword::DISTINCT, Keyword::FROM]) {
            Expr::IsDistinctFrom
        } else if parser.parse_keywords(&[Keyword::IS, Keyword::NOT, Keyword::DISTINCT, Keyword::FROM]) {
            Expr::IsNotDistinctFrom
        } else {
            return None;
        };
        Some(parser.parse_subexpr(precedence).map(|right| node(Box::new(left.clone()), Box::new(right))))
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        match parser.peek_token_ref().token {
            Token::Tilde
            | Token::TildeAsterisk
            | Token::ExclamationMarkTilde
            | Token::ExclamationMarkTildeAsterisk
            | Token::DoubleTilde
            | Token::DoubleTildeAsterisk
            | Token::ExclamationMarkDoubleTilde
            | Token::ExclamationMarkDoubleTildeAsterisk => Some(Ok(self.prec_value(Precedence::PgOther))),
            Token::Word(ref word) if word.keyword == Keyword::OPERATOR => {
                let is_call = parser.peek_nth_token_ref(1).token == Token::LParen;
                Some(Ok(if is_call { self.prec_value(Precedence::PgOther) } else { self.prec_unknown() }))
            }
            _ => BASE.get_next_precedence(parser),
        }
    }

    /// Both start the next clause, as in `INSERT ... SELECT 1 ON CONFLICT`.
    fn is_column_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        !matches!(keyword, Keyword::ON | Keyword::FOR) && BASE.is_column_alias(keyword, parser)
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        BASE.prec_value(precedence)
    }

    fn identifier_quote_style(&self, identifier: &str) -> Option<char> {
        BASE.identifier_quote_style(identifier)
    }

    fn supports_left_associative_joins_without_parens(&self) -> bool {
        false
    }

    fn is_table_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        matches!(keyword, Keyword::START | Keyword::FORMAT | Keyword::OPEN)
            || BASE.is_table_alias(keyword, parser)
    }

    as_base! {
        allow_extract_custom(),
        allow_extract_single_quotes(),
        is_custom_operator_part(character: char),
        is_delimited_identifier_start(character: char),
        is_identifier_part(character: char),
        is_identifier_start(character: char),
        is_reserved_for_identifier(keyword: Keyword),
        supports_alter_column_type_using(),
        supports_array_typedef_with_brackets(),
        supports_bitwise_shift_operators(),
        supports_comma_separated_trim(),
        supports_comment_on(),
        supports_create_index_with_clause(),
        supports_create_table_like_parenthesized(),
        supports_empty_projections(),
        supports_explain_with_utility_options(),
        supports_filter_during_aggregation(),
        supports_geometric_types(),
        supports_group_by_expr(),
        supports_insert_table_alias(),
        supports_interval_options(),
        supports_listen_notify(),
        supports_load_extension(),
        supports_nested_comments(),
        supports_notnull_operator(),
        supports_numeric_literal_underscores(),
        supports_set_names(),
        supports_string_escape_constant(),
        supports_unicode_string_literal(),
        supports_xml_expressions(),
    }
}
