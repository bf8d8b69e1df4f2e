//! Connects to a member as any PostgreSQL client does: by a URL, and by the `PG*` variables.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kindred_wire::tls_provider;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

const DEFAULT_PORT: u16 = 5433;
const FIRST_NAME: &str = "kindred";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Takes out of a URL a parameter that tokio-postgres does not know in all its forms.
fn take_parameter(url: &mut String, name: &str) -> Option<String> {
    let (base, query) = url.split_once('?')?;
    let value_in = |pair: &str| pair.strip_prefix(name)?.strip_prefix('=').map(str::to_owned);
    let value = query.split('&').find_map(value_in)?;
    *url = format!(
        "{base}?{}",
        query.split('&').filter(|pair| value_in(pair).is_none()).collect::<Vec<_>>().join("&")
    );
    Some(percent_encoding::percent_decode_str(&value).decode_utf8_lossy().into_owned())
}

pub async fn connect(url: Option<&str>) -> Result<Client> {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let mut url = url.unwrap_or_default().to_owned();
    let mode = take_parameter(&mut url, "sslmode").or_else(|| variable("PGSSLMODE"));
    let roots = take_parameter(&mut url, "sslrootcert").or_else(|| variable("PGSSLROOTCERT"));
    let mut config: Config = url.parse().context("--url is not a PostgreSQL URL")?;
    if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
        variable("PGHOST")
            .unwrap_or("127.0.0.1".to_owned())
            .split(',')
            .for_each(|host| _ = config.host(host));
    }
    if config.get_ports().is_empty() {
        for port in variable("PGPORT").unwrap_or(DEFAULT_PORT.to_string()).split(',') {
            config.port(port.parse().context("PGPORT is not a port")?);
        }
    }
    let given = |value: Option<&str>, name| {
        value.map(str::to_owned).or_else(|| variable(name)).unwrap_or(FIRST_NAME.to_owned())
    };
    let (user, database) = (given(config.get_user(), "PGUSER"), given(config.get_dbname(), "PGDATABASE"));
    let patience = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
    config.user(user).dbname(database).connect_timeout(patience);
    if config.get_password().is_none() {
        config.password(
            variable("PGPASSWORD").context("no password was given: put it in --url, or set PGPASSWORD")?,
        );
    }
    match mode.as_deref() {
        None => &mut config,
        Some("disable") => config.ssl_mode(SslMode::Disable),
        Some("allow" | "prefer") => config.ssl_mode(SslMode::Prefer),
        Some("verify-ca" | "verify-full") if roots.is_none() => {
            bail!("to verify the member, name a certificate in sslrootcert")
        }
        Some("require" | "verify-ca" | "verify-full") => config.ssl_mode(SslMode::Require),
        Some(other) => bail!("invalid sslmode \"{other}\""),
    };
    let connected = config.connect(MakeRustlsConnect::new(tls(roots.as_deref())?)).await;
    let (client, connection) = connected.map_err(reported).context("could not connect")?;
    // Its failure shows in the client's next call.
    tokio::spawn(connection);
    Ok(client)
}

/// As in libpq, the certificate is checked only if there are roots to check it against.
fn tls(roots: Option<&str>) -> Result<ClientConfig> {
    let provider = tls_provider();
    let unchecked = AnyCertificate(provider.signature_verification_algorithms);
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let Some(path) = roots else {
        return Ok(builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(unchecked))
            .with_no_client_auth());
    };
    let mut store = RootCertStore::empty();
    for certificate in
        CertificateDer::pem_file_iter(path).with_context(|| format!("could not read {path}"))?
    {
        store.add(certificate?)?;
    }
    Ok(builder.with_root_certificates(store).with_no_client_auth())
}

/// An error with all that the server said of it.
pub fn reported(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(error) => explained(error.message(), error.where_(), error.detail(), error.hint()),
        None => error.into(),
    }
}

pub fn explained(
    message: &str,
    place: Option<&str>,
    detail: Option<&str>,
    hint: Option<&str>,
) -> anyhow::Error {
    let lines = [("Where: ", place), ("", detail), ("Hint: ", hint)].into_iter();
    anyhow!(lines.fold(message.to_owned(), |text, (label, line)| {
        line.map_or(text.clone(), |line| format!("{text}\n  {label}{line}"))
    }))
}

/// SCRAM, bound to the channel, still proves that the member knows the password's verifier.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
