//! Reading a [`Policy`], a [`Plan`] or a [`Limit`] with serde, from any format.
//!
//! Each is made with the builder's own methods. What can be checked of one alone is checked as it is
//! read, so that the format can say on which line it is.

mod entries;
mod limit;
mod values;

use ipnet::Ipv4Net;
use serde::{Deserialize, Deserializer};

use self::{
    entries::{Entries, EntryKey},
    values::Typed,
};
use super::policy::Override;
use crate::{
    error::BuildError,
    key::Route,
    limit::Limit,
    limiter::{Plan, Policy},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a policy")]
struct PolicyFields {
    default: Plan,
    #[serde(default)]
    plans: Entries<String, Plan>,
    #[serde(default)]
    overrides: Entries<Account, Counts>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a plan")]
struct PlanFields {
    limits: Option<Vec<Limit>>,
    #[serde(default)]
    routes: Entries<RouteName, Vec<Limit>>,
    unlimited: Option<Typed<bool>>,
}

/// The text of a key, which may be a credential.
#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
#[serde(try_from = "String")]
struct Account(String);

/// One account's overrides.
struct Counts(Entries<String, Typed<u64>>);

impl<'de> Deserialize<'de> for Counts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Entries::deserialize(deserializer).map(Self).map_err(|error| {
            serde::de::Error::custom(format_args!(
                "{}; an override is like `\"203.0.113.7\" = {{ hourly = 500 }}`",
                error.to_string().trim_end(),
            ))
        })
    }
}

/// In one spelling, so that `HEAD /a` is seen to repeat `get /a`.
#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
#[serde(try_from = "String")]
struct RouteName(String);

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let PolicyFields { default, plans, overrides } = Deserialize::deserialize(deserializer)?;
        let mut policy = Self::new(default);
        for (name, plan) in plans.0 {
            policy = policy.plan(name, plan);
        }
        for (Account(account), counts) in overrides.0 {
            for (limit, Typed(count)) in counts.0.0 {
                let (account, as_address) = (account.clone().into(), account.parse().ok());
                policy.overrides.push(Override { account, as_address, limit, count });
            }
        }
        Ok(policy)
    }
}

impl<'de> Deserialize<'de> for Plan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        checked(deserializer, |PlanFields { limits, routes, unlimited }| {
            let (limits, unlimited) = (limits.unwrap_or_default(), Typed::is_on(unlimited));
            let has_limits = !limits.is_empty() || !routes.0.is_empty();
            if unlimited == has_limits {
                return Err(
                    "a plan needs `limits` or `routes`, or else `unlimited = true` alone".into()
                );
            }
            let plan = if unlimited { Self::unlimited() } else { Self::new() };
            let mut plan = limits.into_iter().fold(plan, Self::limit);
            for (RouteName(route), limits) in routes.0 {
                if limits.is_empty() {
                    return Err(format!("the route {route:?} has no limits"));
                }
                plan = limits.into_iter().fold(plan, |plan, limit| plan.route(&route, limit));
            }
            Ok(plan)
        })
    }
}

impl TryFrom<String> for RouteName {
    type Error = BuildError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Route::parse("route", &text).map(|route| Self(route.to_string()))
    }
}

impl TryFrom<String> for Account {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse::<Ipv4Net>() {
            Ok(range) => Err(format!("{range} is a range, and an override is for one address")),
            Err(_) => Ok(Self(text)),
        }
    }
}

impl EntryKey for RouteName {
    fn mention(&self) -> String {
        self.0.mention()
    }
}

impl EntryKey for Account {
    fn mention(&self) -> String {
        "an account".into()
    }
}

/// Reads a table of `Fields` and converts it while the format is still there, and so can say where.
fn checked<'de, D: Deserializer<'de>, Fields: Deserialize<'de>, T>(
    deserializer: D,
    convert: fn(Fields) -> Result<T, String>,
) -> Result<T, D::Error> {
    use serde::de::{Error, MapAccess, Visitor, value::MapAccessDeserializer};

    struct Table<Fields, T>(fn(Fields) -> Result<T, String>);

    impl<'de, Fields: Deserialize<'de>, T> Visitor<'de> for Table<Fields, T> {
        type Value = T;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a table")
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
            self.0(Fields::deserialize(MapAccessDeserializer::new(map))?).map_err(Error::custom)
        }
    }

    deserializer.deserialize_map(Table(convert))
}
