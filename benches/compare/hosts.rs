//! What a Layer is put around: a bare service, an axum Router, or tonic's routes.

use std::convert::Infallible;

use axum::{Router, body::Body, routing::any};
use http::{Request, Response};
use tower::ServiceExt;

#[derive(Clone, Copy)]
pub(crate) enum Host {
    Bare,
    Axum,
    Tonic,
}

type Routes = tower::util::BoxCloneSyncService<Request<Body>, Response<Body>, Infallible>;

/// Makes a contender of a Layer in a host. `expect` counts only the Layer's own headers.
///
/// It is a macro since a function could not name the types of the services.
macro_rules! around {
    ($host:expr, $layer:expr, $callers:expr, $expect:expr $(,)?) => {{
        use tower::{Layer, ServiceExt};
        use $crate::{
            harness::{Bare, Contender, Expect, Way, handler},
            hosts::{Host, tonic_routes},
        };

        let (layer, callers, expect) = ($layer, $callers, $expect);
        let with_more = |headers| Expect { headers: expect.headers + headers, ..expect };
        let served = usize::from(expect.is_served);
        match ($host, callers.way) {
            (Host::Bare, Way::Prepared) => Contender::service(layer.layer(Bare), callers, expect),
            (Host::Bare, Way::Inline) => {
                Contender::service(layer.layer(handler()), callers, with_more(served))
            }
            // This builds the stack once, as `into_make_service` does. axum adds `Content-Length`.
            (Host::Axum, _) => {
                let router = axum::Router::new().route("/", axum::routing::any(async || ()));
                Contender::service(router.layer(layer).with_state(()), callers, with_more(1))
            }
            // As tonic's server does, this clones the stack for each call.
            (Host::Tonic, _) => {
                let stack = layer.layer(tonic_routes());
                let service = tower::service_fn(move |request| stack.clone().oneshot(request));
                Contender::service(service, &callers.of_grpc(), with_more(3))
            }
        }
    }};
}
pub(crate) use around;

/// They answer OK with the least work of their own.
pub(crate) fn tonic_routes() -> Routes {
    let ok = any(async || tonic::Status::ok("").into_http::<Body>());
    let routes = tonic::service::Routes::from(Router::new().route("/", ok)).prepare();
    Routes::new(ServiceExt::<Request<Body>>::map_response(routes, |response: Response<_>| {
        response.map(Body::new)
    }))
}
