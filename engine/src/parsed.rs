//! A statement between parsing and running. A prepared one lasts, so it is the place to cache a plan.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::Statement as Sql;
use datafusion::sql::sqlparser::parser::Parser;
use kindred_catalog::{Result, SqlError};
use kindred_planner::sql::parse_error;
use kindred_wire::Statement;

use crate::control::Control;
use crate::copy::CopyFrom;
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
    /// SET, SHOW and whatever else reads no table.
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
    SetConstraints(dml::SetConstraints),
}

impl Kind {
    pub fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        if let Some(control) = Control::parse(parser)? {
            return Ok(Self::Control(control));
        }
        Ok(Self::Work(if let Some(copy) = CopyFrom::parse(parser)? {
            Work::Copy(Box::new(copy))
        } else if let Some(extra) = ddl::parse(parser)? {
            Work::Define(Box::new(extra))
        } else if let Some(call) = Call::parse(parser)? {
            Work::Call(call)
        } else if let Some(timing) = dml::SetConstraints::parse(parser)? {
            Work::SetConstraints(timing)
        } else {
            let sql = Box::new(parser.parse_statement().map_err(parse_error)?);
            match (dml::command(&sql), &*sql) {
                (Some(command), _) => Work::Write(sql, command),
                (None, Sql::Query(_) | Sql::Explain { .. }) => Work::Read(sql),
                _ => return Ok(Self::Other(sql)),
            }
        }))
    }

    pub fn into_statement(self, is_in_batch: bool) -> Statement {
        let ends_transaction = matches!(&self, Self::Control(control) if control.ends_transaction());
        Statement {
            ends_transaction,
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
    /// The name of its command, if a read-only transaction must refuse it.
    pub fn writing_command(&self) -> Option<&str> {
        match self {
            Self::Read(_) | Self::SetConstraints(_) | Self::Write(_, "LOCK TABLE") => None,
            Self::Write(_, command) => Some(command),
            Self::Define(extra) => Some(extra.command()),
            Self::Call(_) => Some("CALL"),
            Self::Copy(_) => Some("COPY FROM"),
        }
    }
}
