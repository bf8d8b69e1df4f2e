//! Adjusts the tokens of a statement where the parser would read them otherwise than PostgreSQL.

use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, Whitespace};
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
    for TokenWithSpan { mut token, span } in given {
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
            (Token::Word(word), [Recent::Open | Recent::Word(Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT), ..])
            | (Token::Word(word), [Recent::Word(Keyword::ALL), Recent::Word(Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT), _])
                if word.keyword == Keyword::TABLE =>
            {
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
            (Token::Word(word), [Recent::Word(before), ..]) if is_unbuilt(before, word.keyword) => {
                return Err(SqlError::unsupported(format_args!("{before:?} {:?}", word.keyword)));
            }
            _ => {}
        }
        push(token);
        recent = [current, recent[0], recent[1]];
    }
    Ok(respell_stars(respell_quantifiers(tokens)))
}

/// The parser reads neither `(record).*` nor `f(t.*)` as an expression. They become `(record)."*"` and `f((t.*))`.
fn respell_stars(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut out: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    for mut next in tokens {
        if next.token == Token::Mul {
            let mut before = out.iter().map(|earlier| &earlier.token).rev();
            match std::array::from_fn::<_, 4, _>(|_| before.next()) {
                [Some(Token::Period), Some(Token::RParen), ..] => next.token = Token::make_word("*", Some('"')),
                [Some(Token::Period), Some(Token::Word(_)), Some(Token::LParen), Some(Token::Word(function))]
                    if function.keyword != Keyword::ROW =>
                {
                    out.insert(out.len() - 2, TokenWithSpan { token: Token::LParen, span: next.span });
                    out.push(next.clone());
                    next.token = Token::RParen;
                }
                _ => {}
            }
        }
        out.push(next);
    }
    out
}

/// The parser takes `ANY` and `ALL` only after a symbol, so `NOT LIKE ALL` becomes `!~~ ALL`, and
/// `OPERATOR(pg_catalog.=) ANY` becomes `= ANY`.
fn respell_quantifiers(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let keyword =
        |token: &Token| if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword };
    for at in 0..tokens.len() {
        if !matches!(keyword(&tokens[at].token), Keyword::ANY | Keyword::ALL | Keyword::SOME) {
            continue;
        }
        let before: Vec<_> =
            (0..at).rev().filter(|&at| !matches!(tokens[at].token, Token::Whitespace(_))).take(6).collect();
        let token = |back: usize| before.get(back).map_or(&Token::EOF, |&at| &tokens[at].token);
        let (symbol, length) = match (keyword(token(0)), keyword(token(1))) {
            (Keyword::LIKE, Keyword::NOT) => (Token::ExclamationMarkDoubleTilde, 2),
            (Keyword::ILIKE, Keyword::NOT) => (Token::ExclamationMarkDoubleTildeAsterisk, 2),
            (Keyword::LIKE, _) => (Token::DoubleTilde, 1),
            (Keyword::ILIKE, _) => (Token::DoubleTildeAsterisk, 1),
            _ if keyword(token(5)) == Keyword::OPERATOR && token(3).to_string() == "pg_catalog" => {
                (token(1).clone(), 6)
            }
            _ => continue,
        };
        // `CREATE TABLE t (LIKE all ...)` has no bracket next.
        if tokens[at + 1..].iter().map(|next| &next.token).find(|next| !matches!(next, Token::Whitespace(_)))
            == Some(&Token::LParen)
        {
            before[..length].iter().for_each(|&at| tokens[at].token = Token::Whitespace(Whitespace::Space));
            tokens[before[0]].token = symbol;
        }
    }
    tokens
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
        (ROW | PRECEDING | FOLLOWING, EXCLUDE)
            | (AT, LOCAL)
            | (BY, DISTINCT | ALL)
            | (JOIN, ONLY)
            | (FROM, ONLY)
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
