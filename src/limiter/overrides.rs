//! The accounts that have counts of their own in the policy.

use std::{collections::HashMap, fmt, sync::Arc};

use smallvec::SmallVec;

use super::{Engine, policy::Override};
use crate::{
    error::BuildError,
    key::KeyValue,
    limit::{Class, checked_count},
    store::types::Rule,
    util::digest::KeyDigest,
};

pub(super) struct Overrides(hashbrown::HashMap<KeyDigest, Arc<Counts>>);

/// One account's counts, by the limit's name. Accounts with the same counts share one list, which
/// so stays in the processor's cache.
type Counts = SmallVec<(Arc<str>, u64), 1>;

impl Overrides {
    /// `rules` are all of the policy's.
    pub(super) fn new(
        overrides: Vec<Override>,
        rules: &[Rule],
        engine: &Engine,
    ) -> Result<Self, BuildError> {
        let counted = rules.iter().filter(|rule| rule.class != Class::Credits);
        let names: HashMap<&str, &Arc<str>> =
            counted.map(|rule| (&*rule.name, &rule.name)).collect();
        let options = &engine.key_options;
        let mut accounts = hashbrown::HashMap::<_, Counts>::with_capacity(overrides.len());
        for Override { account, as_address, limit, count } in overrides {
            let invalid = |problem| match BuildError::new("override", problem) {
                error if options.are_loggable => {
                    error.within(format_args!("account \"{}\"", account.reveal()))
                }
                // The account may be a credential.
                error => error,
            };
            let Some(&name) = names.get(limit.as_str()) else {
                let mut known: Vec<_> = names.into_keys().collect();
                known.sort_unstable();
                known.truncate(20);
                return Err(invalid(format!(
                    "no limit with a count is called {limit:?}; there are {known:?}"
                )));
            };
            if account.is_empty() {
                return Err(invalid(format!("one of {limit:?} has an empty account")));
            }
            let as_address = as_address.map(KeyValue::from);
            let can_occur =
                |value: &&KeyValue<'_>| options.source.as_ref().is_none_or(|key| key.can_be(value));
            let mut values = as_address.iter().chain([&account]).filter(can_occur).peekable();
            if values.peek().is_none() {
                return Err(invalid(format!(
                    "one of {limit:?} is for a value that the Layer's key never has; give a tuple for `Key::and`, and an `IpAddr` for an address"
                )));
            }
            for value in values {
                value.check_is_one_caller(options.ipv6_prefix).map_err(invalid)?;
                let counts = accounts.entry(engine.digest(value)).or_default();
                if counts.iter().any(|(known, _)| known == name) {
                    return Err(invalid(format!("an account has two for {limit:?}")));
                }
                counts.push((Arc::clone(name), checked_count("override", count)?));
            }
        }
        let mut distinct = HashMap::<Counts, Arc<Counts>>::new();
        let share = |(key, counts)| {
            (key, Arc::clone(distinct.entry(counts).or_insert_with_key(|it| Arc::new(it.clone()))))
        };
        Ok(Self(accounts.into_iter().map(share).collect()))
    }

    #[inline]
    pub(super) fn of(&self, key: KeyDigest) -> &[(Arc<str>, u64)] {
        self.0.get(&key).map_or(&[], |counts| counts)
    }
}

impl fmt::Debug for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overrides").field("accounts", &self.0.len()).finish()
    }
}
