//! Reading a credential from a header or the query, the same however it is spelled.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use percent_encoding::percent_decode;

use super::RequestHead;
use crate::util::header_scan::{self, Lines};

static AUTHORIZATION_NAME: HeaderName = AUTHORIZATION;

/// Where a caller may put a credential.
#[derive(Clone, Debug)]
pub(super) enum Place {
    Header(HeaderName),
    /// What follows the scheme in `Authorization`.
    Authorization {
        bearer_only: bool,
    },
    Query(String),
}

/// Copies of the credential disagree. Auth might believe one while the limit counted another.
pub(super) struct Conflict;

pub(super) type Found<'a> = Result<Option<Cow<'a, [u8]>>, Conflict>;

impl Place {
    pub(super) fn header(name: HeaderName) -> Self {
        match name {
            AUTHORIZATION => Self::Authorization { bearer_only: false },
            name => Self::Header(name),
        }
    }

    /// The credential of an ordinary request, which has it in one header line.
    #[inline(always)]
    pub(super) fn plain<'a>(&self, headers: &'a HeaderMap) -> Option<&'a [u8]> {
        let name = self.header_name()?;
        let Lines::One(line) = header_scan::lines(headers, name) else {
            return None;
        };
        Some(self.credential_in(line)).filter(|credential| !credential.is_empty())
    }

    /// An empty credential is none.
    pub(super) fn read<'a>(&self, request: RequestHead<'a>) -> Found<'a> {
        let credential = match self {
            Self::Query(name) => only(query_values(request.uri().query().unwrap_or(""), name))?,
            _ => {
                let lines =
                    self.header_name().into_iter().flat_map(|name| request.headers().get_all(name));
                only(lines.map(|line| self.credential_in(line)))?.map(Cow::Borrowed)
            }
        };
        Ok(credential.filter(|credential| !credential.is_empty()))
    }

    #[inline]
    fn header_name(&self) -> Option<&HeaderName> {
        match self {
            Self::Header(name) => Some(name),
            Self::Authorization { .. } => Some(&AUTHORIZATION_NAME),
            Self::Query(_) => None,
        }
    }

    #[inline]
    fn credential_in<'a>(&self, line: &'a HeaderValue) -> &'a [u8] {
        let line = line.as_bytes().trim_ascii();
        match *self {
            Self::Authorization { bearer_only } => token(line, bearer_only),
            _ => line,
        }
    }
}

/// One credential that may come in any of `places`.
pub(super) fn read_any<'a>(places: &[Place], request: RequestHead<'a>) -> Found<'a> {
    let mut found = None;
    for place in places {
        found = only(found.into_iter().chain(place.read(request)?))?;
    }
    Ok(found)
}

#[inline]
fn only<T: PartialEq>(mut copies: impl Iterator<Item = T>) -> Result<Option<T>, Conflict> {
    match copies.next() {
        Some(first) if copies.any(|copy| copy != first) => Err(Conflict),
        first => Ok(first),
    }
}

fn token(authorization: &[u8], bearer_only: bool) -> &[u8] {
    match authorization.iter().position(u8::is_ascii_whitespace) {
        Some(end) if !bearer_only || authorization[..end].eq_ignore_ascii_case(b"bearer") => {
            authorization[end..].trim_ascii_start()
        }
        None if !bearer_only => authorization,
        _ => &[],
    }
}

fn query_values<'a>(query: &'a str, name: &str) -> impl Iterator<Item = Cow<'a, [u8]>> {
    query.split('&').filter_map(move |pair| {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        (*form_decode(key) == *name.as_bytes()).then(|| form_decode(value))
    })
}

/// To bytes, since decoding to text would make all invalid UTF-8 one key.
fn form_decode(text: &str) -> Cow<'_, [u8]> {
    if text.contains('+') {
        return percent_decode(text.replace('+', " ").as_bytes()).collect();
    }
    percent_decode(text.as_bytes()).into()
}
