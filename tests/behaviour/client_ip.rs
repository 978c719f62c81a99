//! Who the client is, directly and behind proxies.

use proptest::prelude::*;
use tower::Layer;
use tower_quota::{ClientIp, Key, LockoutLayer, ManualClock};

use crate::{model::seeded, support::*};

fn behind_proxy() -> ClientIp {
    ClientIp::behind(["10.0.0.0/8"])
}

fn via_proxy(name: &str, lines: &[impl AsRef<[u8]>]) -> Req {
    lines.iter().fold(request().peer("10.0.0.1"), |request, line| request.header(name, line))
}

/// The address that one failure of `request` locks.
fn locked_by(client_ip: ClientIp, request: Req) -> String {
    let lockout = LockoutLayer::builder(client_ip)
        .failures(1, MINUTE)
        .clock(&ManualClock::new())
        .build()
        .unwrap();
    assert_eq!(lockout.layer(Api::default()).status(request.header("x-status", "401")), 401);
    let locks = at_once(lockout.locks().list()).unwrap();
    locks.first().map_or("nobody".into(), |lock| lock.address.to_string())
}

#[test]
fn client_is_the_first_hop_from_the_right_outside_the_ranges() {
    let cases: [(&[&str], &str); 13] = [
        (&["198.51.100.9, 203.0.113.7, 10.0.0.2"], "203.0.113.7"),
        (&["198.51.100.9", "203.0.113.7:1111"], "203.0.113.7"),
        (&["198.51.100.9,203.0.113.7", "10.0.0.3 ,\t::ffff:10.0.0.2"], "203.0.113.7"),
        (&["[2001:db8::7]:4100"], "2001:db8::/56"),
        (&["[2001:db8::7]"], "2001:db8::/56"),
        (&["fe80::1%eth0"], "fe80::/56"),
        (&["junk, 203.0.113.7"], "203.0.113.7"),
        (&["198.51.100.9, junk, 10.0.0.2"], "unknown"),
        (&["198.51.100.9,"], "unknown"),
        (&["198.51.100.9", ""], "unknown"),
        (&["198.51.100.9, 203.0.113.7:junk"], "unknown"),
        (&["10.0.0.3, 10.0.0.2"], "nobody"),
        (&[], "nobody"),
    ];
    for (lines, client) in cases {
        assert_eq!(
            locked_by(behind_proxy(), via_proxy("x-forwarded-for", lines)),
            client,
            "{lines:?}"
        );
    }
    assert_eq!(
        locked_by(behind_proxy(), via_proxy("x-forwarded-for", &[b"\xff, 203.0.113.7"])),
        "203.0.113.7"
    );
}

#[test]
fn untrusted_peer_is_the_client_whatever_it_claims() {
    let claim = |peer| via_proxy("x-forwarded-for", &["198.51.100.9, 10.0.0.2"]).peer(peer);
    assert_eq!(locked_by(behind_proxy(), claim("192.0.2.1")), "192.0.2.1");
    assert_eq!(locked_by(ClientIp::peer(), claim("10.0.0.1")), "10.0.0.1");
    // The 6to4 form of 10.0.0.1 is no proxy.
    assert_eq!(locked_by(behind_proxy(), claim("2002:a00:1::1")), "10.0.0.1");
}

#[test]
fn proxy_is_trusted_in_its_mapped_form() {
    let request = || via_proxy("x-forwarded-for", &["203.0.113.7"]);
    assert_eq!(locked_by(behind_proxy(), request().peer("::ffff:10.0.0.1")), "203.0.113.7");
    assert_eq!(locked_by(ClientIp::behind(["::ffff:10.0.0.0/104"]), request()), "203.0.113.7");
}

#[test]
fn chain_of_trusted_hops_is_limited_by_the_one_nearest_the_origin() {
    let api = limited(once_for(Key::client_ip(behind_proxy())));
    let chains = ["10.0.0.7, 10.0.0.2", "10.0.0.7, 10.0.0.3", "10.0.0.8, 10.0.0.2"];
    assert_eq!(
        api.statuses(chains.map(|chain| via_proxy("x-forwarded-for", &[chain]))),
        [200, 429, 200]
    );
}

#[test]
fn hop_count_takes_the_nth_from_the_right() {
    let anywhere = || ClientIp::behind(["0.0.0.0/0"]).hops(2);
    let client = |lines: &[&str]| locked_by(anywhere(), via_proxy("x-forwarded-for", lines));
    assert_eq!(client(&["198.51.100.9, 203.0.113.7", "192.0.2.200"]), "203.0.113.7");
    assert_eq!(client(&["203.0.113.7"]), "203.0.113.7");
    assert_eq!(client(&["198.51.100.9, junk, 192.0.2.200"]), "unknown");
    assert_eq!(client(&[]), "10.0.0.1");
}

