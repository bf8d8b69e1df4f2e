//! Accepts connections, bounds their number, routes cancel requests and shuts down.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kindred_catalog::{SqlError, SqlState};
use parking_lot::Mutex;
use pgwire::messages::startup::{BackendKeyData, SecretKey};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::connection::Connection;
use crate::inbox::Inbox;
use crate::interrupt::{Interrupt, shutting_down};
use crate::login::{Greeting, authenticate, greet};
use crate::outbox::Outbox;
use crate::session::{Backend, Session, Startup};
use crate::tls::{Channel, Tls, negotiate};
use crate::{Flow, Stop};

/// How long a shutdown waits for commits under way, and for clients to take their last message.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// The pause after a failed accept, which usually means that file descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long a connection is silent before TCP checks that the client's machine is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Sessions at once. As many sockets again may be logging in or cancelling; more wait their turn.
    pub connections_max: usize,
    pub login_timeout: Duration,
    /// The largest query, list of parameters or piece of COPY data.
    pub message_bytes_max: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections_max: 2000, login_timeout: Duration::from_secs(30), message_bytes_max: 256 << 20 }
    }
}

/// What a client must quote to cancel a session's statement.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CancelKey {
    pub process: i32,
    pub secret: i32,
}

struct Server {
    backend: Arc<dyn Backend>,
    limits: Limits,
    tls: Option<Tls>,
    sessions: Mutex<HashMap<CancelKey, Interrupt>>,
}

/// A session's place among the `connections_max`, held until it is dropped.
struct Seat<'a> {
    server: &'a Server,
    key: CancelKey,
    interrupt: Interrupt,
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.server.sessions.lock().remove(&self.key);
    }
}

/// Serves clients until `shutdown` resolves. It then ends every session with 57P01, and returns
/// once all have been dropped.
pub async fn serve(
    listener: TcpListener,
    tls: Tls,
    backend: Arc<dyn Backend>,
    shutdown: impl Future<Output = ()>,
) {
    serve_within(Limits::default(), listener, Some(tls), backend, shutdown).await;
}

pub async fn serve_within(
    limits: Limits,
    listener: TcpListener,
    tls: Option<Tls>,
    backend: Arc<dyn Backend>,
    shutdown: impl Future<Output = ()>,
) {
    let server = Arc::new(Server { backend, limits, tls, sessions: Mutex::default() });
    let (stop, stopping) = watch::channel(());
    let mut connections = JoinSet::new();
    let mut shutdown = std::pin::pin!(shutdown);
    loop {
        tokio::select! {
            () = &mut shutdown => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < 2 * limits.connections_max => match accepted {
                Ok((socket, _)) => drop(connections.spawn(server.clone().attend(socket, stopping.clone()))),
                Err(error) => {
                    tracing::warn!(%error, "could not accept a connection");
                    sleep(ACCEPT_RETRY).await;
                }
            },
        }
    }
    drop((listener, stop));
    server.sessions.lock().values().for_each(Interrupt::stop);
    if timeout(SHUTDOWN_GRACE, async { while connections.join_next().await.is_some() {} }).await.is_err() {
        connections.shutdown().await;
    }
}

impl Server {
    async fn attend(self: Arc<Self>, socket: TcpStream, mut stopping: watch::Receiver<()>) {
        let keepalive = TcpKeepalive::new().with_time(KEEPALIVE);
        if let Err(error) =
            socket.set_nodelay(true).and_then(|()| SockRef::from(&socket).set_tcp_keepalive(&keepalive))
        {
            return tracing::debug!(%error, "could not set up a connection");
        }
        let deadline = Instant::now() + self.limits.login_timeout;
        let negotiated = tokio::select! {
            negotiated = timeout_at(deadline, negotiate(socket, self.tls.as_ref())) => negotiated,
            _ = stopping.changed() => return,
        };
        let (reader, writer, channel) = match negotiated.map_err(Into::into).flatten() {
            Ok(negotiated) => negotiated,
            Err(error) => return tracing::debug!(%error, "could not begin a connection"),
        };
        let (mut inbox, mut outbox) =
            (Inbox::new(reader, self.limits.message_bytes_max), Outbox::new(writer));
        let admitted = tokio::select! {
            admitted = timeout_at(deadline, self.admit(&channel, &mut inbox, &mut outbox)) => admitted.unwrap_or_else(|_| {
                Err(SqlError::new(SqlState::QUERY_CANCELED, "canceling authentication due to timeout").into())
            }),
            _ = stopping.changed() => Err(shutting_down().into()),
        };
        let stop = match admitted {
            // A seat taken after the shutdown began has not been told of it.
            Ok(_) if stopping.has_changed().is_err() => shutting_down().into(),
            Ok((session, seat)) => {
                Connection::new(session, inbox, &mut outbox, seat.interrupt.clone()).run().await
            }
            Err(stop) => stop,
        };
        if let Stop::Error(error) | Stop::Fatal(error) = stop {
            outbox.error("FATAL", &error);
            // A client that does not read its last message is not waited for.
            drop(timeout(SHUTDOWN_GRACE, outbox.close()).await);
        }
    }

    async fn admit(
        &self,
        channel: &Channel,
        inbox: &mut Inbox,
        outbox: &mut Outbox,
    ) -> Flow<(Box<dyn Session>, Seat<'_>)> {
        let mut startup = match greet(channel, inbox, outbox).await? {
            Greeting::Startup(startup) => startup,
            Greeting::Cancel(key) => {
                if self.sessions.lock().get(&key).map(Interrupt::cancel).is_none() {
                    self.backend.cancel_elsewhere(key.process, key.secret).await;
                }
                return Err(Stop::Closed);
            }
        };
        if !channel.is_encrypted && self.tls.as_ref().is_some_and(|tls| tls.is_required_of(channel.client)) {
            let message = format!("a connection from {} must use TLS", channel.client.ip());
            let error = SqlError::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message);
            return Err(error.hint("Connect with sslmode=require.").into());
        }
        authenticate(&startup.user, channel, &*self.backend, inbox, outbox).await?;
        startup.process_id = self.backend.next_process_id();
        let seat = self.take_seat(&startup)?;
        let session = self.backend.clone().open(startup).await?;
        outbox.push(&BackendKeyData::new(seat.key.process, SecretKey::I32(seat.key.secret)));
        Ok((session, seat))
    }

    fn take_seat(&self, startup: &Startup) -> Flow<Seat<'_>> {
        let mut sessions = self.sessions.lock();
        if sessions.len() >= self.limits.connections_max {
            let detail = format!("A member takes at most {} connections.", self.limits.connections_max);
            return Err(SqlError::new(SqlState::TOO_MANY_CONNECTIONS, "sorry, too many clients already")
                .detail(detail)
                .into());
        }
        let key = CancelKey { process: startup.process_id, secret: startup.interrupt.secret() };
        sessions.insert(key, startup.interrupt.clone());
        Ok(Seat { server: self, key, interrupt: startup.interrupt.clone() })
    }
}
