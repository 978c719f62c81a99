//! The headers in which proxies report addresses.
//!
//! They are read from the right, as bytes. The left is the caller's to write, and nothing there,
//! not even an open quote, can change how the right is read.

use std::{
    iter,
    net::{IpAddr, Ipv4Addr},
};

use http::{HeaderMap, HeaderName};

pub(super) const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// Whether any of `headers` is one that proxies commonly add.
pub(crate) fn has_forwarding_header(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| {
        name.as_str().starts_with("x-forwarded-")
            || matches!(
                name.as_str(),
                "forwarded"
                    | "x-real-ip"
                    | "cf-connecting-ip"
                    | "cloudfront-viewer-address"
                    | "do-connecting-ip"
                    | "fastly-client-ip"
                    | "fly-client-ip"
                    | "true-client-ip"
                    | "x-azure-clientip"
                    | "x-client-ip"
                    | "x-cluster-client-ip"
                    | "x-envoy-external-address"
            )
    })
}

#[derive(Clone, Debug)]
pub(super) struct Forwarding {
    name: HeaderName,
    format: Format,
}

#[derive(Clone, Copy, Debug)]
enum Format {
    AddressList,
    Rfc7239,
    Address,
    /// CloudFront puts no brackets round IPv6, so only the name tells that there is a port.
    AddressAndPort,
}

impl Forwarding {
    pub(super) fn named(name: HeaderName) -> Self {
        let format = match name.as_str() {
            "x-forwarded-for" => Format::AddressList,
            "forwarded" => Format::Rfc7239,
            "cloudfront-viewer-address" => Format::AddressAndPort,
            _ => Format::Address,
        };
        Self { name, format }
    }

    pub(super) fn name(&self) -> &HeaderName {
        &self.name
    }

    pub(super) fn is_chain(&self) -> bool {
        matches!(self.format, Format::AddressList | Format::Rfc7239)
    }

    /// Gives `go_on` each hop, nearest first, until it says to stop. An unreadable hop is `None`.
    pub(super) fn walk(&self, headers: &HeaderMap, mut go_on: impl FnMut(Option<IpAddr>) -> bool) {
        for line in headers.get_all(&self.name).iter().rev() {
            let line = line.as_bytes();
            let wants_more = match self.format {
                Format::AddressList => line.rsplit(|&byte| byte == b',').map(node).all(&mut go_on),
                // HTTP's lists may have empty elements, which are no hops (RFC 9110, section 5.6.1).
                Format::Rfc7239 => rsplit_unquoted(line, b',')
                    .filter(|hop| !hop.trim_ascii().is_empty())
                    .map(forwarded_for)
                    .all(&mut go_on),
                Format::Address => go_on(node(line)),
                Format::AddressAndPort => {
                    go_on(line.rsplitn(2, |&byte| byte == b':').nth(1).and_then(node))
                }
            };
            if !wants_more || !self.is_chain() {
                return;
            }
        }
    }
}

/// An address, with or without brackets, a zone and a port.
fn node(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    if let Ok(ip) = text.parse() {
        return Some(ip);
    }
    let ipv6 = |text: &str| text.split('%').next()?.parse().ok().map(IpAddr::V6);
    if let Some((host, rest)) = text.strip_prefix('[').and_then(|text| text.split_once(']')) {
        return ipv6(host)
            .filter(|_| rest.is_empty() || rest.strip_prefix(':').is_some_and(is_port));
    }
    match text.split_once(':') {
        Some((host, port)) if is_port(port) => host.parse::<Ipv4Addr>().ok().map(IpAddr::V4),
        _ => ipv6(text),
    }
}

/// A number, or a hidden port such as `_a1`.
fn is_port(text: &str) -> bool {
    text.starts_with('_') || text.parse::<u16>().is_ok()
}

/// The address in one hop of `Forwarded`, which must have exactly one `for`.
fn forwarded_for(hop: &[u8]) -> Option<IpAddr> {
    let mut values = rsplit_unquoted(hop, b';').filter_map(|pair| {
        let (name, value) = pair.trim_ascii().split_at_checked("for=".len())?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    let (Some(value), None) = (values.next(), values.next()) else {
        return None;
    };
    match value {
        [b'"', quoted @ .., b'"'] if quoted.contains(&b'\\') => {
            node(&quoted.iter().copied().filter(|&byte| byte != b'\\').collect::<Vec<_>>())
        }
        [b'"', quoted @ .., b'"'] => node(quoted),
        token => node(token),
    }
}

/// Splits from the right at each `separator` outside quotes.
fn rsplit_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut unread = Some(text);
    iter::from_fn(move || {
        let text = unread.take()?;
        let mut quoted = false;
        for (at, &byte) in text.iter().enumerate().rev() {
            // Read backwards, a string ends at its opening quote, which no backslash precedes.
            if byte == b'"' && !(quoted && text[..at].ends_with(b"\\")) {
                quoted = !quoted;
            } else if byte == separator && !quoted {
                unread = Some(&text[..at]);
                return Some(&text[at + 1..]);
            }
        }
        Some(text)
    })
}
