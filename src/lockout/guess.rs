//! Telling one guess at a credential from another.

use std::hash::{BuildHasher, Hasher};

use hashbrown::DefaultHashBuilder;
use http::{HeaderMap, HeaderName, header::AUTHORIZATION};
use siphasher::sip::SipHasher13;

use super::proofs::Claim;
use crate::{
    KeyDigest, RequestHead,
    digest::Digester,
    header_scan::{self, Lines},
    key::{NoKey, Source, matched_path, method_name, whole_path},
};

static USUAL_HEADERS: [HeaderName; 2] = [AUTHORIZATION, HeaderName::from_static("x-api-key")];

/// Where a lockout looks for the credential.
#[derive(Debug)]
pub(super) enum Credential {
    UsualHeaders,
    Named(Source),
    /// Somewhere that a Layer cannot see, such as the body.
    Unseen,
}

/// The credential that a request tries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Guess {
    Nothing,
    Known(Fingerprint),
    /// One that must be taken to differ from every other.
    Unique,
}

/// A credential's hash under a secret. It is never stored or shown, so 64 bits are enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fingerprint(u64);

/// Reads guesses. Each part has a secret of its own, so that the parts are hashed side by side and
/// any of them can be combined.
pub(super) struct Guesses {
    credential: Credential,
    headers: [SipHasher13; 2],
    /// For a named credential, and for a header with several lines.
    others: Digester,
    route: DefaultHashBuilder,
}

impl Guesses {
    pub(super) fn new(credential: Credential) -> Self {
        let headers = [(); 2].map(|()| SipHasher13::new_with_key(&rand::random()));
        Self { credential, headers, others: Digester::random(), route: Default::default() }
    }

    /// Fails with the fix, if the user named a credential that is not there to be read.
    #[inline(always)]
    pub(super) fn read<'a>(&'a self, request: RequestHead<'a>) -> Result<Guess, &'a str> {
        match &self.credential {
            Credential::UsualHeaders => {
                let [first, second] = &USUAL_HEADERS;
                let headers = request.headers();
                Ok(match header_scan::lines_of_both(headers, first, second) {
                    (Lines::None, Lines::None) => Guess::Nothing,
                    (Lines::Several, _) | (_, Lines::Several) => self.read_every_line(headers),
                    (first, second) => {
                        Guess::Known(Fingerprint(self.hash(0, first) ^ self.hash(1, second)))
                    }
                })
            }
            Credential::Named(source) => self.read_named(source, request),
            Credential::Unseen => Ok(Guess::Unique),
        }
    }

    #[inline(always)]
    fn hash(&self, header: usize, lines: Lines<'_>) -> u64 {
        match lines {
            Lines::One(line) => self.headers[header].hash(line.as_bytes()),
            Lines::None | Lines::Several => 0,
        }
    }

    /// Every line counts, byte for byte, since there is no knowing which of them auth reads.
    #[cold]
    fn read_every_line(&self, headers: &HeaderMap) -> Guess {
        let mut fields = self.others.fields();
        for (name, tag) in USUAL_HEADERS.iter().zip(0..) {
            for line in headers.get_all(name) {
                fields.add(tag, line.as_bytes());
            }
        }
        Guess::Known(Fingerprint(fields.finish().low))
    }

    #[inline(never)]
    fn read_named<'a>(
        &self,
        source: &'a Source,
        request: RequestHead<'a>,
    ) -> Result<Guess, &'a str> {
        match source.read(request) {
            Ok(value) => Ok(Guess::Known(Fingerprint(value.digest(&self.others, 128).low))),
            Err(NoKey::Absent) => Ok(Guess::Nothing),
            Err(NoKey::Conflict) => Ok(Guess::Unique),
            Err(NoKey::Miswired { fix }) => Err(fix),
        }
    }

    /// What a success would prove: this credential, from this address, for this method and route.
    ///
    /// Without the route, junk could be proven on a public one. Without the address, skipping the
    /// queue would tell a guesser that someone else uses the key.
    #[inline(always)]
    pub(super) fn claim(
        &self,
        Fingerprint(credential): Fingerprint,
        address: KeyDigest,
        request: RequestHead<'_>,
    ) -> Claim {
        // A wildcard can cover public and protected paths alike.
        let route = matched_path(request).filter(|template| !template.as_bytes().contains(&b'*'));
        let mut hasher = self.route.build_hasher();
        hasher.write(method_name(request.method().as_str()).as_bytes());
        hasher.write(route.unwrap_or_else(|| whole_path(request)).as_bytes());
        Claim::new(credential ^ address.low ^ hasher.finish())
    }
}

impl Guess {
    #[inline]
    pub(super) fn known(self) -> Option<Fingerprint> {
        match self {
            Self::Known(credential) => Some(credential),
            Self::Nothing | Self::Unique => None,
        }
    }
}
