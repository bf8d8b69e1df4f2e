//! A statement between parsing and running. A prepared one lasts, so it is the place to cache a plan.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::Statement as Sql;
use datafusion::sql::sqlparser::parser::Parser;
use kindred_catalog::{Result, SqlError};
use kindred_planner::sql::parse_error;
use kindred_wire::Statement;

use crate::command::SessionCommand;
use crate::control::Control;
use crate::copy::{CopyFrom, CopyTo};
use crate::names::syntax_error;
use crate::procedures::Call;
use crate::{ddl, dml, key_path};

pub struct Parsed {
    pub kind: Kind,
    /// Whether its query text holds other statements too, which makes them a block.
    pub is_in_batch: bool,
    pub key_plan: key_path::Cache,
}

pub enum Kind {
    Control(Control),
    /// Runs on a snapshot, and is run again if that proves stale.
    Work(Work),
    Session(Box<SessionCommand>),
    /// What is not built.
    Other(Box<Sql>),
}

pub enum Work {
    /// A query or an EXPLAIN.
    Read(Box<Sql>),
    /// With the name of its command.
    Write(Box<Sql>, &'static str),
    Define(Box<ddl::Definition>),
    Copy(Box<CopyFrom>),
    Call(Call),
    CopyTo(Box<CopyTo>),
    SetConstraints(dml::SetConstraints),
}

impl Kind {
    pub fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        if let Some(control) = Control::parse(parser)? {
            return Ok(Self::Control(control));
        }
        Ok(Self::Work(if let Some(copy) = CopyTo::parse(parser)? {
            Work::CopyTo(Box::new(copy))
        } else if let Some(copy) = CopyFrom::parse(parser)? {
            Work::Copy(Box::new(copy))
        } else if let Some(extra) = ddl::parse(parser)? {
            Work::Define(Box::new(extra))
        } else if let Some(call) = Call::parse(parser)? {
            Work::Call(call)
        } else if let Some(timing) = dml::SetConstraints::parse(parser)? {
            Work::SetConstraints(timing)
        } else if let Some(command) = SessionCommand::parse(parser)? {
            return Ok(Self::Session(Box::new(command)));
        } else {
            let sql = Box::new(parser.parse_statement().map_err(parse_error)?);
            match (dml::command(&sql), &*sql) {
                (Some(command), _) => Work::Write(sql, command),
                (None, Sql::Query(_) | Sql::Explain { .. }) => Work::Read(sql),
                _ => return Ok(Self::Other(sql)),
            }
        }))
    }

    pub fn into_statement(self, is_in_batch: bool, text: Arc<str>) -> Statement {
        let ends_transaction = matches!(&self, Self::Control(control) if control.ends_transaction());
        Statement {
            ends_transaction,
            rows_of: if let Self::Session(command) = &self { command.rows_of() } else { None },
            text,
            parsed: Arc::new(Parsed { kind: self, is_in_batch, key_plan: Default::default() }),
        }
    }
}

impl Parsed {
    pub fn of(statement: &Statement) -> Result<&Self> {
        statement
            .parsed
            .downcast_ref()
            .ok_or_else(|| SqlError::internal("the statement is not this session's"))
    }
}

impl Work {
    /// Reads a statement that stands inside another: a query, or one that changes rows.
    pub fn parse_query(parser: &mut Parser<'_>) -> Result<Self> {
        const STARTS: [&str; 9] =
            ["select", "with", "values", "table", "(", "insert", "update", "delete", "merge"];
        let words = ddl::Words(parser);
        if !STARTS.iter().any(|start| words.sees(start)) {
            return Err(words.unexpected());
        }
        match Kind::parse(parser)? {
            Kind::Work(work) => Ok(work),
            _ => Err(syntax_error("a query is needed here")),
        }
    }

    /// The name of its command, if a read-only transaction must refuse it.
    pub fn writing_command(&self) -> Option<&str> {
        match self {
            Self::Read(_) | Self::SetConstraints(_) | Self::Write(_, "LOCK TABLE") => None,
            Self::Write(_, command) => Some(command),
            Self::Define(extra) => Some(extra.command()),
            Self::Call(_) => Some("CALL"),
            Self::Copy(_) => Some("COPY FROM"),
            Self::CopyTo(copy) => copy.query.writing_command(),
        }
    }
}
