//! What users may rely on, tested through the public API. One binary, so that it links once.

mod caching;
#[cfg(feature = "client")]
mod client;
mod client_ip;
mod concurrency;
mod credits;
#[cfg(feature = "persist")]
mod file_store;
mod fixed_window;
mod gate;
mod handle;
mod headers;
mod keys;
mod limits;
mod lockout;
mod manual;
mod memory_store;
mod metering;
mod model;
mod money;
mod overrides;
mod plans;
#[cfg(feature = "serde")]
mod policy_file;
mod readiness;
#[cfg(all(feature = "redis", feature = "axum", unix))]
mod redis;
mod refusals;
mod request_id;
mod routes;
mod scopes;
mod servers;
mod settings;
mod settlement;
mod shadow;
mod stacking;
mod support;
mod usage_cap;
