//! The names that each Layer has kept money under, so that a renamed cap or balance is not taken for a new one.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// Where a policy keeps one cap or balance.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StoredName {
    /// It is like `cap-month/included/ each key`: the shape, the name and the scopes.
    entry: String,
    /// Whether the user has said that it is meant to start from nothing.
    is_new_on_purpose: bool,
}

/// Every entry that a store has seen, each after the name of its Layer and a slash.
#[derive(Default)]
pub(super) struct Names(Mutex<BTreeSet<String>>);

impl StoredName {
    pub(crate) fn new(shape: &str, name: &str, scopes: &[String], is_new_on_purpose: bool) -> Self {
        let scopes: BTreeSet<_> = scopes.iter().map(|scope| format!(" each {scope}")).collect();
        Self { entry: format!("{shape}/{name}/{}", String::from_iter(scopes)), is_new_on_purpose }
    }

    #[cfg(feature = "redis")]
    pub(super) fn entry(&self) -> &str {
        &self.entry
    }
}

impl Names {
    /// Takes in the names of a Layer's new policy, or says which of them looks like a renaming.
    pub(super) fn declare(&self, layer: &str, wanted: &[StoredName]) -> Result<(), String> {
        self.check(layer, wanted)?;
        self.extend(wanted.iter().map(|name| format!("{layer}/{}", name.entry)));
        Ok(())
    }

    pub(super) fn check(&self, layer: &str, wanted: &[StoredName]) -> Result<(), String> {
        let (names, prefix) = (self.0.lock(), format!("{layer}/"));
        let known = names.range(prefix.clone()..).map_while(|name| name.strip_prefix(&prefix));
        check(&known.collect::<Vec<_>>(), wanted)
    }

    pub(super) fn extend(&self, names: impl IntoIterator<Item = String>) {
        self.0.lock().extend(names);
    }

    /// Returns them all, unless there are just `count`. None is ever removed.
    #[cfg(feature = "persist")]
    pub(super) fn if_more_than(&self, count: usize) -> Option<Vec<String>> {
        let names = self.0.lock();
        (names.len() > count).then(|| names.iter().cloned().collect())
    }
}

/// Fails if a limit that the store has never seen takes the place of one of the same kind that it has.
pub(super) fn check(known: &[&str], wanted: &[StoredName]) -> Result<(), String> {
    let is_wanted = |entry: &str| wanted.iter().any(|name| name.entry == entry);
    for new in wanted.iter().filter(|it| !it.is_new_on_purpose && !known.contains(&&*it.entry)) {
        let [shape, name, scopes] = fields(&new.entry);
        if let Some(old) = known.iter().find(|old| fields(old)[0] == shape && !is_wanted(old)) {
            let [_, old_name, old_scopes] = fields(old);
            let what = if shape == "credits" { "balances" } else { "usage" };
            let fix = if scopes == old_scopes {
                format!("to rename it, add `.stored_as({old_name:?})`")
            } else {
                "to keep that, leave its scopes as they were".into()
            };
            return Err(format!(
                "the store has {what} under {old_name:?}{old_scopes}, and {name:?}{scopes} would start from nothing in its place; {fix}; to start afresh, give it a `name` and the same in `stored_as`"
            ));
        }
    }
    Ok(())
}

/// A name can have slashes of its own.
fn fields(entry: &str) -> [&str; 3] {
    let (shape, rest) = entry.split_once('/').unwrap_or_default();
    let (name, scopes) = rest.rsplit_once('/').unwrap_or_default();
    [shape, name, scopes]
}
