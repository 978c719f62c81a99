//! The address at the other end of the connection.

use std::{
    net::{IpAddr, SocketAddr},
    task::{Context, Poll},
};

use http::{Extensions, Request};
use tower_layer::Layer;
use tower_service::Service;

/// What the log says when a request has no peer address.
pub(crate) const NO_PEER_FIX: &str = "the request has no peer address; with axum, serve \
    `app.into_make_service_with_connect_info::<SocketAddr>()`; with tonic, enable this crate's \
    `tonic` feature, and if you accept TLS yourself, copy the `TcpConnectInfo` out of \
    `TlsConnectInfo` as docs/grpc.md shows; with plain hyper, wrap each connection's service in `PeerAddrLayer::new(addr)`";

#[inline]
pub(crate) fn peer_ip(extensions: &Extensions) -> Option<IpAddr> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::ConnectInfo(peer)) = extensions.get() {
        return Some(SocketAddr::ip(peer));
    }
    #[cfg(feature = "tonic")]
    if let Some(connection) = extensions.get::<tonic::transport::server::TcpConnectInfo>()
        && let Some(peer) = connection.remote_addr()
    {
        return Some(peer.ip());
    }
    if let Some(peer) = extensions.get::<SocketAddr>() {
        return Some(peer.ip());
    }
    #[cfg(feature = "axum")]
    if let Some(axum::extract::connect_info::MockConnectInfo(peer)) = extensions.get() {
        return Some(SocketAddr::ip(peer));
    }
    None
}

/// Tells the Layers inside it the peer's address. Plain hyper needs it; axum and tonic do not.
///
/// Wrap each connection's service: `PeerAddrLayer::new(peer).layer(service.clone())`.
#[derive(Clone, Copy, Debug)]
pub struct PeerAddrLayer {
    peer: SocketAddr,
}

impl PeerAddrLayer {
    /// Inserts `peer` into each request as a [`SocketAddr`] extension.
    pub fn new(peer: SocketAddr) -> Self {
        Self { peer }
    }
}

impl<S> Layer<S> for PeerAddrLayer {
    type Service = PeerAddrService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        PeerAddrService { inner, peer: self.peer }
    }
}

/// The service that [`PeerAddrLayer`] makes.
#[derive(Clone, Debug)]
pub struct PeerAddrService<S> {
    inner: S,
    peer: SocketAddr,
}

impl<S: Service<Request<B>>, B> Service<Request<B>> for PeerAddrService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> S::Future {
        request.extensions_mut().insert(self.peer);
        self.inner.call(request)
    }
}
