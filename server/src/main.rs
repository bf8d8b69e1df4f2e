//! The `kindred` program: one member of a cluster, a demo that runs several, or a client that loads files.

mod certificate;
mod client;
mod credentials;
mod demo;
mod flags;
mod http;
mod import;
mod memory;
mod process;
mod serve;
mod stop;
mod units;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

use flags::Command;

/// Parsing and planning recurse as deeply as a statement nests. Unused stack costs no memory.
const THREAD_STACK_BYTES: usize = 64 << 20;
/// How long work on blocking threads may delay the exit.
const EXIT_GRACE: Duration = Duration::from_secs(2);
const DEFAULT_LOG: &str = "warn,kindred=info,openraft=off";

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Nobody may be listening any more.
            let _ = writeln!(std::io::stderr(), "kindred: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    start_logging()?;
    raise_open_file_limit();
    match command {
        Command::Demo(flags) => block_on(demo::run(&flags)),
        Command::Import(flags) => block_on(import::run(&flags)),
        Command::Init(flags) => block_on(serve::init(&flags)),
        Command::Serve(flags) => {
            let _folder =
                flags.throw_away.then(|| demo::ThrowAwayFolder::claim(&flags.member.data)).transpose()?;
            block_on(serve::serve(&flags))
        }
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    memory::return_when_idle(&mut builder);
    let runtime = builder.thread_stack_size(THREAD_STACK_BYTES).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_timeout(EXIT_GRACE);
    outcome
}

fn start_logging() -> Result<()> {
    let filter = std::env::var("KINDRED_LOG").unwrap_or_else(|_| DEFAULT_LOG.to_owned());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(filter).context("KINDRED_LOG is not a log filter")?)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .log_internal_errors(false)
        .init();
    Ok(())
}

/// Each connection is an open file, and the usual soft limit is 1,024 or less.
fn raise_open_file_limit() {
    // macOS reports no hard limit, yet refuses a soft one above this.
    const FALLBACK: u64 = 10_240;
    let limit = getrlimit(Resource::Nofile);
    let current = limit.current.map(|current| current.max(limit.maximum.unwrap_or(FALLBACK)));
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, ..limit }) {
        tracing::warn!("could not raise the limit on open files: {error}");
    }
}
