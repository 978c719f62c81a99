//! Reading the script's reply.

use redis::Value;
use rmp::decode::MessageLen;

use crate::{error::StoreError, util::time::Micros};

/// The rest of a reply.
pub(crate) struct Reply<'a>(&'a [u8]);

/// What the script says of one key.
pub(crate) enum KeyResult<'a> {
    /// The steps ran, and gave these answers.
    Ran(Reply<'a>),
    /// Nothing was written, unless the server failed in the middle of doing so.
    Failed(&'a str),
}

/// A reply that the script cannot have written from sound state.
pub(crate) struct Garbled;

impl<'a> Reply<'a> {
    /// Also gives the server's time.
    pub(crate) fn open(reply: &'a Value) -> Result<(Self, Micros), Garbled> {
        let Value::BulkString(bytes) = reply else {
            return Err(Garbled);
        };
        let mut bytes = bytes.as_slice();
        rmp::decode::read_array_len(&mut bytes).map_err(|_| Garbled)?;
        let mut reply = Self(bytes);
        let time = reply.number()?;
        Ok((reply, time))
    }

    pub(crate) fn status(&mut self) -> Result<KeyResult<'a>, Garbled> {
        if let Ok(cause) = self.text() {
            return Ok(KeyResult::Failed(cause));
        }
        let count = self.number()?;
        self.take(count).map(KeyResult::Ran)
    }

    /// Splits off the next `count` values, whatever they are.
    fn take(&mut self, count: u64) -> Result<Self, Garbled> {
        let start = self.0;
        for _ in 0..count {
            let length = MessageLen::len_of(self.0).map_err(|_| Garbled)?;
            self.0 = &self.0[length..];
        }
        Ok(Self(&start[..start.len() - self.0.len()]))
    }

    pub(crate) fn number(&mut self) -> Result<u64, Garbled> {
        rmp::decode::read_int(&mut self.0).map_err(|_| Garbled)
    }

    pub(crate) fn numbers<const N: usize>(&mut self) -> Result<[u64; N], Garbled> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = self.number()?;
        }
        Ok(numbers)
    }

    pub(crate) fn text(&mut self) -> Result<&'a str, Garbled> {
        let (text, rest) = rmp::decode::read_str_from_slice(self.0).map_err(|_| Garbled)?;
        self.0 = rest;
        Ok(text)
    }
}

impl From<Garbled> for StoreError {
    fn from(Garbled: Garbled) -> Self {
        Self::new("Redis sent a reply that makes no sense")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It has the time 9, a key with the answers 5 and "a", and a key that failed.
    const REPLY: &[u8] = b"\x95\x09\x02\x05\xa1a\xa2no";

    fn read(bytes: &[u8]) -> Result<String, Garbled> {
        let value = Value::BulkString(bytes.into());
        let (mut reply, time) = Reply::open(&value)?;
        let describe = |_| {
            Ok(match reply.status()? {
                KeyResult::Ran(mut answers) => {
                    format!("{time} {} {};", answers.number()?, answers.text()?)
                }
                KeyResult::Failed(cause) => format!("{cause};"),
            })
        };
        (0..2).map(describe).collect()
    }

    #[test]
    fn each_key_has_its_own_answers() {
        assert_eq!(read(REPLY).ok().unwrap(), "9 5 a;no;");
    }

    #[test]
    fn reply_that_is_cut_short_anywhere_is_garbled() {
        assert!((0..REPLY.len()).all(|length| read(&REPLY[..length]).is_err()));
    }
}
