//! Probes for supervisors and load balancers. They need no password, and tell nothing of the data.
//!
//! `/health` succeeds while the process runs. `/ready` succeeds while it takes SQL and can get a
//! snapshot, which needs a majority of the members.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use kindred_cluster::Cluster;
use kindred_wire::Tls;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

const CONNECTIONS_MAX: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const READY_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Set once the member takes SQL.
pub type Serving = Arc<OnceLock<Arc<Cluster>>>;

pub async fn serve(listener: TcpListener, tls: Tls, serving: Serving) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= CONNECTIONS_MAX {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        connections.spawn(attend(socket, tls.clone(), serving.clone()));
    }
}

/// One port takes HTTPS and plain HTTP, told apart by the first byte.
async fn attend(socket: TcpStream, tls: Tls, serving: Serving) -> anyhow::Result<()> {
    if timeout(REQUEST_TIMEOUT, Tls::is_begun_on(&socket)).await?? {
        answer(timeout(REQUEST_TIMEOUT, tls.http.accept(socket)).await??, false, serving).await
    } else {
        let lacks_tls = tls.is_required_of(socket.peer_addr()?);
        answer(socket, lacks_tls, serving).await
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    lacks_tls: bool,
    serving: Serving,
) -> anyhow::Result<()> {
    let service = service_fn(move |request| respond(request, lacks_tls, serving.clone()));
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).keep_alive(false);
    Ok(server.serve_connection(TokioIo::new(stream), service).await?)
}

async fn respond(
    request: Request<Incoming>,
    lacks_tls: bool,
    serving: Serving,
) -> Result<Response<String>, Infallible> {
    let status = match request.uri().path() {
        _ if lacks_tls => StatusCode::UPGRADE_REQUIRED,
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => StatusCode::METHOD_NOT_ALLOWED,
        "/health" => StatusCode::OK,
        "/ready" if is_ready(&serving).await => StatusCode::OK,
        "/ready" => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::NOT_FOUND,
    };
    let mut response = Response::new(format!("{status}\n"));
    *response.status_mut() = status;
    Ok(response)
}

async fn is_ready(serving: &Serving) -> bool {
    let Some(cluster) = serving.get() else { return false };
    matches!(timeout(READY_TIMEOUT, cluster.snapshot()).await, Ok(Ok(_)))
}
