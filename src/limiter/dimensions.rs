//! Scopes and units: their names, and working out what a request asks of each limit.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{CompiledPolicy, Engine, Policy};
use crate::{
    error::{BuildError, checked_name},
    key::KeyValue,
    limit::{Algorithm, Class, MAX_COUNT},
    store::types::{Charge, Part, Rule},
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

    /// Gives `charge` what it asks of each of `rules`, unless each applies as it stands. `has_counts`
    /// says whether the `inputs` can give any.
    #[inline(always)]
    pub(crate) fn add_parts<I: Inputs>(
        &self,
        charge: &mut Charge,
        (policy, rules): (&CompiledPolicy, &[Rule]),
        has_counts: bool,
        inputs: impl FnOnce() -> I,
    ) -> Result<(), I::Error> {
        if policy.needs_parts || has_counts {
            self.work_out_parts(charge, (policy, rules), has_counts, inputs())?;
        }
        Ok(())
    }

    #[inline(never)]
    fn work_out_parts<I: Inputs>(
        &self,
        charge: &mut Charge,
        (policy, rules): (&CompiledPolicy, &[Rule]),
        has_counts: bool,
        inputs: I,
    ) -> Result<(), I::Error> {
        let (key, usual_cost) = (charge.key, charge.cost);
        let overrides = policy.has_overrides.then(|| self.overrides.load());
        let overrides =
            overrides.as_deref().and_then(Option::as_ref).map_or(&[][..], |it| it.of(key));
        let is_plain = |rule: &Rule| rule.scopes == 0 && rule.unit.is_none() && !rule.is_overage;
        let may_have_counts = has_counts || !overrides.is_empty();
        if !may_have_counts && rules.iter().all(is_plain) {
            return Ok(());
        }

        // Each scope and unit is read at most once, and only if a limit needs it.
        let mut values = SmallVec::<_, 4>::new();
        let (needed, enforced) = rules.iter().fold((0, 0), |(needed, enforced), rule| {
            (needed | rule.scopes, if rule.is_shadow { enforced } else { enforced | rule.scopes })
        });
        for (position, name) in policy.dimensions.scopes.iter().enumerate() {
            let bit = 1 << position;
            if needed & bit != 0 {
                values.push((
                    bit,
                    match inputs.scope(position, name) {
                        Ok(value) => value,
                        Err(error) if enforced & bit != 0 => return Err(error),
                        // A limit on trial must not fail a request.
                        Err(_) => self.scope_digest(name, &KeyValue::shared(), 128),
                    },
                ));
            }
        }
        let (mut costs, mut is_usual) = (SmallVec::<(usize, u64), 4>::new(), true);
        let part = |rule: &Rule| {
            let own = values.iter().filter(|(bit, _)| rule.scopes & bit != 0);
            let scoped = own.fold(key, |key, &(_, value)| key.with(value));
            let cost = rule.unit.as_ref().map_or(usual_cost, |(position, unit)| {
                costs.iter().find(|it| it.0 == *position).map(|it| it.1).unwrap_or_else(|| {
                    let cost = inputs.cost(*position, unit);
                    costs.push((*position, cost));
                    cost
                })
            });
            let overridden =
                || overrides.iter().find(|(name, _)| *name == rule.name).map(|it| it.1);
            let count = (may_have_counts && rule.class != Class::Credits)
                .then(|| inputs.count(&rule.name).or_else(overridden))
                .flatten();
            is_usual &= (scoped, cost, count) == (key, usual_cost, None) && !rule.is_overage;
            // At such a rate a bucket would refill at once, and forgive what had been used before.
            let is_unlimited = matches!(rule.algorithm, Algorithm::Bucket(_))
                && count >= Some(MAX_COUNT)
                && cost <= MAX_COUNT;
            Part {
                key: scoped,
                cost: (!is_unlimited && !rule.is_overage).then(|| rule.units(cost)),
                algorithm: count.map(|count| rule.algorithm.with_count(count)),
            }
        };
        let parts = rules.iter().map(part).collect();
        charge.parts = (!is_usual).then_some(parts);
        Ok(())
    }
}
