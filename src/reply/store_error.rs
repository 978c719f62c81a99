//! A store's failure as a reply, so that a handler can pass it on with `?`.
//!
//! Its message may name a file, so that goes to the log and not to the caller.

use super::Cause;
use crate::StoreError;

fn logged(error: &StoreError) -> &'static str {
    tracing::error!(target: "tower_quota", "{error}");
    Cause::Unavailable.wording().detail
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for StoreError {
    fn into_response(self) -> axum::response::Response {
        (Cause::Unavailable.wording().status, logged(&self)).into_response()
    }
}

#[cfg(feature = "tonic")]
impl From<StoreError> for tonic::Status {
    fn from(error: StoreError) -> Self {
        Self::unavailable(logged(&error))
    }
}
