//! Reading the script's reply.

use redis::Value;
use rmp::decode::MessageLen;

use crate::{error::StoreError, util::time::Micros};

/// The rest of a reply.
pub(crate) struct Reply<'a>(&'a [u8]);

/// What the script says of one key.
pub(crate) enum KeyResult<'a> {
    /// The steps ran at this time, in this call or the lost one, and gave these answers.
    Ran(Micros, Reply<'a>),
    /// The lost call never ran, and now never will.
    NotRun,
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

    pub(crate) fn status(&mut self, server_time: Micros) -> Result<KeyResult<'a>, Garbled> {
        const STATUSES: u64 = 3;
        if let Ok(cause) = self.text() {
            return Ok(KeyResult::Failed(cause));
        }
        let heading = self.number()?;
        let mut answers = self.take(heading / STATUSES)?;
        Ok(match heading % STATUSES {
            0 => KeyResult::Ran(server_time, answers),
            1 => KeyResult::NotRun,
            _ => KeyResult::Ran(answers.number()?, answers),
        })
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

    /// It has the time 9, a key with the answers 5 and "a", a key that failed, and a call that never ran.
    const REPLY: &[u8] = b"\x96\x09\x06\x05\xa1a\xa2no\x01";

    fn read(bytes: &[u8]) -> Result<String, Garbled> {
        let value = Value::BulkString(bytes.into());
        let (mut reply, time) = Reply::open(&value)?;
        let describe = |_| {
            Ok(match reply.status(time)? {
                KeyResult::Ran(at, mut answers) => {
                    format!("{at} {} {};", answers.number()?, answers.text()?)
                }
                KeyResult::NotRun => "not run;".into(),
                KeyResult::Failed(cause) => format!("{cause};"),
            })
        };
        (0..3).map(describe).collect()
    }

    #[test]
    fn each_key_has_its_own_answers() {
        assert_eq!(read(REPLY).ok().unwrap(), "9 5 a;no;not run;");
    }

    #[test]
    fn reply_that_is_cut_short_anywhere_is_garbled() {
        assert!((0..REPLY.len()).all(|length| read(&REPLY[..length]).is_err()));
    }
}
