//! tonic, with a tonic client and a gRPC-Web one.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/tonic_server.rs"]
mod example;

use std::{net::SocketAddr, time::Duration};

use futures_util::stream;
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_client::HealthClient,
    health_server::{Health, HealthServer},
};
use tonic_types::StatusExt;
use tower::{BoxError, ServiceExt, layer::layer_fn, service_fn};
use tower_quota::{Concurrency, Credits, Key, Limiter, ManualClock, Plan, Policy, SlidingWindow};

use super::{Caller, Protocol, listen};
use crate::support::*;

async fn connect(server: SocketAddr) -> HealthClient<Channel> {
    HealthClient::new(
        Channel::from_shared(format!("http://{server}")).unwrap().connect().await.unwrap(),
    )
}

fn call(key: &str) -> Request<HealthCheckRequest> {
    let mut request = Request::new(HealthCheckRequest::default());
    request.metadata_mut().insert("x-api-key", key.parse().unwrap());
    request
}

#[tokio::test]
async fn client_sees_resource_exhausted_with_the_delay_and_then_a_lockout() {
    let (listener, server) = listen().await;
    tokio::spawn(example::serve(listener));
    let mut client = connect(server).await;

    for remaining in ["4", "3", "2", "1", "0"] {
        let response = client.check(call("demo-a")).await.unwrap();
        assert_eq!(response.metadata().get("x-ratelimit-remaining").unwrap(), remaining);
    }
    let status = client.check(call("demo-a")).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    let delay = status.get_details_retry_info().unwrap().retry_delay.unwrap();
    assert!(delay > Duration::ZERO && delay <= MINUTE);
    let pushback = status.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap();
    assert_eq!(pushback, delay.as_micros().div_ceil(1_000).to_string());
    assert!(status.metadata().contains_key("x-request-id"));

    // The other method has an allowance of its own, and streams through the Layers.
    let mut watch = client.watch(call("demo-a")).await.unwrap().into_inner();
    assert!(watch.message().await.unwrap().is_some());

    for _ in 0..10 {
        assert_eq!(client.check(call("guess")).await.unwrap_err().code(), Code::Unauthenticated);
    }
    let status = connect(server).await.check(call("demo-b")).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.get_details_retry_info().unwrap().retry_delay.unwrap() > MINUTE);
}

/// Rejects every call: a unary one in the headers, and a stream in the trailers.
struct Rejecting;

#[tonic::async_trait]
impl Health for Rejecting {
    type WatchStream = stream::Iter<std::vec::IntoIter<Result<HealthCheckResponse, Status>>>;

    async fn check(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        Err(Status::unauthenticated("no"))
    }

    async fn watch(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        Ok(Response::new(stream::iter(vec![Err(Status::unauthenticated("no"))])))
    }
}

#[tokio::test]
async fn unauthenticated_counts_from_a_handler_a_stream_and_a_layers_error() {
    let erring = layer_fn(|routes: tonic::service::Routes| {
        service_fn(move |request: http::Request<tonic::body::Body>| {
            let routes = routes.clone();
            async move {
                if request.headers()["x-api-key"] == "error" {
                    return Err(BoxError::from(Status::unauthenticated("no")));
                }
                Ok(routes.oneshot(request).await?)
            }
        })
    });
    let (listener, server) = listen().await;
    let mut stack =
        Server::builder().layer(lockout(&ManualClock::new(), 3).build().unwrap()).layer(erring);
    tokio::spawn(
        stack
            .add_service(HealthServer::new(Rejecting))
            .serve_with_incoming(TcpIncoming::from(listener)),
    );
    let mut client = connect(server).await;

    assert_eq!(client.check(call("handler")).await.unwrap_err().code(), Code::Unauthenticated);
    let mut watch = client.watch(call("stream")).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap_err().code(), Code::Unauthenticated);
    assert_eq!(client.check(call("error")).await.unwrap_err().code(), Code::Unauthenticated);

    let status = client.watch(call("any")).await.unwrap_err();
    assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(5 * MINUTE));
}

