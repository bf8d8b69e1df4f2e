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
use tokio::net::TcpListener;
use tokio::task::JoinSet;

const CONNECTIONS_MAX: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const READY_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Set once the member takes SQL.
pub type Serving = Arc<OnceLock<Arc<Cluster>>>;

pub async fn serve(listener: TcpListener, serving: Serving) {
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
        let serving = serving.clone();
        let service = service_fn(move |request| respond(request, serving.clone()));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).keep_alive(false);
        connections.spawn(server.serve_connection(TokioIo::new(socket), service));
    }
}

async fn respond(request: Request<Incoming>, serving: Serving) -> Result<Response<String>, Infallible> {
    let status = match request.uri().path() {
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
    matches!(tokio::time::timeout(READY_TIMEOUT, cluster.snapshot()).await, Ok(Ok(_)))
}
