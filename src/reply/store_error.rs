//! A store's failure as a reply, so that a handler can pass it on with `?`.
//!
//! The message of a store that has failed may name a file, so that goes to the log and not to the caller.

use super::Cause;
use crate::{
    error::{StoreError, StoreErrorKind},
    util::log,
};

fn message(error: &StoreError) -> String {
    if error.kind() == StoreErrorKind::InvalidInput {
        return error.to_string();
    }
    log::guard(|| tracing::error!(target: "tower_quota", "{error}"));
    Cause::Unavailable.wording().detail.into()
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for StoreError {
    fn into_response(self) -> axum::response::Response {
        let status = match self.kind() {
            StoreErrorKind::Unavailable => http::StatusCode::SERVICE_UNAVAILABLE,
            StoreErrorKind::InvalidInput => http::StatusCode::BAD_REQUEST,
        };
        (status, message(&self)).into_response()
    }
}

#[cfg(feature = "tonic")]
impl From<StoreError> for tonic::Status {
    fn from(error: StoreError) -> Self {
        match error.kind() {
            StoreErrorKind::Unavailable => Self::unavailable(message(&error)),
            StoreErrorKind::InvalidInput => Self::invalid_argument(message(&error)),
        }
    }
}
