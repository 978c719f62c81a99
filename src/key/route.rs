//! Which route a request is for. The caller's own path and method never become a key.

use std::fmt;

use super::RequestHead;
use crate::BuildError;

/// The route of every request that matches none.
pub(super) const UNMATCHED: &str = "unmatched";

const METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "TRACE", "CONNECT", "QUERY"];

/// The template that axum matched, where there is one.
#[inline]
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(crate) fn matched_path<'a>(request: RequestHead<'a>) -> Option<&'a str> {
    #[cfg(feature = "axum")]
    if let Some(path) = request.extensions().get::<axum::extract::MatchedPath>() {
        return Some(path.as_str());
    }
    None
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
pub(super) fn axum_route(request: RequestHead<'_>) -> Option<String> {
    let method = method_name(request.method().as_str());
    let method = if METHODS.contains(&method) { method } else { "OTHER" };
    Some([method, " ", matched_path(request)?].concat())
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
}

#[derive(Clone, Debug)]
pub(crate) struct RouteTable<T> {
    by_method: Vec<(String, matchit::Router<T>)>,
    any_method: matchit::Router<T>,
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
        Self { method: method_name(request.method().as_str()), path: whole_path(request) }
    }

    /// A route's own text finds that route, however it is spelt, since a parameter matches its own
    /// name.
    pub(crate) fn parse(text: &'a str) -> Self {
        let text = text.trim();
        let (method, path) = text.split_once(char::is_whitespace).unwrap_or(("", text));
        let method = METHODS.into_iter().find(|known| known.eq_ignore_ascii_case(method));
        Self { method: method.map_or("", method_name), path: path.trim_start() }
    }
}

impl<T> RouteTable<T> {
    pub(crate) fn new() -> Self {
        Self { by_method: Vec::new(), any_method: matchit::Router::new() }
    }

    pub(crate) fn insert(
        &mut self,
        setting: &'static str,
        route: &Route,
        value: T,
    ) -> Result<(), BuildError> {
        let router = match &route.method {
            None => &mut self.any_method,
            Some(method) => {
                let at =
                    self.by_method.iter().position(|(known, _)| known == method).unwrap_or_else(
                        || {
                            self.by_method.push((method.clone(), matchit::Router::new()));
                            self.by_method.len() - 1
                        },
                    );
                &mut self.by_method[at].1
            }
        };
        router
            .insert(&route.template, value)
            .map_err(|error| BuildError::new(setting, format!("\"{route}\": {error}")))
    }

    /// A route with the request's method comes before one for any method.
    pub(crate) fn find(&self, endpoint: Endpoint<'_>) -> Option<&T> {
        let with_method = self.by_method.iter().find(|(method, _)| method == endpoint.method);
        let at = |router| matchit::Router::at(router, endpoint.path).ok().map(|found| found.value);
        with_method.and_then(|(_, router)| at(router)).or_else(|| at(&self.any_method))
    }
}
