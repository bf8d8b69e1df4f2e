//! From a new socket to a proved user: the startup packet, cancel requests and the password.

use kindred_catalog::codec::text_of;
use kindred_catalog::{Result, SqlError, SqlState};
use pgwire::messages::startup::{Authentication, NegotiateProtocolVersion};

use crate::inbox::{Body, Inbox};
use crate::outbox::Outbox;
use crate::scram::{BOUND_MECHANISM, Binding, Exchange, MECHANISM};
use crate::server::CancelKey;
use crate::session::{Backend, Startup};
use crate::tls::Channel;
use crate::{Flow, Interrupt, violation};

const PROTOCOL_3_0: i32 = 3 << 16;
const CANCEL_REQUEST: i32 = 1234 << 16 | 5678;

pub(crate) enum Greeting {
    Startup(Startup),
    Cancel(CancelKey),
}

/// Reads what the client wants.
pub(crate) async fn greet(channel: &Channel, inbox: &mut Inbox, outbox: &mut Outbox) -> Flow<Greeting> {
    let mut body = inbox.login_message(None).await?;
    match body.int32()? {
        CANCEL_REQUEST => Ok(Greeting::Cancel(CancelKey { process: body.int32()?, secret: body.int32()? })),
        version if version >> 16 == 3 => Ok(Greeting::Startup(read_startup(body, version, channel, outbox)?)),
        version => {
            let message = format!(
                "unsupported frontend protocol {}.{}: server supports 3.0",
                version >> 16,
                version & 0xffff
            );
            Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message).into())
        }
    }
}

fn read_startup(mut body: Body, version: i32, channel: &Channel, outbox: &mut Outbox) -> Result<Startup> {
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
        client: channel.client,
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
    channel: &Channel,
    backend: &dyn Backend,
    inbox: &mut Inbox,
    outbox: &mut Outbox,
) -> Flow {
    let offered = channel.end_point.iter().map(|_| BOUND_MECHANISM).chain([MECHANISM]);
    outbox.push(&Authentication::SASL(offered.map(str::to_owned).collect()));
    outbox.flush().await?;

    let mut body = inbox.login_message(Some(b'p')).await?;
    let binding = match (body.text()?.as_str(), &channel.end_point) {
        (BOUND_MECHANISM, Some(end_point)) => Binding::To(end_point),
        (MECHANISM, Some(_)) => Binding::Declined,
        (MECHANISM, None) => Binding::NotOffered,
        _ => return Err(violation("client selected an invalid SASL authentication mechanism").into()),
    };
    let client_first = body.value()?.unwrap_or_default();
    let verifier = backend.verifier(user).await?;
    let (exchange, challenge) = Exchange::start(user, verifier.as_deref(), binding, text_of(&client_first)?)?;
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