#[tokio::test]
async fn grpc_web_is_refused_from_either_side_of_its_layer() {
    let (outside, inside) = (once_for(Key::header("x-outside")), once_for(Key::header("x-inside")));
    let (listener, server) = listen().await;
    let mut stack = Server::builder()
        .accept_http1(true)
        .layer(outside.build().unwrap())
        .layer(tonic_web::GrpcWebLayer::new())
        .layer(inside.build().unwrap());
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(stack.add_service(health).serve_with_incoming(TcpIncoming::from(listener)));

    let caller = Caller::new(server, Protocol::Http1);
    for (outside, inside, status) in [("a", "a", None), ("a", "b", Some(8)), ("b", "a", Some(8))] {
        let request = request()
            .to("POST /grpc.health.v1.Health/Check")
            .header("content-type", "application/grpc-web");
        let empty_message = vec![0; 5].into();
        let reply = caller
            .send(
                request
                    .header("x-outside", outside)
                    .header("x-inside", inside)
                    .map(|_| empty_message),
            )
            .await;
        assert_eq!((reply.status, reply.number("grpc-status")), (200, status));
        assert!(reply.header("content-type").unwrap().starts_with("application/grpc-web"));
        assert_eq!(reply.body.is_empty(), status.is_some());
    }
}

/// What the interceptor has verified.
#[derive(Clone)]
struct Account {
    id: u64,
    plan: &'static str,
}

struct ByAccount(Limiter);

#[tonic::async_trait]
impl Health for ByAccount {
    type WatchStream = stream::Iter<std::vec::IntoIter<Result<HealthCheckResponse, Status>>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let account: &Account = request.extensions().get().unwrap();
        self.0.plan(account.plan).check(account.id).await?;
        Ok(Response::new(HealthCheckResponse::default()))
    }

    /// One message, and then the status that the request names.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let code = Code::from_i32(request.get_ref().service.parse().unwrap());
        let end = (code != Code::Ok).then(|| Err(Status::new(code, "the end")));
        Ok(Response::new(stream::iter(Vec::from_iter(
            [Ok(HealthCheckResponse::default())].into_iter().chain(end),
        ))))
    }
}

#[tokio::test]
async fn service_whose_auth_is_an_interceptor_is_limited_by_account_through_the_handle() {
    let hourly = |count| Plan::new().limit(SlidingWindow::new(count, HOUR));
    let limiter = Limiter::builder()
        .policy(Policy::new(hourly(1)).plan("pro", hourly(2)))
        .clock(&ManualClock::new());
    let auth = |mut request: Request<()>| {
        let account = match request.metadata().get("x-api-key").map(|key| key.as_bytes()) {
            Some(b"free") => Account { id: 1, plan: "free" },
            Some(b"pro-old" | b"pro-new") => Account { id: 2, plan: "pro" },
            _ => return Err(Status::unauthenticated("no")),
        };
        request.extensions_mut().insert(account);
        Ok(request)
    };
    let (listener, server) = listen().await;
    let service = HealthServer::with_interceptor(ByAccount(limiter.build().unwrap()), auth);
    tokio::spawn(
        Server::builder().add_service(service).serve_with_incoming(TcpIncoming::from(listener)),
    );
    let mut client = connect(server).await;

    for key in ["free", "pro-old", "pro-new"] {
        client.check(call(key)).await.unwrap();
    }
    for key in ["free", "pro-old", "pro-new"] {
        let status = client.check(call(key)).await.unwrap_err();
        assert_eq!(status.code(), Code::ResourceExhausted);
        assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(HOUR));
    }
}

#[tokio::test]
async fn status_in_the_trailers_decides_a_refund_and_frees_the_slot() {
    let layer =
        limits(&ManualClock::new(), Credits::new()).limit(Concurrency::new(1)).build().unwrap();
    let limiter = layer.limiter();
    limiter.top_up("a", "first", 2).await.unwrap();
    let (listener, server) = listen().await;
    let service = HealthServer::new(ByAccount(limiter.clone()));
    tokio::spawn(
        Server::builder()
            .layer(layer)
            .add_service(service)
            .serve_with_incoming(TcpIncoming::from(listener)),
    );
    let mut client = connect(server).await;

    for (code, spent) in
        [(Code::Unavailable, 0), (Code::Unauthenticated, 0), (Code::NotFound, 1), (Code::Ok, 2)]
    {
        let request = call("a").map(|_| HealthCheckRequest { service: (code as i32).to_string() });
        let mut watch = client.watch(request).await.unwrap().into_inner();
        while let Ok(Some(_)) = watch.message().await {}
        assert_eq!(used(&limiter, "a"), [spent, 0], "{code:?}");
    }
    let status = client.watch(call("a")).await.unwrap_err();
    assert!(
        status.code() == Code::ResourceExhausted
            && status.message().starts_with("INSUFFICIENT_CREDITS")
    );
}
