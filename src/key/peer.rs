//! The address at the other end of the connection.

use std::net::{IpAddr, SocketAddr};

use http::Extensions;

/// What the log says when a request has no peer address.
pub(crate) const NO_PEER_FIX: &str = "the request has no peer address; with axum, serve \
    `app.into_make_service_with_connect_info::<SocketAddr>()`; with tonic, enable this crate's \
    `tonic` feature, and if you accept TLS yourself, copy the `TcpConnectInfo` out of \
    `TlsConnectInfo` as docs/servers.md shows; with plain hyper, wrap each connection's service in `PeerAddrLayer::new(addr)`";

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
