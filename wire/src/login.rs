//! From a new socket to a proved user: the startup packet, cancel requests and the password.

use kindred_catalog::codec::text_of;
use kindred_catalog::{Result, SqlError, SqlState};
use pgwire::messages::response::SslResponse;
use pgwire::messages::startup::{Authentication, NegotiateProtocolVersion};

use crate::inbox::{Body, Inbox};
use crate::outbox::Outbox;
use crate::scram::{Exchange, MECHANISM};
use crate::server::CancelKey;
use crate::session::{Backend, Startup};
use crate::{Flow, Interrupt, violation};

const PROTOCOL_3_0: i32 = 3 << 16;
const CANCEL_REQUEST: i32 = 1234 << 16 | 5678;
const SSL_REQUEST: i32 = 1234 << 16 | 5679;
const GSS_REQUEST: i32 = 1234 << 16 | 5680;

pub(crate) enum Greeting {
    Startup(Startup),
    Cancel(CancelKey),
}

/// Declines encryption, once for each kind, and reads what the client wants.
pub(crate) async fn greet(inbox: &mut Inbox, outbox: &mut Outbox) -> Flow<Greeting> {
    let mut declined = Vec::new();
    loop {
        let mut body = inbox.login_message(None).await?;
        match body.int32()? {
            request @ (SSL_REQUEST | GSS_REQUEST) if !declined.contains(&request) => {
                declined.push(request);
                outbox.push(&SslResponse::Refuse);
                outbox.flush().await?;
            }
            CANCEL_REQUEST => {
                return Ok(Greeting::Cancel(CancelKey { process: body.int32()?, secret: body.int32()? }));
            }
            version if version >> 16 == 3 => {
                return Ok(Greeting::Startup(read_startup(body, version, outbox)?));
            }
            version => {
                let message = format!(
                    "unsupported frontend protocol {}.{}: server supports 3.0",
                    version >> 16,
                    version & 0xffff
                );
                return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message).into());
            }
        }
    }
}

fn read_startup(mut body: Body, version: i32, outbox: &mut Outbox) -> Result<Startup> {
    let (mut user, mut database) = (String::new(), String::new());
    let (mut settings, mut others, mut extensions) = (Vec::new(), Vec::new(), Vec::new());
    loop {
        let name = body.text()?;
        match name.as_str() {
            "" => break,
            "user" => user = body.text()?,
            "database" => database = body.text()?,
            "options" => settings = parse_options(&body.text()?)?,
            _ if name.starts_with("_pq_.") => extensions.push(body.text().map(|_| name)?),
            _ => others.push((name.to_lowercase(), body.text()?)),
        }
    }
    body.end()?;
    if user.is_empty() {
        return Err(SqlError::new(
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
            "no user name specified in startup packet",
        ));
    }
    if version != PROTOCOL_3_0 || !extensions.is_empty() {
        outbox.push(&NegotiateProtocolVersion::new(PROTOCOL_3_0, extensions));
    }
    settings.append(&mut others);
    let database = if database.is_empty() { user.clone() } else { database };
    Ok(Startup {
        database,
        user,
        settings,
        process_id: 0,
        interrupt: Interrupt::default(),
    })
}

/// Reads `-c name=value` and `--name=value`. A backslash makes the next character plain.
fn parse_options(options: &str) -> Result<Vec<(String, String)>> {
    let mut words = vec![String::new()];
    let mut characters = options.chars();
    while let Some(character) = characters.next() {
        if character.is_ascii_whitespace() {
            words.push(String::new());
        } else if let Some(word) = words.last_mut() {
            word.extend(if character == '\\' { characters.next() } else { Some(character) });
        }
    }
    let mut words = words.iter().map(String::as_str).filter(|word| !word.is_empty());
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        let setting =
            if word == "-c" { words.next() } else { word.strip_prefix("-c").or(word.strip_prefix("--")) };
        let (name, value) = setting.and_then(|setting| setting.split_once('=')).ok_or_else(|| {
            SqlError::new(
                SqlState::SYNTAX_ERROR,
                format!("invalid command-line argument for server process: {word}"),
            )
            .hint("Write each option as -c name=value.")
        })?;
        settings.push((name.to_lowercase().replace('-', "_"), value.to_owned()));
    }
    Ok(settings)
}

pub(crate) async fn authenticate(
    user: &str,
    backend: &dyn Backend,
    inbox: &mut Inbox,
    outbox: &mut Outbox,
) -> Flow {
    outbox.push(&Authentication::SASL(vec![MECHANISM.to_owned()]));
    outbox.flush().await?;

    let mut body = inbox.login_message(Some(b'p')).await?;
    if body.text()? != MECHANISM {
        return Err(violation("client selected an invalid SASL authentication mechanism").into());
    }
    let client_first = body.value()?.unwrap_or_default();
    let verifier = backend.verifier(user).await?;
    let (exchange, challenge) = Exchange::start(user, verifier.as_deref(), text_of(&client_first)?)?;
    outbox.push(&Authentication::SASLContinue(challenge.into()));
    outbox.flush().await?;

    let client_final = inbox.login_message(Some(b'p')).await?;
    let Some(proof) = exchange.finish(text_of(&client_final.0)?)? else {
        tracing::warn!(?user, "password authentication failed");
        return Err(SqlError::new(
            SqlState::INVALID_PASSWORD,
            format!("password authentication failed for user \"{user}\""),
        )
        .into());
    };
    outbox.push(&Authentication::SASLFinal(proof.into()));
    outbox.push(&Authentication::Ok);
    Ok(())
}
