//! What users may rely on, tested through the public API. One binary, so that it links once.

mod client_ip;
mod gate;
mod handle;
mod headers;
mod keys;
mod limits;
mod lockout;
mod memory_store;
mod model;
mod readiness;
mod refusals;
mod request_id;
mod servers;
mod settings;
mod stacking;
mod support;
