//! The server's half of SCRAM-SHA-256 (RFC 5802 and 7677), bound to the TLS certificate if the client wishes.
//!
//! Invariant: an unknown user goes through the same exchange as a known one, with a salt that stays
//! the same from one attempt to the next, and fails at the same step.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kindred_catalog::{Result, SqlError};
use ring::{digest, hmac};
use subtle::ConstantTimeEq;

use crate::violation;

pub(crate) const MECHANISM: &str = "SCRAM-SHA-256";
pub(crate) const BOUND_MECHANISM: &str = "SCRAM-SHA-256-PLUS";

/// The iterations and the length of salt that `scram_verifier` uses.
const ITERATIONS: &str = "4096";
const SALT_BYTES: usize = 16;

static UNKNOWN_USER_KEY: LazyLock<[u8; 32]> = LazyLock::new(rand::random);

/// What to store in place of a password, with a fresh salt, in PostgreSQL's format:
/// `SCRAM-SHA-256$iterations:salt$stored key:server key`.
pub fn scram_verifier(password: &str) -> String {
    postgres_protocol::password::scram_sha_256(password.as_bytes())
}

/// Whether a client has hashed a new password itself, as psql's `\password` does.
pub fn is_scram_verifier(text: &str) -> bool {
    Verifier::parse(text).is_some_and(|own| {
        own.iterations.parse::<std::num::NonZeroU32>().is_ok()
            && STANDARD.decode(&own.salt).is_ok()
            && [own.stored_key, own.server_key].iter().all(|key| key.len() == digest::SHA256_OUTPUT_LEN)
    })
}

/// What became of channel binding when the client chose its mechanism.
pub(crate) enum Binding<'a> {
    NotOffered,
    Declined,
    To(&'a [u8]),
}

struct Verifier {
    iterations: String,
    /// In base 64, as it is sent.
    salt: String,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl Verifier {
    fn parse(text: &str) -> Option<Self> {
        let (parameters, keys) = text.strip_prefix(MECHANISM)?.strip_prefix('$')?.split_once('$')?;
        let ((iterations, salt), (stored_key, server_key)) =
            (parameters.split_once(':')?, keys.split_once(':')?);
        Some(Self {
            iterations: iterations.to_owned(),
            salt: salt.to_owned(),
            stored_key: STANDARD.decode(stored_key).ok()?,
            server_key: STANDARD.decode(server_key).ok()?,
        })
    }

    /// A verifier that no password matches.
    fn for_unknown(user: &str) -> Self {
        Self {
            iterations: ITERATIONS.to_owned(),
            salt: STANDARD.encode(&sign(&*UNKNOWN_USER_KEY, user).as_ref()[..SALT_BYTES]),
            stored_key: rand::random::<[u8; 32]>().to_vec(),
            server_key: Vec::new(),
        }
    }
}

/// An exchange that awaits the client's proof.
pub(crate) struct Exchange {
    verifier: Verifier,
    /// How the client's last message must begin: its first header again, and the nonce.
    expected: String,
    /// Both sides' first messages, which the proofs cover.
    transcript: String,
}

impl Exchange {
    /// Reads the client's first message, and makes the challenge.
    pub fn start(
        user: &str,
        verifier: Option<&str>,
        binding: Binding,
        client_first: &str,
    ) -> Result<(Self, String)> {
        let verifier = match verifier {
            Some(text) => Verifier::parse(text)
                .ok_or_else(|| SqlError::internal("a stored password verifier is malformed"))?,
            None => Verifier::for_unknown(user),
        };
        let (flag, bare) = client_first.split_once(",,").ok_or_else(malformed)?;
        let bound_to = match (flag, binding) {
            ("p=tls-server-end-point", Binding::To(end_point)) => end_point,
            ("n", Binding::NotOffered | Binding::Declined) | ("y", Binding::NotOffered) => &[],
            // The client would have bound, so someone in between hid the offer.
            ("y", Binding::Declined) => return Err(violation("SCRAM channel binding negotiation error")),
            _ => return Err(malformed()),
        };
        let header = [flag.as_bytes(), b",,", bound_to].concat();
        // The name in the message is ignored, as in PostgreSQL: the startup packet names the user.
        let client_nonce =
            bare.strip_prefix("n=").and_then(|rest| rest.split(',').nth(1)?.strip_prefix("r="));
        let client_nonce = client_nonce
            .filter(|nonce| nonce.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or_else(malformed)?;
        let nonce = format!("{client_nonce}{}", STANDARD.encode(rand::random::<[u8; 18]>()));
        let challenge = format!("r={nonce},s={},i={}", verifier.salt, verifier.iterations);
        let expected = format!("c={},r={nonce},", STANDARD.encode(header));
        Ok((Self { verifier, expected, transcript: format!("{bare},{challenge}") }, challenge))
    }

    /// Checks the client's proof, and gives the server's own if it is right.
    pub fn finish(self, client_final: &str) -> Result<Option<String>> {
        let (unproved, proof) = client_final
            .rsplit_once(",p=")
            .filter(|_| client_final.starts_with(&self.expected))
            .ok_or_else(malformed)?;
        let proof = STANDARD
            .decode(proof)
            .ok()
            .filter(|proof| proof.len() == digest::SHA256_OUTPUT_LEN)
            .ok_or_else(malformed)?;
        let transcript = format!("{},{unproved}", self.transcript);
        let signature = sign(&self.verifier.stored_key, &transcript);
        let client_key: Vec<u8> =
            proof.iter().zip(signature.as_ref()).map(|(proof, signature)| proof ^ signature).collect();
        let is_right = bool::from(
            digest::digest(&digest::SHA256, &client_key).as_ref().ct_eq(&self.verifier.stored_key),
        );
        Ok(is_right.then(|| format!("v={}", STANDARD.encode(sign(&self.verifier.server_key, &transcript)))))
    }
}

fn sign(key: &[u8], text: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
}

fn malformed() -> SqlError {
    violation("malformed SCRAM message")
}
