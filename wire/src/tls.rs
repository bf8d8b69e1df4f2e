//! Encrypts a client's connection, if the client asks before it says anything else.
//!
//! Invariant: nothing is read ahead of a request for TLS, so no plain byte can pass for an encrypted one.

use std::io::{self, Cursor};
use std::net::SocketAddr;
use std::sync::Arc;

use ring::digest;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{Error, ServerConfig, crypto};

const SSL_REQUEST: u32 = 1234 << 16 | 5679;
const GSS_REQUEST: u32 = 1234 << 16 | 5680;
const REQUEST_BYTES: u32 = 8;
/// The first byte of a TLS handshake. No startup packet or HTTP request begins with it.
const HANDSHAKE_RECORD: u8 = 0x16;

pub(crate) type Reader = Box<dyn AsyncRead + Send + Sync + Unpin>;
pub(crate) type Writer = Box<dyn AsyncWrite + Send + Sync + Unpin>;

/// A member's certificate, and who may do without it.
#[derive(Clone)]
pub struct Tls {
    sql: TlsAcceptor,
    pub http: TlsAcceptor,
    /// What SCRAM binds a password's proof to, if the certificate's kind has such a thing.
    end_point: Option<Vec<u8>>,
    is_required_on_loopback: bool,
}

/// One client's connection.
pub(crate) struct Channel {
    pub client: SocketAddr,
    pub is_encrypted: bool,
    pub end_point: Option<Vec<u8>>,
}

/// The ciphers, for a client's side too.
#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
pub fn tls_provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

impl Tls {
    pub fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
        is_required_on_loopback: bool,
    ) -> Result<Self, Error> {
        let end_point = chain.first().and_then(|own| end_point(own));
        let http = ServerConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        let mut sql = http.clone();
        (sql.alpn_protocols, sql.send_tls13_tickets) = (vec![b"postgresql".to_vec()], 0);
        Ok(Self {
            sql: Arc::new(sql).into(),
            http: Arc::new(http).into(),
            end_point,
            is_required_on_loopback,
        })
    }

    pub fn is_required_of(&self, client: SocketAddr) -> bool {
        self.is_required_on_loopback || !client.ip().to_canonical().is_loopback()
    }

    /// Waits for the client's first byte, and leaves it unread.
    pub async fn is_begun_on(socket: &TcpStream) -> io::Result<bool> {
        let mut first = [0];
        socket.peek(&mut first).await.map(|_| first == [HANDSHAKE_RECORD])
    }

    async fn accept(&self, socket: TcpStream, client: SocketAddr) -> io::Result<(Reader, Writer, Channel)> {
        let (reader, writer) = tokio::io::split(self.sql.accept(socket).await?);
        let channel = Channel { client, is_encrypted: true, end_point: self.end_point.clone() };
        Ok((Box::new(reader), Box::new(writer), channel))
    }
}

/// Answers requests for encryption, once for each kind. The reader starts at the first other packet.
pub(crate) async fn negotiate(
    mut socket: TcpStream,
    tls: Option<&Tls>,
) -> io::Result<(Reader, Writer, Channel)> {
    let (client, mut declined) = (socket.peer_addr()?, Vec::new());
    if let Some(tls) = tls
        && Tls::is_begun_on(&socket).await?
    {
        return tls.accept(socket, client).await;
    }
    let start = loop {
        let length = socket.read_u32().await?;
        if length != REQUEST_BYTES {
            break length.to_be_bytes().to_vec();
        }
        match (socket.read_u32().await?, tls) {
            (SSL_REQUEST, Some(tls)) => {
                socket.write_all(b"S").await?;
                return tls.accept(socket, client).await;
            }
            (request @ (SSL_REQUEST | GSS_REQUEST), _) if !declined.contains(&request) => {
                declined.push(request);
                socket.write_all(b"N").await?;
            }
            (other, _) => break [length, other].map(u32::to_be_bytes).concat(),
        }
    };
    let (reader, writer) = socket.into_split();
    let channel = Channel { client, is_encrypted: false, end_point: None };
    Ok((Box::new(Cursor::new(start).chain(reader)), Box::new(writer), channel))
}

/// `tls-server-end-point` (RFC 5929): the certificate's hash, by the function that it was signed with.
fn end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    let signed_with = yasna::parse_der(certificate, |whole| {
        whole.read_sequence(|parts| {
            parts.next().read_der()?;
            let algorithm = parts.next().read_sequence(|algorithm| {
                let id = algorithm.next().read_oid()?;
                algorithm.read_optional(|parameters| parameters.read_der()).map(|_| id)
            })?;
            parts.next().read_der().map(|_| algorithm)
        })
    });
    // RSA, then ECDSA. SHA-256 stands in for MD5 and SHA-1.
    let hash = match signed_with.ok()?.components().as_slice() {
        [1, 2, 840, 113549, 1, 1, 4 | 5 | 11] | [1, 2, 840, 10045, 4, 1] | [1, 2, 840, 10045, 4, 3, 2] => {
            &digest::SHA256
        }
        [1, 2, 840, 113549, 1, 1, 12] | [1, 2, 840, 10045, 4, 3, 3] => &digest::SHA384,
        [1, 2, 840, 113549, 1, 1, 13] | [1, 2, 840, 10045, 4, 3, 4] => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}
