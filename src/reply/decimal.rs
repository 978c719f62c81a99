//! Numbers as header values. Most are small, and those need no allocation.

use std::cell::RefCell;

use bytes::Bytes;
use http::HeaderValue;

const WIDTH: usize = 4;
const COUNT: usize = 10_000;

/// `0000`, `0001` and so on, end to end.
static DIGITS: [u8; COUNT * WIDTH] = {
    let mut digits = [0; COUNT * WIDTH];
    let mut at = 0;
    while at < digits.len() {
        let place = 10_usize.pow((WIDTH - 1 - at % WIDTH) as u32);
        digits[at] = b'0' + (at / WIDTH / place % 10) as u8;
        at += 1;
    }
    digits
};

static TEXT: &str = match str::from_utf8(&DIGITS) {
    Ok(text) => text,
    Err(_) => unreachable!(),
};

#[inline]
pub(super) fn decimal(number: u64) -> HeaderValue {
    if number >= COUNT as u64 {
        return number.into();
    }
    let end = (number as usize + 1) * WIDTH;
    let len = number.max(1).ilog10() as usize + 1;
    HeaderValue::from_static(&TEXT[end - len..end])
}

/// Is for a number that many responses have, such as a limit or a reset. Each thread keeps the values
/// that it has made lately, since cloning one is quicker than making it.
///
/// The value goes to `take`, since returning it would copy it twice just after it was written.
#[inline(always)]
pub(super) fn with_recurring(number: u64, take: impl FnOnce(HeaderValue)) {
    const KEPT: usize = 251;
    thread_local! {
        static RECENT: RefCell<Vec<(u64, HeaderValue)>> = RefCell::new(vec![(0, decimal(0)); KEPT]);
    }
    // A thread that is ending keeps nothing any more.
    if number < COUNT as u64 || RECENT.try_with(|_| ()).is_err() {
        return take(decimal(number));
    }
    RECENT.with_borrow_mut(|recent| {
        let kept = &mut recent[(number % KEPT as u64) as usize];
        if kept.0 != number {
            *kept = (number, Digits::of(number));
        }
        take(kept.1.clone());
    });
}

/// A number's text, which shares one allocation with the count of its clones.
struct Digits([u8; 20], usize);

impl Digits {
    fn of(number: u64) -> HeaderValue {
        let (mut buffer, mut digits) = (itoa::Buffer::new(), [0; 20]);
        let text = buffer.format(number).as_bytes();
        digits[..text.len()].copy_from_slice(text);
        HeaderValue::from_maybe_shared(Bytes::from_owner(Self(digits, text.len())))
            .expect("digits can be in a header")
    }
}

impl AsRef<[u8]> for Digits {
    fn as_ref(&self) -> &[u8] {
        &self.0[..self.1]
    }
}
