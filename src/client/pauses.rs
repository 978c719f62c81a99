//! Which endpoints are not to be called for now, and with which credentials.

use std::{fmt, sync::OnceLock, time::Duration};

use http::{HeaderName, HeaderValue, header::HOST};
use tokio::time::Instant;

use crate::{
    key::RequestHead,
    util::{
        cache::{BoundedCache, Note},
        digest::{Digester, KeyDigest},
        time::{Tick, micros},
    },
};

pub(super) type ReadEndpoint = Box<dyn Fn(RequestHead<'_>) -> String + Send + Sync>;

pub(super) struct Pauses {
    credential_headers: Vec<HeaderName>,
    endpoint: Option<ReadEndpoint>,
    digester: Digester,
    /// When each lane's pause ends.
    ends: BoundedCache<Tick>,
    /// When the first pause began.
    origin: OnceLock<Instant>,
}

/// One endpoint with one credential.
#[derive(Clone, Copy)]
pub(super) struct Lane(KeyDigest);

impl Pauses {
    pub(super) fn new(credential_headers: Vec<HeaderName>, endpoint: Option<ReadEndpoint>) -> Self {
        let (digester, ends, origin) =
            (Digester::random(), BoundedCache::default(), OnceLock::new());
        Self { credential_headers, endpoint, digester, ends, origin }
    }

    pub(super) fn lane(&self, request: RequestHead<'_>) -> Lane {
        let (mut fields, uri) = (self.digester.fields(), request.uri());
        // A request for a connection of its own has only a path.
        let host = match uri.authority() {
            Some(authority) => Some(authority.as_str().as_bytes()),
            None => request.headers().get(HOST).map(HeaderValue::as_bytes),
        };
        fields.add(b'a', host.unwrap_or_default());
        match &self.endpoint {
            Some(endpoint) => fields.add(b'e', endpoint(request).as_bytes()),
            None => fields
                .add(b'm', request.method().as_str().as_bytes())
                .add(b'p', uri.path().as_bytes()),
        };
        for name in &self.credential_headers {
            fields.add(b'n', &[]);
            for value in request.headers().get_all(name) {
                fields.add(b'v', value.as_bytes());
            }
        }
        Lane(fields.finish())
    }

    /// It never shortens a pause.
    pub(super) fn pause(&self, Lane(lane): Lane, length: Duration) {
        let end =
            Tick(micros(self.origin.get_or_init(Instant::now).elapsed())).plus(micros(length));
        self.ends.write(lane, |older| {
            let end = older.map_or(end, |older| older.value.max(end));
            Note { matters_until: end, value: end }
        });
    }

    pub(super) fn time_left(&self, Lane(lane): Lane) -> Option<Duration> {
        let origin = self.origin.get()?;
        let left = self.ends.with(lane, |end| end.since(Tick(micros(origin.elapsed()))));
        left.filter(|&left| left > 0).map(Duration::from_micros)
    }
}

impl fmt::Debug for Pauses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pauses").finish_non_exhaustive()
    }
}
