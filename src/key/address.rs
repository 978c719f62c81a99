//! Which addresses are one client.

use std::{
    fmt,
    net::{AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use ipnet::Ipv6Net;

/// The usual size of one customer's IPv6 allocation.
pub(crate) const DEFAULT_IPV6_PREFIX: u8 = 56;

/// One client, as limits and the lockout count them: an IPv4 address, an IPv6 network, or the
/// single "unknown" client behind every unreadable forwarding header.
///
/// An [`IpAddr`] converts into it, and a Layer then groups it as it would a request's address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientAddr(Repr);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Repr {
    V4(Ipv4Addr),
    V6(Ipv6Net),
    Unknown,
}

impl ClientAddr {
    /// The client whose address a trusted proxy did not give in a readable form.
    pub const UNKNOWN: Self = Self(Repr::Unknown);

    /// The address, or the first address of the network. `None` for the unknown client.
    pub fn ip(&self) -> Option<IpAddr> {
        match self.0 {
            Repr::V4(ip) => Some(ip.into()),
            Repr::V6(network) => Some(network.network().into()),
            Repr::Unknown => None,
        }
    }

    /// Widens an IPv6 network to `prefix` bits.
    #[inline]
    pub(crate) fn grouped(self, prefix: u8) -> Self {
        match self.0 {
            Repr::V6(network) if prefix < network.prefix_len() => {
                Self(Repr::V6(Ipv6Net::new_assert(network.addr(), prefix).trunc()))
            }
            _ => self,
        }
    }

    /// What is said of a wider network would hold only for the first client in it.
    pub(crate) fn check_is_one_client(self, prefix: u8) -> Result<(), String> {
        match self.0 {
            Repr::V6(network) if network.prefix_len() < prefix => {
                Err(format!("{self} is wider than the /{prefix} that counts as one client"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        match self.0 {
            Repr::V4(ip) => read(&ip.octets()),
            Repr::V6(network) => read(&network.addr().octets()),
            Repr::Unknown => read(&[]),
        }
    }
}

impl From<IpAddr> for ClientAddr {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => Repr::V4(ip),
            IpAddr::V6(ip) => wrapped_ipv4(ip).map_or(Repr::V6(ip.into()), Repr::V4),
        })
    }
}

/// Reads an address, or what `Display` wrote.
impl FromStr for ClientAddr {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, AddrParseError> {
        match (text, text.parse::<Ipv6Net>()) {
            ("unknown", _) => Ok(Self::UNKNOWN),
            (_, Ok(network)) => Ok(Self(Repr::V6(network.trunc()))),
            _ => text.parse::<IpAddr>().map(Self::from),
        }
    }
}

fn wrapped_ipv4(ip: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = ip.to_bits();
    let wrapped = match ip.segments() {
        // `::` and `::1` are IPv6's own.
        [0, 0, 0, 0, 0, 0, 0, _] => return None,
        // Compatible and mapped (RFC 4291), and translated (RFC 2765).
        [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => bits,
        // NAT64, on its well-known and local prefixes (RFC 6052, RFC 8215).
        [0x64, 0xff9b, 0 | 1, 0, 0, 0, ..] => bits,
        // 6to4 (RFC 3056).
        [0x2002, ..] => bits >> 80,
        // Teredo (RFC 4380), which inverts the client's address.
        [0x2001, 0, ..] => !bits,
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(wrapped as u32))
}

/// Shows `192.0.2.1`, `2001:db8::/56` or `unknown`.
impl fmt::Display for ClientAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Repr::V4(ip) => ip.fmt(f),
            Repr::V6(network) => network.fmt(f),
            Repr::Unknown => f.pad("unknown"),
        }
    }
}

impl fmt::Debug for ClientAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
