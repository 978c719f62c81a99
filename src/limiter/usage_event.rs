//! Telling the provider's hook what each account spends.

use std::{fmt, sync::Arc};

use tokio::runtime::Handle;

use super::{Engine, RuleSet};
use crate::{
    limit::Spending,
    store::types::{Listener, Rule},
    util::log,
};

/// A final charge to a cap or credits, as the `on_usage` hook hears of it.
///
/// Within a period, or between two top-ups, each of a limit's events starts where another ends,
/// whichever instance has it. So exactly one crosses any level.
///
/// ```
/// use tower_quota::{Limiter, MemoryStore, UsageCap};
///
/// let limiter = Limiter::builder()
///     .limit(UsageCap::monthly(5_000))
///     .on_usage(|event| {
///         if event.used_before() < 4_000 && event.used_after() >= 4_000 {
///             println!("{} has used 80% of {}", event.account(), event.limit_name());
///         }
///     })
///     .store(MemoryStore::new())
///     .build()?;
/// # Ok::<(), tower_quota::BuildError>(())
/// ```
#[derive(Clone)]
pub struct UsageEvent {
    payer: Arc<Payer>,
    limit: usize,
    spending: Spending,
}

/// The user's hook, if there is one.
#[derive(Default)]
pub(crate) struct UsageHook(pub(crate) Option<Arc<dyn Fn(UsageEvent) + Send + Sync>>);

/// A key's value as text, and those of its scopes after their names.
pub(crate) type AccountText = (String, Vec<(Arc<str>, String)>);

/// What all of one request's events have in common.
struct Payer {
    rules: Arc<[Rule]>,
    account: AccountText,
}

impl UsageEvent {
    /// The name of the cap or credits.
    pub fn limit_name(&self) -> &str {
        &self.payer.rules[self.limit].name
    }

    /// The value of the Layer's key, as text. The parts of a combined key are joined by `, `.
    ///
    /// If the Layer is keyed by a credential, this is the credential, so keep it out of your logs.
    pub fn account(&self) -> &str {
        &self.payer.account.0
    }

    /// The request's value in `scope`, if any of its caps or credits counts for each of those.
    pub fn scope(&self, scope: &str) -> Option<&str> {
        self.payer.account.1.iter().find(|(name, _)| **name == *scope).map(|(_, value)| &**value)
    }

    /// The unit that the limit counts in, or `None` if it counts requests.
    pub fn unit(&self) -> Option<&str> {
        self.payer.rules[self.limit].unit_name()
    }

    /// How much was charged.
    pub fn units(&self) -> u64 {
        self.spending.after - self.spending.before
    }

    /// What had been spent in the cap's period, or since the last top-up. Reservations are left out.
    pub fn used_before(&self) -> u64 {
        self.spending.before
    }

    /// The same, with this charge.
    pub fn used_after(&self) -> u64 {
        self.spending.after
    }

    /// The account's cap, or its credits just after the last top-up, less any debits since.
    pub fn limit(&self) -> u64 {
        self.spending.capacity
    }

    /// Whether the work was settled after its period had ended, so that the numbers are that period's.
    pub fn is_late(&self) -> bool {
        self.spending.is_late
    }

    /// Whether the limit is in shadow mode, so that the customer should not be told of it.
    pub fn is_shadow(&self) -> bool {
        self.payer.rules[self.limit].is_shadow
    }
}

impl Engine {
    /// Returns what the store is to tell of a request's spending, if anybody wants to know.
    #[inline]
    pub(crate) fn listener(
        &self,
        set: &RuleSet,
        account: impl FnOnce() -> AccountText,
    ) -> Option<Listener> {
        let hook = Arc::clone(self.on_usage.0.as_ref().filter(|_| set.has_money)?);
        let payer = Arc::new(Payer { rules: Arc::clone(&set.rules), account: account() });
        // The hook may be called on another thread, and must be able to spawn a task there too.
        let runtime = Handle::try_current().ok();
        Some(Arc::new(move |limit, spending| {
            log::guard(|| {
                let _entered = runtime.as_ref().map(Handle::enter);
                hook(UsageEvent { payer: Arc::clone(&payer), limit, spending });
            });
        }))
    }
}

/// The account is left out, since it may be a credential.
impl fmt::Debug for UsageEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UsageEvent")
            .field("limit_name", &self.limit_name())
            .field("used_before", &self.used_before())
            .field("used_after", &self.used_after())
            .field("is_late", &self.is_late())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for UsageHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UsageHook").finish_non_exhaustive()
    }
}
