//! The reasons for a refusal, and the words and codes for each.

use http::StatusCode;

use super::grpc::GrpcCode;
use crate::{
    limit::{Class, Fit},
    util::time::{Micros, SECOND},
};

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// A window or bucket is spent for now: 429 `RATE_LIMIT_EXCEEDED`.
    RateLimit,
    /// The address is locked out, or has too many credentials waiting to be tried:
    /// 429 `RATE_LIMIT_EXCEEDED`.
    Lockout,
    /// The key has too many requests in flight: 429 `CONCURRENCY_LIMIT_EXCEEDED`.
    Concurrency,
    /// The day's or month's cap is spent: 429 `USAGE_CAPPED`.
    UsageCap,
    /// The balance cannot pay for the request: 402 `INSUFFICIENT_CREDITS`.
    InsufficientCredits,
    /// The store cannot keep a charge to a cap, credits or a slot: 503 `LIMITER_UNAVAILABLE`.
    Unavailable,
    /// The request costs more than a limit can ever hold: 429 `COST_EXCEEDS_LIMIT`.
    CostExceedsLimit,
    /// The request has different copies of its credential: 400 `CONFLICTING_CREDENTIALS`.
    ConflictingCredentials,
    /// The server gave the Layer no peer address or key extension, or named a scope, unit or limit
    /// that does not exist: 500 `LIMITER_MISCONFIGURED`. The log names the fix.
    Misconfigured,
    /// The address earned a lock while this request was in progress, and its response could have
    /// told a guesser something: 503 `RESPONSE_WITHHELD`. The handler may have run.
    Withheld,
    /// The path can be read in ways that cannot all be charged: 400 `AMBIGUOUS_PATH`.
    AmbiguousPath,
}

/// None of these strings needs escaping in JSON or in `grpc-message`.
pub(super) struct Wording {
    pub(super) status: StatusCode,
    pub(super) grpc: GrpcCode,
    pub(super) code: &'static str,
    pub(super) title: &'static str,
    pub(super) detail: &'static str,
}

impl Cause {
    /// In the order of their discriminants.
    pub(super) const ALL: [Cause; 11] = [
        Self::RateLimit,
        Self::Lockout,
        Self::Concurrency,
        Self::UsageCap,
        Self::InsufficientCredits,
        Self::Unavailable,
        Self::CostExceedsLimit,
        Self::ConflictingCredentials,
        Self::Misconfigured,
        Self::Withheld,
        Self::AmbiguousPath,
    ];

    /// The `code` of the problem document, such as `RATE_LIMIT_EXCEEDED`.
    pub fn code(self) -> &'static str {
        self.wording().code
    }

    /// What to tell a caller whom a limit of `class` refuses, and how long to have it wait.
    pub(super) fn of(class: Class, fit: Fit) -> (Self, Option<Micros>) {
        match (fit, class) {
            (Fit::Now | Fit::Unknown, _) => (Self::Unavailable, Some(SECOND)),
            (_, Class::Credits) => (Self::InsufficientCredits, None),
            (Fit::Never, _) => (Self::CostExceedsLimit, None),
            (Fit::After(wait), Class::Rate) => (Self::RateLimit, Some(wait)),
            (Fit::After(wait), Class::Concurrency) => (Self::Concurrency, Some(wait)),
            (Fit::After(wait), Class::Cap) => (Self::UsageCap, Some(wait)),
        }
    }

    pub(super) const fn wording(self) -> Wording {
        match self {
            Self::RateLimit => Wording {
                status: StatusCode::TOO_MANY_REQUESTS,
                grpc: GrpcCode::RESOURCE_EXHAUSTED,
                code: "RATE_LIMIT_EXCEEDED",
                title: "Rate limit exceeded",
                detail: "Too many requests. Wait, and then try again.",
            },
            Self::Lockout => Wording {
                detail: "Too many attempts to authenticate from this address. Wait, and then try again.",
                ..Self::RateLimit.wording()
            },
            Self::Concurrency => Wording {
                code: "CONCURRENCY_LIMIT_EXCEEDED",
                title: "Concurrency limit exceeded",
                detail: "Too many requests are in progress. Try again when one has finished.",
                ..Self::RateLimit.wording()
            },
            Self::UsageCap => Wording {
                code: "USAGE_CAPPED",
                title: "Usage cap reached",
                detail: "This request would pass the usage cap for the current period.",
                ..Self::RateLimit.wording()
            },
            Self::InsufficientCredits => Wording {
                status: StatusCode::PAYMENT_REQUIRED,
                grpc: GrpcCode::RESOURCE_EXHAUSTED,
                code: "INSUFFICIENT_CREDITS",
                title: "Insufficient credits",
                detail: "The balance does not cover this request. Add credits, and then try again.",
            },
            Self::Unavailable => Wording {
                status: StatusCode::SERVICE_UNAVAILABLE,
                grpc: GrpcCode::UNAVAILABLE,
                code: "LIMITER_UNAVAILABLE",
                title: "Limiter unavailable",
                detail: "Usage cannot be recorded at the moment. Try again shortly.",
            },
            Self::CostExceedsLimit => Wording {
                code: "COST_EXCEEDS_LIMIT",
                title: "Cost exceeds limit",
                detail: "This request costs more than the limit allows. Waiting will not help.",
                ..Self::RateLimit.wording()
            },
            Self::ConflictingCredentials => Wording {
                status: StatusCode::BAD_REQUEST,
                grpc: GrpcCode::INVALID_ARGUMENT,
                code: "CONFLICTING_CREDENTIALS",
                title: "Conflicting credentials",
                detail: "The request has different copies of its credential. Send only one.",
            },
            Self::Withheld => Wording {
                code: "RESPONSE_WITHHELD",
                title: "Response withheld",
                detail: "This address was locked out while the request was in progress. The request may have been carried out.",
                ..Self::Unavailable.wording()
            },
            Self::AmbiguousPath => Wording {
                code: "AMBIGUOUS_PATH",
                title: "Ambiguous path",
                detail: "The path can be read as more than one route. Send it without dot segments, extra slashes or needless escapes.",
                ..Self::ConflictingCredentials.wording()
            },
            Self::Misconfigured => Wording {
                status: StatusCode::INTERNAL_SERVER_ERROR,
                grpc: GrpcCode::INTERNAL,
                code: "LIMITER_MISCONFIGURED",
                title: "Limiter misconfigured",
                detail: "The server has set up its limits wrongly. Its log names the fix.",
            },
        }
    }
}
