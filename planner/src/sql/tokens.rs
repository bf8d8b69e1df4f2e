//! Adjusts the tokens of a statement where the parser would read them otherwise than PostgreSQL.

use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use kindred_catalog::{Result, SqlError, SqlState};

use super::parse::{parse_error, syntax_error, syntax_error_near};

pub(super) fn tokenize(dialect: &dyn Dialect, text: &str) -> Result<Vec<TokenWithSpan>> {
    let read = |text| {
        Tokenizer::new(dialect, text).tokenize_with_location().map_err(|error| parse_error(error.into()))
    };
    let given = read(text)?;
    check_spelling(&given)?;
    let mut tokens = Vec::with_capacity(given.len());
    // The last three tokens that are not white space, latest first.
    let mut recent = [Recent::Open, Recent::Other, Recent::Other];
    for TokenWithSpan { mut token, span } in with_array_brackets(given) {
        let mut push = |token| tokens.push(TokenWithSpan { token, span });
        let current = match &token {
            Token::Whitespace(_) => {
                push(token);
                continue;
            }
            Token::Word(word) => Recent::Word(word.keyword),
            Token::LParen | Token::SemiColon => Recent::Open,
            _ => Recent::Other,
        };
        match (&mut token, recent) {
            (Token::CustomBinaryOperator(symbol), _) if let Some(parts) = without_signs(symbol) => {
                let mut parts =
                    Tokenizer::new(dialect, &parts).tokenize().map_err(|error| parse_error(error.into()))?;
                token = parts.pop().unwrap_or(Token::EOF);
                parts.into_iter().for_each(&mut push);
            }
            (Token::Word(word), _) if word.quote_style.is_some() => {}
            (Token::Word(word), _) if is_foreign(word.keyword) => word.keyword = Keyword::NoKeyword,
            (Token::Word(word), [before, ..])
                if word.value.eq_ignore_ascii_case("isnull") && before != Recent::Word(Keyword::AS) =>
            {
                push(Token::make_keyword("IS"));
                token = Token::make_keyword("NULL");
            }
            // `TABLE t` is `SELECT * FROM t`.
            (
                Token::Word(word),
                [Recent::Open | Recent::Word(Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT), ..],
            )
            | (
                Token::Word(word),
                [
                    Recent::Word(Keyword::ALL),
                    Recent::Word(Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT),
                    _,
                ],
            ) if word.keyword == Keyword::TABLE => {
                [Token::make_keyword("SELECT"), Token::Mul].into_iter().for_each(&mut push);
                token = Token::make_keyword("FROM");
            }
            // `TRIM(LEADING FROM text)` trims spaces.
            (Token::Word(word), [Recent::Open, Recent::Word(Keyword::TRIM), _])
            | (
                Token::Word(word),
                [
                    Recent::Word(Keyword::BOTH | Keyword::LEADING | Keyword::TRAILING),
                    Recent::Open,
                    Recent::Word(Keyword::TRIM),
                ],
            ) if word.keyword == Keyword::FROM => {
                push(Token::SingleQuotedString(" ".to_owned()));
            }
            (_, [Recent::Word(Keyword::FROM), Recent::Word(Keyword::DELETE), _]) => {}
            // No table inherits from another.
            (Token::Word(word), [Recent::Word(Keyword::FROM | Keyword::JOIN), ..])
                if word.keyword == Keyword::ONLY =>
            {
                continue;
            }
            (Token::Word(word), [Recent::Word(before), ..]) if is_unbuilt(before, word.keyword) => {
                return Err(SqlError::unsupported(format_args!("{before:?} {:?}", word.keyword)));
            }
            _ => {}
        }
        push(token);
        recent = [current, recent[0], recent[1]];
    }
    Ok(super::respelling::respell(tokens))
}

/// Respells the standard's `integer ARRAY` as `integer[]`.
fn with_array_brackets(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let is_word = |token: &Token, keyword| matches!(token, Token::Word(word) if word.keyword == keyword);
    if !tokens.iter().any(|own| is_word(&own.token, Keyword::ARRAY)) {
        return tokens;
    }
    let mut respelt = Vec::with_capacity(tokens.len());
    let (mut rest, mut follows_type) = (tokens.drain(..), false);
    while let Some(TokenWithSpan { token, span }) = rest.next() {
        let next =
            || rest.as_slice().iter().map(|own| &own.token).find(|own| !matches!(own, Token::Whitespace(_)));
        if follows_type
            && is_word(&token, Keyword::ARRAY)
            && !matches!(next(), Some(Token::LBracket | Token::LParen))
        {
            respelt.extend([Token::LBracket, Token::RBracket].map(|token| TokenWithSpan { token, span }));
            continue;
        }
        if !matches!(token, Token::Whitespace(_)) {
            follows_type = matches!(token, Token::Word(_) | Token::RParen) && !is_word(&token, Keyword::AS);
        }
        respelt.push(TokenWithSpan { token, span });
    }
    respelt
}

#[derive(Clone, Copy, PartialEq)]
enum Recent {
    Word(Keyword),
    /// A bracket, or the start of a statement.
    Open,
    Other,
}

/// Other databases' keywords, which are plain names in PostgreSQL.
fn is_foreign(keyword: Keyword) -> bool {
    use Keyword::*;
    matches!(
        keyword,
        TOP | SORT | DISTRIBUTE | QUALIFY | PIVOT | UNPIVOT | MINUS | PREWHERE | SETTINGS | SAMPLE
    ) || matches!(keyword, SEMI | ANTI | ASOF | OUTPUT | STRUCT)
}

/// Pairs of words that start syntax which the parser lacks.
fn is_unbuilt(first: Keyword, second: Keyword) -> bool {
    use Keyword::*;
    matches!(
        (first, second),
        (ROW | PRECEDING | FOLLOWING, EXCLUDE) | (AT, LOCAL) | (IS, JSON) | (BY, DISTINCT | ALL)
    )
}

/// Puts spaces before the signs that end a run of operator characters, so that `a>-1` is `a > -1`.
fn without_signs(symbol: &str) -> Option<String> {
    let (operator, signs) = symbol.split_at(symbol.trim_end_matches(['+', '-']).len());
    let may_end_in_sign = operator.contains(['~', '!', '@', '#', '^', '&', '|', '`', '?', '%']);
    (!signs.is_empty() && !may_end_in_sign && !symbol.contains("--"))
        .then(|| signs.chars().fold(operator.to_owned(), |text, sign| format!("{text} {sign}")))
}

/// Refuses what the parser would read otherwise than PostgreSQL, such as `0b1` as `0 AS b1`.
fn check_spelling(tokens: &[TokenWithSpan]) -> Result<()> {
    for pair in tokens.windows(2) {
        match (&pair[0].token, &pair[1].token) {
            (Token::Number(digits, _), Token::Word(word)) if word.quote_style.is_none() => {
                return Err(if digits == "0" && word.value.starts_with(['b', 'B', 'o', 'O', 'X']) {
                    SqlError::unsupported("an integer literal in another base")
                } else {
                    syntax_error(format!("trailing junk after numeric literal at or near \"{digits}{word}\""))
                });
            }
            (_, Token::Number(digits, true)) => return Err(syntax_error_near(format_args!("{digits}L"))),
            (_, Token::DoubleEq) => {
                return Err(SqlError::new(SqlState::UNDEFINED_FUNCTION, "operator does not exist: =="));
            }
            (_, Token::Word(word)) if word.value.is_empty() => {
                return Err(syntax_error("zero-length delimited identifier"));
            }
            _ => {}
        }
    }
    Ok(())
}
