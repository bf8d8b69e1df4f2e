//! A member run as a child process, for the demo and the tests.
//!
//! Invariant: the child never outlives its parent. Dropping the handle kills it, and a parent that
//! is itself killed closes the child's standard input, which `--supervised` takes as a stop.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use tokio::sync::watch;

/// Where a member listens. It prints this as one line once it can answer.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    pub sql: SocketAddr,
    pub peer: SocketAddr,
    pub http: SocketAddr,
}

impl fmt::Display for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ready: sql={} peer={} http={}", self.sql, self.peer, self.http)
    }
}

impl Ready {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.strip_prefix("Ready: ")?.split(' ');
        let mut next = |name| words.next()?.strip_prefix(name)?.parse().ok();
        Some(Self { sql: next("sql=")?, peer: next("peer=")?, http: next("http=")? })
    }
}

pub struct MemberProcess {
    pub child: Child,
    output: watch::Receiver<String>,
}

impl MemberProcess {
    /// Starts `command`, which is a `kindred serve`.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        command.arg("--supervised").stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        // In a group of its own, it is not hit by signals from the terminal: its parent stops it.
        let child = command.process_group(0).spawn().context("could not start a member")?;
        let (sender, output) = watch::channel(String::new());
        std::thread::spawn(move || {
            for line in BufReader::new(reader).lines().map_while(Result::ok) {
                sender.send_modify(|output| output.extend([&line, "\n"]));
            }
        });
        Ok(Self { child, output })
    }

    /// Waits until the member can answer. If it exits first, the error holds what it printed.
    pub async fn ready(&mut self) -> Result<Ready> {
        loop {
            if let Some(ready) = self.output.borrow_and_update().lines().find_map(Ready::parse) {
                return Ok(ready);
            }
            if self.output.changed().await.is_err() {
                bail!("a member stopped before it was ready:\n{}", self.output());
            }
        }
    }

    /// Standard output and error so far.
    pub fn output(&self) -> String {
        self.output.borrow().clone()
    }
}

impl Drop for MemberProcess {
    fn drop(&mut self) {
        // Both fail only if the child is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
