//! A set of address ranges from the user's settings.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use crate::error::BuildError;

#[derive(Clone, Debug, Default)]
pub(crate) struct Ranges(Vec<IpNet>);

impl Ranges {
    /// Takes ranges such as `10.0.0.0/8`, and single addresses.
    pub(crate) fn parse(
        setting: &'static str,
        ranges: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, BuildError> {
        let parse = |text: &str| {
            let range = text.trim();
            let range = range.parse().or_else(|_| range.parse::<IpAddr>().map(IpNet::from));
            range.map(unmapped).map_err(|_| {
                BuildError::new(
                    setting,
                    format!("{text:?} is not an address or a range like 10.0.0.0/8"),
                )
            })
        };
        ranges.into_iter().map(|text| parse(text.as_ref())).collect::<Result<_, _>>().map(Self)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn extend(&mut self, other: Ranges) {
        self.0.extend(other.0);
    }

    /// Only the mapped form of an IPv4 address is in that address's ranges. The operating system
    /// writes that one; the other wrappings come from the network, and earn no trust.
    #[inline]
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(&ip.to_canonical()))
    }

    /// These ranges, less any that holds every address.
    pub(crate) fn specific(&self) -> Self {
        Self(self.0.iter().copied().filter(|range| range.prefix_len() > 0).collect())
    }

    pub(crate) fn has_catch_all(&self) -> bool {
        self.0.iter().any(|range| range.prefix_len() == 0)
    }
}

fn unmapped(range: IpNet) -> IpNet {
    match (range.addr().to_canonical(), range) {
        (IpAddr::V4(ip), IpNet::V6(_)) if range.prefix_len() >= 96 => {
            Ipv4Net::new_assert(ip, range.prefix_len() - 96).into()
        }
        _ => range,
    }
}
