//! Work that no implementation of the same promises can leave out, timed beside the peer.

use std::{cell::RefCell, hint::black_box};

use axum::body::Body;
use http::{HeaderName, HeaderValue, Response};
use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;
use tower::util::MapResponseLayer;

use crate::{
    Row, alone,
    harness::{Callers, Contender},
};

/// Reading the clock, hashing the key so that no collision can be crafted, taking a lock and writing
/// one place in a table. There is no search and no arithmetic.
pub(crate) fn check(callers: &Callers) -> Row {
    let (clock, hasher) = (quanta::Clock::new(), SipHasher13::new_with_key(&rand::random()));
    let (locks, table) =
        ([const { Mutex::<()>::new(()) }; 256], RefCell::new(vec![[0_u64; 4]; 1 << 14]));
    let ours = Contender::handle(callers, move |key| {
        let (now, (high, low)) = (clock.raw(), hasher.hash(key.as_bytes()).as_u64());
        let _guard = locks[high as usize % locks.len()].lock();
        let entry = &mut table.borrow_mut()[low as usize % (1 << 14)];
        *entry = [high, low, now, black_box(entry[3]) + 1];
        true
    });
    Row { ours, ..crate::handle(callers) }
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
    alone(MapResponseLayer::new(insert), callers, 3)
}
