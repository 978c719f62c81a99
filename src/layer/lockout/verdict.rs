//! Whether a response counts as a failure, and whether the caller may see it.
//!
//! Every allowance for honest callers is a door for a guesser, so all of them are decided here, by
//! one function that has no state.

/// All that the decision rests on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) outcome: Outcome,
    pub(super) sent: Sent,
    /// The address has earned a lock since the request was let in.
    pub(super) is_locked: bool,
    /// Auth has accepted the credential on this route, and nothing has put that in doubt.
    pub(super) is_proven: bool,
    /// The route has been served without a credential. It is public, or it goes by something that
    /// the lockout cannot see, so its answers say nothing about the credential.
    pub(super) is_route_open: bool,
}

/// What a response says about the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// A 2xx, or gRPC `OK`.
    Success,
    /// A redirect after a form is sent, which is how a login page says yes.
    SeeOther,
    /// A 401, or gRPC `UNAUTHENTICATED`.
    Unauthorized(Challenge),
    /// A response that an `also_count` predicate picked.
    Flagged,
    /// Anything else, and whatever an `ignore` predicate picked.
    Other,
}

/// What a 401's `WWW-Authenticate` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Challenge {
    Absent,
    Plain,
    /// The credential was good, and has expired.
    Expired,
    /// Digest's nonce is too old, and the password was right.
    Stale,
}

/// What the request carried, with what is remembered of that.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sent {
    /// No credential and no body.
    Nothing {
        /// A request with the same query, cookies and custom headers has had its challenge counted.
        is_repeat: bool,
    },
    /// Something that cannot be compared with other requests, such as a body.
    Unseen,
    Credential(Accepted, Grace),
}

/// Where this address has had a credential accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Accepted {
    Never,
    Elsewhere,
    OnThisRoute,
}

/// The time in which an expired credential's failures are forgiven. A credential gets only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Grace {
    Unused,
    Running,
    Over,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The response is shown, and does not count.
    Pass,
    /// It is shown, and counts.
    Count,
    /// It is shown and counts, and the same challenge will not count again.
    FirstChallenge,
    /// It is shown, and is part of the credential's grace.
    Expiry { counts: bool },
    /// It is replaced with a fixed 503, and does not count.
    Withhold,
}

pub(super) fn judge(case: Case) -> Verdict {
    let Case { outcome, sent, is_locked, is_proven, is_route_open } = case;
    if is_locked {
        let is_news = !is_proven || is_route_open || outcome.is_failure();
        return if is_news { Verdict::Withhold } else { Verdict::Pass };
    }
    let Outcome::Unauthorized(challenge) = outcome else {
        return if outcome == Outcome::Flagged { Verdict::Count } else { Verdict::Pass };
    };
    match (sent, challenge) {
        (_, Challenge::Stale) => Verdict::Pass,
        (Sent::Nothing { .. }, Challenge::Absent) | (Sent::Unseen, _) => Verdict::Count,
        (Sent::Nothing { is_repeat: true }, _) => Verdict::Pass,
        (Sent::Nothing { is_repeat: false }, _) => Verdict::FirstChallenge,
        (Sent::Credential(..), _) if is_route_open => Verdict::Count,
        (Sent::Credential(_, Grace::Over), _) => Verdict::Count,
        (Sent::Credential(_, Grace::Running) | Sent::Credential(Accepted::OnThisRoute, _), _) => {
            Verdict::Expiry { counts: false }
        }
        // Junk can be accepted by a public route, so this must not be a free guess.
        (Sent::Credential(Accepted::Elsewhere, _), _) | (_, Challenge::Expired) => {
            Verdict::Expiry { counts: true }
        }
        (Sent::Credential(Accepted::Never, _), _) => Verdict::Count,
    }
}

impl Outcome {
    pub(super) fn is_failure(self) -> bool {
        matches!(self, Self::Unauthorized(_) | Self::Flagged)
    }
}

impl Verdict {
    pub(super) fn counts(self) -> bool {
        matches!(self, Self::Count | Self::FirstChallenge | Self::Expiry { counts: true })
    }
}

#[cfg(test)]
mod tests {
    use super::{
        Accepted::*,
        Challenge::*,
        Grace::*,
        Outcome::*,
        Sent::{Credential, Nothing, Unseen},
        Verdict::*,
        *,
    };

    const FREE: Verdict = Expiry { counts: false };
    const ONCE: Verdict = Expiry { counts: true };

    #[test]
    fn address_that_is_not_locked() {
        // The verdicts are for a route that needs a credential, and then for an open one.
        let table = [
            (Success, Unseen, Pass, Pass),
            (SeeOther, Unseen, Pass, Pass),
            (Other, Credential(Never, Unused), Pass, Pass),
            (Flagged, Nothing { is_repeat: true }, Count, Count),
            (Flagged, Credential(OnThisRoute, Running), Count, Count),
            (Unauthorized(Absent), Nothing { is_repeat: false }, Count, Count),
            (Unauthorized(Absent), Nothing { is_repeat: true }, Count, Count),
            (Unauthorized(Plain), Nothing { is_repeat: false }, FirstChallenge, FirstChallenge),
            (Unauthorized(Plain), Nothing { is_repeat: true }, Pass, Pass),
            (Unauthorized(Plain), Unseen, Count, Count),
            (Unauthorized(Expired), Unseen, Count, Count),
            (Unauthorized(Stale), Credential(Never, Unused), Pass, Pass),
            (Unauthorized(Absent), Credential(Never, Unused), Count, Count),
            (Unauthorized(Plain), Credential(Never, Unused), Count, Count),
            (Unauthorized(Expired), Credential(Never, Unused), ONCE, Count),
            (Unauthorized(Absent), Credential(Elsewhere, Unused), ONCE, Count),
            (Unauthorized(Absent), Credential(OnThisRoute, Unused), FREE, Count),
            (Unauthorized(Expired), Credential(OnThisRoute, Unused), FREE, Count),
            (Unauthorized(Absent), Credential(Never, Running), FREE, Count),
            (Unauthorized(Expired), Credential(OnThisRoute, Over), Count, Count),
        ];
        for (outcome, sent, on_closed, on_open) in table {
            for is_proven in [false, true] {
                let on = |is_route_open| {
                    judge(Case { outcome, sent, is_locked: false, is_proven, is_route_open })
                };
                assert_eq!((on(false), on(true)), (on_closed, on_open), "{outcome:?} {sent:?}");
            }
        }
    }

    #[test]
    fn address_that_has_earned_a_lock() {
        // The verdict is for a proven credential on a route that needs one. Nothing else is shown.
        let table = [
            (Success, Pass),
            (SeeOther, Pass),
            (Other, Pass),
            (Flagged, Withhold),
            (Unauthorized(Absent), Withhold),
            (Unauthorized(Expired), Withhold),
            (Unauthorized(Stale), Withhold),
        ];
        for (outcome, verdict) in table {
            for sent in [Nothing { is_repeat: true }, Unseen, Credential(OnThisRoute, Running)] {
                let of = |is_proven, is_route_open| {
                    judge(Case { outcome, sent, is_locked: true, is_proven, is_route_open })
                };
                assert_eq!(of(true, false), verdict, "{outcome:?} {sent:?}");
                assert_eq!([of(true, true), of(false, true), of(false, false)], [Withhold; 3]);
            }
        }
    }
}
