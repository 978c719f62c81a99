//! Requests that a Layer lets by without counting.

use std::fmt;

use super::{RequestHead, client_ip::Client, ranges::Ranges};
use crate::error::BuildError;

type Predicate = Box<dyn Fn(RequestHead<'_>) -> bool + Send + Sync>;

#[derive(Default)]
pub(crate) struct Exemptions {
    predicates: Vec<Predicate>,
    addresses: Ranges,
    error: Option<BuildError>,
}

impl Exemptions {
    pub(crate) fn add_predicate(
        &mut self,
        exempt: impl Fn(RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) {
        self.predicates.push(Box::new(exempt));
    }

    pub(crate) fn add_addresses(&mut self, ranges: impl IntoIterator<Item = impl AsRef<str>>) {
        match Ranges::parse("exempt_addresses", ranges) {
            Ok(ranges) => self.addresses.extend(ranges),
            Err(error) => self.error = self.error.take().or(Some(error)),
        }
    }

    pub(crate) fn build(mut self) -> Result<Self, BuildError> {
        self.error.take().map_or(Ok(self), Err)
    }

    #[inline]
    pub(crate) fn has_addresses(&self) -> bool {
        !self.addresses.is_empty()
    }

    #[inline]
    pub(crate) fn covers_request(&self, request: RequestHead<'_>) -> bool {
        self.predicates.iter().any(|exempt| exempt(request))
    }

    #[inline]
    pub(crate) fn covers_client(&self, client: &Client) -> bool {
        self.has_addresses() && client.is_in(&self.addresses)
    }
}

impl fmt::Debug for Exemptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exemptions")
            .field("predicates", &self.predicates.len())
            .field("addresses", &self.addresses)
            .finish()
    }
}
