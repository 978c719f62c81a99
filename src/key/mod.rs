//! Who is calling: credentials, the client's address and the route.

mod address;
mod client_ip;
mod credential;
mod exempt;
mod head;
mod peer;
mod ranges;
mod route;
mod source;
mod value;

use std::{any::type_name, sync::Arc};

use http::HeaderName;

pub use self::{address::ClientAddr, client_ip::ClientIp, head::RequestHead, value::KeyValue};
pub(crate) use self::{
    address::DEFAULT_IPV6_PREFIX,
    client_ip::{Client, Resolver, has_forwarding_header},
    exempt::Exemptions,
    peer::{NO_PEER_FIX, peer_ip},
    route::{
        Certainty, Endpoint, Route, RouteTable, is_nested, matched_route, method_name, tidied,
        whole_path,
    },
    source::{NoKey, Source},
};
use self::{
    credential::Place,
    source::{Closure, Kind},
};
use crate::error::BuildError;

/// What a limit counts by. Requests with the same key share an allowance.
///
/// Key by something that auth has verified, and put the Layer inside auth: a caller who can make
/// up keys can make up allowances. [`Key::extension`] is best, as it survives key rotation.
///
/// Requests without the key use the fallback given to [`or`](Key::or), or else all share one
/// allowance. A request with conflicting copies of a credential gets a 400.
///
/// ```
/// use tower_quota::{ClientIp, Key};
///
/// #[derive(Clone)]
/// struct Account { id: u64 }
///
/// let account = Key::extension(|account: &Account| account.id.into()).loggable();
/// let account_or_address = account.or(Key::client_ip(ClientIp::peer()));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Key(Result<Source, BuildError>);

impl Key {
    /// The value of a header, without surrounding whitespace. For `Authorization`, what follows
    /// the scheme.
    pub fn header(name: impl AsRef<str>) -> Self {
        let name = header_name("Key::header", name.as_ref());
        Self::new(name.map(|name| Kind::Credential(Place::header(name))))
    }

    /// The token in `Authorization: Bearer <token>`.
    pub fn bearer() -> Self {
        Self::new(Ok(Kind::Credential(Place::Authorization { bearer_only: true })))
    }

    /// The decoded value of a query parameter.
    pub fn query(name: impl Into<String>) -> Self {
        Self::new(match name.into() {
            name if name.is_empty() => Err(BuildError::new("Key::query", "the name is empty")),
            name => Ok(Kind::Credential(Place::Query(name))),
        })
    }

    /// One credential that callers may send in several places, each a [`header`](Key::header),
    /// [`bearer`](Key::bearer) or [`query`](Key::query) key. It is the same key in all of them.
    ///
    /// ```
    /// # use tower_quota::Key;
    /// let key = Key::any_of([Key::header("x-api-key"), Key::bearer()]);
    /// ```
    pub fn any_of(places: impl IntoIterator<Item = Key>) -> Self {
        let invalid =
            || BuildError::new("Key::any_of", "it takes one or more header, bearer or query keys");
        let places = places.into_iter().map(|key| match key.0? {
            Source(Kind::Credential(place)) => Ok(place),
            _ => Err(invalid()),
        });
        Self::new(places.collect::<Result<Vec<_>, _>>().and_then(|places| {
            if places.is_empty() { Err(invalid()) } else { Ok(Kind::AnyCredential(places)) }
        }))
    }

    /// The client's address, for APIs without accounts.
    pub fn client_ip(client_ip: ClientIp) -> Self {
        Self::new(client_ip.build().map(Kind::Address))
    }

