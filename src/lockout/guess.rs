//! Telling one guess at a credential from another.

use http::{HeaderName, HeaderValue, header::AUTHORIZATION};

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

impl Credential {
    /// Fails with the fix, if the user named a credential that is not there to be read.
    #[inline]
    pub(super) fn guess<'a>(
        &'a self,
        request: RequestHead<'a>,
        digester: &Digester,
    ) -> Result<Guess, &'a str> {
        match self {
            Self::UsualHeaders => Ok(usual_guess(request, digester)),
            Self::Named(source) => match source.read(request) {
                Ok(value) => Ok(Guess::Known(value.digest(digester, 128))),
                Err(NoKey::Absent) => Ok(Guess::Nothing),
                Err(NoKey::Conflict) => Ok(Guess::Unique),
                Err(NoKey::Miswired { fix }) => Err(fix),
            },
            Self::Unseen => Ok(Guess::Unique),
        }
    }
}

/// Every line counts, byte for byte, since there is no knowing which of them auth reads.
#[inline]
fn usual_guess(request: RequestHead<'_>, digester: &Digester) -> Guess {
    let mut fields = None;
    for (tag, name) in (0..).zip(&USUAL_HEADERS) {
        let mut add = |line: &HeaderValue| {
            _ = fields.get_or_insert_with(|| digester.fields()).add(tag, line.as_bytes())
        };
        match header_scan::lines(request.headers(), name) {
            Lines::None => {}
            Lines::One(line) => add(line),
            Lines::Several => request.headers().get_all(name).iter().for_each(add),
        }
    }
    fields.map_or(Guess::Nothing, |fields| Guess::Known(fields.finish()))
}

impl Guess {
    /// What a success would prove: this credential, from this address, for this method and route.
    ///
    /// Without the route, junk could be proven on a public one. Without the address, skipping the
    /// queue would tell a guesser that someone else uses the key.
    #[inline]
    pub(super) fn claim(
        self,
        address: KeyDigest,
        request: RequestHead<'_>,
        digester: &Digester,
    ) -> Option<Claim> {
        let Self::Known(credential) = self else {
            return None;
        };
        // A wildcard can cover public and protected paths alike.
        let route = matched_path(request)
            .filter(|template| !template.contains("{*"))
            .unwrap_or(request.uri().path());
        let endpoint = digester
            .fields()
            .add(b'm', method_name(request.method().as_str()).as_bytes())
            .add(b'r', route.as_bytes())
            .finish();
        Some(Claim::new(credential.with(address).with(endpoint)))
    }

    pub(super) fn known(self) -> Option<KeyDigest> {
        match self {
            Self::Known(credential) => Some(credential),
            Self::Nothing | Self::Unique => None,
        }
    }
}