#[test]
fn forwarded_header_is_read_by_its_grammar() {
    let cases = [
        ("for=198.51.100.9, for=203.0.113.7;proto=https, for=10.0.0.2", "203.0.113.7"),
        (r#"by=10.0.0.1; For="[2001:db8::7]:4100""#, "2001:db8::/56"),
        (r#"for="203.0.113.7:_port""#, "203.0.113.7"),
        (r#"for="203.0.113.\7""#, "203.0.113.7"),
        (r#"for=203.0.113.7;host="a\", for=198.51.100.9;x=\\""#, "203.0.113.7"),
        (r#"for="198.51.100.9, for=203.0.113.7"#, "203.0.113.7"),
        ("for=198.51.100.7,", "198.51.100.7"),
        (", for=198.51.100.7;, ,for=10.0.0.2 ,,", "198.51.100.7"),
        ("for=198.51.100.9, for=_hidden", "unknown"),
        ("for=198.51.100.9, for=unknown", "unknown"),
        ("for=198.51.100.9, proto=https", "unknown"),
        ("for=198.51.100.9;for=203.0.113.7", "unknown"),
    ];
    for (line, client) in cases {
        let request = via_proxy("forwarded", &[line]).header("x-forwarded-for", "198.51.100.1");
        assert_eq!(locked_by(behind_proxy().header("Forwarded"), request), client, "{line}");
    }
}

#[test]
fn single_address_headers() {
    let client = |name, lines: &[&str]| {
        locked_by(behind_proxy().header(name).ipv6_prefix(128), via_proxy(name, lines))
    };
    assert_eq!(client("x-real-ip", &["203.0.113.7"]), "203.0.113.7");
    assert_eq!(client("x-real-ip", &["198.51.100.9", "10.0.0.2"]), "10.0.0.2");
    assert_eq!(client("x-real-ip", &["10.0.0.1"]), "nobody");
    assert_eq!(client("x-real-ip", &[]), "nobody");
    assert_eq!(client("cf-connecting-ip", &["198.51.100.9, 203.0.113.7"]), "unknown");
    assert_eq!(client("cloudfront-viewer-address", &["192.0.2.7:4100"]), "192.0.2.7");
    assert_eq!(client("cloudfront-viewer-address", &["2001:db8::7:4100"]), "2001:db8::7/128");
}

#[test]
fn client_that_a_proxy_names_is_locked_even_inside_the_proxys_ranges() {
    let cloudflare = || ClientIp::behind(["173.245.48.0/20", "2a06:98c0::/29"]);
    let worker = |name| keyed("wrong").peer("173.245.48.1").header(name, "2a06:98c0:3600::103");
    let setups = [
        (cloudflare().header("cf-connecting-ip"), "cf-connecting-ip"),
        (cloudflare().hops(1), "x-forwarded-for"),
    ];
    for (client_ip, name) in setups {
        let lockout = LockoutLayer::builder(client_ip).in_store().build().unwrap();
        let api = lockout.layer(Api::default());
        assert_eq!((0..1_000).filter(|_| api.status(worker(name)) == 401).count(), 10);
        assert_eq!(api.status(keyed("valid").peer("173.245.48.1")), 200);
    }
    let too_few_hops = via_proxy("x-forwarded-for", &["10.0.0.2"]);
    assert_eq!(locked_by(behind_proxy().hops(2), too_few_hops), "nobody");
}

#[test]
fn ipv4_address_is_one_client_in_every_wrapping() {
    let api = limited(once_for(Key::client_ip(ClientIp::peer())));
    assert_eq!(api.status(request().peer("192.0.2.1")), 200);
    let wrappings = [
        "::ffff:192.0.2.1",
        "::192.0.2.1",
        "::ffff:0:192.0.2.1",
        "64:ff9b::192.0.2.1",
        "2002:c000:201:5::9",
        "2001:0:4136:e378:8000:63bf:3fff:fdfe",
    ];
    assert_eq!(api.statuses(wrappings.map(|peer| request().peer(peer))), [429; 6]);
    assert_eq!(api.status(request().peer("::ffff:192.0.2.2")), 200);
}

#[test]
fn ipv6_addresses_are_grouped_by_prefix() {
    let peers = || {
        ["2001:db8:0:100::1", "2001:db8:0:1ff::2", "2001:db8:0:200::1"]
            .map(|peer| request().peer(peer))
    };
    let statuses = |client_ip| limited(once_for(Key::client_ip(client_ip))).statuses(peers());
    assert_eq!(statuses(ClientIp::peer()), [200, 429, 200]);
    assert_eq!(statuses(ClientIp::peer().ipv6_prefix(64)), [200, 200, 200]);
    assert_eq!(statuses(ClientIp::peer().ipv6_prefix(48)), [200, 429, 429]);
}

#[cfg(feature = "axum")]
#[test]
fn axums_mock_address_is_the_peer() {
    let peer = std::net::SocketAddr::new(ip("203.0.113.7"), 1);
    let request = Req::default().extension(axum::extract::connect_info::MockConnectInfo(peer));
    assert_eq!(locked_by(ClientIp::peer(), request), "203.0.113.7");
}

fn junk() -> impl Strategy<Value = Vec<u8>> {
    let pieces =
        ["\"", "\\", ",", ";", "[", "]", ":", "%", " ", "for=", "10.0.0.2", "198.51.100.9", "::"];
    let piece = prop_oneof![
        4 => prop::sample::select(pieces.to_vec()).prop_map(Vec::from),
        1 => prop::collection::vec(0x80_u8.., 1..3),
    ];
    prop::collection::vec(piece, 0..12).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn nothing_left_of_the_client_matters(first_line in junk(), left in junk()) {
        for (name, hop) in [("x-forwarded-for", ", 203.0.113.7"), ("forwarded", ", for=\"203.0.113.7:1\"")] {
            let request = via_proxy(name, &[first_line.clone(), [&left, hop.as_bytes()].concat()]);
            prop_assert_eq!(locked_by(behind_proxy().header(name), request), "203.0.113.7");
        }
    }

    #[test]
    fn no_header_escapes_the_limit(text in junk()) {
        for name in ["x-forwarded-for", "forwarded", "x-real-ip", "cloudfront-viewer-address", "authorization"] {
            let address = Key::client_ip(behind_proxy().header(name));
            let api = limited(once_for(Key::bearer().or(address)));
            prop_assert_eq!(api.admits(2, via_proxy(name, &[&text])), 1);
        }
    }
}
