//! Real servers and real clients, on loopback.

#[cfg(feature = "axum")]
mod axum_server;
#[cfg(feature = "axum")]
pub(crate) mod examples;
#[cfg(feature = "axum")]
mod handle_in_axum;
mod hyper_server;
#[cfg(all(feature = "axum", feature = "persist"))]
pub(crate) mod metered_api;
#[cfg(all(feature = "axum", feature = "tonic", unix))]
mod other_programs;
#[cfg(feature = "axum")]
mod token_stream;
#[cfg(feature = "tonic")]
mod tonic_server;

use std::net::SocketAddr;

use bytes::Bytes;
use http_body_util::Full;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::net::TcpListener;

use crate::support::*;

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Http1,
    Http2,
}

const PROTOCOLS: [Protocol; 2] = [Protocol::Http1, Protocol::Http2];

/// A client of one server, with connections of its own.
#[derive(Clone)]
pub(crate) struct Caller {
    client: Client<HttpConnector, Full<Bytes>>,
    server: SocketAddr,
}

impl Caller {
    pub(crate) fn new(server: SocketAddr, protocol: Protocol) -> Self {
        Self::with_connector(server, protocol, HttpConnector::new())
    }

    fn with_connector(
        server: SocketAddr,
        protocol: Protocol,
        mut connector: HttpConnector,
    ) -> Self {
        connector.set_nodelay(true);
        let client = Client::builder(TokioExecutor::new())
            .http2_only(protocol == Protocol::Http2)
            .build(connector);
        Self { client, server }
    }

    pub(crate) async fn send(&self, mut request: Req) -> Reply {
        *request.uri_mut() = format!("http://{}{}", self.server, request.uri()).parse().unwrap();
        Reply::read(self.client.request(request).await.unwrap()).await
    }
}

#[cfg(feature = "axum")]
pub(crate) async fn serve_axum(app: axum::Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    address
}
