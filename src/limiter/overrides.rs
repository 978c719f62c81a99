//! The accounts that have counts of their own.
//!
//! An account's limits are made when it first calls, so loading a policy does not multiply its
//! overrides by its plans and routes.

use std::{borrow::Cow, collections::HashMap, fmt, sync::Arc};

use parking_lot::RwLock;
use smallvec::SmallVec;

use super::{Context, RuleSet, policy::Override};
use crate::{
    BuildError, KeyDigest,
    limit::{Rule, checked_count},
    registry::Ticket,
};

pub(super) struct Overrides(hashbrown::HashMap<KeyDigest, Arc<Account>>);

/// By the limit's name.
type Counts = SmallVec<[(Arc<str>, u64); 1]>;

/// Accounts that have the same counts share one, which so stays in the processor's cache.
struct Account {
    counts: Counts,
    /// By the set that each stands in for.
    sets: RwLock<Vec<(Ticket, Arc<RuleSet>)>>,
}

impl Overrides {
    /// `rules` are all of the policy's.
    pub(super) fn new(
        overrides: Vec<Override>,
        rules: &[Arc<Rule>],
        context: &Context,
    ) -> Result<Self, BuildError> {
        let counted = rules.iter().filter(|rule| rule.terms.count.is_some());
        let names: HashMap<&str, Arc<str>> =
            counted.map(|rule| (rule.name.as_str(), rule.name.as_str().into())).collect();
        let mut accounts = hashbrown::HashMap::<_, Counts>::with_capacity(overrides.len());
        for Override { account, limit, count } in overrides {
            // Otherwise the account may be a credential.
            let invalid = |problem| match (
                BuildError::new("override", problem),
                context.traits.keys_are_loggable,
            ) {
                (error, true) => error.within(format_args!("account \"{}\"", account.reveal())),
                (error, false) => error,
            };
            let Some(name) = names.get(limit.as_str()) else {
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
            account.check_is_one_caller(context.traits.ipv6_prefix).map_err(invalid)?;
            let counts = accounts.entry(context.digest(&account)).or_default();
            if counts.iter().any(|(known, _)| known == name) {
                return Err(invalid(format!("an account has two for {limit:?}")));
            }
            counts.push((Arc::clone(name), checked_count("override", count)?));
        }
        let mut distinct = HashMap::<Counts, Arc<Account>>::new();
        let new =
            |counts: &Counts| Arc::new(Account { counts: counts.clone(), sets: RwLock::default() });
        let share =
            |(key, counts)| (key, Arc::clone(distinct.entry(counts).or_insert_with_key(new)));
        Ok(Self(accounts.into_iter().map(share).collect()))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `set` as it is for `key`.
    #[inline]
    pub(super) fn set<'a>(&self, key: KeyDigest, set: &'a Arc<RuleSet>) -> Cow<'a, Arc<RuleSet>> {
        match self.0.get(&key) {
            Some(account) => Cow::Owned(account.set(set)),
            None => Cow::Borrowed(set),
        }
    }

    /// `rules` as they are for `key`.
    pub(super) fn rules(&self, key: KeyDigest, rules: &Arc<[Arc<Rule>]>) -> Arc<[Arc<Rule>]> {
        self.0.get(&key).map_or_else(|| Arc::clone(rules), |account| account.rules(rules).into())
    }
}

impl Account {
    #[inline(never)]
    fn set(&self, usual: &Arc<RuleSet>) -> Arc<RuleSet> {
        let place =
            |sets: &[(Ticket, _)]| sets.binary_search_by_key(&usual.ticket, |&(ticket, _)| ticket);
        let sets = self.sets.read();
        if let Ok(place) = place(&sets) {
            return Arc::clone(&sets[place].1);
        }
        drop(sets);
        let rules = self.rules(&usual.rules);
        let is_usual = rules.iter().zip(&*usual.rules).all(|(own, usual)| Arc::ptr_eq(own, usual));
        let own = if is_usual { Arc::clone(usual) } else { usual.with_rules(rules) };
        let mut sets = self.sets.write();
        if let Err(place) = place(&sets) {
            sets.insert(place, (usual.ticket, Arc::clone(&own)));
        }
        own
    }

    fn rules(&self, rules: &[Arc<Rule>]) -> Vec<Arc<Rule>> {
        let own = |rule: &Arc<Rule>| match self.counts.iter().find(|(name, _)| **name == rule.name)
        {
            Some(&(_, count)) => Arc::new(rule.with_count(count)),
            None => Arc::clone(rule),
        };
        rules.iter().map(own).collect()
    }
}

impl fmt::Debug for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overrides").field("accounts", &self.0.len()).finish()
    }
}
