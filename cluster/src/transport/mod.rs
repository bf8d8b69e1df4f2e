//! Traffic between members: gRPC over TLS connections that have proved the cluster secret.
//!
//! Each peer gets two connections, so that the log and pings never queue behind rows.

mod handshake;
mod messages;
mod service;
mod tls;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use kindred_catalog::MemberId;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tonic::transport::{Channel, Endpoint};

use crate::liveness::Liveness;

pub(crate) use handshake::{Credentials, Refusal};
pub(crate) use messages::{Reply, Request};
pub(crate) use service::{call, serve};

/// A peer that says nothing for this long is taken for dead.
pub(crate) const SILENCE_MAX: Duration = Duration::from_secs(2);
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(500);
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// So much larger than a stream's that stalled readers do not stall the others.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
const FRAME_BYTES: u32 = 256 << 10;

/// Where an address was learned. A later kind of source overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Admission,
    Incarnation(u64),
}

/// The address of each other member, and the channels to it.
pub(crate) struct Peers {
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) liveness: Arc<Liveness>,
    runtime: Handle,
    known: Mutex<HashMap<MemberId, Peer>>,
}

struct Peer {
    address: String,
    source: Source,
    control: Channel,
    data: Channel,
}

impl Peers {
    pub(crate) fn new(credentials: Credentials) -> Self {
        Self {
            credentials: Arc::new(credentials),
            liveness: Arc::default(),
            runtime: Handle::current(),
            known: Mutex::default(),
        }
    }

    pub(crate) fn learn(&self, member: MemberId, address: &str, source: Source) {
        let mut known = self.known.lock();
        if known.get(&member).is_none_or(|peer| peer.source < source) {
            let (control, data) = (self.dial(address, Some(member)), self.dial_for_rows(address, member));
            known.insert(member, Peer { address: address.to_owned(), source, control, data });
        }
    }

    /// Forgets a connection attempt that may have been left to fail while the member was silent.
    pub(crate) fn redial(&self, member: MemberId) {
        if let Some(peer) = self.known.lock().get_mut(&member) {
            peer.data = self.dial_for_rows(&peer.address, member);
        }
    }

    pub(crate) fn address(&self, member: MemberId) -> Option<String> {
        self.known.lock().get(&member).map(|peer| peer.address.clone())
    }

    pub(crate) fn channel(&self, member: MemberId) -> Option<Channel> {
        self.known.lock().get(&member).map(|peer| peer.data.clone())
    }

    /// The member's answer, or `None` if none came. The request may have been acted on even so.
    pub(crate) async fn call(
        &self,
        member: MemberId,
        request: Request,
    ) -> Option<kindred_catalog::Result<Reply>> {
        let carries_rows = matches!(
            request,
            Request::Write(_) | Request::Get { .. } | Request::Page { .. } | Request::SetAside { .. }
        );
        let lane = |peer: &Peer| if carries_rows { peer.data.clone() } else { peer.control.clone() };
        let channel = self.known.lock().get(&member).map(lane)?;
        call(channel, request)
            .await
            .inspect_err(|status| tracing::debug!(%member, "no answer: {status}"))
            .ok()
    }

    /// A channel that connects when first used, and only to `member` if one is named.
    pub(crate) fn dial(&self, address: &str, member: Option<MemberId>) -> Channel {
        self.dial_until(address, member, std::future::pending)
    }

    /// Queries wait on this channel, so it stops trying to connect as soon as pings fail.
    fn dial_for_rows(&self, address: &str, member: MemberId) -> Channel {
        let liveness = self.liveness.clone();
        self.dial_until(address, Some(member), move || {
            let liveness = liveness.clone();
            async move { liveness.lost(member).await }
        })
    }

    fn dial_until<F: Future<Output = ()> + Send + 'static>(
        &self,
        address: &str,
        member: Option<MemberId>,
        give_up: impl Fn() -> F + Send + 'static,
    ) -> Channel {
        let _runtime = self.runtime.enter();
        let (credentials, address) = (self.credentials.clone(), address.to_owned());
        let connect = move |_| {
            let (credentials, address, given_up) = (credentials.clone(), address.clone(), give_up());
            async move {
                tokio::select! {
                    biased;
                    connected = credentials.connect(&address, member) => Ok(TokioIo::new(connected?.0)),
                    () = given_up => Err(Refusal::NoAnswer(std::io::ErrorKind::TimedOut.into())),
                }
            }
        };
        // The connector decides where to go, so the URI is only a label.
        Endpoint::from_static("http://member")
            .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
            // Or else a query would wait out a whole silence on a member that pings have given up on.
            .keep_alive_while_idle(true)
            .keep_alive_timeout(SILENCE_MAX)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .connect_with_connector_lazy(tower::service_fn(connect))
    }
}
