//! Finding the client's address, directly or behind proxies.

mod forwarding;

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::HeaderName;

pub(crate) use self::forwarding::has_forwarding_header;
use self::forwarding::{Forwarding, X_FORWARDED_FOR};
use super::{
    ClientAddr, RequestHead, address::DEFAULT_IPV6_PREFIX, header_name, peer::peer_ip,
    ranges::Ranges,
};
use crate::{error::BuildError, util::log};

/// Where a request's client address comes from.
///
/// There is no default, because either wrong guess is harmful: believing headers lets callers
/// choose their address, and ignoring them behind a proxy locks everyone out together.
///
/// ```
/// use tower_quota::ClientIp;
///
/// let direct = ClientIp::peer();
/// let balanced = ClientIp::behind(["10.0.0.0/8"]);
/// let single_header = ClientIp::behind(["127.0.0.1"]).header("x-real-ip");
/// ```
///
/// The peer's address is read from axum's `ConnectInfo<SocketAddr>`, tonic's `TcpConnectInfo`,
/// or what [`PeerAddrLayer`](crate::PeerAddrLayer) inserts. Without one, requests get a 500.
///
/// The manual has [a recipe for each common proxy](crate::guide::keys#behind-a-proxy).
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientIp(Result<Resolver, BuildError>);

/// A [`ClientIp`] whose settings have been checked.
#[derive(Clone, Debug)]
pub(crate) struct Resolver {
    /// The peers whose headers are believed.
    proxies: Ranges,
    /// Those of the ranges that can only be the user's own.
    trusted: Ranges,
    forwarding: Forwarding,
    hops: Option<usize>,
    pub(crate) ipv6_prefix: u8,
    warned: Arc<AtomicBool>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Client {
    /// `None` for the unknown client.
    ip: Option<IpAddr>,
    pub(crate) address: ClientAddr,
    /// It is one of the user's proxies, and so is never locked.
    pub(crate) is_trusted: bool,
    /// It is the peer, whose headers were not believed.
    pub(crate) is_direct: bool,
}

impl ClientIp {
    /// The other end of the connection. No header is believed.
    pub fn peer() -> Self {
        Self(Ok(Resolver::new(Ranges::default())))
    }

    /// The address that your own proxies report. `ranges` are their addresses, like `10.0.0.0/8`.
    ///
    /// For a peer in those ranges, `X-Forwarded-For` is read from the right, and the first hop
    /// outside them is the client. Any other peer is itself the client. A proxy is never locked
    /// out, but a client that it names by [`header`](Self::header) or [`hops`](Self::hops) can be,
    /// even inside the ranges.
    pub fn behind(ranges: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self(Ranges::parse("ClientIp::behind", ranges).and_then(|ranges| {
            if ranges.is_empty() {
                let problem = "it has no ranges; without a proxy, use ClientIp::peer()";
                return Err(BuildError::new("ClientIp::behind", problem));
            }
            Ok(Resolver::new(ranges))
        }))
    }

    /// Reads this header instead of `X-Forwarded-For`.
    ///
    /// `Forwarded` is read as RFC 7239 describes. Any other, such as `X-Real-IP`,
    /// `CF-Connecting-IP` or `CloudFront-Viewer-Address`, must hold one address, and your proxy
    /// must set it on every request.
    pub fn header(self, name: impl AsRef<str>) -> Self {
        self.for_proxies("ClientIp::header", |resolver| {
            resolver.forwarding =
                Forwarding::named(header_name("ClientIp::header", name.as_ref())?);
            Ok(())
        })
    }

    /// Takes the `count`th hop from the right, for when the hops after the client's have no
    /// known ranges. The peer must still be in the ranges.
    pub fn hops(self, count: usize) -> Self {
        self.for_proxies("ClientIp::hops", |resolver| {
            if count == 0 {
                return Err(BuildError::new("ClientIp::hops", "it must be at least 1"));
            }
            resolver.hops = Some(count);
            Ok(())
        })
    }

    /// Counts IPv6 addresses that share their first `bits` as one client. The default is 56.
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        Self(self.0.and_then(|resolver| match bits {
            1..=128 => Ok(Resolver { ipv6_prefix: bits, ..resolver }),
            _ => Err(BuildError::new(
                "ClientIp::ipv6_prefix",
                format!("{bits} is not from 1 to 128"),
            )),
        }))
    }

