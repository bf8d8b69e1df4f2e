//! The allocator, and giving freed memory back to the system.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RETURN_INTERVAL: Duration = Duration::from_millis(250);

// SAFETY: this is mimalloc's own signature, and any thread may call it at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

/// mimalloc returns memory that has been free for a second, but looks for it only while it is busy.
/// Left to itself, an idle member would keep what its last load or a dropped table had used.
pub fn keep_returning() {
    std::thread::spawn(|| {
        // A thread has nothing to collect with until it has allocated.
        drop(std::hint::black_box(Box::new(0_u8)));
        loop {
            std::thread::sleep(RETURN_INTERVAL);
            mi_collect(false);
        }
    });
}
