//! Sizes and times as flags give them, and how much memory there is.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// How much of the machine's memory Kindred allows itself.
const MEMORY_PERCENT: u64 = 80;
/// A container's limit, under each version of control groups.
const LIMIT_FILES: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

pub fn size(text: &str) -> Result<u64> {
    let units = [("b", 1), ("kib", 1 << 10), ("mib", 1 << 20), ("gib", 1 << 30), ("tib", 1 << 40)];
    let decimal =
        [("kb", 1_000), ("mb", 1_000_000), ("gb", 1_000_000_000), ("tb", 1_000_000_000_000), ("", 1)];
    quantity(text, &[units, decimal].concat()).context("expected a size such as 512MiB or 2GiB")
}

pub fn time(text: &str) -> Result<Duration> {
    let units = [("ms", 1), ("s", 1000), ("m", 60_000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    quantity(text, &units).map(Duration::from_millis).context("expected a time such as 500ms, 10s or 5min")
}

/// A positive number and one of `units`.
fn quantity(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let (_, scale) = units.iter().find(|(unit, _)| unit.eq_ignore_ascii_case(&text[number.len()..]))?;
    Some((number.trim().parse::<f64>().ok()? * *scale as f64) as u64).filter(|&quantity| quantity > 0)
}

/// Kindred's share of a figure in `/proc/meminfo`, or of its container's limit if that is less.
pub fn memory_share(label: &str) -> Option<u64> {
    let limits = LIMIT_FILES.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    Some(limits.fold(figure("/proc/meminfo", label)?, u64::min) / 100 * MEMORY_PERCENT)
}

/// In bytes, from a line such as `MemAvailable:  123 kB`.
pub fn figure(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}
