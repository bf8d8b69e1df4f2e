//! The memory that the demo's members may take together, so that a large demo cannot swamp the machine.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use indicatif::HumanBytes;

use crate::units::{figure, memory_share};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A share of the memory that is free now.
pub fn bytes() -> Result<u64> {
    memory_share("MemAvailable:").context("could not learn how much memory is free")
}

/// Resolves if the processes together take more than `budget` bytes.
pub async fn exceeded(processes: Vec<u32>, budget: u64) -> Error {
    let resident = |process: &u32| figure(&format!("/proc/{process}/status"), "RssAnon:");
    while processes.iter().filter_map(resident).sum::<u64>() <= budget {
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    anyhow!("the members need more than the {} that they share; try fewer --trades", HumanBytes(budget))
}
