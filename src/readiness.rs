//! Giving back an inner service's readiness.

/// Lets go of whatever `poll_ready` reserved, for a request that is not going in now.
///
/// A `ConcurrencyLimit` or `Buffer` keeps its slot until it is called or dropped, and a clone
/// starts without one.
pub(crate) fn release<S: Clone>(service: &mut S) {
    *service = service.clone();
}
