//! Numbers as header values. Most are small, and those need no allocation.

use std::cell::RefCell;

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

/// The headers whose number is often the same as in the last response.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Limit,
    Reset,
}

thread_local! {
    static LAST: [RefCell<(u64, HeaderValue)>; 2] =
        const { [const { RefCell::new((0, HeaderValue::from_static("0"))) }; 2] };
}

/// [`decimal`], which shares the bytes of a number that comes again.
#[inline]
pub(super) fn recurring(slot: Slot, number: u64) -> HeaderValue {
    let shared = |last: &[RefCell<(u64, HeaderValue)>; 2]| {
        let mut last = last[slot as usize].borrow_mut();
        if last.0 != number {
            *last = (number, decimal(number));
        }
        last.1.clone()
    };
    LAST.try_with(shared).unwrap_or_else(|_| decimal(number))
}