    /// Part of an extension that your auth Layer inserted, such as an account's id.
    ///
    /// Without a fallback, a request that lacks the extension gets a 500: the Layers are in the
    /// wrong order.
    pub fn extension<T: Send + Sync + 'static>(
        read: impl Fn(&T) -> KeyValue<'_> + Send + Sync + 'static,
    ) -> Self {
        let fix = format!(
            "the request has no `{}` extension; put the Layer that inserts it outside this one, \
             or, if some callers are anonymous, give the key a fallback with `Key::or`",
            type_name::<T>(),
        );
        let read = Closure(Arc::new(move |request| request.extensions().get().map(&read)));
        Self::new(Ok(Kind::Closure { read, fix: Some(fix) }))
    }

    /// Whatever `read` finds. `None` means that the request has no key.
    ///
    /// ```
    /// # use tower_quota::Key;
    /// let tenant = Key::from_fn(|request| Some(request.uri().path().split('/').nth(1)?.into()));
    /// ```
    pub fn from_fn(
        read: impl Fn(RequestHead<'_>) -> Option<KeyValue<'_>> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Ok(Kind::Closure { read: Closure(Arc::new(read)), fix: None }))
    }

    /// The method and template of the axum route, such as `GET /users/{id}`. HEAD counts as GET.
    ///
    /// The Layer must be added to the `Router`, where axum has matched the route. Requests that
    /// match none share the route `unmatched`. Those under `nest_service` share the route `nested`,
    /// and their 404s are given back. For tonic and hyper, use [`route_in`](Key::route_in).
    #[cfg(feature = "axum")]
    pub fn axum_route() -> Self {
        Self::new(Ok(Kind::AxumRoute))
    }

    /// Which of `routes` the request is for: a method and template, or a path for any method.
    ///
    /// HEAD counts as GET. All other requests share the route `unmatched`, so made-up paths earn
    /// no allowances. A path that can be read as two of the routes gets a 400.
    ///
    /// ```
    /// # use tower_quota::Key;
    /// let endpoint = Key::route_in(["GET /users/{id}", "/shop.Orders/Create"]);
    /// let key = Key::bearer().and(endpoint);
    /// ```
    pub fn route_in(routes: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let table = routes.into_iter().try_fold(RouteTable::new(), |mut table, text| {
            let route = Route::parse("Key::route_in", text.as_ref())?;
            table.insert("Key::route_in", &route, route.to_string()).map(|()| table)
        });
        Self::new(table.map(Kind::Route))
    }

    /// One key for all requests.
    pub fn global() -> Self {
        Self::new(Ok(Kind::Global))
    }

    /// An allowance for each pair of this key and `other`. A request that lacks either has no key.
    pub fn and(self, other: Key) -> Self {
        Self::new(self.pair(other).map(Kind::And))
    }

    /// Uses `fallback` for requests that lack this key. The two never share an allowance.
    ///
    /// If auth accepts one credential in two places, use [`any_of`](Key::any_of) instead.
    pub fn or(self, fallback: Key) -> Self {
        Self::new(self.pair(fallback).map(Kind::Or))
    }

    /// Declares that this key is no secret, so that refusals are logged with its value as
    /// `account`. Other keys are logged only as a digest.
    ///
    /// Header, bearer and query keys are taken to be credentials, and cannot be made loggable.
    pub fn loggable(self) -> Self {
        Self::new(self.0.and_then(|source| {
            if source.has_credential() {
                let problem = "a header, bearer or query key is a credential, and is never logged; \
                    read a value that is no secret with `Key::extension` or `Key::from_fn`";
                return Err(BuildError::new("Key::loggable", problem));
            }
            Ok(Kind::Loggable(Box::new(source)))
        }))
    }

    fn new(kind: Result<Kind, BuildError>) -> Self {
        Self(kind.map(Source))
    }

    fn pair(self, other: Key) -> Result<Box<(Source, Source)>, BuildError> {
        Ok(Box::new((self.0?, other.0?)))
    }

    pub(crate) fn build(self) -> Result<Source, BuildError> {
        self.0
    }
}

fn header_name(setting: &'static str, name: &str) -> Result<HeaderName, BuildError> {
    name.parse().map_err(|_| BuildError::new(setting, format!("{name:?} is not a header name")))
}
