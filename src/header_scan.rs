//! Finding a header faster than `HeaderMap::get_all` does.

use http::{HeaderMap, HeaderName, HeaderValue};

/// Up to here, comparing every name is quicker than hashing one.
const MOST_TO_SCAN: usize = 16;

pub(crate) enum Lines<'a> {
    None,
    One(&'a HeaderValue),
    Several,
}

#[inline(always)]
pub(crate) fn lines<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Lines<'a> {
    let len = headers.len();
    if len > MOST_TO_SCAN || len > headers.keys_len() {
        return look_up(headers, name);
    }
    headers.iter().find(|&(key, _)| key == name).map_or(Lines::None, |(_, line)| Lines::One(line))
}

fn look_up<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Lines<'a> {
    let mut lines = headers.get_all(name).into_iter();
    match (lines.next(), lines.next()) {
        (None, _) => Lines::None,
        (Some(line), None) => Lines::One(line),
        (Some(_), Some(_)) => Lines::Several,
    }
}
