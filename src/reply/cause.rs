//! The reasons for a refusal, and the words and codes for each.

use http::StatusCode;

use super::GrpcCode;

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// A window or bucket is spent for now: 429 `RATE_LIMIT_EXCEEDED`.
    RateLimit,
    /// The address is locked out, or has too many credentials waiting to be tried:
    /// 429 `RATE_LIMIT_EXCEEDED`.
    Lockout,
    /// The request costs more than a limit can ever hold: 429 `COST_EXCEEDS_LIMIT`.
    CostExceedsLimit,
    /// The request has different copies of its credential: 400 `CONFLICTING_CREDENTIALS`.
    ConflictingCredentials,
    /// The server gave the Layer no peer address or key extension: 500 `LIMITER_MISCONFIGURED`.
    /// The log names the fix.
    Misconfigured,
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
    pub(super) const ALL: [Cause; 5] = [
        Self::RateLimit,
        Self::Lockout,
        Self::CostExceedsLimit,
        Self::ConflictingCredentials,
        Self::Misconfigured,
    ];

    /// The `code` of the problem document, such as `RATE_LIMIT_EXCEEDED`.
    pub fn code(self) -> &'static str {
        self.wording().code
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
            Self::Misconfigured => Wording {
                status: StatusCode::INTERNAL_SERVER_ERROR,
                grpc: GrpcCode::INTERNAL,
                code: "LIMITER_MISCONFIGURED",
                title: "Limiter misconfigured",
                detail: "The server cannot tell who is calling. Its log names the fix.",
            },
        }
    }
}
