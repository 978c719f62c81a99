//! Scopes and units: their names, and working out what a request asks of each limit.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{CompiledPolicy, Engine, Policy};
use crate::{
    error::{BuildError, checked_name},
    key::KeyValue,
    limit::{Algorithm, Class, MAX_COUNT},
    store::types::{Part, Rule},
    util::digest::KeyDigest,
};

/// A rule's scopes are the bits of a `u32`.
const MAX_SCOPES: usize = 32;

/// The names of a policy's scopes and units. Rules know them by their positions here.
#[derive(Clone, Debug, Default)]
pub(crate) struct Dimensions {
    pub(crate) scopes: Vec<Arc<str>>,
    pub(crate) units: Vec<Arc<str>>,
}

/// Where the scopes, costs and counts of one request come from: a Layer's settings, or a handle.
pub(crate) trait Inputs {
    type Error;

    /// Returns the [digest](Engine::scope_digest) of the request's value in a scope.
    fn scope(&self, position: usize, name: &str) -> Result<KeyDigest, Self::Error>;

    fn cost(&self, position: usize, unit: &str) -> u64;

    /// Whether [`count`](Self::count) can give any.
    fn has_counts(&self) -> bool;

    fn count(&self, limit: &str) -> Option<u64>;
}

impl Dimensions {
    pub(crate) fn new(
        scopes: impl IntoIterator<Item = String>,
        units: impl IntoIterator<Item = String>,
    ) -> Result<Self, BuildError> {
        let checked = |setting, names: &mut dyn Iterator<Item = String>| {
            let mut checked = Vec::<Arc<str>>::new();
            for name in names {
                let name = checked_name(setting, name)?.into();
                if checked.contains(&name) {
                    return Err(BuildError::new(setting, format!("two are called {name:?}")));
                }
                checked.push(name);
            }
            Ok(checked)
        };
        let scopes = checked("scope", &mut scopes.into_iter())?;
        if scopes.len() > MAX_SCOPES {
            return Err(BuildError::new("scope", format!("there are more than {MAX_SCOPES}")));
        }
        Ok(Self { scopes, units: checked("unit", &mut units.into_iter())? })
    }

    /// A limiter without a Layer has those that its limits name.
    pub(super) fn named_in(policy: &Policy) -> Result<Self, BuildError> {
        let (mut scopes, mut units) = (Vec::new(), Vec::new());
        for limit in policy.limits() {
            scopes.extend(limit.options().scopes.iter().cloned());
            scopes.extend(limit.overage().into_iter().flat_map(|it| it.options().scopes.clone()));
            units.extend(limit.options().unit.clone());
        }
        for names in [&mut scopes, &mut units] {
            names.sort_unstable();
            names.dedup();
        }
        Self::new(scopes, units)
    }

    /// Returns the position of a scope, or says that there is none.
    pub(super) fn scope(&self, name: &str) -> Result<usize, String> {
        position("scope", name, &self.scopes)
    }

    pub(super) fn unit(&self, name: &str) -> Result<usize, String> {
        position("unit", name, &self.units)
    }

    /// Returns the position and name of each scope that `rule` counts apart for.
    pub(super) fn scopes_of(&self, rule: &Rule) -> impl Iterator<Item = (usize, &str)> {
        let scopes = self.scopes.iter().map(|name| &**name).enumerate();
        scopes.filter(|(position, _)| rule.scopes >> position & 1 == 1)
    }

    /// Returns the position and name of each scope that a cap or credits among `rules` counts apart for.
    pub(crate) fn scopes_of_money(
        &self,
        rules: &[Rule],
    ) -> impl Iterator<Item = (usize, &Arc<str>)> {
        let money = rules.iter().filter(|rule| rule.class.is_durable());
        let used = money.fold(0, |scopes, rule| scopes | rule.scopes);
        self.scopes.iter().enumerate().filter(move |(position, _)| used >> position & 1 == 1)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.scopes.is_empty() && self.units.is_empty()
    }
}

