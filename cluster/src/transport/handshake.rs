//! The exchange that opens every connection between members, before any gRPC.
//!
//! First both prove the cluster secret, through TLS. Then the caller says whom it wants, so that a
//! reused address is never taken for the member that had it.
//!
//! ```text
//! caller  ->  greeting, cluster id wanted, member id wanted      (0 wants any)
//! callee  <-  verdict, its cluster id
//! ```

use std::{fmt, io};

use kindred_catalog::MemberId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::SILENCE_MAX;
use super::tls::{MemberTls, Stream, is_other_key};

/// Ends with the version of the protocol between members.
const GREETING: u64 = u64::from_be_bytes(*b"KINDRED3");
const ANY: u64 = 0;

const ACCEPTED: u64 = 0;
const WRONG_CLUSTER: u64 = 1;
const WRONG_MEMBER: u64 = 2;

pub(crate) struct Credentials {
    tls: MemberTls,
    cluster: u64,
    member: MemberId,
}

#[derive(Debug)]
pub(crate) enum Refusal {
    WrongSecret,
    WrongCluster,
    WrongMember,
    /// Unlike the others, this may pass.
    NoAnswer(io::Error),
}

impl Credentials {
    /// Without a cluster id, it connects to a member of any cluster that has the secret.
    pub(crate) fn new(secret: &str, cluster: Option<u64>, member: MemberId) -> Self {
        let tls = MemberTls::new(secret).expect("any 32 bytes are an Ed25519 key, and ring has TLS 1.3");
        Self { tls, cluster: cluster.unwrap_or(ANY), member }
    }

    /// Opens a connection, and returns it with the callee's cluster id.
    pub(crate) async fn connect(
        &self,
        address: &str,
        member: Option<MemberId>,
    ) -> Result<(Stream, u64), Refusal> {
        in_time(async {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            let mut stream = self.tls.connect(socket).await?;
            send(&mut stream, [GREETING, self.cluster, member.map_or(ANY, |member| member.0)]).await?;
            let (verdict, cluster) = (stream.read_u64().await?, stream.read_u64().await?);
            outcome(verdict).map(|()| (stream, cluster))
        })
        .await
    }

    pub(crate) async fn accept(&self, socket: TcpStream) -> Result<Stream, Refusal> {
        in_time(async {
            socket.set_nodelay(true)?;
            let mut stream = self.tls.accept(socket).await?;
            if stream.read_u64().await? != GREETING {
                return Err(io::Error::other(
                    "the caller does not speak this version of the members' protocol",
                )
                .into());
            }
            let (cluster, member) = (stream.read_u64().await?, stream.read_u64().await?);
            let verdict = if ![ANY, self.cluster].contains(&cluster) {
                WRONG_CLUSTER
            } else if ![ANY, self.member.0].contains(&member) {
                WRONG_MEMBER
            } else {
                ACCEPTED
            };
            send(&mut stream, [verdict, self.cluster]).await?;
            outcome(verdict).map(|()| stream)
        })
        .await
    }
}

async fn send<const N: usize>(stream: &mut Stream, numbers: [u64; N]) -> io::Result<()> {
    stream.write_all(numbers.map(u64::to_be_bytes).as_flattened()).await?;
    stream.flush().await
}

async fn in_time<T>(exchange: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
    tokio::time::timeout(SILENCE_MAX, exchange).await.map_err(io::Error::from)?
}

fn outcome(verdict: u64) -> Result<(), Refusal> {
    match verdict {
        ACCEPTED => Ok(()),
        WRONG_CLUSTER => Err(Refusal::WrongCluster),
        _ => Err(Refusal::WrongMember),
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        if is_other_key(&error) { Self::WrongSecret } else { Self::NoAnswer(error) }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongSecret => f.write_str("the cluster secret does not match"),
            Self::WrongCluster => f.write_str("the two members belong to different clusters"),
            Self::WrongMember => f.write_str("the address now belongs to another member"),
            Self::NoAnswer(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Refusal {}
