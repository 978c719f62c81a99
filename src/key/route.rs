//! Which route a request is for. The caller's own path and method never become a key.

use std::collections::HashMap;

use http::Method;

use super::RequestHead;
use crate::BuildError;

/// The route of every request that matches none.
pub(super) const UNMATCHED: &str = "unmatched";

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

/// HEAD runs the GET handler, so it counts as GET.
#[inline]
pub(crate) fn method_name(method: &Method) -> &str {
    if method == Method::HEAD { "GET" } else { method.as_str() }
}

/// `GET /users/{id}`, from axum's own routing.
#[cfg(feature = "axum")]
pub(super) fn axum_route(request: RequestHead<'_>) -> Option<String> {
    let method = match method_name(request.method()) {
        known @ ("GET" | "POST" | "PUT" | "PATCH" | "DELETE" | "OPTIONS" | "TRACE" | "CONNECT"
        | "QUERY") => known,
        _ => "OTHER",
    };
    Some([method, " ", matched_path(request)?].concat())
}

/// Routes that the user listed, such as `GET /users/{id}` or `/package.Service/Method`.
#[derive(Clone, Debug)]
pub(super) struct RouteTable {
    by_method: Vec<(String, matchit::Router<String>)>,
    any_method: matchit::Router<String>,
}

impl RouteTable {
    pub(super) fn new(
        routes: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, BuildError> {
        let mut by_method = HashMap::<String, matchit::Router<String>>::new();
        let mut any_method = matchit::Router::new();
        for route in routes {
            let route = route.as_ref();
            let invalid = |problem: &dyn std::fmt::Display| {
                BuildError::new("Key::route_in", format!("{route:?}: {problem}"))
            };
            let (router, name, path) = match route.split_whitespace().collect::<Vec<_>>()[..] {
                [path] if path.starts_with('/') => (&mut any_method, path.to_owned(), path),
                [method, path] if path.starts_with('/') => {
                    let method =
                        method.to_ascii_uppercase().parse().map_err(|error| invalid(&error))?;
                    let method = method_name(&method);
                    (
                        by_method.entry(method.to_owned()).or_default(),
                        format!("{method} {path}"),
                        path,
                    )
                }
                _ => {
                    return Err(invalid(
                        &"a route is like `GET /users/{id}` or `/package.Service/Method`",
                    ));
                }
            };
            if path.contains("/:") || path.contains("/*") {
                return Err(invalid(&"write a parameter as `{id}`, and a wildcard as `{*rest}`"));
            }
            router.insert(path, name).map_err(|error| invalid(&error))?;
        }
        Ok(Self { by_method: by_method.into_iter().collect(), any_method })
    }

    pub(super) fn find(&self, request: RequestHead<'_>) -> &str {
        let method = method_name(request.method());
        let routers =
            self.by_method.iter().filter(|(name, _)| name == method).map(|(_, router)| router);
        routers
            .chain([&self.any_method])
            .find_map(|router| router.at(request.uri().path()).ok())
            .map_or(UNMATCHED, |found| found.value)
    }
}
