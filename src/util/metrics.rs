//! What is reported to the `metrics` facade. Without that feature, all of this compiles to nothing.
//!
//! Handles are made when a Layer or store is, so that a request only adds to a number. Labels are
//! names from the policy, and never anything that a caller sends.

#[cfg(feature = "metrics")]
use ::metrics as facade;

pub(crate) use self::facade::Counter;

macro_rules! register {
    ($kind:ident, $describe:ident, $name:literal, $help:literal, $($label:literal => $value:expr),+) => {{
        #[cfg(feature = "metrics")]
        let handle = {
            ::metrics::$describe!($name, $help);
            ::metrics::$kind!($name, $($label => $value.to_owned()),+)
        };
        #[cfg(not(feature = "metrics"))]
        let (handle, _) = (facade::Nothing, ($($value,)+));
        handle
    }};
}

/// What one limit of one Layer has decided.
#[derive(Clone, Debug)]
pub(crate) struct Decisions {
    pub(crate) admitted: Counter,
    pub(crate) refused: Counter,
    /// What it would have refused, were it not in shadow mode.
    pub(crate) shadow: Counter,
}

impl Decisions {
    /// The lockout has an empty `plan`.
    pub(crate) fn new(layer: Option<&str>, plan: &str, limit: &str) -> Self {
        let [admitted, refused, shadow] = ["admitted", "refused", "shadow"].map(|outcome| {
            register!(
                counter, describe_counter,
                "tower_quota_decisions_total", "Requests, by what each limit decided",
                "layer" => layer_label(layer), "plan" => plan, "limit" => limit, "outcome" => outcome
            )
        });
        Self { admitted, refused, shadow }
    }
}

pub(crate) fn units(layer: Option<&str>, plan: &str, limit: &str, unit: Option<&str>) -> Counter {
    register!(
        counter, describe_counter,
        "tower_quota_units_total", "Units that requests have been charged under each limit",
        "layer" => layer_label(layer), "plan" => plan, "limit" => limit, "unit" => unit.unwrap_or("requests")
    )
}

/// Stands for a series that would always be zero.
pub(crate) fn unreported() -> Counter {
    Counter::noop()
}

/// This one is looked up at each use, since it is rare and not every mistake has a Layer.
pub(crate) fn mistakes(layer: Option<&str>) -> Counter {
    register!(
        counter, describe_counter,
        "tower_quota_mistakes_total", "Times that a wiring mistake was met; the log names the fix",
        "layer" => layer_label(layer)
    )
}

pub(crate) fn locks(layer: Option<&str>) -> Counter {
    register!(
        counter, describe_counter,
        "tower_quota_locks_total", "Locks that addresses have earned on this instance",
        "layer" => layer_label(layer)
    )
}

fn layer_label(layer: Option<&str>) -> &str {
    layer.unwrap_or("unnamed")
}

/// Of the memory in a store of the kind `store`.
pub(crate) struct Occupancy {
    pub(crate) keys: facade::Gauge,
    pub(crate) evictions: Counter,
}

impl Occupancy {
    pub(crate) fn new(store: &str) -> Self {
        Self {
            keys: register!(
                gauge, describe_gauge,
                "tower_quota_store_keys", "Keys and addresses in memory, once for each limit",
                "store" => store
            ),
            evictions: register!(
                counter, describe_counter,
                "tower_quota_store_evictions_total", "Keys that were forgotten for want of room",
                "store" => store
            ),
        }
    }
}

/// Of the file or the servers behind a store.
#[cfg(any(feature = "persist", feature = "redis"))]
pub(crate) struct Health {
    pub(crate) errors: Counter,
    pub(crate) latency: facade::Histogram,
    down: facade::Gauge,
    /// This store's part of `down`, which all stores of its kind add to.
    own_down: u32,
}

#[cfg(any(feature = "persist", feature = "redis"))]
impl Health {
    pub(crate) fn new(store: &str) -> Self {
        Self {
            errors: register!(
                counter, describe_counter,
                "tower_quota_store_errors_total", "Connections, calls and writes that failed",
                "store" => store
            ),
            latency: register!(
                histogram, describe_histogram,
                "tower_quota_store_latency_seconds", "Round trips to Redis, or writes to the file",
                "store" => store
            ),
            down: register!(
                gauge, describe_gauge,
                "tower_quota_store_down", "Redis servers or files that cannot be used now",
                "store" => store
            ),
            own_down: 0,
        }
    }

    pub(crate) fn set_down(&mut self, down: u32) {
        self.down.increment(f64::from(down) - f64::from(self.own_down));
        self.own_down = down;
    }
}

#[cfg(any(feature = "persist", feature = "redis"))]
impl Drop for Health {
    fn drop(&mut self) {
        self.set_down(0);
    }
}

#[cfg(feature = "redis")]
pub(crate) fn fallbacks(layer: &str) -> Counter {
    register!(
        counter, describe_counter,
        "tower_quota_fallbacks_total", "Requests that got the outage mode's answer and not Redis's",
        "layer" => layer
    )
}

#[cfg(not(feature = "metrics"))]
mod facade {
    pub(crate) type Counter = Nothing;
    pub(crate) type Gauge = Nothing;
    #[cfg(any(feature = "persist", feature = "redis"))]
    pub(crate) type Histogram = Nothing;

    #[derive(Clone, Debug)]
    pub(crate) struct Nothing;

    impl Nothing {
        pub(crate) fn noop() -> Self {
            Self
        }

        #[inline(always)]
        pub(crate) fn increment<T>(&self, _: T) {}

        #[inline(always)]
        pub(crate) fn decrement<T>(&self, _: T) {}

        #[cfg(any(feature = "persist", feature = "redis"))]
        pub(crate) fn record<T>(&self, _: T) {}
    }
}
