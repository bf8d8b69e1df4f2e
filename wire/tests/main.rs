//! The protocol, as a driver and as a client that sends any bytes it likes, against a small backend.

mod backend;
mod driver;
mod messages;
mod raw;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kindred_wire::Limits;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_postgres::{Client, Config, NoTls};

use crate::backend::{Fake, PASSWORD, USER};

struct Server {
    address: SocketAddr,
    backend: Arc<Fake>,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<()>,
}

impl Server {
    async fn start() -> Self {
        Self::within(Limits::default()).await
    }

    async fn within(limits: Limits) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, backend, (stop, stopped)) =
            (listener.local_addr().unwrap(), Arc::new(Fake::default()), oneshot::channel());
        let serving =
            tokio::spawn(kindred_wire::serve_within(limits, listener, None, backend.clone(), async {
                drop(stopped.await)
            }));
        Self { address, backend, stop, serving }
    }

    async fn connect_with(
        &self,
        change: impl FnOnce(&mut Config) -> &mut Config,
    ) -> Result<Client, tokio_postgres::Error> {
        let mut config = Config::new();
        config.host("127.0.0.1").port(self.address.port()).user(USER).password(PASSWORD);
        let (client, connection) = change(&mut config).connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    async fn connect(&self) -> Client {
        self.connect_with(|config| config).await.unwrap()
    }

    /// Waits until the backend has seen `event`.
    async fn sees(&self, event: &str) {
        let seen = async {
            while !self.backend.events.lock().iter().any(|seen| seen == event) {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), seen)
            .await
            .unwrap_or_else(|_| panic!("never saw {event}"));
    }

    /// What the backend has seen since the last call.
    fn events(&self) -> String {
        std::mem::take(&mut *self.backend.events.lock()).join(", ")
    }
}
