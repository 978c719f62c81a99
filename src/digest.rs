//! Fixed-size stand-ins for keys, so that no credential is kept.

use std::{fmt, hash::Hasher};

use siphasher::sip128::{Hasher128, SipHasher13};

/// What stores and logs hold in place of a key: a 128-bit keyed hash, shown as hexadecimal.
///
/// [`Limiter::digest`](crate::Limiter::digest) gives the one to search the logs for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyDigest {
    // Two words and not a `u128`, whose alignment would pad everything that holds one.
    pub(crate) high: u64,
    pub(crate) low: u64,
}

impl KeyDigest {
    /// The address of this key's state under one limit.
    #[inline]
    pub(crate) fn within(self, scope: KeyDigest) -> KeyDigest {
        KeyDigest { high: self.high ^ scope.high, low: self.low ^ scope.low }
    }
}

impl fmt::Display for KeyDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.high, self.low)
    }
}

impl fmt::Debug for KeyDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Makes digests under secret keys, so that a caller can neither craft nor predict a collision.
pub(crate) struct Digester {
    // A key for each form keeps plain text from imitating a list of fields.
    text: SipHasher13,
    fields: SipHasher13,
}

impl Digester {
    pub(crate) fn random() -> Self {
        Self {
            text: SipHasher13::new_with_key(&rand::random()),
            fields: SipHasher13::new_with_key(&rand::random()),
        }
    }

    #[inline(always)]
    pub(crate) fn text(&self, text: &[u8]) -> KeyDigest {
        let (high, low) = self.text.hash(text).as_u64();
        KeyDigest { high, low }
    }

    #[inline]
    pub(crate) fn fields(&self) -> Fields {
        Fields(self.fields)
    }
}

/// The digest of a list of tagged fields. Different lists never give the same input to the hash.
pub(crate) struct Fields(SipHasher13);

impl Fields {
    #[inline]
    pub(crate) fn add(&mut self, tag: u8, bytes: &[u8]) -> &mut Self {
        self.0.write_u64((bytes.len() as u64) << 8 | u64::from(tag));
        self.0.write(bytes);
        self
    }

    #[inline]
    pub(crate) fn finish(&self) -> KeyDigest {
        let (high, low) = self.0.finish128().as_u64();
        KeyDigest { high, low }
    }
}
