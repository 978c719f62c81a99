//! Fixed-size stand-ins for keys, so that no credential is kept.

use std::fmt;

use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;

/// What stores and logs hold in place of a key: a 128-bit hash, shown as hexadecimal.
///
/// [`Limiter::digest`](crate::Limiter::digest) gives the one to search the logs for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyDigest {
    // Two words and not a `u128`, whose alignment would pad everything that holds one.
    pub(crate) high: u64,
    pub(crate) low: u64,
}

impl KeyDigest {
    /// The bits of `high` that say where a key is kept.
    pub(crate) const SHARD_BITS: u64 = 0xffff;
    /// The bits of `high` from here up say what kind of record an id is for.
    const MARK_AT: u32 = 61;

    /// Returns the id of this key's state under one limit. It has the key's shard and the limit's mark.
    #[inline]
    pub(crate) fn under(self, limit: KeyDigest) -> KeyDigest {
        self.marked(0).with(KeyDigest { high: limit.high & !Self::SHARD_BITS, ..limit })
    }

    #[inline]
    pub(crate) fn marked(self, mark: u8) -> KeyDigest {
        let unmarked = self.high & ((1 << Self::MARK_AT) - 1);
        KeyDigest { high: unmarked | u64::from(mark) << Self::MARK_AT, ..self }
    }

    /// Stands for the pair. The two must be digests of things that can never be the same.
    #[inline]
    pub(crate) fn with(self, other: KeyDigest) -> KeyDigest {
        KeyDigest { high: self.high ^ other.high, low: self.low ^ other.low }
    }

    #[inline]
    pub(crate) fn to_bits(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    #[inline]
    pub(crate) fn with_hex<T>(self, read: impl FnOnce(&str) -> T) -> T {
        read(const_hex::Buffer::<16>::new().format(&self.to_bits().to_be_bytes()))
    }
}

impl fmt::Display for KeyDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_hex(|hex| f.write_str(hex))
    }
}

impl fmt::Debug for KeyDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Makes digests under a secret, so that a caller can neither craft nor predict a collision.
///
/// Plain text and lists of fields are hashed apart, so that one cannot imitate the other.
pub(crate) enum Digester {
    /// For state that ends with the process.
    Random { text: SipHasher13, fields: SipHasher13 },
    /// For stored state. The salt is stored beside it, so this hash must hide keys by itself.
    #[cfg(any(feature = "persist", feature = "redis"))]
    Stable { salt: [u8; 8] },
}

impl Digester {
    pub(crate) fn random() -> Self {
        Self::Random {
            text: SipHasher13::new_with_key(&rand::random()),
            fields: SipHasher13::new_with_key(&rand::random()),
        }
    }

    #[inline(always)]
    pub(crate) fn text(&self, bytes: &[u8]) -> KeyDigest {
        match self {
            Self::Random { text, .. } => sip(text, bytes),
            #[cfg(any(feature = "persist", feature = "redis"))]
            Self::Stable { salt } => sha256(salt, b't', bytes),
        }
    }

    #[inline]
    pub(crate) fn fields(&self) -> Fields<'_> {
        Fields { digester: self, bytes: SmallVec::inline([0; 128]), len: 0 }
    }
}

#[inline(always)]
fn sip(hasher: &SipHasher13, bytes: &[u8]) -> KeyDigest {
    let (high, low) = hasher.hash(bytes).as_u64();
    KeyDigest { high, low }
}

#[cfg(any(feature = "persist", feature = "redis"))]
fn sha256(salt: &[u8; 8], form: u8, bytes: &[u8]) -> KeyDigest {
    use sha2::{Digest, Sha256};

    let hash = Sha256::new().chain_update(salt).chain_update([form]).chain_update(bytes).finalize();
    let (words, _) = hash.as_chunks();
    KeyDigest { high: u64::from_be_bytes(words[0]), low: u64::from_be_bytes(words[1]) }
}

/// The digest of a list of tagged fields. Different lists never give the same input to the hash.
pub(crate) struct Fields<'a> {
    digester: &'a Digester,
    /// Only the first `len` count. Writing over spare bytes is quicker than appending.
    bytes: SmallVec<u8, 128>,
    len: usize,
}

impl Fields<'_> {
    #[inline]
    pub(crate) fn add(&mut self, tag: u8, bytes: &[u8]) -> &mut Self {
        let heading = (bytes.len() as u64) << 8 | u64::from(tag);
        let start = self.len;
        self.len += size_of_val(&heading) + bytes.len();
        if self.len > self.bytes.len() {
            self.bytes.resize(self.len, 0);
        }
        let (head, rest) = self.bytes[start..self.len].split_at_mut(size_of_val(&heading));
        head.copy_from_slice(&heading.to_le_bytes());
        rest.copy_from_slice(bytes);
        self
    }

    #[inline]
    pub(crate) fn finish(&self) -> KeyDigest {
        match self.digester {
            Digester::Random { fields, .. } => sip(fields, &self.bytes[..self.len]),
            #[cfg(any(feature = "persist", feature = "redis"))]
            Digester::Stable { salt } => sha256(salt, b'f', &self.bytes[..self.len]),
        }
    }
}
