//! Which limits apply to which requests, as the user writes it.

use std::fmt;

use crate::{
    key::{ClientAddr, KeyValue},
    limit::Limit,
};

/// The limits of one price plan, or of one kind of caller.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Concurrency, FixedWindow, Plan, TokenBucket};
///
/// let minute = Duration::from_mins(1);
/// let plan = Plan::new()
///     .limit(Concurrency::new(50))
///     .route("GET /search", FixedWindow::new(30, minute))
///     .route("GET /search", TokenBucket::new(1, Duration::from_secs(1)))
///     .route("POST /posts/{id}/likes", FixedWindow::new(100, minute));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Plan {
    pub(super) limits: Vec<Limit>,
    pub(super) routes: Vec<(String, Limit)>,
    pub(super) is_unlimited: bool,
}

impl Plan {
    /// A plan to add limits to. It must get at least one.
    pub fn new() -> Self {
        Self::default()
    }

    /// A plan that is meant to have no limits.
    pub fn unlimited() -> Self {
        Self { is_unlimited: true, ..Self::default() }
    }

    /// Adds a limit on all of the plan's requests.
    pub fn limit(mut self, limit: impl Into<Limit>) -> Self {
        self.limits.push(limit.into());
        self
    }

    /// Adds a limit on one route: a method and a template such as `GET /users/{id}`, or a path for
    /// any method, such as `/shop.Orders/Create`. HEAD counts as GET.
    ///
    /// A request gets the plan's own limits and those of the one route that matches it best. Each
    /// route counts apart, unless its limit has a name that another route's limit has too.
    pub fn route(mut self, route: impl Into<String>, limit: impl Into<Limit>) -> Self {
        self.routes.push((route.into(), limit.into()));
        self
    }

    pub(super) fn all_limits(&self) -> impl Iterator<Item = &Limit> {
        self.limits.iter().chain(self.routes.iter().map(|(_, limit)| limit))
    }
}

/// Plans by name, and a default for callers who have no plan or an unknown one.
///
/// It is given to a builder, and can be [replaced](crate::Limiter::replace) while serving.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Plan, Policy, SlidingWindow};
///
/// let hourly = |count| Plan::new().limit(SlidingWindow::new(count, Duration::from_hours(1)));
/// let policy = Policy::new(hourly(100)).plan("pro", hourly(10_000));
/// ```
///
/// With the `serde` feature it can be read from a file. [The manual](crate::guide::policy_file) lists
/// every field.
///
/// ```toml
/// [plans.pro]
/// limits = [{ name = "hourly", kind = "sliding-window", count = 10_000, per = "1h" }]
/// routes."GET /search" = [{ kind = "token-bucket", count = 5, per = "1s" }]
///
/// [overrides]
/// acme = { hourly = 500 }
///
/// [default]
/// limits = [{ name = "hourly", kind = "sliding-window", count = 100, per = "1h" }]
/// ```
#[derive(Clone)]
#[must_use]
pub struct Policy {
    pub(super) default: Plan,
    pub(super) plans: Vec<(String, Plan)>,
    pub(super) overrides: Vec<Override>,
}

#[derive(Clone)]
pub(super) struct Override {
    pub(super) account: KeyValue<'static>,
    /// A file has only text, and an address is never the same key as its text.
    pub(super) as_address: Option<ClientAddr>,
    pub(super) limit: String,
    pub(super) count: u64,
}

impl Policy {
    /// Starts with the default plan.
    pub fn new(default: Plan) -> Self {
        Self { default, plans: Vec::new(), overrides: Vec::new() }
    }

    /// Adds a plan. It inherits nothing from the default.
    pub fn plan(mut self, name: impl Into<String>, plan: Plan) -> Self {
        self.plans.push((name.into(), plan));
        self
    }

    /// Gives one `account`, which is a value of the Layer's key, a `count` of its own under the limit
    /// called `limit`, in every plan that has it. A bucket's burst changes in proportion.
    pub fn override_count(
        mut self,
        account: impl Into<KeyValue<'static>>,
        limit: impl Into<String>,
        count: u64,
    ) -> Self {
        self.overrides.push(Override {
            account: account.into(),
            as_address: None,
            limit: limit.into(),
            count,
        });
        self
    }

    pub(super) fn all_plans(&self) -> impl Iterator<Item = &Plan> {
        [&self.default].into_iter().chain(self.plans.iter().map(|(_, plan)| plan))
    }

    pub(super) fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.all_plans().flat_map(Plan::all_limits)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policy")
            .field("default", &self.default)
            .field("plans", &self.plans)
            .field("overrides", &self.overrides.len())
            .finish()
    }
}
