//! Reading what a response says about the caller: its status, its challenge and the user's predicates.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
};

use http::{HeaderMap, Response, header::WWW_AUTHENTICATE, response::Parts};
use http_auth::{ChallengeParser, ChallengeRef};

use super::verdict::{Challenge, Outcome};
use crate::reply::Status;

type Predicate = Box<dyn Fn(&Parts) -> bool + Send + Sync>;

/// The user's changes to what counts as a failure.
#[derive(Default)]
pub(super) struct Predicates {
    pub(super) also_count: Vec<Predicate>,
    pub(super) ignore: Vec<Predicate>,
}

impl Predicates {
    /// `status` is `None` while a gRPC status is still to come, and so is the outcome unless a
    /// predicate decides it.
    pub(super) fn outcome<B>(
        &self,
        status: Option<Status>,
        response: &mut Response<B>,
        is_read_only: bool,
    ) -> Option<Outcome> {
        let is_unauthorized = status == Some(Status::UNAUTHORIZED);
        let is_success = status.is_none_or(Status::is_success);
        // A predicate that panics cannot excuse a failure, and cannot clear a response that is not
        // a success.
        if !is_unauthorized && !any(&self.also_count, response, !is_success) {
            return status.map(|status| match status {
                _ if status.is_success() => Outcome::Success,
                _ if status.is_redirect() && !is_read_only => Outcome::SeeOther,
                _ => Outcome::Other,
            });
        }
        Some(match (any(&self.ignore, response, false), is_unauthorized) {
            (true, _) => Outcome::Other,
            (false, true) => Outcome::Unauthorized(challenge(response.headers())),
            (false, false) => Outcome::Flagged,
        })
    }
}

/// Predicates take a response's head, which can be had only by taking the response apart.
fn any<B>(predicates: &[Predicate], response: &mut Response<B>, on_panic: bool) -> bool {
    if predicates.is_empty() {
        return false;
    }
    let (mut head, ()) = Response::new(()).into_parts();
    (head.status, head.version) = (response.status(), response.version());
    let mut swap = |head: &mut Parts| {
        mem::swap(&mut head.headers, response.headers_mut());
        mem::swap(&mut head.extensions, response.extensions_mut());
    };
    swap(&mut head);
    let holds = |test: &Predicate| catch_unwind(AssertUnwindSafe(|| test(&head)));
    let is_picked = predicates.iter().any(|test| holds(test).unwrap_or(on_panic));
    swap(&mut head);
    is_picked
}

/// Of several challenges, the one that says most.
fn challenge(headers: &HeaderMap) -> Challenge {
    let of_line = |line: &str| {
        let challenges = ChallengeParser::new(line).map_while(Result::ok);
        challenges.map(|it| meaning(&it)).max().unwrap_or(Challenge::Plain)
    };
    let lines = headers.get_all(WWW_AUTHENTICATE).into_iter().filter(|line| !line.is_empty());
    lines.map(|line| of_line(line.to_str().unwrap_or(""))).max().unwrap_or(Challenge::Absent)
}

fn meaning(challenge: &ChallengeRef<'_>) -> Challenge {
    let values = |name| {
        let named = challenge.params.iter().filter(move |(key, _)| key.eq_ignore_ascii_case(name));
        named.map(|(_, value)| value.as_escaped().to_ascii_lowercase())
    };
    // "Invalid or expired" is what many servers say to every wrong token.
    let says_expired = |text: String| {
        let mut words = text.split(|letter: char| !letter.is_ascii_alphabetic());
        text.contains("expired") && !text.contains("/expired") && !words.any(|word| word == "or")
    };
    if challenge.scheme.eq_ignore_ascii_case("digest") && values("stale").any(|it| it == "true") {
        Challenge::Stale
    } else if values("error").chain(values("error_description")).any(says_expired) {
        Challenge::Expired
    } else {
        Challenge::Plain
    }
}
