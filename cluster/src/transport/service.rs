//! The gRPC service between members. It has one method, whose bodies are postcard.

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures::future::BoxFuture;
use http::uri::PathAndQuery;
use kindred_catalog::{Result, SqlError};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::{Channel, Server};

use super::{
    CONNECTION_WINDOW_BYTES, Credentials, FRAME_BYTES, Refusal, Reply, Request, STREAM_WINDOW_BYTES,
};
use crate::{Cluster, offload};

const METHOD: &str = "/kindred.Member/Ask";
/// Larger messages are decoded off the async threads.
const LIGHT_BYTES_MAX: usize = 256 << 10;
/// How often, and then how long, a server waits to hear from a caller before freeing its requests.
const CALLER_SILENCE: Duration = Duration::from_secs(5);
/// Cancelled queries reset many streams at once, which must not count as an attack.
const RESET_STREAMS_MAX: usize = 1 << 16;
const ACCEPTED_BACKLOG: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves this crate's requests and `routes` until the member stops, to callers who know the secret.
pub(crate) fn serve(
    cluster: &Arc<Cluster>,
    listener: TcpListener,
    routes: Routes,
) -> impl Future<Output = ()> + use<> {
    let routes = routes.add_service(MemberService(Arc::downgrade(cluster)));
    let (credentials, stopping) = (cluster.peers.credentials.clone(), cluster.stopped());
    async move {
        let (accepted, incoming) = mpsc::channel(ACCEPTED_BACKLOG);
        let server = Server::builder()
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keepalive_interval(Some(CALLER_SILENCE))
            .http2_keepalive_timeout(Some(CALLER_SILENCE))
            .http2_max_pending_accept_reset_streams(Some(RESET_STREAMS_MAX))
            .add_routes(routes)
            .serve_with_incoming_shutdown(ReceiverStream::new(incoming), stopping);
        tokio::select! {
            served = server => served.unwrap_or_else(|error| tracing::error!("stopped serving members: {error}")),
            () = accept(listener, credentials, accepted) => {}
        }
    }
}

async fn accept(
    listener: TcpListener,
    credentials: Arc<Credentials>,
    accepted: mpsc::Sender<Result<super::tls::Stream, Infallible>>,
) {
    loop {
        let (stream, from) = match listener.accept().await {
            Ok(connection) => connection,
            Err(error) => {
                tracing::warn!("could not accept a member's connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        let (credentials, accepted) = (credentials.clone(), accepted.clone());
        tokio::spawn(async move {
            match credentials.accept(stream).await {
                Ok(stream) => drop(accepted.send(Ok(stream)).await),
                Err(refusal @ Refusal::WrongSecret) => {
                    tracing::warn!(%from, "refused a connection: {refusal}")
                }
                Err(refusal) => tracing::debug!(%from, "refused a connection: {refusal}"),
            }
        });
    }
}

/// Sends a request. The outer error means that no answer came.
pub(crate) async fn call(channel: Channel, request: Request) -> Result<Result<Reply>, Status> {
    let is_heavy = matches!(&request, Request::Write(write) if write.is_heavy());
    let body = match offload(is_heavy, move || encode(&request)).await {
        Ok(body) => body,
        Err(error) => return Ok(Err(error)),
    };
    let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(usize::MAX);
    client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
    let response = client.unary(tonic::Request::new(body), PathAndQuery::from_static(METHOD), Raw).await?;
    Ok(decode::<Result<Reply>>(response.into_inner()).await.flatten())
}

fn encode(message: &impl Serialize) -> Result<Bytes> {
    postcard::to_stdvec(message).map(Bytes::from).map_err(SqlError::internal)
}

async fn decode<T: DeserializeOwned + Send + 'static>(body: Bytes) -> Result<T> {
    offload(body.len() > LIGHT_BYTES_MAX, move || postcard::from_bytes(&body).map_err(SqlError::internal))
        .await
}

#[derive(Clone)]
struct MemberService(Weak<Cluster>);

impl NamedService for MemberService {
    const NAME: &'static str = "kindred.Member";
}

impl tower::Service<http::Request<Body>> for MemberService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let cluster = self.0.clone();
        let method = tower::service_fn(move |request| respond(cluster.upgrade(), request));
        let mut server = tonic::server::Grpc::new(Raw).max_decoding_message_size(usize::MAX);
        Box::pin(async move { Ok(server.unary(method, request).await) })
    }
}

async fn respond(
    cluster: Option<Arc<Cluster>>,
    request: tonic::Request<Bytes>,
) -> Result<tonic::Response<Bytes>, Status> {
    let stopping = || Status::unavailable("the member is stopping");
    let cluster = cluster.ok_or_else(stopping)?;
    let reply = tokio::select! {
        biased;
        () = cluster.stopped() => return Err(stopping()),
        reply = async { cluster.answer(decode(request.into_inner()).await?).await } => reply,
    };
    encode(&reply).map(tonic::Response::new).map_err(|error| Status::internal(error.to_string()))
}

/// Passes bodies through, so that the work of encoding them can be done on other threads.
#[derive(Clone, Copy)]
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, body: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&body);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(input.copy_to_bytes(input.remaining())))
    }
}
