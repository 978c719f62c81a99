//! The status and body of an HTTP refusal.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, StatusCode};

use super::{Cause, Refusal};
use crate::error::BuildError;

type WriteBody = dyn Fn(&Refusal) -> Option<Bytes> + Send + Sync;

/// The status and body of HTTP refusals. Give the same one to each Layer.
///
/// By default the body is an `application/problem+json` document (RFC 9457). `Retry-After` and the
/// rate-limit headers stay whatever is changed here, and gRPC statuses are not affected.
///
/// ```
/// use http::StatusCode;
/// use tower_quota::{Cause, Replies};
///
/// let replies = Replies::new()
///     .type_base("https://api.example.com/problems/")
///     .status(Cause::Lockout, StatusCode::FORBIDDEN)
///     .body("application/json", |refusal| {
///         (refusal.cause() == Cause::RateLimit).then_some(r#"{"error":"slow down"}"#)
///     });
/// ```
#[derive(Clone)]
#[must_use]
pub struct Replies {
    type_base: String,
    statuses: [StatusCode; Cause::ALL.len()],
    body: Option<(String, Arc<WriteBody>)>,
}

impl Replies {
    /// Problem documents with the usual statuses.
    pub fn new() -> Self {
        Self {
            type_base: "/problems/".into(),
            statuses: Cause::ALL.map(|cause| cause.wording().status),
            body: None,
        }
    }

    /// Sets what comes before `rate-limit-exceeded` and the like in the document's `type`.
    /// The default is `/problems/`. A `/` is added unless it ends in `/`, `#`, `:` or `=`.
    pub fn type_base(self, base: impl Into<String>) -> Self {
        Self { type_base: base.into(), ..self }
    }

    /// Answers `cause` with `status`, which must be a 4xx or 5xx.
    pub fn status(mut self, cause: Cause, status: StatusCode) -> Self {
        self.statuses[cause as usize] = status;
        self
    }

    /// Sends what `write` returns as the body. Where it returns `None`, the problem document stays.
    pub fn body<B: Into<Bytes>>(
        self,
        content_type: impl Into<String>,
        write: impl Fn(&Refusal) -> Option<B> + Send + Sync + 'static,
    ) -> Self {
        let write = Arc::new(move |refusal: &Refusal| write(refusal).map(Into::into));
        Self { body: Some((content_type.into(), write)), ..self }
    }

    pub(super) fn build(self) -> Result<Problems, BuildError> {
        let Self { mut type_base, statuses, body } = self;
        let in_uri =
            |byte: u8| byte.is_ascii_alphanumeric() || b"-._~:/?#[]@!$&'()*+,;=%".contains(&byte);
        if type_base.is_empty() || !type_base.bytes().all(in_uri) {
            return Err(BuildError::new(
                "Replies::type_base",
                format!("{type_base:?} is not a URI"),
            ));
        }
        if !type_base.ends_with(['/', '#', ':', '=']) {
            type_base.push('/');
        }
        if let Some(status) = statuses.iter().find(|status| !(400..600).contains(&status.as_u16()))
        {
            return Err(BuildError::new(
                "Replies::status",
                format!("{status} is not a 4xx or 5xx"),
            ));
        }
        let custom = body.map(|(content_type, write)| match content_type.parse() {
            Ok(content_type) => Ok((content_type, write)),
            Err(_) => Err(BuildError::new(
                "Replies::body",
                format!("{content_type:?} is not a content type"),
            )),
        });
        let openings = Cause::ALL.map(|cause| opening(cause, &type_base, statuses[cause as usize]));
        Ok(Problems { statuses, openings, custom: custom.transpose()? })
    }
}

impl Default for Replies {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Replies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replies").field("type_base", &self.type_base).finish_non_exhaustive()
    }
}

/// [`Replies`] after checking, with all that is constant written out.
pub(super) struct Problems {
    statuses: [StatusCode; Cause::ALL.len()],
    openings: [String; Cause::ALL.len()],
    custom: Option<(HeaderValue, Arc<WriteBody>)>,
}

impl Problems {
    pub(super) fn status(&self, cause: Cause) -> StatusCode {
        self.statuses[cause as usize]
    }

    /// The content type and the body.
    pub(super) fn body(&self, refusal: &Refusal) -> (HeaderValue, Bytes) {
        if let Some((content_type, write)) = &self.custom
            && let Some(body) = write(refusal)
        {
            return (content_type.clone(), body);
        }
        let mut digits = itoa::Buffer::new();
        let retry_after =
            refusal.retry_after_seconds().map_or("null", |seconds| digits.format(seconds));
        let (quote, id) = refusal.request_id().map_or(("", "null"), |id| ("\"", id.as_str()));
        let opening = &self.openings[refusal.cause() as usize];
        // A limit's name, like a request's id, has nothing in it that needs escaping.
        let [open, limit, close] =
            refusal.limit_name().map_or([""; 3], |name| [r#","limit":""#, name, "\""]);
        let document =
            [opening, retry_after, open, limit, close, r#","request_id":"#, quote, id, quote, "}"]
                .concat();
        (const { HeaderValue::from_static("application/problem+json") }, document.into())
    }
}

/// The document up to the value of `retry_after`.
fn opening(cause: Cause, type_base: &str, status: StatusCode) -> String {
    let super::cause::Wording { code, title, detail, .. } = cause.wording();
    let name = code.to_ascii_lowercase().replace('_', "-");
    let status = status.as_u16();
    format!(
        r#"{{"type":"{type_base}{name}","title":"{title}","status":{status},"detail":"{detail}","code":"{code}","retry_after":"#
    )
}
