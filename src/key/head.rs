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
pub struct RequestHead<'a>(
    // This is passed in registers, where a reference to each part would be copied for every call.
    &'a dyn Head,
);

/// A request, whatever the type of its body.
trait Head {
    fn method(&self) -> &Method;
    fn uri(&self) -> &Uri;
    fn version(&self) -> Version;
    fn headers(&self) -> &HeaderMap;
    fn extensions(&self) -> &Extensions;
}

impl<B> Head for Request<B> {
    fn method(&self) -> &Method {
        self.method()
    }

    fn uri(&self) -> &Uri {
        self.uri()
    }

    fn version(&self) -> Version {
        self.version()
    }

    fn headers(&self) -> &HeaderMap {
        self.headers()
    }

    fn extensions(&self) -> &Extensions {
        self.extensions()
    }
}

impl<'a> RequestHead<'a> {
    #[inline]
    pub(crate) fn of<B>(request: &'a Request<B>) -> Self {
        Self(request)
    }

    #[inline]
    pub(crate) fn version(&self) -> Version {
        self.0.version()
    }

    /// The request's method.
    #[inline]
    pub fn method(&self) -> &'a Method {
        self.0.method()
    }

    /// The request's URI. Inside a nested axum router, the prefix has been stripped from it.
    #[inline]
    pub fn uri(&self) -> &'a Uri {
        self.0.uri()
    }

    /// The request's headers.
    #[inline]
    pub fn headers(&self) -> &'a HeaderMap {
        self.0.headers()
    }

    /// What the server and outer Layers have attached to the request.
    #[inline]
    pub fn extensions(&self) -> &'a Extensions {
        self.0.extensions()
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
            .field("method", self.method())
            .field("path", &self.uri().path())
            .finish_non_exhaustive()
    }
}