fn position(kind: &str, name: &str, known: &[Arc<str>]) -> Result<usize, String> {
    known.iter().position(|known| **known == *name).ok_or_else(|| {
        format!("no {kind} is called {name:?}; there are {known:?}, and a Layer declares each with `.{kind}(..)`")
    })
}

impl Engine {
    /// The digests of a key and of its scopes' values combine, in any order, into that of the whole.
    pub(crate) fn scope_digest(
        &self,
        scope: &str,
        value: &KeyValue<'_>,
        ipv6_prefix: u8,
    ) -> KeyDigest {
        value.digest_in_scope(scope, self.store.store.digester(), ipv6_prefix)
    }

    /// Returns what a request asks of each of `rules`, unless each applies as it stands.
    #[inline]
    pub(crate) fn parts<I: Inputs>(
        &self,
        policy: &CompiledPolicy,
        rules: &[Rule],
        (key, cost): (KeyDigest, u64),
        inputs: &I,
    ) -> Result<Option<Arc<[Part]>>, I::Error> {
        if policy.needs_parts || inputs.has_counts() {
            self.work_out_parts(policy, rules, (key, cost), inputs)
        } else {
            Ok(None)
        }
    }

    /// Each scope and unit is read at most once, and only if a limit needs it.
    #[inline(never)]
    fn work_out_parts<I: Inputs>(
        &self,
        policy: &CompiledPolicy,
        rules: &[Rule],
        (key, usual_cost): (KeyDigest, u64),
        inputs: &I,
    ) -> Result<Option<Arc<[Part]>>, I::Error> {
        let Dimensions { scopes, units } = &policy.dimensions;
        let overrides = policy.has_overrides.then(|| self.overrides.load());
        let overrides =
            overrides.as_deref().and_then(Option::as_ref).map_or(&[][..], |it| it.of(key));
        let mut values = SmallVec::<[_; 4]>::from_elem(None, scopes.len());
        let mut costs = SmallVec::<[_; 4]>::from_elem(None, units.len());

        let (mut parts, mut is_usual) = (SmallVec::<[_; 8]>::new(), true);
        for rule in rules {
            let mut scoped = key;
            for (position, name) in policy.dimensions.scopes_of(rule) {
                scoped = scoped.with(
                    match values[position].map_or_else(|| inputs.scope(position, name), Ok) {
                        Ok(value) => *values[position].insert(value),
                        // A limit on trial must not fail a request.
                        Err(_) if rule.is_shadow => {
                            self.scope_digest(name, &KeyValue::shared(), 128)
                        }
                        Err(error) => return Err(error),
                    },
                );
            }
            let cost = match &rule.unit {
                Some((position, unit)) => {
                    *costs[*position].get_or_insert_with(|| inputs.cost(*position, unit))
                }
                None => usual_cost,
            };
            let overridden =
                || overrides.iter().find(|(name, _)| *name == rule.name).map(|it| it.1);
            let count = (rule.class != Class::Credits)
                .then(|| inputs.count(&rule.name).or_else(overridden))
                .flatten();
            is_usual &= (scoped, cost, count) == (key, usual_cost, None) && !rule.is_overage;
            parts.push((scoped, cost, count));
        }
        let part = |(rule, (key, cost, count)): (&Rule, (_, _, Option<u64>))| {
            // At such a rate a bucket would refill at once, and forgive what had been used before.
            let is_unlimited = matches!(rule.algorithm, Algorithm::Bucket(_))
                && count >= Some(MAX_COUNT)
                && cost <= MAX_COUNT;
            let algorithm = count
                .map_or_else(|| rule.algorithm.clone(), |count| rule.algorithm.with_count(count));
            Part {
                key,
                cost: (!is_unlimited && !rule.is_overage).then(|| rule.units(cost)),
                algorithm,
            }
        };
        Ok((!is_usual).then(|| rules.iter().zip(parts.iter().copied()).map(part).collect()))
    }
}
