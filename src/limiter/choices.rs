//! What a handle has been told of the work that it will be asked about.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{CompiledPolicy, Engine, dimensions::Inputs};
use crate::{key::KeyValue, limit::Class, store::types::Rule, util::digest::KeyDigest};

/// The plan, route, scopes, costs and counts of a handle. A plain handle has none.
#[derive(Clone, Debug, Default)]
pub(super) struct Choices {
    pub(super) plan: Option<Box<str>>,
    pub(super) route: Option<Box<str>>,
    pub(super) billing_day: Option<u8>,
    pub(super) scopes: Named<KeyDigest>,
    /// The same as text, if there is a hook to tell.
    pub(super) scope_texts: Vec<(Arc<str>, String)>,
    pub(super) costs: Named<u64>,
    pub(super) counts: Named<u64>,
}

/// Values by name. Short names are kept inline, since a handle is often made for one call.
#[derive(Clone, Debug)]
pub(super) struct Named<T>(Vec<(SmallVec<u8, 16>, T)>);

impl Choices {
    /// Fails with the first name that `policy` does not have.
    #[inline]
    pub(super) fn check(&self, policy: &CompiledPolicy, rules: &[Rule]) -> Result<(), String> {
        let has_names = self.scopes.0.len() + self.costs.0.len() + self.counts.0.len() > 0;
        if has_names { self.check_names(policy, rules) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn has_counts(&self) -> bool {
        !self.counts.0.is_empty()
    }

    fn check_names(&self, policy: &CompiledPolicy, rules: &[Rule]) -> Result<(), String> {
        self.scopes.names().try_for_each(|name| policy.dimensions.scope(name).map(drop))?;
        self.costs.names().try_for_each(|name| policy.dimensions.unit(name).map(drop))?;
        let has_count = |name: &str| {
            rules
                .iter()
                .chain(&*policy.all)
                .any(|rule| *rule.name == *name && rule.class != Class::Credits)
        };
        match self.counts.names().find(|&name| !has_count(name)) {
            Some(name) => Err(format!("no limit with a count is called {name:?}")),
            None => Ok(()),
        }
    }
}

impl Inputs for (&Engine, &Choices) {
    type Error = String;

    fn scope(&self, _: usize, name: &str) -> Result<KeyDigest, String> {
        Ok(self
            .1
            .scopes
            .get(name)
            .unwrap_or_else(|| self.0.scope_digest(name, &KeyValue::shared(), 128)))
    }

    fn cost(&self, _: usize, unit: &str) -> u64 {
        self.1.costs.get(unit).unwrap_or(1)
    }

    fn count(&self, limit: &str) -> Option<u64> {
        self.1.counts.get(limit)
    }
}

impl<T: Copy> Named<T> {
    pub(super) fn get(&self, name: &str) -> Option<T> {
        self.0.iter().find(|(known, _)| **known == *name.as_bytes()).map(|&(_, value)| value)
    }

    pub(super) fn set(&mut self, name: &str, value: T) {
        self.0.retain(|(known, _)| **known != *name.as_bytes());
        self.0.push((name.as_bytes().into(), value));
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|(name, _)| str::from_utf8(name).ok())
    }
}

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}
