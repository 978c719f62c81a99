//! A decision as headers, a problem document or a gRPC status.

mod body;
mod cause;
mod decimal;
mod grpc;
mod headers;
mod problem;
mod refusal;
mod status;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod store_error;
mod voice;

pub use self::{
    body::ResponseBody, cause::Cause, headers::Headers, problem::Replies, refusal::Refusal,
};
pub(crate) use self::{
    body::{BodyGuard, Guard},
    headers::{Prepared, Snapshot},
    refusal::{Breach, Rejection},
    status::Status,
    voice::{Subject, Voice},
};
