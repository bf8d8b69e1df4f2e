//! PostgreSQL's settings that change nothing in Kindred, and that drivers and tools set or show.
//!
//! Each is a fact, a behaviour of which Kindred has one, or a hint that cannot change an answer.

use super::Accepts::{Anything, Checked, Default as Only, Nothing};
use super::{Setting, setting, switch, timeout};

const ON: &[&str] = &["true", "yes", "1"];
const OFF: &[&str] = &["false", "no", "0"];
const C_LOCALE: &[&str] = &["posix", "c.utf-8", "c.utf8", ""];

const fn fact(name: &'static str, value: &'static str) -> Setting {
    setting(name, value, false, Nothing)
}

const fn only(name: &'static str, value: &'static str, spellings: &'static [&'static str]) -> Setting {
    setting(name, value, false, Only(spellings))
}

const fn hint(name: &'static str, default: &'static str, check: fn(&str) -> Option<String>) -> Setting {
    setting(name, default, false, Checked(check))
}

pub(super) static IMITATED: &[Setting] = &[
    fact("block_size", "8192"),
    fact("data_checksums", "on"),
    fact("fsync", "on"),
    setting("in_hot_standby", "off", true, Nothing),
    fact("max_connections", "2000"),
    fact("max_function_args", "100"),
    fact("max_index_keys", "32"),
    fact("max_prepared_transactions", "0"),
    fact("track_activity_query_size", "16kB"),
    only("array_nulls", "on", ON),
    only("backslash_quote", "safe_encoding", &["on"]),
    only("bytea_output", "hex", &[]),
    only("default_table_access_method", "heap", &[]),
    only("default_tablespace", "", &["pg_default"]),
    only("default_with_oids", "off", OFF),
    only("lc_monetary", "C", C_LOCALE),
    only("lc_numeric", "C", C_LOCALE),
    only("lc_time", "C", C_LOCALE),
    only("log_min_duration_statement", "-1", &[]),
    only("log_statement", "none", &[]),
    only("password_encryption", "scram-sha-256", &[]),
    only("quote_all_identifiers", "off", OFF),
    setting("scram_iterations", "4096", true, Only(&[])),
    only("session_replication_role", "origin", &["local"]),
    only("temp_tablespaces", "", &["pg_default"]),
    only("timezone_abbreviations", "Default", &[]),
    only("transform_null_equals", "off", OFF),
    // Messages are in English whatever it says, as in a PostgreSQL without translations.
    setting("lc_messages", "C", false, Anything),
    hint("check_function_bodies", "on", switch),
    hint("client_connection_check_interval", "0", timeout),
    hint("cursor_tuple_fraction", "0.1", number),
    hint("deadlock_timeout", "1s", timeout),
    hint("default_statistics_target", "100", number),
    hint("default_toast_compression", "pglz", |value| one_of(value, &["pglz", "lz4"])),
    hint("effective_cache_size", "4GB", size),
    hint("enable_bitmapscan", "on", switch),
    hint("enable_hashagg", "on", switch),
    hint("enable_hashjoin", "on", switch),
    hint("enable_indexonlyscan", "on", switch),
    hint("enable_indexscan", "on", switch),
    hint("enable_material", "on", switch),
    hint("enable_mergejoin", "on", switch),
    hint("enable_nestloop", "on", switch),
    hint("enable_seqscan", "on", switch),
    hint("enable_sort", "on", switch),
    hint("escape_string_warning", "on", switch),
    hint("from_collapse_limit", "8", number),
    hint("geqo", "on", switch),
    hint("jit", "off", switch),
    hint("join_collapse_limit", "8", number),
    hint("maintenance_work_mem", "64MB", size),
    hint("max_parallel_maintenance_workers", "2", number),
    hint("max_parallel_workers_per_gather", "2", number),
    hint("plan_cache_mode", "auto", |value| {
        one_of(value, &["auto", "force_generic_plan", "force_custom_plan"])
    }),
    hint("random_page_cost", "4", number),
    hint("seq_page_cost", "1", number),
    hint("synchronize_seqscans", "on", switch),
    // A commit is always as durable as the strongest of these.
    hint("synchronous_commit", "on", |value| {
        switch(value).or_else(|| one_of(value, &["local", "remote_write", "remote_apply"]))
    }),
    hint("temp_buffers", "8MB", size),
    hint("work_mem", "4MB", size),
    hint("xmlbinary", "base64", |value| one_of(value, &["base64", "hex"])),
    hint("xmloption", "content", |value| one_of(value, &["content", "document"])),
];

fn one_of(value: &str, choices: &[&str]) -> Option<String> {
    Some(value.to_lowercase()).filter(|value| choices.contains(&value.as_str()))
}

fn number(value: &str) -> Option<String> {
    value
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|number| (0.0..f64::MAX).contains(number))
        .map(|number| number.to_string())
}

fn size(value: &str) -> Option<String> {
    let (count, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    let unit = if unit.is_empty() { "kB" } else { unit.trim() };
    ["B", "kB", "MB", "GB", "TB"].contains(&unit).then_some(number(count)? + unit)
}
