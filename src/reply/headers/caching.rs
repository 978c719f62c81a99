//! Whether a cache may serve a response to other callers, who must not see this one's counts.

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CACHE_CONTROL, EXPIRES},
};

/// Whether the response lets a shared cache reuse it.
///
/// A lifetime alone is enough. Caches do not know that a key in any header but `Authorization` makes
/// a response private, and nginx does not look even at that.
#[inline]
pub(crate) fn is_shared(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name == CACHE_CONTROL || name == EXPIRES || is_for_a_cdn(name))
        && allows_sharing(headers)
}

/// A CDN obeys these in place of `Cache-Control` (RFC 9213).
#[inline]
fn is_for_a_cdn(name: &HeaderName) -> bool {
    let name = name.as_str();
    name.ends_with("-cache-control") || name == "surrogate-control" || name == "x-accel-expires"
}

#[inline(never)]
fn allows_sharing(headers: &HeaderMap) -> bool {
    let says = |name| verdict(headers.get_all(name).iter());
    // Dates such as `0` and `-1` mean that it has expired already.
    let expires = || headers.get(EXPIRES).is_some_and(|date| date.len() > 2);
    says(&CACHE_CONTROL).unwrap_or_else(expires)
        || headers.keys().filter(|name| is_for_a_cdn(name)).any(|name| says(name) != Some(false))
}

/// Returns whether these lines of directives allow sharing, or `None` if they do not say.
fn verdict<'a>(lines: impl Iterator<Item = &'a HeaderValue>) -> Option<bool> {
    let mut verdict = None;
    for directive in lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')) {
        let directive = directive.trim_ascii();
        let is = |name: &str| directive.eq_ignore_ascii_case(name.as_bytes());
        let starts = |name: &str| {
            directive.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name.as_bytes()))
        };
        if is("private") || is("no-store") || is("0") {
            return Some(false);
        } else if is("no-cache") || is("max-age=0") {
            verdict.get_or_insert(false);
        } else if is("public") || ["s-maxage=", "max-age=", "stale-"].into_iter().any(starts) {
            verdict = Some(true);
        }
    }
    verdict
}
