//! Work that no implementation of the same promises can leave out, timed beside the peer.

use std::sync::Arc;

use axum::body::Body;
use hashbrown::HashTable;
use http::{HeaderName, HeaderValue, Request, Response};
use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;
use tower::util::{MapRequestLayer, MapResponseLayer};

use crate::{
    Row, admitted,
    harness::{API_KEY, Callers, Contender},
    hosts::{Host, around},
};

/// Reads the clock, hashes a key so that no collision can be crafted, and writes the key's entry under
/// a lock. There is no arithmetic, no policy, no refusal and no bound on memory.
struct Floor {
    clock: quanta::Clock,
    hasher: SipHasher13,
    shards: [Mutex<HashTable<[u64; 4]>>; 256],
}

impl Floor {
    fn new() -> Self {
        let hasher = SipHasher13::new_with_key(&rand::random());
        Self {
            clock: quanta::Clock::new(),
            hasher,
            shards: std::array::from_fn(|_| Mutex::default()),
        }
    }

    #[inline]
    fn count(&self, key: &[u8]) -> bool {
        let (now, (high, low)) = (self.clock.raw(), self.hasher.hash(key).as_u64());
        let mut table = self.shards[high as usize % self.shards.len()].lock();
        let entry = table.entry(low, |entry| entry[..2] == [high, low], |entry| entry[1]);
        let entry = entry.or_insert([high, low, 0, 0]).into_mut();
        (entry[2], entry[3]) = (now, entry[3] + 1);
        true
    }
}

pub(crate) fn check(callers: &Callers) -> Row {
    let floor = Floor::new();
    Row {
        ours: Contender::handle(callers, move |key| floor.count(key.as_bytes())),
        ..crate::handle(callers)
    }
}

/// It has no future and no body of its own, so it could not refuse or give a charge back.
pub(crate) fn layer(callers: &Callers) -> Row {
    let floor = Arc::new(Floor::new());
    let layer = MapRequestLayer::new(move |request: Request<Body>| {
        let key = request.headers().iter().find(|(name, _)| **name == API_KEY);
        assert!(key.is_some_and(|(_, key)| floor.count(key.as_bytes())));
        request
    });
    Row {
        ours: around!(Host::Bare, layer, callers, admitted(0)),
        ..crate::bucket(callers, Host::Bare)
    }
}

pub(crate) fn two_threads(callers: &Callers) -> Row {
    let floor = Floor::new();
    let ours = crate::stress::on_two_threads(callers, move |key| floor.count(key.as_bytes()));
    Row { ours, ..crate::stress::two_threads(callers) }
}

/// Inserting three headers whose values are ready made.
pub(crate) fn headers(callers: &Callers) -> Row {
    static NAMES: [HeaderName; 3] = [
        HeaderName::from_static("x-ratelimit-limit"),
        HeaderName::from_static("x-ratelimit-remaining"),
        HeaderName::from_static("x-ratelimit-reset"),
    ];
    let insert = |mut response: Response<Body>| {
        for name in &NAMES {
            response.headers_mut().insert(name, const { HeaderValue::from_static("1") });
        }
        response
    };
    Row::alone(
        around!(Host::Bare, MapResponseLayer::new(insert), callers, admitted(3)),
        callers,
        Host::Bare,
    )
}
