//! The certificate for SQL and HTTP: the operator's, or one that the member signs itself and keeps.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kindred_wire::Tls;
use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::credentials::write_private;
use crate::flags::ServeFlags;

const OWN_CERTIFICATE: &str = "tls.crt";
const OWN_KEY: &str = "tls.key";

/// In PEM.
pub struct Certificate {
    chain: String,
    key: String,
    is_new: bool,
}

impl Certificate {
    pub fn find_or_generate(flags: &ServeFlags) -> Result<Self> {
        let [own_chain, own_key] = [OWN_CERTIFICATE, OWN_KEY].map(|name| flags.member.data.join(name));
        let (chain, key) = match flags.tls_cert.as_ref().zip(flags.tls_key.as_ref()) {
            Some(given) => given,
            None if own_chain.exists() && own_key.exists() => (&own_chain, &own_key),
            None => return Self::generate(flags),
        };
        let read = |path: &Path| {
            std::fs::read_to_string(path).with_context(|| format!("could not read \"{}\"", path.display()))
        };
        let found = Self { chain: read(chain)?, key: read(key)?, is_new: false };
        found.tls(flags).with_context(|| {
            format!("cannot use certificate \"{}\" with key \"{}\"", chain.display(), key.display())
        })?;
        Ok(found)
    }

    fn generate(flags: &ServeFlags) -> Result<Self> {
        let host = gethostname::gethostname().into_string().ok().filter(|host| host.is_ascii());
        let addresses = [flags.member.listen, flags.http].map(|address| address.ip());
        let addresses = addresses.iter().filter(|address| !address.is_unspecified()).map(ToString::to_string);
        let mut names = Vec::from(["localhost", "127.0.0.1", "::1"].map(str::to_owned));
        names.extend(host.into_iter().chain(addresses));
        names.sort();
        names.dedup();
        let (mut contents, key) = (CertificateParams::new(names)?, KeyPair::generate()?);
        // Clients find a trusted certificate by its name, so no two members may share one.
        contents
            .distinguished_name
            .push(DnType::CommonName, format!("Kindred {:016x}", rand::random::<u64>()));
        Ok(Self { chain: contents.self_signed(&key)?.pem(), key: key.serialize_pem(), is_new: true })
    }

    pub fn tls(&self, flags: &ServeFlags) -> Result<Tls> {
        let chain: Vec<_> =
            CertificateDer::pem_slice_iter(self.chain.as_bytes()).collect::<Result<_, _>>()?;
        ensure!(!chain.is_empty(), "found no certificate in PEM form");
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())
            .context("found no unencrypted key in PEM form")?;
        Ok(Tls::new(chain, key, flags.require_tls)?)
    }

    /// Stores a new one, so that clients can pin it. Call it once the folder is this member's.
    pub fn keep(&self, data: &Path) {
        let store = || {
            // Half of an earlier pair would not match.
            [OWN_KEY, OWN_CERTIFICATE].iter().for_each(|name| drop(std::fs::remove_file(data.join(name))));
            write_private(data, OWN_KEY, self.key.trim_end())?;
            write_private(data, OWN_CERTIFICATE, self.chain.trim_end())
        };
        if self.is_new
            && let Err(error) = store()
        {
            tracing::warn!("the self-signed certificate will change at the next start: {error:#}");
        }
    }
}
