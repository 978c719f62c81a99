//! The tower Layers.

pub(crate) mod future;
pub(crate) mod lockout;
pub(crate) mod peer_addr;
pub(crate) mod rate_limit;
pub(crate) mod request_id;
