//! The Layer that applies limits to requests.

mod admit;
mod builder;
#[cfg(feature = "axum")]
mod extract;
mod on_response;

use std::sync::Arc;

pub use self::builder::RateLimitBuilder;
use self::{admit::RateLimit, on_response::Charged};
use super::future::service_and_future;
use crate::{key::Key, limiter::Limiter};

/// Limits requests by [`Key`], and answers those over a limit with 429.
///
/// Put it inside auth, so that it counts verified callers. Its state is made by `build()`: every
/// clone, route and connection shares it.
///
/// A refused request costs nothing. That holds across Layers too: when an inner Layer of this
/// crate refuses, this one gives its charge back.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Key, RateLimitLayer, SlidingWindow, TokenBucket};
///
/// let limits = RateLimitLayer::builder(Key::header("x-api-key"))
///     .limit(SlidingWindow::new(10_000, Duration::from_hours(1)))
///     .limit(TokenBucket::new(20, Duration::from_secs(1)))
///     .exempt(|request| request.uri().path() == "/health")
///     .build()?;
/// # Ok::<(), tower_quota::BuildError>(())
/// ```
///
/// The manual covers [which limit to choose](crate::guide::limits), [scopes and units](crate::guide::scopes),
/// and [the order of Layers](crate::guide::servers).
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    shared: Arc<RateLimit>,
}

impl RateLimitLayer {
    /// Starts a Layer that keeps an allowance for each value of `key`.
    pub fn builder(key: Key) -> RateLimitBuilder {
        RateLimitBuilder::for_key(key)
    }

    /// A handle on this Layer's allowances, to check, read and reset them outside a request.
    pub fn limiter(&self) -> Limiter {
        Limiter::new(Arc::clone(&self.shared.engine))
    }
}

service_and_future!(
    RateLimitLayer,
    RateLimitService,
    RateLimitFuture,
    RateLimit,
    Charged,
    [http_body::Body],
    ResBody::is_end_stream
);
