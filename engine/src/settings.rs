//! A session's settings. As in PostgreSQL, a change lasts only if its transaction commits.
//!
//! Invariant: a setting holds only values that Kindred honours. Any other is refused.

mod imitated;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_cluster::Isolation;
use kindred_planner::sql::unrecognized_setting as unrecognized;

/// The settings that belong to one transaction. Each starts as the setting with `default_` before its name.
pub const ISOLATION: &str = "transaction_isolation";
pub const READ_ONLY: &str = "transaction_read_only";
pub const DEFERRABLE: &str = "transaction_deferrable";
pub const LEVELS: [(&str, Isolation); 4] = [
    ("read committed", Isolation::ReadCommitted),
    ("read uncommitted", Isolation::ReadCommitted),
    ("repeatable read", Isolation::RepeatableRead),
    ("serializable", Isolation::Serializable),
];

/// Custom settings, such as `app.tenant`, that one session may hold.
const CUSTOMS_MAX: usize = 1000;
/// In rising order of weight.
const MESSAGE_LEVELS: [&str; 9] =
    ["debug5", "debug4", "debug3", "debug2", "debug1", "log", "notice", "warning", "error"];

struct Setting {
    name: &'static str,
    default: &'static str,
    /// Whether clients are told of its value, and of each change.
    is_reported: bool,
    accepts: Accepts,
}

enum Accepts {
    Nothing,
    Anything,
    /// Only the default, in these further spellings.
    Default(&'static [&'static str]),
    /// What the function lets through, spelt as it returns it.
    Checked(fn(&str) -> Option<String>),
    /// The same, where any other value is one that PostgreSQL has and Kindred lacks.
    Built(fn(&str) -> Option<String>),
}

const fn setting(name: &'static str, default: &'static str, is_reported: bool, accepts: Accepts) -> Setting {
    Setting { name, default, is_reported, accepts }
}

static SETTINGS: &[Setting] = &[
    setting("application_name", "", true, Accepts::Anything),
    setting("client_encoding", "UTF8", true, Accepts::Built(encoding)),
    setting("client_min_messages", "notice", false, Accepts::Checked(message_level)),
    setting(
        "DateStyle",
        "ISO, MDY",
        true,
        Accepts::Default(&["iso", "mdy", "iso,mdy", "mdy, iso", "iso, us", "iso,us", "us"]),
    ),
    setting("default_transaction_deferrable", "off", false, Accepts::Checked(switch)),
    setting("default_transaction_isolation", "read committed", false, Accepts::Checked(isolation_level)),
    setting("default_transaction_read_only", "off", true, Accepts::Checked(switch)),
    setting("extra_float_digits", "1", false, Accepts::Built(shortest_float_digits)),
    setting("idle_in_transaction_session_timeout", "0", false, Accepts::Checked(timeout)),
    setting("idle_session_timeout", "0", false, Accepts::Checked(timeout)),
    setting("integer_datetimes", "on", true, Accepts::Nothing),
    setting("IntervalStyle", "postgres", true, Accepts::Default(&[])),
    setting("is_superuser", "on", true, Accepts::Nothing),
    setting("kindred.default_affinity", "", false, Accepts::Anything),
    setting("kindred.show_placement", "on", false, Accepts::Checked(switch)),
    setting("lock_timeout", "0", false, Accepts::Checked(timeout)),
    setting("max_identifier_length", "63", false, Accepts::Nothing),
    setting("role", "none", false, Accepts::Anything),
    setting("row_security", "on", false, Accepts::Checked(switch)),
    setting("session_authorization", "", true, Accepts::Anything),
    setting("search_path", "public", true, Accepts::Anything),
    setting("server_encoding", "UTF8", true, Accepts::Nothing),
    setting("server_version", "18.0", true, Accepts::Nothing),
    setting("server_version_num", "180000", false, Accepts::Nothing),
    setting("standard_conforming_strings", "on", true, Accepts::Default(&["true", "yes", "1"])),
    setting("statement_timeout", "0", false, Accepts::Checked(timeout)),
    setting("TimeZone", "UTC", true, Accepts::Checked(|name| Some(Zone::parse(name).ok()?.to_string()))),
    setting("transaction_timeout", "0", false, Accepts::Checked(timeout)),
    setting(DEFERRABLE, "off", false, Accepts::Checked(switch)),
    setting(ISOLATION, "read committed", false, Accepts::Checked(isolation_level)),
    setting(READ_ONLY, "off", false, Accepts::Checked(switch)),
];

