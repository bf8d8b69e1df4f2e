//! Rewrites PostgreSQL's syntax that the parser lacks into forms that it has.
//!
//! What would be lost travels as a `Marker`: a name with a zero byte, which no client can send.
//!
//! ```text
//! INSERT INTO t (a) OVERRIDING SYSTEM VALUE    =>   INSERT INTO t (a, marker)
//! FOR NO KEY UPDATE OF a, b LIMIT 1            =>   LIMIT 1 FOR UPDATE OF marker.a.b
//! WHEN MATCHED THEN DO NOTHING                 =>   WHEN MATCHED THEN UPDATE SET marker = NULL
//! ```

use datafusion::sql::sqlparser::ast::ObjectName;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use kindred_catalog::{Result, SqlError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Marker {
    SystemValue,
    UserValue,
    DoNothing,
    /// NO KEY UPDATE or KEY SHARE. The names of any tables follow, as they do after the next.
    WeakerLock,
    PlainLock,
}

impl Marker {
    fn name(self) -> String {
        format!("\0{self:?}")
    }

    fn token(self) -> Token {
        Token::make_word(&self.name(), Some('"'))
    }

    /// The one that a name starts with.
    pub fn of(name: &ObjectName) -> Option<Self> {
        let first = &name.0.first()?.as_ident().filter(|first| first.value.starts_with('\0'))?.value;
        let all = [Self::SystemValue, Self::UserValue, Self::DoNothing, Self::WeakerLock, Self::PlainLock];
        all.into_iter().find(|marker| marker.name() == *first)
    }
}

fn is_word(token: &Token, wanted: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted))
}

fn words(text: &str) -> impl Iterator<Item = Token> {
    text.split(' ').map(|word| match word {
        "(" => Token::LParen,
        ")" => Token::RParen,
        "=" => Token::Eq,
        _ => Token::make_keyword(word),
    })
}

pub(in crate::sql) fn respell(mut tokens: Vec<TokenWithSpan>) -> Result<Vec<TokenWithSpan>> {
    let is_cue = |token: &TokenWithSpan| {
        ["overriding", "for", "merge", "only", "conflict", "current", "returning"]
            .iter()
            .any(|cue| is_word(&token.token, cue))
    };
    let opens_values =
        |pair: &[TokenWithSpan]| pair[0].token == Token::LParen && is_word(&pair[1].token, "values");
    if !tokens.iter().any(is_cue) && !tokens.windows(2).any(opens_values) {
        return Ok(tokens);
    }
    let mut speller = Speller { input: Vec::new(), output: Vec::with_capacity(tokens.len()), inserts: false };
    tokens.reverse();
    speller.input = tokens;
    while !speller.input.is_empty() {
        if matches!(speller.input.last().map(|token| &token.token), Some(Token::Word(_))) {
            speller.refuse_unbuilt()?;
            speller.rewrite();
        }
        speller.output.extend(speller.input.pop());
    }
    Ok(speller.output)
}

struct Speller {
    /// Backwards.
    input: Vec<TokenWithSpan>,
    output: Vec<TokenWithSpan>,
    /// Whether the last WHEN of a MERGE was one that can insert.
    inserts: bool,
}

fn solid(tokens: &[TokenWithSpan]) -> impl Iterator<Item = &Token> {
    tokens.iter().rev().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_)))
}

/// Whether JOIN stands outside brackets in the rest of a MERGE.
fn has_bare_join<'a>(rest: impl Iterator<Item = &'a Token>) -> bool {
    let mut depth = 0;
    let mut rest = rest.take_while(|token| !is_word(token, "matched") && !is_word(token, "into"));
    rest.any(|token| {
        depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
        depth == 0 && is_word(token, "join")
    })
}

impl Speller {
    fn is_at(&self, phrase: &str) -> bool {
        let mut ahead = solid(&self.input);
        phrase.split(' ').all(|word| ahead.next().is_some_and(|token| is_word(token, word)))
    }

    fn is_after(&self, phrase: &str) -> bool {
        let mut behind = solid(&self.output);
        phrase.rsplit(' ').all(|word| behind.next().is_some_and(|token| is_word(token, word)))
    }

    fn peek(&self) -> Option<&Token> {
        solid(&self.input).next()
    }

    fn next(&mut self) -> Option<Token> {
        let mut rest = std::iter::from_fn(|| self.input.pop());
        rest.find(|token| !matches!(token.token, Token::Whitespace(_))).map(|token| token.token)
    }

    fn take(&mut self, phrase: &str) -> bool {
        self.is_at(phrase) && phrase.split(' ').all(|_| self.next().is_some())
    }

    fn put(&mut self, tokens: impl IntoIterator<Item = Token>) {
        self.output.extend(tokens.into_iter().map(TokenWithSpan::wrap));
    }

