//! Taking and giving back an inner service's readiness.
//!
//! A `ConcurrencyLimit` or `Buffer` keeps what `poll_ready` reserved until it is called or dropped,
//! and a clone starts with nothing.

/// Takes the service that is ready, for a request that goes in once a store has answered.
pub(crate) fn take<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}

/// Lets go of whatever was reserved, for a request that is not going in now.
pub(crate) fn release<S: Clone>(service: &mut S) {
    drop(take(service));
}