/// The settings of one transaction.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Modes {
    /// A position in `LEVELS`.
    pub level: usize,
    pub is_read_only: bool,
    /// It changes nothing, since a reader never has to wait for a safe snapshot.
    pub is_deferrable: bool,
}

impl Modes {
    pub fn isolation(self) -> Isolation {
        LEVELS[self.level].1
    }

    /// Fails if they differ from `before` in a way that a transaction allows only at its start.
    pub fn check_late_change(self, before: Self, when: &str) -> Result<()> {
        let mode = if self.level != before.level {
            "ISOLATION LEVEL"
        } else if before.is_read_only && !self.is_read_only {
            "READ WRITE"
        } else if self.is_deferrable != before.is_deferrable {
            "[NOT] DEFERRABLE"
        } else {
            return Ok(());
        };
        Err(SqlError::new(SqlState::ACTIVE_SQL_TRANSACTION, format!("SET TRANSACTION {mode} {when}")))
    }

    fn get(self, name: &str) -> Option<&'static str> {
        match name {
            ISOLATION => Some(LEVELS[self.level].0),
            READ_ONLY => Some(on_or_off(self.is_read_only)),
            DEFERRABLE => Some(on_or_off(self.is_deferrable)),
            _ => None,
        }
    }

    fn set(&mut self, name: &str, value: &str) {
        match name {
            ISOLATION => {
                self.level = LEVELS.iter().position(|(level, _)| *level == value).unwrap_or_default()
            }
            READ_ONLY => self.is_read_only = value == "on",
            DEFERRABLE => self.is_deferrable = value == "on",
            _ => {}
        }
    }
}

/// The settings that differ from their defaults. Those that every statement needs are kept parsed too.
#[derive(Clone, Default)]
struct Values {
    /// By name in lower case.
    texts: BTreeMap<String, String>,
    default_modes: Modes,
    zone: Option<Zone>,
    statement_timeout: Option<Duration>,
    lock_timeout: Option<Duration>,
    idle_timeout: Option<Duration>,
    idle_session_timeout: Option<Duration>,
    transaction_timeout: Option<Duration>,
}

impl Values {
    fn get(&self, name: &str) -> Option<&str> {
        self.texts.get(name).map(String::as_str).or_else(|| known(name).map(|setting| setting.default))
    }

    fn insert(&mut self, name: &str, value: &str) {
        let timeout = || milliseconds(value).filter(|&limit| limit > 0).map(Duration::from_millis);
        match name {
            "timezone" => self.zone = Zone::parse(value).ok(),
            "statement_timeout" => self.statement_timeout = timeout(),
            "lock_timeout" => self.lock_timeout = timeout(),
            "idle_in_transaction_session_timeout" => self.idle_timeout = timeout(),
            "idle_session_timeout" => self.idle_session_timeout = timeout(),
            "transaction_timeout" => self.transaction_timeout = timeout(),
            _ => self.default_modes.set(name.strip_prefix("default_").unwrap_or_default(), value),
        }
        self.texts.insert(name.to_owned(), value.to_owned());
    }
}

#[derive(Clone, Default)]
pub struct Settings {
    /// What RESET returns to.
    at_start: Arc<Values>,
    committed: Arc<Values>,
    /// With the transaction's SET, but without its SET LOCAL.
    on_commit: Arc<Values>,
    current: Arc<Values>,
    reported: Option<Arc<Values>>,
    /// A custom setting that has ever been set reads as empty from then on, as in PostgreSQL.
    customs: Arc<BTreeSet<String>>,
    is_superuser: bool,
    pub modes: Modes,
}

pub struct Shown<'a> {
    pub name: &'a str,
    pub value: &'a str,
    pub default: &'a str,
    pub reset_value: &'a str,
    pub is_fixed: bool,
}

/// The settings at a savepoint.
pub struct SavedSettings {
    on_commit: Arc<Values>,
    current: Arc<Values>,
    pub modes: Modes,
}

/// The values in force at one moment, which a cached plan may have built in.
pub struct Edition(Arc<Values>);

impl Settings {
    pub fn edition(&self) -> Edition {
        Edition(self.current.clone())
    }

    pub fn is(&self, edition: &Edition) -> bool {
        Arc::ptr_eq(&self.current, &edition.0)
    }

    pub fn new(startup: &[(String, String)]) -> Result<Self> {
        let mut settings = Self::default();
        startup.iter().try_for_each(|(name, value)| settings.set(name, Some(value), false))?;
        settings.commit();
        settings.at_start = settings.committed.clone();
        Ok(settings)
    }

