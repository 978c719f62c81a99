//! Finding a header faster than `HeaderMap::get_all` does.

use http::{HeaderMap, HeaderName, HeaderValue};

/// Up to here, comparing every name is quicker than hashing one.
const MOST_TO_SCAN: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Lines<'a> {
    None,
    One(&'a HeaderValue),
    /// It has the first of them.
    Several(&'a HeaderValue),
}

impl<'a> Lines<'a> {
    #[inline]
    pub(crate) fn first(self) -> Option<&'a HeaderValue> {
        match self {
            Self::None => None,
            Self::One(line) | Self::Several(line) => Some(line),
        }
    }
}

#[inline(always)]
pub(crate) fn lines<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Lines<'a> {
    if !is_quick_to_scan(headers) {
        return look_up(headers, name);
    }
    headers.iter().find(|&(key, _)| key == name).map_or(Lines::None, |(_, line)| Lines::One(line))
}

/// [`lines`] for two names, in one pass.
#[inline(always)]
pub(crate) fn lines_of_both<'a>(
    headers: &'a HeaderMap,
    first: &HeaderName,
    second: &HeaderName,
) -> (Lines<'a>, Lines<'a>) {
    if !is_quick_to_scan(headers) {
        return (look_up(headers, first), look_up(headers, second));
    }
    let mut found = (Lines::None, Lines::None);
    for (name, line) in headers {
        if name == first {
            found.0 = Lines::One(line);
        } else if name == second {
            found.1 = Lines::One(line);
        }
    }
    found
}

/// There are few headers, and each has one line.
#[inline(always)]
fn is_quick_to_scan(headers: &HeaderMap) -> bool {
    headers.len() <= MOST_TO_SCAN && headers.len() == headers.keys_len()
}

fn look_up<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Lines<'a> {
    let mut lines = headers.get_all(name).into_iter();
    match (lines.next(), lines.next()) {
        (None, _) => Lines::None,
        (Some(line), None) => Lines::One(line),
        (Some(line), Some(_)) => Lines::Several(line),
    }
}
