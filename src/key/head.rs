//! The view of a request that closures get.

use http::{Extensions, HeaderMap, Method, Request, Uri, Version};

/// A request without its body.
///
/// Its `Debug` output has only the method and path, since the rest may hold credentials.
///
/// To test a function that takes one, make it from a request:
///
/// ```
/// use tower_quota::RequestHead;
///
/// fn cost(request: RequestHead<'_>) -> u64 {
///     if request.uri().path() == "/export" { 50 } else { 1 }
/// }
///
/// let request = http::Request::get("/export").body(())?;
/// assert_eq!(cost(RequestHead::from(&request)), 50);
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    method: &'a Method,
    uri: &'a Uri,
    pub(crate) version: Version,
    headers: &'a HeaderMap,
    extensions: &'a Extensions,
}

impl<'a> RequestHead<'a> {
    #[inline]
    pub(crate) fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            version: request.version(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }

    /// The request's method.
    #[inline]
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The request's URI. Inside a nested axum router, the prefix has been stripped from it.
    #[inline]
    pub fn uri(&self) -> &'a Uri {
        self.uri
    }

    /// The request's headers.
    #[inline]
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// What the server and outer Layers have attached to the request.
    #[inline]
    pub fn extensions(&self) -> &'a Extensions {
        self.extensions
    }
}

impl<'a, B> From<&'a Request<B>> for RequestHead<'a> {
    fn from(request: &'a Request<B>) -> Self {
        Self::of(request)
    }
}

impl std::fmt::Debug for RequestHead<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RequestHead")
            .field("method", self.method)
            .field("path", &self.uri.path())
            .finish_non_exhaustive()
    }
}
