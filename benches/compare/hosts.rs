//! What a Layer is put around: a bare service, an axum Router, or tonic's routes.

use std::convert::Infallible;

use axum::{
    Router,
    body::Body,
    response::IntoResponse,
    routing::{Route, any},
};
use http::{HeaderValue, Request, Response, header::CONTENT_TYPE};
use tower::{Layer, Service, ServiceExt, layer::util::Identity};

use crate::harness::{Bare, Callers, Contender, Expect};

#[derive(Clone, Copy)]
pub(crate) enum Host {
    Bare,
    Axum,
    Tonic,
}

type Routes = tower::util::BoxCloneSyncService<Request<Body>, Response<Body>, Infallible>;

impl Host {
    pub(crate) fn baseline(self, callers: &Callers) -> Option<Contender> {
        Some(self.around(Identity::new(), callers, crate::admitted(0)))
    }

    /// `expect` counts only the Layer's own headers.
    pub(crate) fn around<L, A, B, C>(self, layer: L, callers: &Callers, expect: Expect) -> Contender
    where
        L: Layer<Bare, Service: Service<Request<Body>, Response = Response<A>, Error = Infallible>>,
        L: Layer<
                Route,
                Service: Service<Request<Body>, Response = B, Error = Infallible, Future: Send>
                             + Clone
                             + Send
                             + Sync,
            >,
        L: Layer<
                Routes,
                Service: Service<Request<Body>, Response = Response<C>, Error = Infallible> + Clone,
            >,
        L: Clone + Send + Sync + 'static,
        B: IntoResponse + 'static,
    {
        let with_more = |headers| Expect { headers: expect.headers + headers, ..expect };
        match self {
            Self::Bare => Contender::service(layer.layer(Bare), callers, expect),
            // This builds the stack once, as `into_make_service` does. axum adds `Content-Length`.
            Self::Axum => {
                let router = Router::new().route("/", any(async || ())).layer(layer);
                Contender::service(router.with_state(()), callers, with_more(1))
            }
            // As tonic's server does, this clones the stack for each call.
            Self::Tonic => {
                let stack = layer.layer(tonic_routes());
                let service = tower::service_fn(move |request| stack.clone().oneshot(request));
                let callers = callers.dressed(|request, _| {
                    request
                        .headers_mut()
                        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
                });
                Contender::service(service, &callers, with_more(3))
            }
        }
    }
}

/// They answer OK with the least work of their own.
fn tonic_routes() -> Routes {
    let ok = any(async || tonic::Status::ok("").into_http::<Body>());
    let routes = tonic::service::Routes::from(Router::new().route("/", ok)).prepare();
    Routes::new(ServiceExt::<Request<Body>>::map_response(routes, |response: Response<_>| {
        response.map(Body::new)
    }))
}
