//! The Layer that locks out addresses which keep failing to authenticate.
//!
//! Counting verdicts is not enough, since a thousand guesses can be sent before the first comes
//! back. So the [`gate`] lets in no more unproven credentials than an address has failures left,
//! and whatever it cannot hold back has its response withheld once the lock is earned.
//!
//! A request goes through [`admit`] and becomes an [`attempt`]. Its response's [`outcome`] and the
//! lockout's [`history`] give a [`verdict`].

mod admit;
mod attempt;
mod authenticated;
mod builder;
mod future;
mod gate;
mod guess;
mod history;
mod outcome;
mod seen;
mod service;
mod standard_headers;
mod verdict;
mod warnings;

use std::sync::Arc;

use tower_layer::Layer;

use self::admit::Lockout;
pub use self::{
    authenticated::{AuthenticatedLayer, AuthenticatedService},
    builder::LockoutBuilder,
    future::LockoutFuture,
    service::LockoutService,
};
use crate::{ClientIp, Locks};

/// Blocks an address after repeated 401s, even for valid keys.
///
/// Put it outside auth, so that it sees auth's verdicts. gRPC `UNAUTHENTICATED` counts as a 401.
/// A success clears nothing, retrying while locked extends nothing, and no reply tells how many
/// tries are left.
///
/// Guessing in parallel gains nothing. An address may have only as many unproven credentials
/// awaiting a verdict as it has failures left, and the rest queue. A request that is still in
/// progress when the lock is earned gets a 503, unless its credential is proven.
///
/// Honest clients are not locked out for what they do by themselves: the first failures of a token
/// that has just expired, and a repeated challenge to a request with no credential, do not count.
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
