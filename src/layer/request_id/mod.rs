//! An id for each request, so that a customer and support can talk about the same one.

mod layer;

use std::fmt;

use http::{HeaderName, HeaderValue};
use uuid::Uuid;

pub use self::layer::{RequestIdFuture, RequestIdLayer, RequestIdService};

pub(crate) const X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

const MAX_LEN: usize = 128;

tokio::task_local! {
    static CURRENT: RequestId;
}

/// A request's id, which [`RequestIdLayer`] inserts as an extension.
///
/// It holds only ASCII letters, digits and `-_.:=`, so it needs no escaping anywhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(HeaderValue);

impl RequestId {
    /// The id as it appears in `X-Request-Id`.
    pub fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }

    fn random() -> Self {
        let mut text = Uuid::encode_buffer();
        let text = Uuid::new_v4().hyphenated().encode_lower(&mut text);
        Self(HeaderValue::from_str(text).expect("a UUID is hexadecimal digits and hyphens"))
    }

    fn checked(value: &HeaderValue) -> Option<Self> {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:=".contains(byte);
        let is_valid =
            (1..=MAX_LEN).contains(&value.len()) && value.as_bytes().iter().all(is_plain);
        is_valid.then(|| Self(value.clone()))
    }

    /// The id of the request that this task is serving, for code that is not given the request.
    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_get().ok()
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
