//! The table that files go into, and which of their columns goes into which of its own.

use anyhow::{Result, bail, ensure};
use kindred_catalog::SqlType;
use kindred_files::{Survey, plain_name};
use tokio_postgres::Transaction;
use tokio_postgres::error::SqlState;

use super::{ImportFlags, failure, say};
use crate::client::{explained, reported};

pub struct Target {
    /// As SQL spells it.
    pub table: String,
    /// The columns to fill, each with the position of its source in the survey.
    pub columns: Pairs,
}

type Pairs = Vec<(usize, (String, SqlType))>;

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Reads `shop.Trade` or `"Trade"` as SQL would, and spells it so that it can be nothing but a name.
fn table_name(given: &str) -> Result<String> {
    let mut is_quoted = false;
    let parts = given.split(move |character| {
        is_quoted ^= character == '"';
        character == '.' && !is_quoted
    });
    let unquoted = |part: &str| match part.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) => inner.replace("\"\"", "\""),
        None => part.to_ascii_lowercase(),
    };
    let parts: Vec<_> = parts.map(unquoted).collect();
    ensure!(parts.len() <= 2 && !parts.contains(&String::new()), "{given:?} is not a table's name");
    Ok(parts.iter().map(|part| quoted(part)).collect::<Vec<_>>().join("."))
}

impl Target {
    /// Creates the table if it is missing.
    pub async fn open(transaction: &Transaction<'_>, flags: &ImportFlags, survey: &Survey) -> Result<Self> {
        let table = table_name(&flags.table)?;
        let column = |column: &tokio_postgres::Column| {
            // An enum may have an OID of its own, and travels as text.
            let known = SqlType::from_oid(column.type_().oid()).unwrap_or(SqlType::Text);
            (column.name().to_owned(), known.with_modifier(column.type_modifier()))
        };
        transaction.batch_execute("SAVEPOINT looking").await.map_err(reported)?;
        let existing: Vec<_> = match transaction.prepare(&format!("SELECT * FROM {table}")).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => {
                transaction.batch_execute("ROLLBACK TO looking").await.map_err(reported)?;
                return Self::create(transaction, table, flags, survey).await;
            }
            described => described.map_err(reported)?.columns().iter().map(column).collect(),
        };
        if flags.affinity.is_some() {
            say(&format!(
                "Table {table} exists, and keeps its placement. ALTER TABLE ... SET (affinity = ...) changes that."
            ));
        }
        Ok(Self { columns: pair(survey, &existing, flags)?, table })
    }

    async fn create(
        transaction: &Transaction<'_>,
        table: String,
        flags: &ImportFlags,
        survey: &Survey,
    ) -> Result<Self> {
        let (columns, notes) = survey.infer().map_err(failure)?;
        notes.iter().for_each(|note| say(note));
        let list: Vec<_> =
            columns.iter().map(|(name, sql_type)| format!("{} {sql_type}", quoted(name))).collect();
        let placement = flags.affinity.iter().map(|names| {
            let names: Vec<_> = names.split(',').map(|name| quoted(&plain_name(name))).collect();
            format!(" WITH (affinity = '{}')", names.join(", ").replace('\'', "''"))
        });
        let statement = format!(
            "CREATE TABLE {table} (\n    {}\n){}",
            list.join(",\n    "),
            placement.collect::<String>()
        );
        say(&format!("{statement};"));
        transaction.batch_execute(&statement).await.map_err(reported)?;
        Ok(Self { table, columns: columns.into_iter().enumerate().collect() })
    }
}

/// Pairs columns by name, whatever their letter case and punctuation, or by position if the files name none.
fn pair(survey: &Survey, existing: &[(String, SqlType)], flags: &ImportFlags) -> Result<Pairs> {
    let letters = |name: &str| plain_name(name).replace('_', "");
    let spellings: Vec<_> = existing.iter().map(|(name, _)| letters(name)).collect();
    let (mut paired, mut extra) = (Pairs::new(), Vec::new());
    for (position, name) in survey.names().enumerate() {
        let wanted = letters(name);
        let alike: Vec<_> = existing
            .iter()
            .zip(&spellings)
            .filter(|(_, spelling)| **spelling == wanted)
            .map(|(column, _)| column)
            .collect();
        let found = match alike[..] {
            _ if !survey.has_names() => existing.get(position),
            [only] => Some(only),
            _ => alike.iter().copied().find(|(known, _)| known == name),
        };
        match found.filter(|(name, _)| paired.iter().all(|(_, (taken, _))| taken != name)) {
            Some(column) => paired.push((position, column.clone())),
            None => extra.push(name),
        }
    }
    let known = || existing.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    if paired.is_empty() || !extra.is_empty() && !flags.ignore_extra {
        let hint = match paired.is_empty() {
            true => "Add --header false if the first row is data, or --skip N if the header is further down.",
            false => "Add the columns to the table, or --ignore-extra to leave them out.",
        };
        let message = format!("table {} has no column for {}", flags.table, extra.join(", "));
        bail!(explained(&message, None, Some(&format!("Its columns are {}.", known())), Some(hint)));
    }
    let absent = existing
        .iter()
        .map(|(name, _)| name.as_str())
        .filter(|name| paired.iter().all(|(_, (taken, _))| taken != name));
    if let absent @ [_, ..] = &absent.collect::<Vec<_>>()[..] {
        say(&format!("Columns that the files lack get their defaults: {}.", absent.join(", ")));
    }
    Ok(paired)
}
