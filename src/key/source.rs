//! Finding a key's value in a request.

use std::{fmt, mem::ManuallyDrop, sync::Arc};

use super::{
    KeyValue, RequestHead,
    client_ip::Resolver,
    credential::{self, Conflict, Found, Place},
    peer::NO_PEER_FIX,
    route::{Endpoint, RouteTable, UNMATCHED},
};

pub(super) type ReadFn = dyn for<'a> Fn(RequestHead<'a>) -> Option<KeyValue<'a>> + Send + Sync;

/// A [`Key`](super::Key) whose settings have been checked.
#[derive(Clone, Debug)]
pub(crate) struct Source(pub(super) Kind);

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Credential(Place),
    AnyCredential(Vec<Place>),
    Address(Resolver),
    /// With `fix`, finding nothing is a wiring mistake, and that is what to log.
    Closure {
        read: Closure,
        fix: Option<String>,
    },
    #[cfg(feature = "axum")]
    AxumRoute,
    Route(RouteTable<String>),
    Global,
    And(Box<(Source, Source)>),
    Or(Box<(Source, Source)>),
    Loggable(Box<Source>),
}

#[derive(Clone)]
pub(super) struct Closure(pub(super) Arc<ReadFn>);

/// Why a request has no key. Where parts of a key differ, the greater reason holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NoKey<'a> {
    /// The caller sent none.
    Absent,
    /// The server should have supplied it.
    Miswired {
        fix: &'a str,
    },
    AmbiguousPath,
    Conflict,
}

impl<'a> NoKey<'a> {
    /// Is for a closure that has found nothing.
    fn missing(fix: &'a Option<String>) -> Self {
        fix.as_deref().map_or(Self::Absent, |fix| Self::Miswired { fix })
    }
}

