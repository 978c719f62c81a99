//! The caller's side: retrying and pacing the way that providers ask. It is not tied to this crate's servers.
//!
//! ```
//! use std::time::Duration;
//!
//! use bytes::Bytes;
//! use http::Request;
//! use http_body_util::Full;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::{Layer, ServiceExt};
//! use tower_quota::client::PoliteLayer;
//!
//! # async fn call() -> Result<(), Box<dyn std::error::Error>> {
//! let polite = PoliteLayer::builder().pace(20, Duration::from_secs(1)).build()?;
//! let client = polite.layer(Client::builder(TokioExecutor::new()).build_http());
//!
//! let request = Request::get("http://127.0.0.1:3000/v1/stats").body(Full::<Bytes>::default())?;
//! let response = client.clone().oneshot(request).await?;
//! # Ok(()) }
//! ```

mod advice;
mod body;
mod builder;
mod call;
mod pace;
mod pauses;
#[cfg(feature = "reqwest")]
mod reqwest;
mod service;

use std::{sync::Arc, time::Duration};

use tower_layer::Layer;

pub use self::{body::Body, builder::PoliteBuilder, service::PoliteService};
use self::{pace::Pace, pauses::Pauses};

/// Retries and paces calls to a rate-limited API. Clones, and all the services that they make,
/// share one pace and one set of pauses.
///
/// - After a 429, or a 403 that says it is a rate limit, it waits as long as the response says, and
///   at least 1, 2, 4 … seconds, plus up to a second of jitter. Other calls to that endpoint with
///   that credential wait too.
/// - It retries a 5xx the same way, but only if the method is idempotent, the request has an
///   `Idempotency-Key`, or the reply is this crate's `LIMITER_UNAVAILABLE`.
/// - It never retries another 4xx, a spent quota, a cost that can never fit, or an error.
///
/// With the `reqwest` feature it is also a middleware for `reqwest-middleware`.
///
/// When it gives up, the caller gets the last response, whole. Waiting uses Tokio's timer.
///
/// The manual says [what is retried, and after how long](crate::guide::client).
#[derive(Clone, Debug)]
pub struct PoliteLayer {
    config: Arc<Config>,
}

#[derive(Debug)]
struct Config {
    retries: u32,
    max_wait: Duration,
    pace: Option<Pace>,
    pauses: Pauses,
}

impl PoliteLayer {
    /// Starts a Layer that retries 5 times, waits at most a minute each time, and sets no pace.
    pub fn builder() -> PoliteBuilder {
        PoliteBuilder::new()
    }
}

impl<S> Layer<S> for PoliteLayer {
    type Service = PoliteService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        PoliteService::new(inner, Arc::clone(&self.config))
    }
}
