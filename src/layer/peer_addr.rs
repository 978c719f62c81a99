//! The Layer that gives plain hyper's requests a peer address.

use std::{
    net::SocketAddr,
    task::{Context, Poll},
};

use http::Request;
use tower_layer::Layer;
use tower_service::Service;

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

crate::util::accessors::inner_accessors!(PeerAddrService);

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
