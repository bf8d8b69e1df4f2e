//! SET, RESET and SHOW: from their syntax to a session's settings.

use datafusion::sql::sqlparser::ast::{ContextModifier, Expr, Ident, Reset, Set};
use kindred_catalog::{Result, SqlError};
use kindred_planner::sql::identifier;

use crate::names::{option_text, parts, quoted};
use crate::settings::Settings;

pub fn is_local(set: &Set) -> bool {
    matches!(
        set,
        Set::SingleAssignment { scope: Some(ContextModifier::Local), .. }
            | Set::SetTimeZone { local: true, .. }
    )
}

pub fn set(settings: &mut Settings, set: &Set) -> Result<()> {
    let (name, value) = match set {
        Set::SingleAssignment { scope, hivevar: false, variable, values }
            if *scope != Some(ContextModifier::Global) =>
        {
            let name = setting_name(parts(variable)?);
            let value = value(&name, values, &["default"])?;
            (name, value)
        }
        Set::SetTimeZone { value: zone, .. } => {
            ("timezone".to_owned(), value("timezone", std::slice::from_ref(zone), &["default", "local"])?)
        }
        Set::SetNames { charset_name, .. } => {
            ("client_encoding".to_owned(), Some(charset_name.value.clone()))
        }
        _ => return Err(SqlError::unsupported("this form of SET")),
    };
    settings.set(&name, value.as_deref(), is_local(set))
}

pub fn reset(settings: &mut Settings, reset: &Reset) -> Result<()> {
    match reset {
        Reset::ALL => settings.reset_all(),
        Reset::ConfigurationParameter(name) => settings.set(&setting_name(parts(name)?), None, false)?,
    }
    Ok(())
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
fn value(setting: &str, values: &[Expr], defaults: &[&str]) -> Result<Option<String>> {
    let item =
        |value| option_text(value).map(|text| if setting == "search_path" { quoted(&text) } else { text });
    match values {
        [Expr::Identifier(word)]
            if word.quote_style.is_none() && defaults.contains(&identifier(word).as_str()) =>
        {
            Ok(None)
        }
        _ => Ok(Some(values.iter().map(item).collect::<Result<Vec<_>>>()?.join(", "))),
    }
}
