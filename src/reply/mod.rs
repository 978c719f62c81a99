//! A decision as headers, a problem document or a gRPC status.

mod body;
mod cause;
mod decimal;
mod grpc;
mod headers;
mod log;
mod problem;
mod protocol;
mod refusal;
mod report;
mod responder;
mod status;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod store_error;

pub use self::{
    body::ResponseBody, cause::Cause, headers::Headers, problem::Replies, refusal::Refusal,
};
pub(crate) use self::{
    body::{BodyGuard, Guard},
    grpc::error_trailers,
    headers::{Trio, is_shared},
    log::Caller,
    protocol::Protocol,
    refusal::Rejection,
    report::Report,
    responder::{CustomHeaders, Responder},
    status::Status,
};