impl Source {
    /// Gives `use_value` the request's key. Requests without one all have the same.
    #[inline(always)]
    pub(crate) fn with_value<'a, T>(
        &'a self,
        request: RequestHead<'a>,
        use_value: impl Fn(&KeyValue<'_>) -> T,
    ) -> Result<T, NoKey<'a>> {
        if let Kind::Credential(place) = &self.0
            && let Some(text) = place.plain(request.headers())
        {
            // It only borrows, so there is nothing to drop.
            return Ok(use_value(&ManuallyDrop::new(text.into())));
        }
        // A closure's value is used where it lands, since moving it would stall the processor.
        let reason = match &self.0 {
            Kind::Closure { read, fix } => match &(read.0)(request) {
                Some(value) => return Ok(use_value(value)),
                None => NoKey::missing(fix),
            },
            _ => match &self.read(request) {
                Ok(value) => return Ok(use_value(value)),
                &Err(reason) => reason,
            },
        };
        if reason == NoKey::Absent { Ok(use_value(&KeyValue::shared())) } else { Err(reason) }
    }

    /// Whether any request could have this `value`. A closure could find anything.
    pub(crate) fn can_be(&self, value: &KeyValue<'_>) -> bool {
        value.is_shared()
            || match &self.0 {
                Kind::Closure { .. } => true,
                Kind::Global => false,
                Kind::Address(_) => value.is_address(),
                Kind::And(_) => value.parts() >= self.fewest_parts(),
                Kind::Or(pair) => {
                    pair.0.can_be(value)
                        || value.as_fallback().is_some_and(|value| pair.1.can_be(value))
                }
                Kind::Loggable(source) => source.can_be(value),
                _ => value.with_text(|_| ()).is_some(),
            }
    }

    fn fewest_parts(&self) -> usize {
        match &self.0 {
            Kind::And(pair) => pair.0.fewest_parts() + pair.1.fewest_parts(),
            Kind::Loggable(source) => source.fewest_parts(),
            _ => 1,
        }
    }

    pub(crate) fn read<'a>(&'a self, request: RequestHead<'a>) -> Result<KeyValue<'a>, NoKey<'a>> {
        match &self.0 {
            Kind::Credential(place) => credential_value(place.read(request)),
            Kind::AnyCredential(places) => credential_value(credential::read_any(places, request)),
            Kind::Address(resolver) => match resolver.client(request) {
                Some(client) => Ok(client.address.into()),
                None => Err(NoKey::Miswired { fix: NO_PEER_FIX }),
            },
            Kind::Closure { read, fix } => (read.0)(request).ok_or(NoKey::missing(fix)),
            #[cfg(feature = "axum")]
            Kind::AxumRoute => Ok(match super::route::axum_route(request) {
                std::borrow::Cow::Borrowed(route) => route.into(),
                std::borrow::Cow::Owned(route) => route.into(),
            }),
            Kind::Route(table) => match table.find(Endpoint::of(request)).as_deref() {
                Ok([]) => Ok(UNMATCHED.into()),
                Ok(&[(route, _)]) => Ok(route.into()),
                _ => Err(NoKey::AmbiguousPath),
            },
            Kind::Global => Ok(KeyValue::shared()),
            Kind::And(parts) => match (parts.0.read(request), parts.1.read(request)) {
                (Ok(first), Ok(second)) => Ok(first.and(second)),
                (Err(first), Err(second)) => Err(first.max(second)),
                (Err(reason), Ok(_)) | (Ok(_), Err(reason)) => Err(reason),
            },
            Kind::Or(choices) => match choices.0.read_choice(request) {
                Err(NoKey::Absent | NoKey::Miswired { .. }) => {
                    // Wrapped more often than anything that the first choice can find.
                    let wrap = |value| {
                        (0..=choices.0.fallbacks())
                            .fold(value, |value, _| KeyValue::fallback(value))
                    };
                    choices.1.read_choice(request).map(wrap)
                }
                first => first,
            },
            Kind::Loggable(source) => source.read(request),
        }
    }

    /// Reads one of two choices. An empty value is none, so that the next choice is tried.
    fn read_choice<'a>(&'a self, request: RequestHead<'a>) -> Result<KeyValue<'a>, NoKey<'a>> {
        self.read(request).and_then(|it| if it.is_empty() { Err(NoKey::Absent) } else { Ok(it) })
    }

    fn fallbacks(&self) -> usize {
        match &self.0 {
            Kind::Or(choices) => choices.0.fallbacks() + 1 + choices.1.fallbacks(),
            Kind::Loggable(source) => source.fallbacks(),
            _ => 0,
        }
    }

    /// The parts of the request's key that the user has marked as loggable.
    pub(crate) fn loggable(&self, request: RequestHead<'_>) -> Option<String> {
        match &self.0 {
            Kind::Loggable(source) => source.read(request).ok().map(|value| value.reveal()),
            Kind::And(parts) => match (parts.0.loggable(request), parts.1.loggable(request)) {
                (Some(first), Some(second)) => Some(format!("{first}, {second}")),
                (first, second) => first.or(second),
            },
            Kind::Or(choices) if choices.0.read_choice(request).is_ok() => {
                choices.0.loggable(request)
            }
            Kind::Or(choices) => choices.1.loggable(request),
            _ => None,
        }
    }

    /// Whether every value that this key can have may be logged.
    pub(crate) fn is_loggable(&self) -> bool {
        match &self.0 {
            Kind::And(pair) | Kind::Or(pair) => pair.0.is_loggable() && pair.1.is_loggable(),
            Kind::Credential(_) | Kind::AnyCredential(_) | Kind::Closure { .. } => false,
            _ => true,
        }
    }

    pub(crate) fn has_axum_route(&self) -> bool {
        match &self.0 {
            #[cfg(feature = "axum")]
            Kind::AxumRoute => true,
            Kind::And(pair) | Kind::Or(pair) => pair.0.has_axum_route() || pair.1.has_axum_route(),
            Kind::Loggable(source) => source.has_axum_route(),
            _ => false,
        }
    }

    pub(super) fn has_credential(&self) -> bool {
        match &self.0 {
            Kind::And(pair) | Kind::Or(pair) => pair.0.has_credential() || pair.1.has_credential(),
            kind => matches!(kind, Kind::Credential(_) | Kind::AnyCredential(_)),
        }
    }

    /// Returns how IPv6 addresses in this key are grouped.
    pub(crate) fn ipv6_prefix(&self) -> u8 {
        self.resolver().map_or(super::DEFAULT_IPV6_PREFIX, |resolver| resolver.ipv6_prefix)
    }

    /// How this key finds the client's address, if it does. Of several, the one that groups least.
    pub(crate) fn resolver(&self) -> Option<&Resolver> {
        match &self.0 {
            Kind::Address(resolver) => Some(resolver),
            Kind::And(pair) | Kind::Or(pair) => pair
                .1
                .resolver()
                .into_iter()
                .chain(pair.0.resolver())
                .max_by_key(|found| found.ipv6_prefix),
            Kind::Loggable(source) => source.resolver(),
            _ => None,
        }
    }
}

fn credential_value(found: Found<'_>) -> Result<KeyValue<'_>, NoKey<'_>> {
    match found {
        Ok(Some(credential)) => Ok(credential.into()),
        Ok(None) => Err(NoKey::Absent),
        Err(Conflict) => Err(NoKey::Conflict),
    }
}

impl fmt::Debug for Closure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
