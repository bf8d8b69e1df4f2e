//! Spreads blocking work over the cores.

use std::sync::LazyLock;

use kindred_catalog::Result;
use parking_lot::Mutex;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Below this, starting threads costs more than it saves.
const PARALLEL_BYTES_MIN: usize = 1 << 20;

/// Does `work` on a thread that gets about a tenth of a core which others want too.
pub fn yielding<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            // Elsewhere a priority belongs to the whole process.
            #[cfg(target_os = "linux")]
            let _ = rustix::process::nice(10);
            work()
        });
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Maps `items`, which hold about `bytes`, in no particular order. Each is dropped as soon as its
/// result is made, so the two are never all in memory together.
pub(crate) fn map<T, R: Send>(
    items: impl Iterator<Item = T> + Send,
    bytes: usize,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if bytes < PARALLEL_BYTES_MIN {
        return items.map(work).collect();
    }
    let items = Mutex::new(items.fuse());
    let drain = || std::iter::from_fn(|| items.lock().next()).map(&work).collect::<Result<Vec<R>>>();
    std::thread::scope(|scope| {
        // The caller only waits. The allocator lets go of what a thread has freed when the thread ends.
        let workers: Vec<_> = (0..*CORES).map(|_| scope.spawn(drain)).collect();
        let mut results = Vec::new();
        for worker in workers {
            results.extend(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(results)
    })
}
