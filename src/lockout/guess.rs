//! Telling one guess at a credential from another.

use http::{HeaderName, header::AUTHORIZATION};

use super::proofs::Claim;
use crate::{
    KeyDigest, RequestHead,
    digest::Digester,
    header_scan::{self, Lines},
    key::{NoKey, Source, matched_path, method_name},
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
    Known(KeyDigest),
    /// One that must be taken to differ from every other.
    Unique,
}

/// Reads guesses. Their digests are never stored, so they have keys of their own: one for each
/// part, so that the parts are hashed side by side and any of them can be combined.
pub(super) struct Guesses {
    credential: Credential,
    headers: [Digester; 2],
    method: Digester,
    route: Digester,
}

impl Guesses {
    pub(super) fn new(credential: Credential) -> Self {
        let [first, second, method, route] = std::array::from_fn(|_| Digester::random());
        Self { credential, headers: [first, second], method, route }
    }

    /// Fails with the fix, if the user named a credential that is not there to be read.
    #[inline]
    pub(super) fn read<'a>(&'a self, request: RequestHead<'a>) -> Result<Guess, &'a str> {
        match &self.credential {
            Credential::UsualHeaders => {
                Ok(match [0, 1].map(|which| self.usual_header(which, request)) {
                    [None, None] => Guess::Nothing,
                    [Some(only), None] | [None, Some(only)] => Guess::Known(only),
                    [Some(first), Some(second)] => Guess::Known(first.with(second)),
                })
            }
            Credential::Named(source) => match source.read(request) {
                Ok(value) => Ok(Guess::Known(value.digest(&self.headers[0], 128))),
                Err(NoKey::Absent) => Ok(Guess::Nothing),
                Err(NoKey::Conflict) => Ok(Guess::Unique),
                Err(NoKey::Miswired { fix }) => Err(fix),
            },
            Credential::Unseen => Ok(Guess::Unique),
        }
    }

    /// Every line counts, byte for byte, since there is no knowing which of them auth reads.
    #[inline(always)]
    fn usual_header(&self, which: usize, request: RequestHead<'_>) -> Option<KeyDigest> {
        let (name, digester) = (&USUAL_HEADERS[which], &self.headers[which]);
        match header_scan::lines(request.headers(), name) {
            Lines::None => None,
            Lines::One(line) => Some(digester.text(line.as_bytes())),
            Lines::Several => {
                let mut fields = digester.fields();
                for line in request.headers().get_all(name) {
                    fields.add(b'h', line.as_bytes());
                }
                Some(fields.finish())
            }
        }
    }

    /// What a success would prove: this credential, from this address, for this method and route.
    ///
    /// Without the route, junk could be proven on a public one. Without the address, skipping the
    /// queue would tell a guesser that someone else uses the key.
    #[inline]
    pub(super) fn claim(
        &self,
        credential: KeyDigest,
        address: KeyDigest,
        request: RequestHead<'_>,
    ) -> Claim {
        // A wildcard can cover public and protected paths alike.
        let route = matched_path(request).filter(|template| !template.contains("{*"));
        let route = self.route.text(route.unwrap_or(request.uri().path()).as_bytes());
        let method = self.method.text(method_name(request.method().as_str()).as_bytes());
        Claim::new(credential.with(address).with(method).with(route))
    }
}

impl Guess {
    #[inline]
    pub(super) fn known(self) -> Option<KeyDigest> {
        match self {
            Self::Known(credential) => Some(credential),
            Self::Nothing | Self::Unique => None,
        }
    }
}
