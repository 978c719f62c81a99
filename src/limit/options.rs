//! The settings that all kinds of limit share.

use super::{
    Algorithm, Concurrency, Credits, FixedWindow, Shape, SlidingWindow, TokenBucket, UsageCap,
};
use crate::error::BuildError;

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) name: Option<String>,
    pub(crate) stored_as: Option<String>,
    pub(crate) scopes: Vec<String>,
    pub(crate) unit: Option<String>,
    pub(crate) is_shadow: bool,
    pub(crate) is_metered: bool,
    pub(crate) refund_on: Option<Vec<u16>>,
    /// The balance that pays for what a cap has no room for.
    pub(crate) overage: Option<Box<Credits>>,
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
            pub(crate) fn options(&self) -> &Options {
                match &self.0 {
                    $(Kind::$kind(limit) => &limit.options),*
                }
            }

            pub(crate) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
                match &self.0 {
                    $(Kind::$kind(limit) => limit.checked()),*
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

                /// Keeps the limit's usage under `name`, and not under its own. To rename a limit
                /// and keep its usage or balances, give the old name here.
                pub fn stored_as(mut self, name: impl Into<String>) -> Self {
                    self.options.stored_as = Some(name.into());
                    self
                }

                /// Counts apart for each value of `scope` within the key, such as each model. Call it
                /// again to count for each combination of several.
                ///
                /// A Layer declares its scopes with [`scope`](crate::RateLimitBuilder::scope).
                pub fn each(mut self, scope: impl Into<String>) -> Self {
                    self.options.scopes.push(scope.into());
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

impl Limit {
    #[cfg(feature = "serde")]
    pub(crate) fn into_credits(self) -> Option<Credits> {
        if let Kind::Credits(credits) = self.0 { Some(credits) } else { None }
    }

    /// Returns the credits that this cap overflows into, with the settings that they take from it.
    pub(crate) fn overage(&self) -> Option<Self> {
        let Options { overage, unit, is_metered, refund_on, .. } = self.options().clone();
        let options = Options { unit, is_metered, refund_on, ..overage?.options };
        Some(Credits { options }.into())
    }
}

macro_rules! costed_kinds {
    ($($kind:ident $default_refunds:literal),*) => {$(
        impl $kind {
            /// Counts in `unit`, such as tokens, and not in requests.
            ///
            /// A Layer declares its units with [`unit`](crate::RateLimitBuilder::unit).
            pub fn unit(mut self, unit: impl Into<String>) -> Self {
                self.options.unit = Some(unit.into());
                self
            }

            /// Lets the handler say what a request costs, through a [`Meter`](crate::Meter).
            pub fn metered(mut self) -> Self {
                self.options.is_metered = true;
                self
            }

            /// Gives the charge back when the response has one of `statuses`, or its gRPC
            /// equivalent, unless the handler has metered a cost.
            #[doc = concat!("The default is ", $default_refunds, ".")]
            pub fn refund_on(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
                self.options.refund_on = Some(statuses.into_iter().take(1_000).collect());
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
