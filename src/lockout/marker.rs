//! Telling the lockout of a success before the handler has answered.

use std::{
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use http::Request;
use smallvec::SmallVec;
use tower_layer::Layer;
use tower_service::Service;

use super::attempt::Held;

/// The lockouts that await a verdict on a request. They are held weakly, so that dropping a
/// lockout's future frees its slot even if the request lives on.
#[derive(Clone, Default)]
pub(super) struct Listeners(SmallVec<[Weak<Held>; 1]>);

impl Listeners {
    pub(super) fn add(&mut self, held: &Arc<Held>) {
        self.0.push(Arc::downgrade(held));
    }
}

/// Tells the lockout that a request has passed auth, without waiting for the handler.
///
/// Put it just inside auth. It is optional, and worth having when handlers are slow, or when each
/// request has a different credential, such as a signature: without it, one address can have only
/// as many of those in progress as it has failures left.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AuthenticatedLayer;

impl AuthenticatedLayer {
    /// The Layer has no settings.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for AuthenticatedLayer {
    type Service = AuthenticatedService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        AuthenticatedService { inner }
    }
}

/// The service that [`AuthenticatedLayer`] makes.
#[derive(Clone, Debug)]
pub struct AuthenticatedService<S> {
    inner: S,
}

impl<S: Service<Request<B>>, B> Service<Request<B>> for AuthenticatedService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> S::Future {
        if let Some(Listeners(listeners)) = request.extensions_mut().remove() {
            listeners.iter().filter_map(Weak::upgrade).for_each(|held| held.accept());
        }
        self.inner.call(request)
    }
}
