//! The memory that the demo's members may take together, so that a large demo cannot swamp the machine.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use indicatif::HumanBytes;

const PERCENT: u64 = 80;
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A container's limit, under each version of control groups.
const LIMIT_FILES: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/// A share of the memory that is free now.
pub fn bytes() -> Result<u64> {
    let free = figure("/proc/meminfo", "MemAvailable:").context("could not learn how much memory is free")?;
    let limits = LIMIT_FILES.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    Ok(limits.fold(free, u64::min) / 100 * PERCENT)
}

/// Resolves if the processes together take more than `budget` bytes.
pub async fn exceeded(processes: Vec<u32>, budget: u64) -> Error {
    let resident = |process: &u32| figure(&format!("/proc/{process}/status"), "RssAnon:");
    while processes.iter().filter_map(resident).sum::<u64>() <= budget {
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    anyhow!("the members need more than the {} that they share; try fewer --trades", HumanBytes(budget))
}

/// In bytes, from a line such as `MemAvailable:  123 kB`.
fn figure(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}
