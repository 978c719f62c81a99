//! Small parts that know nothing of limits.

pub(crate) mod accessors;
pub(crate) mod cache;
pub(crate) mod clock;
pub(crate) mod digest;
pub(crate) mod header_scan;
pub(crate) mod log;
pub(crate) mod metrics;
pub(crate) mod readiness;
pub(crate) mod registry;
pub(crate) mod statuses;
pub(crate) mod time;
pub(crate) mod unwind;
pub(crate) mod worker;
