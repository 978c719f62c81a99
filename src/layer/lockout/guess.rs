//! Telling one guess at a credential from another.

use std::hash::{BuildHasher, Hasher};

use hashbrown::DefaultHashBuilder;
use http::{
    HeaderMap, HeaderName, Method, Version,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING},
};
use siphasher::sip::SipHasher13;

use super::standard_headers::is_standard;
use crate::{
    key::{NoKey, RequestHead, Source, matched_route, method_name, tidied, whole_path},
    util::{
        digest::{Digester, KeyDigest},
        header_scan::{self, Lines},
    },
};

static USUAL_HEADERS: [HeaderName; 2] = [AUTHORIZATION, HeaderName::from_static("x-api-key")];

/// Where a lockout looks for the credential.
#[derive(Debug)]
pub(super) enum Credential {
    UsualHeaders,
    Named(Box<Source>),
    /// Somewhere that a Layer cannot see, such as the body.
    Unseen,
}

/// What one request tries, as hashes under a secret. They are never stored or shown, so 64 bits
/// are enough.
#[derive(Clone, Copy, Debug)]
pub(super) struct Guess {
    pub(super) kind: Kind,
    /// The address, together with the credential or with what a `Bare` request has in its place.
    ///
    /// Without the address, skipping the queue would tell a guesser that someone else uses the key.
    pub(super) caller: u64,
    /// That, together with the method and route, since junk can be accepted by a public route.
    pub(super) proof: u64,
    /// The method and route, however the path was spelled.
    pub(super) route: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Credential,
    /// It has no credential and no body.
    Bare,
    /// It has no credential, but it has a body.
    Body,
    /// It must be taken to differ from every other request.
    Unique,
}

/// Reads guesses. Each part has a secret of its own, so that the parts are hashed side by side and
/// any of them can be combined.
pub(super) struct GuessReader {
    credential: Credential,
    headers: [SipHasher13; 2],
    others: Digester,
    route: DefaultHashBuilder,
}

impl GuessReader {
    pub(super) fn new(credential: Credential) -> Self {
        let headers = [(); 2].map(|()| SipHasher13::new_with_key(&rand::random()));
        Self { credential, headers, others: Digester::random(), route: Default::default() }
    }

    /// Fails with the fix, if the user named a credential that is not there to be read.
    #[inline(always)]
    pub(super) fn read<'a>(
        &'a self,
        request: RequestHead<'a>,
        address: KeyDigest,
    ) -> Result<Guess, &'a str> {
        let (kind, hash) = match &self.credential {
            Credential::UsualHeaders => self.read_usual(request),
            Credential::Named(source) => self.read_named(source, request)?,
            Credential::Unseen => (Kind::Unique, 0),
        };
        let caller = hash ^ address.low;
        let template = matched_route(request);
        let path = template.unwrap_or_else(|| whole_path(request));
        let as_sent = self.hash_route(request.method(), path.as_bytes());
        let route = match template.map_or_else(|| tidied(path), |_| None) {
            Some(tidy) => self.hash_route(request.method(), &tidy),
            None => as_sent,
        };
        Ok(Guess { kind, caller, proof: caller ^ as_sent, route })
    }

    #[inline(always)]
    fn hash_route(&self, method: &Method, path: &[u8]) -> u64 {
        let mut hasher = self.route.build_hasher();
        hasher.write(method_name(method.as_str()).as_bytes());
        hasher.write(path);
        hasher.finish()
    }

    #[inline(always)]
    fn read_usual(&self, request: RequestHead<'_>) -> (Kind, u64) {
        let hash = |header: usize, lines| match lines {
            Lines::One(line) => self.headers[header].hash(line.as_bytes()),
            Lines::None | Lines::Several(_) => 0,
        };
        let [first, second] = &USUAL_HEADERS;
        match header_scan::lines_of_both(request.headers(), first, second) {
            (Lines::None, Lines::None) => self.read_the_rest(request),
            (Lines::Several(_), _) | (_, Lines::Several(_)) => {
                self.read_every_line(request.headers())
            }
            (first, second) => (Kind::Credential, hash(0, first) ^ hash(1, second)),
        }
    }

    /// Every line counts, byte for byte, since there is no knowing which of them auth reads.
    #[cold]
    fn read_every_line(&self, headers: &HeaderMap) -> (Kind, u64) {
        let mut fields = self.others.fields();
        for (name, tag) in USUAL_HEADERS.iter().zip(0..) {
            for line in headers.get_all(name) {
                fields.add(tag, line.as_bytes());
            }
        }
        (Kind::Credential, fields.finish().low)
    }

    #[inline(never)]
    fn read_named<'a>(
        &self,
        source: &'a Source,
        request: RequestHead<'a>,
    ) -> Result<(Kind, u64), &'a str> {
        match source.read(request) {
            Ok(value) => Ok((Kind::Credential, value.digest(&self.others, 128).low)),
            Err(NoKey::Absent) => Ok(self.read_the_rest(request)),
            Err(NoKey::Conflict | NoKey::AmbiguousPath) => Ok((Kind::Unique, 0)),
            Err(NoKey::Miswired { fix }) => Err(fix),
        }
    }

    /// Hashes the other places where a request without a credential could be carrying one.
    #[inline(never)]
    fn read_the_rest(&self, request: RequestHead<'_>) -> (Kind, u64) {
        if may_have_body(request) {
            return (Kind::Body, 0);
        }
        let query = request.uri().query().map_or(0, |it| self.others.text(it.as_bytes()).low);
        // A sum leaves out the order of different headers, which clients do not keep to.
        let mut sum = query;
        for name in request.headers().keys().filter(|name| !is_standard(name)) {
            let mut fields = self.others.fields();
            fields.add(b'n', name.as_ref());
            for line in request.headers().get_all(name) {
                fields.add(b'v', line.as_bytes());
            }
            sum = sum.wrapping_add(fields.finish().low);
        }
        (Kind::Bare, sum)
    }
}

impl Guess {
    #[inline]
    pub(super) fn is_anonymous(&self) -> bool {
        matches!(self.kind, Kind::Bare | Kind::Body)
    }

    /// Returns what tells this guess from others in the gate, if anything can.
    pub(super) fn credential(&self) -> Option<u64> {
        (self.kind == Kind::Credential).then_some(self.caller)
    }
}

/// HTTP/2 needs no header to send a body, so the method has a say too.
fn may_have_body(request: RequestHead<'_>) -> bool {
    let headers = request.headers();
    let takes_none = request.method().is_safe() || request.method() == Method::DELETE;
    headers.contains_key(TRANSFER_ENCODING)
        || match headers.get(CONTENT_LENGTH) {
            Some(length) => length != "0",
            None if request.version() < Version::HTTP_2 => !takes_none,
            None => !takes_none || headers.contains_key(CONTENT_TYPE),
        }
}
