//! The syntax of statements that act on the session: its settings, prepared statements, cursors and
//! channels.

use datafusion::sql::sqlparser::ast::{DataType, ObjectName, Parens, Query, SetExpr, Values};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::{self, parse_error};
use kindred_wire::{CursorOptions, Direction, RowsOf, Statement};

use crate::ddl::Words;
use crate::listening::Change;
use crate::names::syntax_error;
use crate::parsed::{Kind, Work};
use crate::set::{self, Assignment};

/// Where a name may be missing, that stands for `ALL`.
pub enum SessionCommand {
    Set {
        assignment: Assignment,
        is_local: bool,
    },
    Reset(Option<String>),
    Show(Option<String>),
    Prepare {
        name: String,
        types: Vec<DataType>,
        statement: Statement,
    },
    /// The arguments are a `VALUES` list of one row.
    Execute {
        name: String,
        arguments: Option<(usize, Box<Query>)>,
    },
    Deallocate(Option<String>),
    Declare {
        name: String,
        options: CursorOptions,
        query: Work,
    },
    Fetch(String, Direction),
    Move(String, Direction),
    Close(Option<String>),
    Discard(Discarded),
    Listen(Change),
    Notify {
        channel: String,
        payload: String,
    },
    /// VACUUM, ANALYZE or CHECKPOINT, which members do by themselves.
    Upkeep {
        tag: &'static str,
        tables: Vec<ObjectName>,
    },
}

#[derive(Clone, Copy)]
pub enum Discarded {
    All,
    Plans,
    Sequences,
    Temporary,
}

impl SessionCommand {
    /// Reads nothing if the statement is of another kind.
    pub fn parse(parser: &mut Parser<'_>) -> Result<Option<Self>> {
        const VERBS: [&str; 18] = [
            "set",
            "reset",
            "show",
            "prepare",
            "execute",
            "deallocate",
            "declare",
            "fetch",
            "move",
            "close",
            "discard",
            "listen",
            "unlisten",
            "notify",
            "vacuum",
            "analyze",
            "analyse",
            "checkpoint",
        ];
        let words = &mut Words(parser);
        let Some(verb) = words.take_any(&VERBS) else { return Ok(None) };
        Ok(Some(match verb {
            "set" => {
                let is_scope =
                    !["session authorization", "session .", "local ."].iter().any(|start| words.sees(start));
                let is_local = is_scope && words.take_any(&["session", "local"]) == Some("local");
                Self::Set { assignment: Assignment::parse(words)?, is_local }
            }
            "reset" => Self::Reset(set::named(words)?),
            "show" => Self::Show(set::named(words)?),
            "prepare" => prepare(words)?,
            "execute" => Self::Execute { name: words.name()?, arguments: arguments(words)? },
            "deallocate" => {
                words.take("prepare");
                Self::Deallocate(name_or_all(words)?)
            }
            "declare" => declare(words)?,
            "fetch" | "move" => {
                let direction = direction(words)?;
                words.take_any(&["from", "in"]);
                if verb == "fetch" {
                    Self::Fetch(words.name()?, direction)
                } else {
                    Self::Move(words.name()?, direction)
                }
            }
            "close" => Self::Close(name_or_all(words)?),
            "discard" => Self::Discard(words.choose(&[
                ("all", Discarded::All),
                ("plans", Discarded::Plans),
                ("sequences", Discarded::Sequences),
                ("temp", Discarded::Temporary),
                ("temporary", Discarded::Temporary),
            ])?),
            "listen" => Self::Listen(Change::Join(words.name()?)),
            "unlisten" if words.0.consume_token(&Token::Mul) => Self::Listen(Change::LeaveAll),
            "unlisten" => Self::Listen(Change::Leave(words.name()?)),
            "notify" => {
                let channel = words.name()?;
                Self::Notify {
                    channel,
                    payload: words.take(",").then(|| words.text()).transpose()?.unwrap_or_default(),
                }
            }
            "checkpoint" => Self::Upkeep { tag: "CHECKPOINT", tables: Vec::new() },
            "vacuum" => Self::Upkeep { tag: "VACUUM", tables: upkeep(words)? },
            _ => Self::Upkeep { tag: "ANALYZE", tables: upkeep(words)? },
        }))
    }

