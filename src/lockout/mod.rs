//! The Layer that locks out addresses which keep failing to authenticate.
//!
//! Counting verdicts is not enough, since a thousand guesses can be sent before the first comes
//! back. So the [`gate`] lets in no more unproven credentials than an address has failures left,
//! and [`proofs`] keeps honest callers from ever meeting it.

mod admit;
mod attempt;
mod builder;
mod future;
mod gate;
mod guess;
mod marker;
mod proofs;
mod service;

use std::sync::Arc;

use tower_layer::Layer;

use self::admit::Lockout;
pub use self::{
    builder::LockoutBuilder,
    future::LockoutFuture,
    marker::{AuthenticatedLayer, AuthenticatedService},
    service::LockoutService,
};
use crate::{ClientIp, Locks};

/// Blocks an address after repeated 401s, even for valid keys.
///
/// Put it outside auth, so that it sees auth's verdicts. gRPC `UNAUTHENTICATED` counts as a 401.
/// A success clears nothing, retrying while locked extends nothing, and no reply tells how many
/// tries are left.
///
/// Guessing in parallel gains nothing: an address may have only as many unproven credentials
/// awaiting a verdict as it has failures left, and the rest queue. Queuing uses Tokio's timer.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{ClientIp, LockoutLayer};
///
/// let lockout = LockoutLayer::builder(ClientIp::behind(["10.0.0.0/8"]))
///     .failures(10, Duration::from_secs(60))
///     .cooldown(Duration::from_secs(300))
///     .build()?;
/// # Ok::<(), tower_quota::BuildError>(())
/// ```
#[derive(Clone, Debug)]
pub struct LockoutLayer {
    lockout: Arc<Lockout>,
}

impl LockoutLayer {
    /// Starts a lockout of 5 minutes after 10 failures in 60 seconds.
    pub fn builder(client_ip: ClientIp) -> LockoutBuilder {
        LockoutBuilder::new(client_ip)
    }

    /// A handle to list, set and lift locks.
    pub fn locks(&self) -> Locks {
        self.lockout.locks.clone()
    }
}

impl<S> Layer<S> for LockoutLayer {
    type Service = LockoutService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LockoutService::new(inner, Arc::clone(&self.lockout))
    }
}
