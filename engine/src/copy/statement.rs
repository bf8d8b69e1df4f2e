//! The COPY statement, and its binding to a table.

use datafusion::sql::sqlparser::ast::{
    self, CopyLegacyCsvOption, CopyLegacyOption, CopyOption, CopySource, CopyTarget, Ident, ObjectName,
};
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState, Table};
use kindred_planner::sql::identifier;

use super::format::{Argument, Format};
use super::parser::{BlockParser, FileColumn};
use super::splitter::Splitter;

/// A `COPY table [(columns)] FROM STDIN` whose options have been checked.
#[derive(Clone, Debug)]
pub struct CopyFrom {
    pub table: ObjectName,
    /// Empty for all of the table's columns.
    columns: Vec<String>,
    format: Format,
}

impl CopyFrom {
    /// Refuses every other form of COPY.
    pub fn from_statement(statement: &ast::Statement) -> Result<Self> {
        let ast::Statement::Copy {
            source: CopySource::Table { table_name, columns },
            to: false,
            target,
            options,
            legacy_options,
            ..
        } = statement
        else {
            return Err(SqlError::unsupported("COPY TO"));
        };
        if *target != CopyTarget::Stdin {
            return Err(SqlError::unsupported("COPY from a file or program on the server")
                .hint("Use COPY FROM STDIN, or psql's \\copy."));
        }
        let text = |value: &dyn ToString| Argument::Text(value.to_string());
        let names = |names: &[Ident]| Argument::Columns(names.iter().map(identifier).collect());
        let mut list: Vec<_> = options
            .iter()
            .map(|option| match option {
                CopyOption::Format(name) => ("format", text(&identifier(name))),
                CopyOption::Freeze(value) => ("freeze", text(value)),
                CopyOption::Delimiter(value) => ("delimiter", text(value)),
                CopyOption::Null(value) => ("null", text(value)),
                CopyOption::Header(value) => ("header", text(value)),
                CopyOption::Quote(value) => ("quote", text(value)),
                CopyOption::Escape(value) => ("escape", text(value)),
                CopyOption::ForceQuote(value) => ("force_quote", names(value)),
                CopyOption::ForceNotNull(value) => ("force_not_null", names(value)),
                CopyOption::ForceNull(value) => ("force_null", names(value)),
                CopyOption::Encoding(value) => ("encoding", text(value)),
            })
            .collect();
        for option in legacy_options {
            match option {
                CopyLegacyOption::Binary => list.push(("format", text(&"binary"))),
                CopyLegacyOption::Delimiter(value) => list.push(("delimiter", text(value))),
                CopyLegacyOption::Null(value) => list.push(("null", text(value))),
                CopyLegacyOption::Header => list.push(("header", Argument::None)),
                CopyLegacyOption::Csv(options) => {
                    list.push(("format", text(&"csv")));
                    list.extend(options.iter().map(|option| match option {
                        CopyLegacyCsvOption::Header => ("header", Argument::None),
                        CopyLegacyCsvOption::Quote(value) => ("quote", text(value)),
                        CopyLegacyCsvOption::Escape(value) => ("escape", text(value)),
                        CopyLegacyCsvOption::ForceQuote(value) => ("force_quote", names(value)),
                        CopyLegacyCsvOption::ForceNotNull(value) => ("force_not_null", names(value)),
                    }));
                }
                other => return Err(SqlError::unsupported(format_args!("COPY option {other}"))),
            }
        }
        let list: Vec<_> = list.into_iter().map(|(name, argument)| (name.to_owned(), argument)).collect();
        Ok(Self {
            table: table_name.clone(),
            columns: columns.iter().map(identifier).collect(),
            format: Format::new(&list)?,
        })
    }

    /// `zone` and `now` (microseconds since 1970) give dates and times their meaning.
    pub fn open(&self, table: &Table, zone: Zone, now: i64) -> Result<(Splitter, BlockParser)> {
        let positions = match self.columns.as_slice() {
            [] => (0..table.columns.len()).collect(),
            names => positions_of(names, table)?,
        };
        let forced = |option: &str, argument: &Argument| match argument {
            Argument::AllColumns => Ok(positions.clone()),
            Argument::Columns(names) => {
                let forced = positions_of(names, table)?;
                match forced.iter().position(|position| !positions.contains(position)) {
                    None => Ok(forced),
                    Some(index) => Err(SqlError::new(
                        SqlState::INVALID_COLUMN_REFERENCE,
                        format!("{option} column \"{}\" not referenced by COPY", names[index]),
                    )),
                }
            }
            Argument::None | Argument::Text(_) => Ok(Vec::new()),
        };
        let force_null = forced("FORCE_NULL", &self.format.force_null)?;
        let force_not_null = forced("FORCE_NOT_NULL", &self.format.force_not_null)?;
        let columns = positions.iter().map(|&position| FileColumn {
            position,
            column: table.columns[position].clone(),
            force_null: force_null.contains(&position),
            force_not_null: force_not_null.contains(&position),
        });
        let parser = BlockParser::new(table, columns.collect(), self.format.clone(), zone, now);
        Ok((Splitter::new(table.name.clone(), self.format.syntax), parser))
    }
}

fn positions_of(names: &[String], table: &Table) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for name in names {
        let position = table.position(name).ok_or_else(|| {
            let message = format!("column \"{name}\" of relation \"{}\" does not exist", table.name);
            SqlError::new(SqlState::UNDEFINED_COLUMN, message)
        })?;
        if positions.contains(&position) {
            return Err(SqlError::new(
                SqlState::DUPLICATE_COLUMN,
                format!("column \"{name}\" specified more than once"),
            ));
        }
        positions.push(position);
    }
    Ok(positions)
}
