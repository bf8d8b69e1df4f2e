//! The first user's password and the cluster secret.
//!
//! Invariant: neither is ever empty. One that comes from the environment is not written to disk;
//! a generated one is in a 0600 file, whole and synced, before anything depends on it.

use std::env::{self, VarError};
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::NamedTempFile;

pub struct Credential {
    pub variable: &'static str,
    file: &'static str,
}

pub const PASSWORD: Credential = Credential { variable: "KINDRED_PASSWORD", file: "password" };
pub const CLUSTER_SECRET: Credential =
    Credential { variable: "KINDRED_CLUSTER_SECRET", file: "cluster-secret" };

impl Credential {
    pub fn path(&self, data: &Path) -> PathBuf {
        data.join(self.file)
    }

    /// The value in the environment.
    pub fn given(&self) -> Result<Option<String>> {
        match env::var(self.variable) {
            Err(VarError::NotPresent) => Ok(None),
            Ok(value) if !value.is_empty() => Ok(Some(value)),
            _ => bail!("{} is set, but is empty or not UTF-8", self.variable),
        }
    }

    /// The value in the environment, else the one in the data folder.
    pub fn find(&self, data: &Path) -> Result<Option<String>> {
        if let Some(value) = self.given()? {
            return Ok(Some(value));
        }
        let path = self.path(data);
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.with_context(|| format!("could not read \"{}\"", path.display()))?,
        };
        let value = text.trim_end_matches(['\r', '\n']);
        ensure!(!value.is_empty(), "file \"{}\" is empty", path.display());
        Ok(Some(value.to_owned()))
    }

    pub fn find_or_generate(&self, data: &Path) -> Result<String> {
        if let Some(value) = self.find(data)? {
            return Ok(value);
        }
        let value = generate();
        write_private(data, self.file, &value).map(|()| value)
    }
}

/// Makes a new 0600 file of one text, whole and synced or not at all.
pub fn write_private(data: &Path, name: &str, text: &str) -> Result<()> {
    let path = data.join(name);
    let store = || {
        DirBuilder::new().recursive(true).mode(0o700).create(data)?;
        let mut file = NamedTempFile::new_in(data)?;
        writeln!(file, "{text}")?;
        file.as_file().sync_all()?;
        file.persist_noclobber(&path)?;
        File::open(data)?.sync_all()
    };
    store().with_context(|| format!("could not write \"{}\"", path.display()))
}

/// 128 bits from a cryptographic generator.
pub fn generate() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

pub fn psql_url(password: &str, address: SocketAddr) -> String {
    format!("postgresql://kindred:{}@{address}/kindred", utf8_percent_encode(password, NON_ALPHANUMERIC))
}
