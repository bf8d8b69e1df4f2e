//! The allocator, and giving freed memory back to the system.
//!
//! mimalloc returns memory that has been free for a second, but looks for it only while it is busy,
//! and a thread's freed pages stay its own until it looks or ends. Left to itself, an idle member
//! would keep what its last load or a dropped table had used.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::runtime::Builder;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Shorter than the pause between a member's chores, which would otherwise keep these threads alive.
const BLOCKING_THREAD_IDLE_MAX: Duration = Duration::from_millis(100);
const COLLECT_INTERVAL: Duration = Duration::from_millis(200);

// SAFETY: this is mimalloc's own signature, and any thread may call it at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

pub fn return_when_idle(runtime: &mut Builder) {
    thread_local!(static COLLECTED_AT: Cell<Instant> = Cell::new(Instant::now()));
    runtime.thread_keep_alive(BLOCKING_THREAD_IDLE_MAX).on_thread_park(|| {
        if COLLECTED_AT.get().elapsed() > COLLECT_INTERVAL {
            mi_collect(false);
            COLLECTED_AT.set(Instant::now());
        }
    });
}
