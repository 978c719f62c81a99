//! Which route a request is for. The caller's own path and method never become a key.

mod readings;
mod table;
mod tree;

use std::fmt;

pub(crate) use self::{
    readings::tidied,
    table::{Certainty, RouteTable},
};
use super::RequestHead;
use crate::error::BuildError;

/// The route of every request that matches none.
pub(super) const UNMATCHED: &str = "unmatched";

const METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "TRACE", "CONNECT", "QUERY"];

/// The template that axum matched, where there is one.
#[inline]
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
fn matched_path<'a>(request: RequestHead<'a>) -> Option<&'a str> {
    #[cfg(feature = "axum")]
    if let Some(path) = request.extensions().get::<axum::extract::MatchedPath>() {
        return Some(path.as_str());
    }
    None
}

/// The template of the axum route, unless it has a wildcard, which can cover any kind of path.
#[inline]
pub(crate) fn matched_route(request: RequestHead<'_>) -> Option<&str> {
    matched_path(request).filter(|template| !template.as_bytes().contains(&b'*'))
}

/// Whether axum is handing the request to a nested service, which has yet to route it.
///
/// axum keeps the extension that says so private, and its name in `Debug` is the only sign of it.
pub(crate) fn is_nested(request: RequestHead<'_>) -> bool {
    matched_path(request).is_none()
        && format!("{:?}", request.extensions()).contains("MatchedNestedPath")
}

/// The whole of the path that the caller asked for, also inside a nested axum router.
#[inline]
pub(crate) fn whole_path(request: RequestHead<'_>) -> &str {
    let uri = request.uri();
    #[cfg(feature = "axum")]
    let uri = request.extensions().get().map_or(uri, |axum::extract::OriginalUri(whole)| whole);
    uri.path()
}

/// HEAD runs the GET handler, so it counts as GET.
#[inline]
pub(crate) fn method_name(method: &str) -> &str {
    if method == "HEAD" { "GET" } else { method }
}

/// `GET /users/{id}`, from axum's own routing.
#[cfg(feature = "axum")]
pub(super) fn axum_route(request: RequestHead<'_>) -> std::borrow::Cow<'static, str> {
    let method = method_name(request.method().as_str());
    let method = if METHODS.contains(&method) { method } else { "OTHER" };
    match matched_path(request) {
        Some(template) => [method, " ", template].concat().into(),
        None if is_nested(request) => "nested".into(),
        None => UNMATCHED.into(),
    }
}

/// A route as the user lists it: `GET /users/{id}`, or `/package.Service/Method` for any method.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    method: Option<String>,
    template: String,
}

/// What is looked up among routes.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    method: &'a str,
    path: &'a str,
    request: Option<RequestHead<'a>>,
}

impl Route {
    pub(crate) fn parse(setting: &'static str, text: &str) -> Result<Self, BuildError> {
        let invalid = |problem: &str| BuildError::new(setting, format!("{text:?}: {problem}"));
        let (method, template) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [path] if path.starts_with('/') => (None, path),
            [method, path] if path.starts_with('/') => {
                let method = method.to_ascii_uppercase();
                if !METHODS.contains(&method.as_str()) {
                    return Err(invalid(
                        "that is not a standard method; leave it out to match any",
                    ));
                }
                (Some(method_name(&method).to_owned()), path)
            }
            _ => {
                return Err(invalid(
                    "a route is like `GET /users/{id}` or `/package.Service/Method`",
                ));
            }
        };
        if template.contains("/:") || template.contains("/*") {
            return Err(invalid("write a parameter as `{id}`, and a wildcard as `{*rest}`"));
        }
        if template.contains(['?', '#']) {
            return Err(invalid("a route has no query or fragment"));
        }
        Ok(Self { method, template: template.to_owned() })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.method {
            Some(method) => write!(f, "{method} {}", self.template),
            None => f.write_str(&self.template),
        }
    }
}

impl<'a> Endpoint<'a> {
    #[inline]
    pub(crate) fn of(request: RequestHead<'a>) -> Self {
        let method = method_name(request.method().as_str());
        Self { method, path: whole_path(request), request: Some(request) }
    }

    /// A route's own text finds that route, however it is spelt, since a parameter matches its own
    /// name.
    pub(crate) fn parse(text: &'a str) -> Self {
        let text = text.trim();
        let (method, path) = text.split_once(char::is_whitespace).unwrap_or(("", text));
        let method = METHODS.into_iter().find(|known| known.eq_ignore_ascii_case(method));
        Self { method: method.map_or("", method_name), path: path.trim_start(), request: None }
    }

    fn is_routed(&self) -> bool {
        self.request.and_then(matched_route).is_some()
    }
}
