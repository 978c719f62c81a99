//! The settings that all kinds of limit share, and checking a limit into a [`Rule`].

use super::{
    Class, Concurrency, Credits, FixedWindow, Rule, SlidingWindow, TokenBucket, UsageCap,
    statuses::Statuses,
};
use crate::{BuildError, KeyDigest, error::checked_name};

#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    name: Option<String>,
    is_shadow: bool,
    is_metered: bool,
    refund_on: Option<Result<Statuses, BuildError>>,
}

/// Any kind of limit. Each of them converts into it.
#[derive(Clone, Debug)]
pub struct Limit(Kind);

macro_rules! kinds {
    ($($kind:ident $default_name:literal),*) => {
        #[derive(Clone, Debug)]
        enum Kind {
            $($kind($kind)),*
        }

        impl Limit {
            fn checked(&self) -> Result<((super::rule::Algorithm, super::Terms), &Options), BuildError> {
                match &self.0 {
                    $(Kind::$kind(limit) => Ok((limit.checked()?, &limit.options))),*
                }
            }
        }

        $(
            impl From<$kind> for Limit {
                fn from(limit: $kind) -> Self {
                    Self(Kind::$kind(limit))
                }
            }

            impl $kind {
                #[doc = concat!("Names the limit in headers, logs and usage. The default is like `", $default_name, "`.")]
                ///
                /// Limits of one name, kind and period share their usage, across routes and plans.
                pub fn name(mut self, name: impl Into<String>) -> Self {
                    self.options.name = Some(name.into());
                    self
                }

                /// Only logs what this limit would refuse. Callers see nothing of it.
                pub fn shadow(mut self) -> Self {
                    self.options.is_shadow = true;
                    self
                }
            }
        )*
    };
}

kinds!(
    SlidingWindow "window-3600s",
    TokenBucket "bucket-1s",
    FixedWindow "fixed-900s",
    Concurrency "concurrency",
    UsageCap "cap-month",
    Credits "credits"
);

macro_rules! costed_kinds {
    ($($kind:ident $default_refunds:literal),*) => {$(
        impl $kind {
            /// Lets the handler say what a request costs, through a [`Meter`](crate::Meter).
            pub fn metered(mut self) -> Self {
                self.options.is_metered = true;
                self
            }

            /// Gives the charge back when the response has one of `statuses`, or its gRPC
            /// equivalent, unless the handler has metered a cost.
            #[doc = concat!("The default is ", $default_refunds, ".")]
            pub fn refund_on(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
                self.options.refund_on = Some(Statuses::new(statuses));
                self
            }
        }
    )*};
}

costed_kinds!(
    SlidingWindow "none",
    TokenBucket "none",
    FixedWindow "none",
    UsageCap "401 and every 5xx",
    Credits "401 and every 5xx"
);

impl Limit {
    #[cfg(feature = "serde")]
    pub(crate) fn check(&self) -> Result<(), BuildError> {
        self.to_rule(None, |_| KeyDigest { high: 0, low: 0 }).map(drop)
    }

    /// Checks the settings. `scope` turns the limit's identity into the address of its state.
    pub(crate) fn to_rule(
        &self,
        route: Option<&str>,
        scope: impl FnOnce(&str) -> KeyDigest,
    ) -> Result<Rule, BuildError> {
        let ((algorithm, terms), options) = self.checked()?;
        let class = algorithm.class();
        let name = match (&options.name, route) {
            (Some(name), _) => checked_name("limit name", name.clone())?,
            // A customer has one balance, whichever route spends it.
            (None, Some(route)) if class != Class::Credits => format!("{route} {}", terms.shape),
            (None, _) => terms.shape.clone(),
        };
        let refund_on = match &options.refund_on {
            Some(statuses) => statuses.clone()?,
            None if class.is_durable() => Statuses::new([401].into_iter().chain(500..600))?,
            None => Statuses::default(),
        };
        Ok(Rule {
            scope: scope(&format!("{name}/{}", terms.shape)).marked(class.mark()),
            name,
            terms,
            class,
            is_shadow: options.is_shadow,
            is_metered: options.is_metered,
            refund_on,
            algorithm,
            #[cfg(feature = "redis")]
            share: Default::default(),
        })
    }
}