    fn for_proxies(
        self,
        setting: &'static str,
        change: impl FnOnce(&mut Resolver) -> Result<(), BuildError>,
    ) -> Self {
        Self(self.0.and_then(|mut resolver| {
            if resolver.proxies.is_empty() {
                let problem =
                    "ClientIp::peer() believes no header; start from ClientIp::behind(ranges)";
                return Err(BuildError::new(setting, problem));
            }
            change(&mut resolver).map(|()| resolver)
        }))
    }

    pub(crate) fn build(self) -> Result<Resolver, BuildError> {
        let resolver = self.0?;
        match (resolver.forwarding.is_chain(), resolver.hops) {
            (true, None) if resolver.proxies.has_catch_all() => Err(BuildError::new(
                "ClientIp::behind",
                "trusting every address lets callers choose their own; narrow the ranges, or add `.hops(count)`",
            )),
            (false, Some(_)) => {
                Err(BuildError::new("ClientIp::hops", "a header with a single address has no hops"))
            }
            _ => Ok(resolver),
        }
    }
}

impl Resolver {
    fn new(proxies: Ranges) -> Self {
        Self {
            trusted: proxies.specific(),
            proxies,
            forwarding: Forwarding::named(X_FORWARDED_FOR),
            hops: None,
            ipv6_prefix: DEFAULT_IPV6_PREFIX,
            warned: Arc::default(),
        }
    }

    /// `None` if the server gave no peer address.
    #[inline(always)]
    pub(crate) fn client(&self, request: RequestHead<'_>) -> Option<Client> {
        let peer = peer_ip(request.extensions())?;
        if self.proxies.contains(peer) {
            return Some(self.forwarded_client(peer, request));
        }
        if is_private(peer) && !self.warned.load(Relaxed) {
            self.warn_if_forwarding(peer, request);
        }
        let address = self.address_of(peer);
        Some(Client { ip: Some(peer), address, is_trusted: false, is_direct: true })
    }

    #[inline(always)]
    fn address_of(&self, ip: IpAddr) -> ClientAddr {
        ClientAddr::from(ip).grouped(self.ipv6_prefix)
    }

    /// Walks towards the origin for as long as each hop vouches for the next.
    fn forwarded_client(&self, peer: IpAddr, request: RequestHead<'_>) -> Client {
        let mut client = Some(peer);
        let mut walked = 0;
        self.forwarding.walk(request.headers(), |hop| {
            client = hop;
            walked += 1;
            match self.hops {
                Some(hops) => walked < hops,
                None => hop.is_some_and(|ip| self.proxies.contains(ip)),
            }
        });
        // A CDN's ranges hold its other customers' workers, which it names as it does any client.
        let named_at = if self.forwarding.is_chain() { self.hops } else { Some(1) };
        let is_proxy = |ip: IpAddr| {
            self.trusted.contains(ip)
                && (named_at != Some(walked) || ip.to_canonical() == peer.to_canonical())
        };
        let address = client.map_or(ClientAddr::UNKNOWN, |ip| self.address_of(ip));
        Client { ip: client, address, is_trusted: client.is_some_and(is_proxy), is_direct: false }
    }

    fn warn_if_forwarding(&self, peer: IpAddr, request: RequestHead<'_>) {
        let forwards = has_forwarding_header(request.headers())
            || request.headers().contains_key(self.forwarding.name());
        if forwards && !self.warned.swap(true, Relaxed) {
            log::guard(|| {
                tracing::warn!(
                    target: "tower_quota",
                    "{peer} sends forwarding headers but is not trusted, so all its clients count as \
                     one; if it is your proxy, put its range in `ClientIp::behind([..])`",
                )
            });
        }
    }

    /// The header that should name the client, if `request` lacks it.
    pub(crate) fn missing_header(&self, request: RequestHead<'_>) -> Option<&HeaderName> {
        Some(self.forwarding.name()).filter(|&name| !request.headers().contains_key(name))
    }
}

impl Client {
    #[inline]
    pub(crate) fn is_in(&self, ranges: &Ranges) -> bool {
        self.ip.is_some_and(|ip| ranges.contains(ip))
    }
}

#[inline]
fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            // Cloud networks also use the shared range of RFC 6598.
            let is_shared = matches!(ip.octets(), [100, 64..128, ..]);
            ip.is_private() || ip.is_loopback() || ip.is_link_local() || is_shared
        }
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback() || ip.is_unicast_link_local(),
    }
}
