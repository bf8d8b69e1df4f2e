//! The statement `COPY ... TO`.

use datafusion::sql::sqlparser::ast::ObjectName;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser};
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlType};
use kindred_planner::sql::{self, identifier, parse_error};

use super::encoder::Encoder;
use super::format::{Argument, Format, Kind};
use super::statement::{file, options, unreferenced};
use crate::ddl::Words;
use crate::names::repeated_column;
use crate::parsed::Work;

pub struct CopyTo {
    pub query: Work,
    /// The table that `query` reads, if the statement named one.
    pub table: Option<ObjectName>,
    /// `None` for the client.
    pub file: Option<String>,
    format: Format,
}

impl CopyTo {
    /// Reads nothing if the statement is of another kind.
    pub fn parse(parser: &mut Parser<'_>) -> Result<Option<Self>> {
        let of_table = |parser: &mut Parser<'_>| {
            parser.expect_keyword_is(Keyword::COPY)?;
            let table = parser.parse_object_name(false)?;
            let columns = parser.parse_parenthesized_column_list(IsOptional::Optional, false)?;
            parser.expect_keyword_is(Keyword::TO).map(|()| (table, columns))
        };
        let (query, table) = if !Words(parser).sees("copy") {
            return Ok(None);
        } else if Words(parser).take("copy (") {
            let query = Work::parse_query(parser)?;
            Words(parser).expect(") to").map(|()| (query, None))?
        } else if let Some((table, columns)) = parser.maybe_parse(of_table).map_err(parse_error)? {
            let mut names: Vec<_> = columns.iter().map(identifier).collect();
            let list: Vec<_> =
                names.iter().map(|name| format!("\"{}\"", name.replace('"', "\"\""))).collect();
            names.sort();
            if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
                return Err(repeated_column(&pair[0]));
            }
            let list = if list.is_empty() { "*".to_owned() } else { list.join(", ") };
            (
                sql::parse_each(&format!("SELECT {list} FROM {table}"), Work::parse_query)?.remove(0),
                Some(table),
            )
        } else {
            return Ok(None);
        };
        let file = file(parser)?;
        let mut options = options(parser).map_err(parse_error)?;
        let is_parquet = file.as_ref().is_some_and(|file| file.to_lowercase().ends_with(".parquet"));
        if is_parquet && options.iter().all(|(name, _)| name != "format") {
            options.push(("format".to_owned(), Argument::Text("parquet".to_owned())));
        }
        Ok(Some(Self { query, table, file, format: Format::new(&options, false)? }))
    }

    pub fn is_parquet(&self) -> bool {
        self.format.kind == Kind::Parquet
    }

    pub fn is_binary(&self) -> bool {
        matches!(self.format.kind, Kind::Binary | Kind::Parquet)
    }

    pub fn encoder(&self, columns: Vec<(String, SqlType)>, zone: Zone) -> Result<Encoder> {
        let is_forced = match &self.format.force_quote {
            Argument::Columns(names) => {
                if let Some(stray) = names.iter().find(|&name| columns.iter().all(|(known, _)| known != name))
                {
                    return Err(unreferenced("FORCE_QUOTE", stray));
                }
                columns.iter().map(|(name, _)| names.contains(name)).collect()
            }
            other => vec![matches!(other, Argument::AllColumns); columns.len()],
        };
        Ok(Encoder { format: self.format.clone(), columns, is_forced, zone, is_framed: self.file.is_none() })
    }
}
