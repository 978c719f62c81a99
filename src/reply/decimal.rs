//! Numbers as header values. Most are small, and those need no allocation.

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
