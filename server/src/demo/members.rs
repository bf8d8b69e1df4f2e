//! The demo's member processes.
//!
//! Invariant: nothing is left behind. Dropping `Members` kills them and then deletes their folders;
//! if the demo is itself killed, each member notices, deletes its own folder and exits.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::credentials::{self, CLUSTER_SECRET, PASSWORD};
use crate::flags::cores;
use crate::process::{MemberProcess, Ready};

const ANY_PORT: &str = "127.0.0.1:0";

pub struct Members {
    running: Vec<Running>,
    password: String,
    threads_each: usize,
}

/// Fields drop in this order: the process is gone before its folder goes.
struct Running {
    process: MemberProcess,
    ready: Ready,
    _folder: TempDir,
}

impl Members {
    pub async fn start(count: u16) -> Result<Self> {
        let threads_each = cores().div_ceil(count.into());
        let mut members = Self { running: Vec::new(), password: credentials::generate(), threads_each };
        let secret = credentials::generate();
        for name in ('a'..).take(count.into()) {
            let folder =
                TempDir::with_prefix("kindred-demo-").context("could not make a temporary folder")?;
            let mut command = Command::new(env::current_exe()?);
            // Settings meant for a real member, such as KINDRED_JOIN, must not reach these.
            let inherited =
                env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"KINDRED_"));
            command.env_clear().envs(inherited);
            command.env(PASSWORD.variable, &members.password).env(CLUSTER_SECRET.variable, &secret);
            command.args(["serve", "--throw-away", "--data"]).arg(folder.path());
            command.args(["--name", &name.to_string(), "--threads", &threads_each.to_string()]);
            command.args(["--listen", ANY_PORT, "--peer-listen", ANY_PORT, "--http", ANY_PORT]);
            command.args(members.running.first().map(|first| format!("--join={}", first.ready.peer)));
            let mut process = MemberProcess::spawn(command)?;
            let ready = process.ready().await?;
            members.running.push(Running { process, ready, _folder: folder });
        }
        Ok(members)
    }

    pub fn process_ids(&self) -> Vec<u32> {
        self.running.iter().map(|member| member.process.child.id()).collect()
    }

    pub fn url(&self) -> String {
        credentials::psql_url(&self.password, self.running[0].ready.sql)
    }

    /// Adds the members' logs to an error that one of them may have caused.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        if !error.is::<tokio_postgres::Error>() {
            return error;
        }
        let logs: String = self.running.iter().map(|member| member.process.output()).collect();
        anyhow::anyhow!("{error:#}\n\nThe members logged:\n{logs}")
    }
}

impl fmt::Display for Members {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let (members, threads) =
            (counted(self.running.len(), "member"), counted(self.threads_each, "query thread"));
        write!(f, "{members} on this machine's {}, each a process with {threads}", counted(cores(), "core"))
    }
}

/// A member's own hold on its folder, which it deletes when dropped.
pub struct ThrowAwayFolder(PathBuf);

impl ThrowAwayFolder {
    /// Only an empty folder is taken, so that nothing else can be deleted with it.
    pub fn claim(path: &Path) -> Result<Self> {
        let is_empty = fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_empty, "--throw-away needs an empty folder, and \"{}\" is not one", path.display());
        Ok(Self(path.to_owned()))
    }
}

impl Drop for ThrowAwayFolder {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.0) {
            tracing::warn!("could not delete \"{}\": {error}", self.0.display());
        }
    }
}
