//! SET, RESET and SHOW: from their syntax to a session's settings.

use datafusion::sql::sqlparser::ast::{
    ContextModifier, Expr, Ident, Reset, Set, TransactionAccessMode, TransactionIsolationLevel,
    TransactionMode,
};
use kindred_catalog::{Result, SqlError};
use kindred_planner::sql::identifier;

use crate::names::{option_text, parts};
use crate::settings::Settings;

pub fn set(settings: &mut Settings, set: &Set) -> Result<()> {
    match set {
        Set::SingleAssignment { scope, hivevar: false, variable, values }
            if *scope != Some(ContextModifier::Global) =>
        {
            let is_local = *scope == Some(ContextModifier::Local);
            settings.set(&setting_name(parts(variable)?), value(values, &["default"])?.as_deref(), is_local)
        }
        Set::SetTimeZone { local, value: zone } => settings.set(
            "timezone",
            value(std::slice::from_ref(zone), &["default", "local"])?.as_deref(),
            *local,
        ),
        Set::SetNames { charset_name, .. } => {
            settings.set("client_encoding", Some(&charset_name.value), false)
        }
        Set::SetTransaction { modes, snapshot: None, session: true } => match read_only(modes)? {
            Some(is_on) => settings.set("default_transaction_read_only", Some(&is_on.to_string()), false),
            None => Ok(()),
        },
        Set::SetTransaction { modes, snapshot: None, session: false } => set_modes(settings, modes),
        _ => Err(SqlError::unsupported("this form of SET")),
    }
}

pub fn reset(settings: &mut Settings, reset: &Reset) -> Result<()> {
    match reset {
        Reset::ALL => settings.reset_all(),
        Reset::ConfigurationParameter(name) => settings.set(&setting_name(parts(name)?), None, false)?,
    }
    Ok(())
}

/// Applies the modes of BEGIN or SET TRANSACTION.
pub fn set_modes(settings: &mut Settings, modes: &[TransactionMode]) -> Result<()> {
    read_only(modes)?
        .map_or(Ok(()), |is_on| settings.set("transaction_read_only", Some(&is_on.to_string()), true))
}

/// The setting that SHOW names.
pub fn shown(words: &[Ident]) -> Result<String> {
    match setting_name(words.iter().map(identifier).collect()) {
        name if name == "all" => Err(SqlError::unsupported("SHOW ALL")),
        name => Ok(name),
    }
}

fn setting_name(words: Vec<String>) -> String {
    match words.join(".").to_lowercase().as_str() {
        "time.zone" => "timezone",
        "transaction.isolation.level" => "transaction_isolation",
        name => name,
    }
    .to_owned()
}

/// `None` if the value is one of the bare words that mean the default.
fn value(values: &[Expr], defaults: &[&str]) -> Result<Option<String>> {
    match values {
        [Expr::Identifier(word)]
            if word.quote_style.is_none() && defaults.contains(&identifier(word).as_str()) =>
        {
            Ok(None)
        }
        _ => Ok(Some(values.iter().map(option_text).collect::<Result<Vec<_>>>()?.join(", "))),
    }
}

/// What the modes say of writing, if anything.
fn read_only(modes: &[TransactionMode]) -> Result<Option<bool>> {
    use TransactionIsolationLevel::{ReadCommitted, ReadUncommitted};
    modes.iter().try_fold(None, |read_only, mode| match mode {
        TransactionMode::AccessMode(access) => Ok(Some(*access == TransactionAccessMode::ReadOnly)),
        TransactionMode::IsolationLevel(ReadCommitted | ReadUncommitted) => Ok(read_only),
        TransactionMode::IsolationLevel(level) => {
            Err(SqlError::unsupported(format_args!("isolation level {level}")))
        }
    })
}
