//! A table's options: its affinity, its backups and whether it is replicated.

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{ColumnId, Placement, Result, SqlError, SqlState, Table};
use kindred_planner::sql::identifier;

use super::draft::{Draft, key_columns, positions};
use super::syntax::TableOption;
use crate::settings::boolean;

pub const BACKUPS_DEFAULT: u8 = 1;
/// The starts of PostgreSQL's options about pages on disk, which cannot change an answer.
const HINTS: [&str; 6] =
    ["fillfactor", "autovacuum_", "vacuum_", "toast.", "toast_tuple_target", "parallel_workers"];

#[derive(PartialEq)]
pub(super) enum Wanted {
    /// By the primary key, or spread if there is none.
    ByKey,
    Affinity(Vec<ColumnId>),
    Replicated,
}

impl Wanted {
    pub fn of(table: &Table) -> Self {
        match &table.placement {
            Placement::Replicated => Self::Replicated,
            Placement::Affinity(columns) if table.placement_is_declared => {
                Self::Affinity(columns.iter().map(|&at| table.columns[at].id).collect())
            }
            _ => Self::ByKey,
        }
    }

    pub fn settle(&self, table: &mut Table) {
        table.placement_is_declared = *self != Self::ByKey;
        table.placement = match (self, &table.primary_key) {
            (Self::Replicated, _) => Placement::Replicated,
            (Self::Affinity(columns), _) => Placement::Affinity(positions(table, columns)),
            (Self::ByKey, Some(key)) => Placement::Affinity(key.columns.clone()),
            (Self::ByKey, None) => Placement::Spread,
        };
    }
}

impl Draft {
    pub fn set_options(&mut self, options: &[TableOption]) -> Result<()> {
        for (number, (name, value)) in options.iter().enumerate() {
            let invalid = || bad_option(format!("invalid value for option \"{name}\": \"{value}\""));
            match name.as_str() {
                _ if options[..number].iter().any(|(earlier, _)| earlier == name) => {
                    return Err(bad_option(format!("parameter \"{name}\" specified more than once")));
                }
                "affinity" => {
                    let names = column_list(value).ok_or_else(invalid)?;
                    self.placement = Wanted::Affinity(key_columns(&self.table, &names, "affinity")?);
                }
                "backups" => {
                    self.table.backups =
                        value.parse().map_err(|_| invalid().detail("Valid values are 0 to 255."))?;
                }
                "replicated" if boolean(value).ok_or_else(invalid)? => {
                    (self.placement, self.table.backups) = (Wanted::Replicated, BACKUPS_DEFAULT);
                }
                _ => self.reset_option(name)?,
            }
        }
        let has = |wanted: &str| options.iter().find(|(name, _)| name == wanted);
        let is_replicated = self.placement == Wanted::Replicated
            || has("replicated").is_some_and(|(_, value)| boolean(value) == Some(true));
        if is_replicated && has("affinity").or(has("backups")).is_some() {
            return Err(bad_option("a replicated table takes no affinity and no backups")
                .detail("Every member holds all its rows."));
        }
        Ok(())
    }

    pub fn reset_option(&mut self, name: &str) -> Result<()> {
        match (name, &self.placement) {
            ("affinity", Wanted::Affinity(_)) | ("replicated", Wanted::Replicated) => {
                self.placement = Wanted::ByKey
            }
            ("backups", _) => self.table.backups = BACKUPS_DEFAULT,
            ("affinity" | "replicated", _) => {}
            _ if HINTS.iter().any(|hint| name.starts_with(hint)) => {}
            _ => {
                let error = bad_option(format!("unrecognized parameter \"{name}\""));
                return Err(error.hint("A table takes affinity, backups and replicated."));
            }
        }
        Ok(())
    }

    /// Applies `kindred.default_affinity` to a new table that declares no placement.
    pub fn place_by_default(&mut self, setting: &str) {
        let columns =
            column_list(setting).and_then(|names| key_columns(&self.table, &names, "affinity").ok());
        if let (Wanted::ByKey, Some(columns)) = (&self.placement, columns) {
            self.placement = Wanted::Affinity(columns);
        }
    }

    /// Fails for a column that the table declares as its affinity.
    pub fn check_affinity_keeps(&self) -> Result<()> {
        let (Wanted::Affinity(columns), Some(old)) = (&self.placement, &self.old) else { return Ok(()) };
        let is_lost = |id: &&ColumnId| self.table.position_of(**id).is_none();
        let Some(at) = columns.iter().find(is_lost).and_then(|&id| old.position_of(id)) else {
            return Ok(());
        };
        let message =
            format!("cannot drop affinity column \"{}\" of table \"{}\"", old.columns[at].name, old.name);
        Err(SqlError::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
            .detail("Its values decide which partition holds each row.")
            .hint("Choose another column first, with ALTER TABLE ... SET (affinity = ...)."))
    }
}

/// The names in a text such as `shop, "Shelf"`, folded as in SQL.
fn column_list(text: &str) -> Option<Vec<String>> {
    let mut parser = Parser::new(&PostgreSqlDialect {}).try_with_sql(text).ok()?;
    let names = parser.parse_comma_separated(Parser::parse_identifier).ok()?;
    (parser.peek_token().token == Token::EOF).then(|| names.iter().map(identifier).collect())
}

fn bad_option(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}