    pub fn rows_of(&self) -> Option<RowsOf> {
        match self {
            Self::Execute { name, .. } => Some(RowsOf::Statement(name.clone())),
            Self::Fetch(name, _) => Some(RowsOf::Cursor(name.clone())),
            _ => None,
        }
    }
}

fn name_or_all(words: &mut Words) -> Result<Option<String>> {
    (!words.take("all")).then(|| words.name()).transpose()
}

fn prepare(words: &mut Words) -> Result<SessionCommand> {
    let name = words.name()?;
    let data_type = |words: &mut Words| words.0.parse_data_type().map_err(parse_error);
    let types = if words.sees("(") { words.bracketed(data_type)? } else { Vec::new() };
    words.expect("as")?;
    let statement = Kind::Work(Work::parse_query(words.0)?).into_statement(false, Default::default());
    Ok(SessionCommand::Prepare { name, types, statement })
}

fn arguments(words: &mut Words) -> Result<Option<(usize, Box<Query>)>> {
    if !words.sees("(") {
        return Ok(None);
    }
    let row = words.bracketed(|words| words.expression().map(|expr| *expr))?;
    let (count, mut query) = (
        row.len(),
        sql::parse_each("VALUES (1)", |parser| parser.parse_query().map_err(parse_error))?.remove(0),
    );
    *query.body = SetExpr::Values(Values {
        explicit_row: false,
        value_keyword: false,
        rows: vec![Parens::with_empty_span(row)],
    });
    Ok(Some((count, query)))
}

fn declare(words: &mut Words) -> Result<SessionCommand> {
    let (name, mut given) = (words.name()?, Vec::new());
    while let Some(option) = words.take_any(&["binary", "insensitive", "asensitive", "scroll", "no scroll"]) {
        given.push(option);
    }
    if given.contains(&"scroll") && given.contains(&"no scroll") {
        return Err(SqlError::new(
            SqlState::INVALID_CURSOR_DEFINITION,
            "cannot specify both SCROLL and NO SCROLL",
        ));
    }
    words.expect("cursor")?;
    let is_held = words.take_any(&["with hold", "without hold"]) == Some("with hold");
    words.expect("for")?;
    let options = CursorOptions {
        is_binary: given.contains(&"binary"),
        is_scrollable: given.contains(&"scroll"),
        is_held,
    };
    match Work::parse_query(words.0)? {
        Work::Write(_, command) if !command.starts_with("SELECT") => {
            Err(syntax_error(format!("a cursor cannot be declared for {command}")))
        }
        query => Ok(SessionCommand::Declare { name, options, query }),
    }
}

fn direction(words: &mut Words) -> Result<Direction> {
    let kinds = ["next", "prior", "first", "last", "absolute", "relative", "forward", "backward"];
    // The last word is the cursor's name, whatever it is.
    let is_name = matches!(words.0.peek_nth_token_ref(1).token, Token::EOF | Token::SemiColon);
    let kind = if is_name { None } else { words.take_any(&kinds) };
    let count = |words: &mut Words| match words.take("all") {
        true => Ok(i64::MAX),
        false if words.sees_integer() => words.integer(),
        false => Ok(1),
    };
    Ok(match kind {
        Some("next") => Direction::Rows(1),
        Some("prior") => Direction::Rows(-1),
        Some("first") => Direction::Absolute(1),
        Some("last") => Direction::Absolute(-1),
        Some("absolute") => Direction::Absolute(words.integer()?),
        Some("relative") => Direction::Relative(words.integer()?),
        Some("backward") => Direction::Rows(count(words)?.saturating_neg()),
        _ => Direction::Rows(count(words)?),
    })
}

/// The tables of a VACUUM or an ANALYZE. None of the options can change an answer.
fn upkeep(words: &mut Words) -> Result<Vec<ObjectName>> {
    if words.sees("(") {
        words.bracketed(|words| {
            words.0.parse_identifier().map_err(parse_error)?;
            if !words.sees(",") && !words.sees(")") {
                words.0.advance_token();
            }
            Ok(())
        })?;
    }
    while words.take_any(&["full", "freeze", "verbose", "analyze", "analyse"]).is_some() {}
    if words.is_at_end() {
        return Ok(Vec::new());
    }
    words.list(|words| {
        words.take("only");
        let table = words.object_name()?;
        words.optional_names().map(|_| table)
    })
}
