//! The Layer that tells the lockout of a success before the handler has answered.

use std::task::{Context, Poll};

use http::Request;
use tower_layer::Layer;
use tower_service::Service;

use super::attempt::Listeners;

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

crate::util::accessors::inner_accessors!(AuthenticatedService);

impl<S: Service<Request<B>>, B> Service<Request<B>> for AuthenticatedService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> S::Future {
        if let Some(listeners) = request.extensions_mut().remove::<Listeners>() {
            listeners.accept();
        }
        self.inner.call(request)
    }
}