    /// It follows the current role, and so is no part of any transaction.
    pub fn show_superuser(&mut self, is_superuser: bool) {
        if std::mem::replace(&mut self.is_superuser, is_superuser) != is_superuser {
            self.reported = None;
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        if name == "is_superuser" {
            return Some(on_or_off(self.is_superuser));
        }
        self.modes.get(name).or_else(|| self.current.get(name)).or_else(|| self.customs.get(name).map(|_| ""))
    }

    /// By name. Custom ones are left out, as in PostgreSQL.
    pub fn all(&self) -> Vec<Shown<'_>> {
        let shown = |setting: &'static Setting| {
            let name = setting.name.to_lowercase();
            Shown {
                name: setting.name,
                value: self.get(&name).unwrap_or_default(),
                default: setting.default,
                reset_value: self.at_start.get(&name).unwrap_or_default(),
                is_fixed: matches!(setting.accepts, Accepts::Nothing),
            }
        };
        let mut all: Vec<_> = table().map(shown).collect();
        all.sort_by_cached_key(|shown| shown.name.to_lowercase());
        all
    }

    /// The setting's name as PostgreSQL spells it, and its value.
    pub fn show<'a>(&'a self, name: &'a str) -> Result<(&'a str, &'a str)> {
        let value = self.get(name).ok_or_else(|| unrecognized(name))?;
        Ok((known(name).map_or(name, |setting| setting.name), value))
    }

    /// Sets a value, or with none resets it.
    pub fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let name = name.to_lowercase();
        let is_mode = self.modes.get(&name).is_some();
        if is_mode && value.is_none() {
            let message = format!("parameter \"{name}\" cannot be reset");
            return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let value = value.or(self.at_start.get(&name)).unwrap_or_default();
        let value = match known(&name) {
            Some(setting) => setting.check(value)?,
            None if !name.contains('.') || name.starts_with("kindred.") => return Err(unrecognized(&name)),
            None => value.to_owned(),
        };
        if is_mode {
            self.modes.set(&name, &value);
            return Ok(());
        }
        if known(&name).is_none() && !self.customs.contains(&name) {
            if self.customs.len() >= CUSTOMS_MAX {
                let message = format!("a session can hold at most {CUSTOMS_MAX} custom settings");
                return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            Arc::make_mut(&mut self.customs).insert(name.clone());
        }
        if !is_local {
            Arc::make_mut(&mut self.on_commit).insert(&name, &value);
        }
        Arc::make_mut(&mut self.current).insert(&name, &value);
        Ok(())
    }

    /// Leaves the settings named in `kept` as they are.
    pub fn reset_all(&mut self, kept: &[&str]) {
        for values in [&mut self.on_commit, &mut self.current] {
            let old = std::mem::replace(values, self.at_start.clone());
            for name in kept.iter().filter(|name| old.get(name) != self.at_start.get(name)) {
                Arc::make_mut(values).insert(name, old.get(name).unwrap_or_default());
            }
        }
    }

    pub fn commit(&mut self) {
        share(&mut self.committed, &self.on_commit);
        self.roll_back();
    }

    /// Returns to what was last committed, and gives the next transaction its modes.
    pub fn roll_back(&mut self) {
        share(&mut self.on_commit, &self.committed);
        share(&mut self.current, &self.committed);
        self.modes = self.current.default_modes;
    }

    pub fn save(&self) -> SavedSettings {
        SavedSettings { on_commit: self.on_commit.clone(), current: self.current.clone(), modes: self.modes }
    }

    pub fn restore(&mut self, saved: &SavedSettings) {
        (self.on_commit, self.current, self.modes) =
            (saved.on_commit.clone(), saved.current.clone(), saved.modes);
    }

    /// The reported settings that changed since the last call; all of them on the first.
    pub fn take_changed(&mut self) -> Vec<(String, String)> {
        if self.reported.as_ref().is_some_and(|before| Arc::ptr_eq(before, &self.current)) {
            return Vec::new();
        }
        let before = self.reported.replace(self.current.clone());
        let change = |setting: &Setting| {
            let name = setting.name.to_lowercase();
            let value = self.get(&name)?;
            let is_news = before.as_ref().is_none_or(|before| before.get(&name) != Some(value));
            is_news.then(|| (setting.name.to_owned(), value.to_owned()))
        };
        table().filter(|setting| setting.is_reported).filter_map(change).collect()
    }

    pub fn zone(&self) -> Zone {
        self.current.zone.clone().unwrap_or(Zone::UTC)
    }

    pub fn statement_timeout(&self) -> Option<Duration> {
        self.current.statement_timeout
    }

    pub fn lock_timeout(&self) -> Option<Duration> {
        self.current.lock_timeout
    }

    pub fn idle_timeout(&self, is_in_transaction: bool) -> Option<Duration> {
        if is_in_transaction { self.current.idle_timeout } else { self.current.idle_session_timeout }
    }

    pub fn transaction_timeout(&self) -> Option<Duration> {
        self.current.transaction_timeout
    }

    /// Whether the client wants messages of this level, such as `notice`.
    pub fn wants(&self, level: &str) -> bool {
        let weight = |level| MESSAGE_LEVELS.iter().position(|&known| Some(known) == level);
        weight(Some(level)) >= weight(self.get("client_min_messages"))
    }
}

