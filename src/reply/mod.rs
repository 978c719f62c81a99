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
    grpc::error_trailers,
    headers::{Prepared, Snapshot},
    refusal::{Breach, Protocol, Rejection},
    status::Status,
    voice::{Subject, Voice},
};
