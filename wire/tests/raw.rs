//! A client that sends exactly the bytes it is given, and shows replies as short text.

use std::net::SocketAddr;

use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::backend::{PASSWORD, USER};

pub struct Raw {
    socket: BufReader<TcpStream>,
    /// The process id and secret.
    pub key: Vec<u8>,
}

pub fn packet(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

pub fn message(tag: u8, body: impl AsRef<[u8]>) -> Vec<u8> {
    [vec![tag], packet(body.as_ref())].concat()
}

pub fn startup(minor_version: u8, settings: &str) -> Vec<u8> {
    packet(&[&[0, 3, 0, minor_version], settings.as_bytes(), b"\0"].concat())
}

pub fn query(text: &str) -> Vec<u8> {
    message(b'Q', format!("{text}\0"))
}

pub fn parse(name: &str, text: &str, oids: &[u32]) -> Vec<u8> {
    let mut body = format!("{name}\0{text}\0").into_bytes();
    body.extend((oids.len() as u16).to_be_bytes());
    body.extend(oids.iter().flat_map(|oid| oid.to_be_bytes()));
    message(b'P', body)
}

/// Binds values as text, and asks for text.
pub fn bind(portal: &str, statement: &str, values: &[&str]) -> Vec<u8> {
    let mut body = format!("{portal}\0{statement}\0\0\0").into_bytes();
    body.extend((values.len() as u16).to_be_bytes());
    for value in values {
        body.extend((value.len() as u32).to_be_bytes());
        body.extend(value.bytes());
    }
    body.extend([0, 0]);
    message(b'B', body)
}

pub fn execute(portal: &str, rows_max: u32) -> Vec<u8> {
    message(b'E', [portal.as_bytes(), b"\0", &rows_max.to_be_bytes()].concat())
}

/// Parse, Bind and Execute, all unnamed.
pub fn run(text: &str) -> Vec<u8> {
    [parse("", text, &[]), bind("", "", &[]), execute("", 0)].concat()
}

pub fn sync() -> Vec<u8> {
    message(b'S', [])
}

impl Raw {
    pub async fn open(address: SocketAddr) -> Self {
        Self { socket: BufReader::new(TcpStream::connect(address).await.unwrap()), key: Vec::new() }
    }

    pub async fn login(address: SocketAddr) -> Self {
        let mut raw = Self::open(address).await;
        raw.authenticate("").await;
        assert_eq!(raw.replies().await, "R K Z:I");
        raw
    }

    /// Sends the startup packet and the first SCRAM message, and returns the challenge.
    pub async fn challenge(&mut self, settings: &str, scram: &ScramSha256) -> Vec<u8> {
        self.send(&[startup(0, settings)]).await;
        assert_eq!(self.read().await.unwrap().1, b"\0\0\0\x0aSCRAM-SHA-256\0\0");
        let length = (scram.message().len() as u32).to_be_bytes();
        self.send(&[message(b'p', [b"SCRAM-SHA-256\0", &length[..], scram.message()].concat())]).await;
        self.read().await.unwrap().1.split_off(4)
    }

    pub async fn authenticate(&mut self, settings: &str) {
        let mut scram = ScramSha256::new(PASSWORD.as_bytes(), ChannelBinding::unsupported());
        let challenge = self.challenge(&format!("user\0{USER}\0{settings}"), &scram).await;
        scram.update(&challenge).unwrap();
        self.send(&[message(b'p', scram.message())]).await;
        scram.finish(&self.read().await.unwrap().1[4..]).unwrap();
    }

    pub async fn send(&mut self, messages: &[Vec<u8>]) {
        self.socket.write_all(&messages.concat()).await.unwrap();
    }

    pub async fn byte(&mut self) -> Option<u8> {
        self.socket.read_u8().await.ok()
    }

    pub async fn read(&mut self) -> Option<(u8, Vec<u8>)> {
        let tag = self.byte().await?;
        let mut body = vec![0; self.socket.read_u32().await.unwrap() as usize - 4];
        self.socket.read_exact(&mut body).await.unwrap();
        Some((tag, body))
    }

    /// The next message's tag, with what matters most about it.
    pub async fn reply(&mut self) -> String {
        let Some((tag, body)) = self.read().await else { return "closed".to_owned() };
        let text = String::from_utf8_lossy(&body);
        let detail = match tag {
            b'E' | b'N' => text.split('\0').find_map(|field| field.strip_prefix('C')).unwrap().to_owned(),
            b'C' | b'Z' | b'S' => text.trim_end_matches('\0').replace('\0', "="),
            b'D' => text[6..6 + usize::from(body[5])].to_owned(),
            _ => {
                if tag == b'K' {
                    self.key = body;
                }
                return char::from(tag).to_string();
            }
        };
        format!("{}:{detail}", char::from(tag))
    }

    /// Replies up to ReadyForQuery, CopyInResponse or the end of the connection.
    pub async fn replies(&mut self) -> String {
        let mut replies = vec![self.reply().await];
        while replies.last().is_some_and(|last| !last.starts_with(['Z', 'G']) && last != "closed") {
            replies.push(self.reply().await);
        }
        replies.join(" ")
    }

    pub async fn ask(&mut self, messages: &[Vec<u8>]) -> String {
        self.send(messages).await;
        self.replies().await
    }
}