/// Costs nothing in the usual case, where no setting has changed.
fn share(target: &mut Arc<Values>, source: &Arc<Values>) {
    if !Arc::ptr_eq(target, source) {
        *target = source.clone();
    }
}

impl Setting {
    fn check(&self, value: &str) -> Result<String> {
        let name = self.name;
        let unbuilt = || SqlError::unsupported(format_args!("setting \"{name}\" to \"{value}\""));
        match self.accepts {
            Accepts::Nothing => Err(SqlError::new(
                SqlState::CANT_CHANGE_RUNTIME_PARAM,
                format!("parameter \"{name}\" cannot be changed"),
            )),
            Accepts::Anything => Ok(value.to_owned()),
            Accepts::Default(spellings) => {
                let is_default =
                    spellings.iter().chain([&self.default]).any(|known| known.eq_ignore_ascii_case(value));
                is_default.then(|| self.default.to_owned()).ok_or_else(unbuilt)
            }
            Accepts::Built(check) => check(value).ok_or_else(unbuilt),
            Accepts::Checked(check) => check(value).ok_or_else(|| {
                let message = format!("invalid value for parameter \"{name}\": \"{value}\"");
                SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
            }),
        }
    }
}

fn table() -> impl Iterator<Item = &'static Setting> {
    SETTINGS.iter().chain(imitated::IMITATED)
}

/// By its name in lower case.
fn known(name: &str) -> Option<&'static Setting> {
    static BY_NAME: LazyLock<HashMap<String, &Setting>> =
        LazyLock::new(|| table().map(|setting| (setting.name.to_lowercase(), setting)).collect());
    BY_NAME.get(name).copied()
}

/// PostgreSQL converts nothing for either of these.
fn encoding(name: &str) -> Option<String> {
    let letters: String = name.chars().filter(char::is_ascii_alphanumeric).collect();
    match letters.to_lowercase().as_str() {
        "utf8" | "unicode" => Some("UTF8".to_owned()),
        "sqlascii" => Some("SQL_ASCII".to_owned()),
        _ => None,
    }
}

fn message_level(level: &str) -> Option<String> {
    Some(level.to_lowercase()).filter(|level| MESSAGE_LEVELS.contains(&level.as_str()))
}

pub fn boolean(value: &str) -> Option<bool> {
    match value.to_lowercase().as_str() {
        "on" | "true" | "t" | "yes" | "y" | "1" => Some(true),
        "off" | "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

fn switch(value: &str) -> Option<String> {
    Some(on_or_off(boolean(value)?).to_owned())
}

fn on_or_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

fn isolation_level(value: &str) -> Option<String> {
    Some(value.to_lowercase()).filter(|value| LEVELS.iter().any(|(level, _)| level == value))
}

/// Each of these means the shortest text that reads back as the same float.
fn shortest_float_digits(value: &str) -> Option<String> {
    matches!(value, "1" | "2" | "3").then(|| value.to_owned())
}

const TIME_UNITS: [(&str, u64); 5] =
    [("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000), ("ms", 1)];

fn milliseconds(value: &str) -> Option<u64> {
    let (number, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    let scale = if unit.is_empty() { 1 } else { TIME_UNITS.iter().find(|(name, _)| *name == unit.trim())?.1 };
    let milliseconds = (number.trim().parse::<f64>().ok()? * scale as f64).round();
    (0.0..=f64::from(i32::MAX)).contains(&milliseconds).then_some(milliseconds as u64)
}

fn timeout(value: &str) -> Option<String> {
    let milliseconds = milliseconds(value)?;
    let (unit, scale) = TIME_UNITS.iter().find(|(_, scale)| milliseconds % scale == 0)?;
    Some(if milliseconds == 0 { "0".to_owned() } else { format!("{}{unit}", milliseconds / scale) })
}
