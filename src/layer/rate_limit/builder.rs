//! A Layer's settings.

use std::sync::Arc;

use super::{RateLimit, RateLimitLayer, admit::LayerOptions};
use crate::{
    error::BuildError,
    key::{ClientIp, Exemptions, Key, RequestHead, Source},
    limit::Limit,
    limiter::{Allowance, Dimensions, KeyOptions, Policy, Settings, UsageEvent, shared_settings},
    reply::{Headers, Replies},
    store::Store,
    util::clock::ManualClock,
};

/// Builds a [`RateLimitLayer`].
#[derive(Debug)]
#[must_use]
pub struct RateLimitBuilder {
    settings: Settings,
    key: Key,
    scopes: Vec<(String, Key)>,
    units: Vec<String>,
    client_ip: Option<ClientIp>,
    exemptions: Exemptions,
    options: LayerOptions,
}

impl RateLimitBuilder {
    pub(super) fn for_key(key: Key) -> Self {
        let (settings, exemptions, options) = Default::default();
        Self {
            settings,
            key,
            scopes: Vec::new(),
            units: Vec::new(),
            client_ip: None,
            exemptions,
            options,
        }
    }

    shared_settings!();

    /// Declares a part of the Layer's key, such as a project or a model, that a limit can count
    /// apart for with [`each`](crate::SlidingWindow::each).
    ///
    /// `value` is read only for requests whose limits need it. Requests that lack it are treated as
    /// those that lack the Layer's key are.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Key, RateLimitLayer, SlidingWindow};
    ///
    /// #[derive(Clone)]
    /// struct Account { org: u64, key_id: u64 }
    ///
    /// let per_minute = |count| SlidingWindow::new(count, Duration::from_mins(1));
    /// let limits = RateLimitLayer::builder(Key::extension(|it: &Account| it.org.into()))
    ///     .scope("key", Key::extension(|it: &Account| it.key_id.into()))
    ///     .limit(per_minute(500))
    ///     .limit(per_minute(60).each("key"))
    ///     .build()?;
    /// # Ok::<(), tower_quota::BuildError>(())
    /// ```
    pub fn scope(mut self, name: impl Into<String>, value: Key) -> Self {
        self.scopes.push((name.into(), value));
        self
    }

    /// Declares something other than requests, such as tokens, that a limit can count in with
    /// [`unit`](crate::SlidingWindow::unit). `cost` says how many a request is charged as it comes in.
    pub fn unit(
        mut self,
        name: impl Into<String>,
        cost: impl Fn(RequestHead<'_>) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.units.push(name.into());
        self.options.unit_costs.push(Box::new(cost));
        self
    }

    /// Lets a request bring its own count for any limit, such as one that auth read with the
    /// account. `count` is given the limit's name, and with `None` the policy's count holds.
    ///
    /// It comes before the policy's overrides. A bucket's burst changes in proportion.
    pub fn count_by(
        mut self,
        count: impl Fn(RequestHead<'_>, &str) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.options.count = Some(Box::new(count));
        self
    }

    /// Chooses each request's [`Plan`](crate::Plan) by name. `None`, or a name that the policy
    /// does not have, gets the default plan.
    pub fn plan_by(
        mut self,
        plan: impl Fn(RequestHead<'_>) -> Option<&str> + Send + Sync + 'static,
    ) -> Self {
        self.options.plan = Some(Box::new(plan));
        self
    }

    /// Says how much each request is charged under the limits that name no unit, other than
    /// concurrency. The default is 1.
    pub fn cost_by(
        mut self,
        cost: impl Fn(RequestHead<'_>) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.options.cost = Some(Box::new(cost));
        self
    }

    /// Gives each key its own billing day for monthly caps. With `None` the cap's own day holds,
    /// and a day outside 1 to 31 is taken as the nearest.
    pub fn billing_day_by(
        mut self,
        day: impl Fn(RequestHead<'_>) -> Option<u8> + Send + Sync + 'static,
    ) -> Self {
        self.options.billing_day = Some(Box::new(day));
        self
    }

    /// Lets requests for which `exempt` is true pass uncounted. Each call adds a predicate.
    pub fn exempt(
        mut self,
        exempt: impl Fn(RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.exemptions.add_predicate(exempt);
        self
    }

    /// Lets clients in `ranges`, such as `10.0.0.0/8`, pass uncounted. It needs
    /// [`client_ip`](Self::client_ip), unless the key has the client's address in it.
    pub fn exempt_addresses(mut self, ranges: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.exemptions.add_addresses(ranges);
        self
    }

    /// Says how to find the client's address, for exemptions and the log. The default is the
    /// key's own [`ClientIp`]; with neither, the log has the peer's address.
    pub fn client_ip(mut self, client_ip: ClientIp) -> Self {
        self.client_ip = Some(client_ip);
        self
    }

    /// Keeps the charge when an inner Layer refuses. Use it when this Layer shields expensive
    /// work, such as auth, that runs before the inner Layer does.
    pub fn keep_charge_on_inner_refusal(mut self) -> Self {
        self.options.keeps_charge = true;
        self
    }

    /// Gives handlers the caller's [`Allowance`](crate::Allowance) as a request extension: the
    /// tightest among the Layers that have this set. Exempt requests have none.
    pub fn expose_allowance(mut self) -> Self {
        self.options.exposes_allowance = true;
        self
    }

    /// Checks the settings and makes the Layer and its state.
    ///
    /// # Errors
    ///
    /// Fails if a setting is out of bounds or at odds with another, if there is no limit, or if there are
    /// caps or credits and no store has been named. The error names the setting.
    pub fn build(self) -> Result<RateLimitLayer, BuildError> {
        let key = self.key.build()?;
        let (names, scopes): (Vec<_>, Vec<_>) = self.scopes.into_iter().unzip();
        let scopes = scopes.into_iter().map(Key::build).collect::<Result<Vec<_>, _>>()?;
        let has_axum_route = scopes.iter().chain([&key]).any(Source::has_axum_route);
        let engine = self.settings.build(KeyOptions {
            dimensions: Some(Dimensions::new(names, self.units)?),
            scope_prefixes: scopes.iter().map(Source::ipv6_prefix).collect(),
            source: Some(key.clone()),
            ipv6_prefix: key.ipv6_prefix(),
            are_loggable: key.is_loggable(),
            can_choose_plans: self.options.plan.is_some(),
        })?;
        let resolver = self.client_ip.map(ClientIp::build).transpose()?.or(key.resolver().cloned());
        let exemptions = self.exemptions.build()?;
        if exemptions.has_addresses() && resolver.is_none() {
            let problem = "say how to find the client's address with `.client_ip(..)`";
            return Err(BuildError::new("exempt_addresses", problem));
        }
        let wants_usage = self.options.exposes_allowance || engine.responder.needs_usage();
        let options = LayerOptions { has_axum_route, wants_usage, ..self.options };
        Ok(RateLimitLayer {
            shared: Arc::new(RateLimit { engine, key, scopes, resolver, exemptions, options }),
        })
    }
}
