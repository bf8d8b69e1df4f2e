//! `set_config`. A plan runs apart from its session, so it changes a copy of the settings, and the
//! session repeats the changes once the statement is over.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use kindred_catalog::Result;
use kindred_catalog::{SqlError, SqlState};
use kindred_planner::sql::unrecognized_setting;

use crate::settings::Settings;

pub struct Configured {
    settings: Settings,
    /// The last value of each setting, by whether it is local. So local ones are repeated last.
    changes: BTreeMap<(bool, String), Option<String>>,
}

impl Configured {
    pub fn new(settings: Settings) -> Self {
        Self { settings, changes: BTreeMap::new() }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Takes the columns of `set_config`'s arguments, and returns the new values.
    pub fn set(&mut self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let (names, values) = (arguments[0].as_string::<i32>(), arguments[1].as_string::<i32>());
        let set = |((name, value), is_local): ((Option<&str>, Option<&str>), Option<bool>)| {
            let unnamed = || SqlError::new(SqlState::NULL_VALUE_NOT_ALLOWED, "SET requires parameter name");
            let (name, is_local) = (name.ok_or_else(unnamed)?.to_lowercase(), is_local.unwrap_or_default());
            let before = self.settings.modes;
            self.settings.set(&name, value, is_local)?;
            self.settings.modes.check_late_change(before, "must be called before any query")?;
            self.changes.remove(&(true, name.clone()));
            self.changes.insert((is_local, name.clone()), value.map(str::to_owned));
            Ok(self.settings.get(&name).map(str::to_owned))
        };
        Ok(Arc::new(
            names
                .iter()
                .zip(values)
                .zip(arguments[2].as_boolean())
                .map(set)
                .collect::<Result<StringArray>>()?,
        ))
    }

    pub fn repeat_on(self, settings: &mut Settings) -> Result<()> {
        self.changes
            .iter()
            .try_for_each(|((is_local, name), value)| settings.set(name, value.as_deref(), *is_local))
    }
}

/// `current_setting`, where the binder could not fold it.
pub fn read(settings: &Settings, arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let read = |(row, name): (usize, Option<&str>)| {
        let Some(name) = name.filter(|_| arguments.iter().all(|argument| argument.is_valid(row))) else {
            return Ok(None);
        };
        match settings.get(&name.to_lowercase()) {
            None if !arguments.get(1).is_some_and(|flags| flags.as_boolean().value(row)) => {
                Err(unrecognized_setting(name))
            }
            value => Ok(value),
        }
    };
    Ok(Arc::new(
        arguments[0].as_string::<i32>().iter().enumerate().map(read).collect::<Result<StringArray>>()?,
    ))
}
