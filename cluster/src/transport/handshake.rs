//! The exchange that opens every connection between members, before any gRPC.
//!
//! Each side proves the cluster secret with an HMAC over a fresh nonce from the other, so the secret
//! never travels and a recorded exchange is of no use. The caller proves first: a stranger who
//! connects gets nothing to test guesses against. What follows the handshake is not encrypted.
//!
//! ```text
//! caller  ->  greeting, cluster id wanted, member id wanted, nonce      (0 wants any)
//! callee  <-  nonce
//! caller  ->  HMAC("caller", all of the above)
//! callee  <-  verdict, its cluster id, HMAC("callee", all of the above)  (only the verdict, to a stranger)
//! ```

use std::{fmt, io};

use kindred_catalog::MemberId;
use ring::hmac;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::SILENCE_MAX;

/// Ends with the version of the protocol between members.
const GREETING: &[u8; 8] = b"KINDRED2";
const NONCE_BYTES: usize = 16;
const PROOF_BYTES: usize = 32;
const ANY: u64 = 0;

const ACCEPTED: u8 = 0;
const WRONG_SECRET: u8 = 1;
const WRONG_CLUSTER: u8 = 2;
const WRONG_MEMBER: u8 = 3;

pub(crate) struct Credentials {
    key: hmac::Key,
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
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
            cluster: cluster.unwrap_or(ANY),
            member,
        }
    }

    /// Opens a connection, and returns it with the callee's cluster id.
    pub(crate) async fn connect(
        &self,
        address: &str,
        member: Option<MemberId>,
    ) -> Result<(TcpStream, u64), Refusal> {
        in_time(async {
            let mut stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let wanted = [self.cluster, member.map_or(ANY, |member| member.0)].map(u64::to_le_bytes);
            let mut transcript =
                [&GREETING[..], wanted.as_flattened(), &rand::random::<[u8; NONCE_BYTES]>()].concat();
            stream.write_all(&transcript).await?;
            receive::<NONCE_BYTES>(&mut stream, &mut transcript).await?;
            stream.write_all(self.proof("caller", &transcript).as_ref()).await?;

            let [verdict] = receive(&mut stream, &mut transcript).await?;
            if verdict == WRONG_SECRET {
                return Err(Refusal::WrongSecret);
            }
            let cluster = u64::from_le_bytes(receive(&mut stream, &mut transcript).await?);
            self.check_proof("callee", &transcript, &mut stream).await?;
            outcome(verdict).map(|()| (stream, cluster))
        })
        .await
    }

    pub(crate) async fn accept(&self, mut stream: TcpStream) -> Result<TcpStream, Refusal> {
        in_time(async {
            stream.set_nodelay(true)?;
            let mut transcript = Vec::new();
            if &receive(&mut stream, &mut transcript).await? != GREETING {
                return Err(io::Error::other(
                    "the caller does not speak this version of the members' protocol",
                )
                .into());
            }
            let cluster = u64::from_le_bytes(receive(&mut stream, &mut transcript).await?);
            let member = u64::from_le_bytes(receive(&mut stream, &mut transcript).await?);
            receive::<NONCE_BYTES>(&mut stream, &mut transcript).await?;
            let nonce = rand::random::<[u8; NONCE_BYTES]>();
            transcript.extend(nonce);
            stream.write_all(&nonce).await?;
            if let Err(refusal) = self.check_proof("caller", &transcript, &mut stream).await {
                stream.write_all(&[WRONG_SECRET]).await?;
                return Err(refusal);
            }

            let verdict = if ![ANY, self.cluster].contains(&cluster) {
                WRONG_CLUSTER
            } else if ![ANY, self.member.0].contains(&member) {
                WRONG_MEMBER
            } else {
                ACCEPTED
            };
            let answer = [&[verdict][..], &self.cluster.to_le_bytes()].concat();
            transcript.extend(&answer);
            stream.write_all(&[&answer, self.proof("callee", &transcript).as_ref()].concat()).await?;
            outcome(verdict).map(|()| stream)
        })
        .await
    }

    fn proof(&self, role: &str, transcript: &[u8]) -> hmac::Tag {
        hmac::sign(&self.key, &[role.as_bytes(), transcript].concat())
    }

    async fn check_proof(
        &self,
        role: &str,
        transcript: &[u8],
        stream: &mut TcpStream,
    ) -> Result<(), Refusal> {
        let proof = receive::<PROOF_BYTES>(stream, &mut Vec::new()).await?;
        hmac::verify(&self.key, &[role.as_bytes(), transcript].concat(), &proof)
            .map_err(|_| Refusal::WrongSecret)
    }
}

async fn receive<const N: usize>(stream: &mut TcpStream, transcript: &mut Vec<u8>) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    transcript.extend(bytes);
    Ok(bytes)
}

async fn in_time<T>(exchange: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
    tokio::time::timeout(SILENCE_MAX, exchange).await.map_err(io::Error::from)?
}

fn outcome(verdict: u8) -> Result<(), Refusal> {
    match verdict {
        ACCEPTED => Ok(()),
        WRONG_CLUSTER => Err(Refusal::WrongCluster),
        _ => Err(Refusal::WrongMember),
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::NoAnswer(error)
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