    /// The parser would call these syntax errors.
    fn refuse_unbuilt(&self) -> Result<()> {
        let ahead = || solid(&self.input).skip(2).take_while(|token| **token != Token::SemiColon);
        let is_bracket = |token: &&Token| matches!(token, Token::LParen | Token::RParen);
        let feature = if self.is_at("where current of") {
            "WHERE CURRENT OF"
        } else if self.is_at("returning with") {
            "RETURNING WITH"
        } else if self.is_at("on conflict")
            && ahead().next() == Some(&Token::LParen)
            && ahead().filter(is_bracket).nth(1) == Some(&Token::LParen)
        {
            "ON CONFLICT on an expression"
        } else if self.is_at("insert into")
            && let [Token::Word(_), Token::LParen, list, Token::LParen] = Vec::from_iter(ahead().take(4))[..]
            && is_word(list, "values")
        {
            "VALUES in brackets with no list of columns"
        } else if self.is_at("merge into") && has_bare_join(ahead()) {
            "a join without brackets as the source of MERGE"
        } else {
            return Ok(());
        };
        Err(SqlError::unsupported(feature))
    }

    /// Rewrites the phrase that starts here, if there is one.
    fn rewrite(&mut self) {
        if self.take("overriding system value") {
            self.list(Marker::SystemValue);
        } else if self.take("overriding user value") {
            self.list(Marker::UserValue);
        } else if self.is_at("when matched") || self.is_at("when not matched") {
            self.inserts = self.is_at("when not matched") && !self.is_at("when not matched by source");
        } else if self.take("then do nothing") {
            let [before, after] = if self.inserts {
                ["THEN INSERT (", ") VALUES ( NULL )"]
            } else {
                ["THEN UPDATE SET", "= NULL"]
            };
            self.put(words(before).chain([Marker::DoNothing.token()]).chain(words(after)));
        } else if self.take("then insert default values") {
            self.put(words("THEN INSERT VALUES ( DEFAULT )"));
        } else if self.is_at("only")
            && ["update", "delete from", "merge into"].iter().any(|verb| self.is_after(verb))
        {
            // No table inherits from another.
            self.next();
        } else if self.take("on conflict") {
            self.put(words("ON CONFLICT"));
            self.drop_index_predicate();
        } else if self.is_at("for") {
            self.locks();
        }
    }

    /// Adds to the columns that an INSERT lists.
    fn list(&mut self, marker: Marker) {
        while self.output.pop_if(|last| matches!(last.token, Token::Whitespace(_))).is_some() {}
        let has_list = self.output.pop_if(|last| last.token == Token::RParen).is_some();
        self.put([if has_list { Token::Comma } else { Token::LParen }, marker.token(), Token::RParen]);
    }

    /// `ON CONFLICT (a) WHERE ...` also accepts a key that is not partial, which every key is.
    fn drop_index_predicate(&mut self) {
        if self.peek() != Some(&Token::LParen) {
            return;
        }
        while let Some(token) = self.next() {
            self.put([token.clone()]);
            if token == Token::RParen {
                break;
            }
        }
        if self.is_at("where") {
            while !self.is_at("do") && self.next().is_some() {}
        }
    }

    fn locks(&mut self) {
        let mut clauses = Vec::new();
        while let Some(clause) = self.lock() {
            clauses.extend(clause);
        }
        if !clauses.is_empty() && ["limit", "offset", "fetch"].iter().any(|word| self.is_at(word)) {
            let mut depth = 0;
            while let Some(token) = self.peek() {
                depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
                if depth < 0 || *token == Token::SemiColon || self.is_at("on") || self.is_at("returning") {
                    break;
                }
                let token = self.next();
                self.put(token);
            }
        }
        self.put(clauses);
    }

    fn lock(&mut self) -> Option<Vec<Token>> {
        let (_, strength, marker) = [
            ("for update", "FOR UPDATE", Marker::PlainLock),
            ("for share", "FOR SHARE", Marker::PlainLock),
            ("for no key update", "FOR UPDATE", Marker::WeakerLock),
            ("for key share", "FOR SHARE", Marker::WeakerLock),
        ]
        .into_iter()
        .find(|(phrase, ..)| self.take(phrase))?;
        let (mut clause, mut tables) = (words(strength).collect::<Vec<_>>(), Vec::new());
        let mut has_more = self.take("of");
        while has_more {
            tables.extend([Token::Period].into_iter().chain(self.next()));
            // A qualified name must stay an error.
            if self.peek() == Some(&Token::Period) {
                tables.push(Token::Period);
            }
            has_more = self.peek() == Some(&Token::Comma) && self.next().is_some();
        }
        if marker == Marker::WeakerLock || !tables.is_empty() {
            clause.extend(words("OF").chain([marker.token()]).chain(tables));
        }
        clause.extend(
            ["NOWAIT", "SKIP LOCKED"]
                .into_iter()
                .find(|phrase| self.take(phrase))
                .into_iter()
                .flat_map(words),
        );
        Some(clause)
    }
}
