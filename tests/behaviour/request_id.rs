//! One id for each request and its response.

use std::convert::Infallible;

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use tower::{Layer, service_fn, util::BoxCloneSyncService};
use tower_quota::{RequestId, RequestIdLayer};

use crate::support::{slow_auth::Slow, *};

/// Answers with the id that it was given, and with a stale one of its own in the header.
fn echo() -> Slow {
    BoxCloneSyncService::new(service_fn(async |request: Req| {
        let id = request.extensions().get::<RequestId>().unwrap().to_string();
        assert_eq!(request.headers().get_all("x-request-id").iter().collect::<Vec<_>>(), [&id]);
        let response = Response::builder().header("x-request-id", "stale");
        Ok::<_, Infallible>(response.body(Full::<Bytes>::from(id)).unwrap())
    }))
}

fn id_of(reply: Reply) -> String {
    assert_eq!(reply.header("x-request-id").unwrap(), reply.body);
    reply.header("x-request-id").unwrap().to_owned()
}

fn is_random_uuid(id: &str) -> bool {
    id.len() == 36 && uuid::Uuid::parse_str(id).is_ok_and(|id| id.get_version_num() == 4)
}

#[test]
fn each_request_gets_a_new_uuid_in_place_of_its_own() {
    let api = RequestIdLayer::new().layer(echo());
    let ids = [request(), request(), request().header("x-request-id", "mine")]
        .map(|request| id_of(api.ask(request)));
    assert!(ids.iter().all(|id| is_random_uuid(id)));
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn trusted_id_is_kept_only_if_it_is_plain() {
    let api = RequestIdLayer::new().trust_incoming().layer(echo());
    let id = |value: &[u8]| id_of(api.ask(request().header("x-request-id", value)));
    assert_eq!(id(b"Root=1-67891233-abcdef"), "Root=1-67891233-abcdef");
    for bad in [&b""[..], b"a b", b"\",\"admin\":\"", b"\xff", &[b'a'; 129]] {
        assert!(is_random_uuid(&id(bad)));
    }
    assert!(is_random_uuid(&id_of(
        api.ask(request().header("x-request-id", "a").header("x-request-id", "b"))
    )));
}

#[test]
fn two_layers_agree_on_one_id() {
    let api = (RequestIdLayer::new(), RequestIdLayer::new()).layer(echo());
    assert!(is_random_uuid(&id_of(api.ask(request()))));
}

#[test]
fn request_with_a_full_header_map_still_gets_an_id() {
    let mut request = request();
    let one = http::HeaderValue::from_static("1");
    for n in 0.. {
        let name: http::HeaderName = format!("x-{n}").parse().unwrap();
        if request.headers_mut().try_insert(name, one.clone()).is_err() {
            break;
        }
    }
    assert!(
        RequestIdLayer::new().layer(Api::default()).ask(request).header("x-request-id").is_some()
    );
}
