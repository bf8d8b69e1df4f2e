//! Rewrites the expressions that the parser lacks into forms that it has.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};

pub(super) fn respell(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    respell_objects(&mut tokens);
    respell_targets(respell_stars(respell_quantifiers(tokens)))
}

/// `JSON_OBJECT('a' VALUE 1, 'b': 2)` becomes `json_build_object('a', 1, 'b', 2)`.
fn respell_objects(tokens: &mut [TokenWithSpan]) {
    // For each open bracket that is such a call: where its name is, and whether a key has begun.
    let (mut open, mut previous) = (Vec::<Option<(usize, Option<bool>)>>::new(), 0);
    for at in 0..tokens.len() {
        let follows_period = tokens[previous].token == Token::Period;
        let is_word = |at: usize, wanted: &str| matches!(&tokens[at].token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted));
        match (&tokens[at].token, open.last_mut()) {
            (Token::Whitespace(_), _) => continue,
            (Token::LParen | Token::LBracket, call) => {
                if let Some(Some((_, Some(has_key)))) = call {
                    *has_key = true;
                }
                open.push(is_word(previous, "json_object").then_some((previous, Some(false))));
            }
            (Token::RParen | Token::RBracket, _) => _ = open.pop(),
            (Token::Comma, Some(Some((_, key)))) => *key = Some(false),
            (token, Some(Some((name, key @ Some(true)))))
                if *token == Token::Colon || is_word(at, "value") && !follows_period =>
            {
                *key = None;
                tokens[at].token = Token::Comma;
                tokens[*name].token = Token::make_word("json_build_object", None);
            }
            (_, Some(Some((_, Some(has_key))))) => *has_key = true,
            _ => {}
        }
        previous = at;
    }
}

/// The parser assigns only to a name, so `SET a[1] = x` becomes `SET a = a[1] := x`.
fn respell_targets(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    if !tokens.iter().any(|next| next.token == Token::LBracket) {
        return tokens;
    }
    let mut out: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    // The depth of brackets inside a SET clause, and whether the target being read has a subscript.
    let (mut depth, mut has_subscript) = (None::<usize>, false);
    let is_keyword = |token: &Token, wanted: &[Keyword]| matches!(token, Token::Word(word) if wanted.contains(&word.keyword));
    for mut next in tokens {
        match (&next.token, depth) {
            (token, None) if is_keyword(token, &[Keyword::SET]) => depth = Some(0),
            (token, Some(0)) if is_keyword(token, &[Keyword::WHERE, Keyword::FROM, Keyword::RETURNING]) => {
                depth = None
            }
            (Token::SemiColon, _) => depth = None,
            (Token::LBracket, Some(0)) => {
                let mut before =
                    out.iter().rev().filter(|earlier| !matches!(earlier.token, Token::Whitespace(_)));
                if let (Some(name), Some(start)) = (before.next().cloned(), before.next())
                    && (start.token == Token::Comma || is_keyword(&start.token, &[Keyword::SET]))
                {
                    out.extend([TokenWithSpan { token: Token::Eq, span: next.span }, name]);
                    has_subscript = true;
                }
                depth = Some(1);
            }
            (Token::LParen | Token::LBracket, Some(open)) => depth = Some(open + 1),
            (Token::RParen | Token::RBracket, Some(open)) => depth = open.checked_sub(1),
            (Token::Eq, Some(0)) if has_subscript => (next.token, has_subscript) = (Token::Assignment, false),
            _ => {}
        }
        out.push(next);
    }
    out
}

/// The parser reads neither `(record).*` nor `f(t.*)` as an expression. They become `(record)."*"` and `f((t.*))`.
fn respell_stars(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut out: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    for mut next in tokens {
        if next.token == Token::Mul {
            let mut before = out.iter().map(|earlier| &earlier.token).rev();
            match std::array::from_fn::<_, 4, _>(|_| before.next()) {
                [Some(Token::Period), Some(Token::RParen), ..] => {
                    next.token = Token::make_word("*", Some('"'))
                }
                [
                    Some(Token::Period),
                    Some(Token::Word(_)),
                    Some(Token::LParen),
                    Some(Token::Word(function)),
                ] if function.keyword != Keyword::ROW => {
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
