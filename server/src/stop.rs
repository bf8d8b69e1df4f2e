//! Requests to stop.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// Resolves at SIGTERM or SIGINT, which from this call on no longer end the process by themselves.
/// If `supervised`, it also resolves when standard input closes.
pub fn requested(supervised: bool) -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (close, closed) = oneshot::channel();
    if supervised {
        // Tokio's own reader of standard input would hold up the runtime's shutdown.
        std::thread::spawn(move || close.send(io::copy(&mut io::stdin(), &mut io::sink())));
    }
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = closed, if supervised => {}
        }
    })
}
