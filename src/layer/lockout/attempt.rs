//! A request that has been let in, until auth's verdict on it is known.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use http::{Extensions, HeaderMap, Request, Response};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{
    Lockout,
    admit::Wakeup,
    gate::SlotGuard,
    guess::{Guess, Kind},
    history::Epoch,
    verdict::{Case, Outcome, Verdict, judge},
};
use crate::{
    key::ClientAddr,
    layer::future::{OnResponse, Step},
    reply::{BodyGuard, Guard, Protocol, Refusal, Rejection, Status, error_trailers},
    util::time::{Micros, Tick},
};

pub(super) struct Attempt {
    pub(super) lockout: Arc<Lockout>,
    pub(super) facts: Facts,
    pub(super) protocol: Protocol,
    /// It is there if the request came through the gate.
    pub(super) held: Option<Arc<Held>>,
}

/// What was known of a request when it went in.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub(super) address: ClientAddr,
    pub(super) guess: Guess,
    pub(super) admitted: Tick,
    pub(super) epoch: Epoch,
    pub(super) is_proven: bool,
    pub(super) is_read_only: bool,
    /// The peer is not trusted, but sent a header that a proxy would.
    pub(super) looks_like_proxy: bool,
}

/// The part of an attempt that an [`AuthenticatedLayer`](super::AuthenticatedLayer) can reach.
pub(super) struct Held {
    lockout: Arc<Lockout>,
    facts: Facts,
    slot: Mutex<Option<SlotGuard>>,
    has_queued: bool,
    is_accepted: AtomicBool,
}

/// The lockouts that await a verdict on a request. They are held weakly, so that a lockout knows
/// of a hang-up even if the request lives on.
#[derive(Clone, Default)]
pub(super) struct Listeners(SmallVec<Weak<Held>, 1>);

/// A gRPC call whose status will come in its trailers.
struct Stream {
    attempt: Attempt,
    has_sent_data: bool,
}

impl Attempt {
    /// Records that the request has come through the gate, and lets an
    /// [`AuthenticatedLayer`](super::AuthenticatedLayer) give its verdict.
    pub(super) fn hold(&mut self, slot: SlotGuard, has_queued: bool, extensions: &mut Extensions) {
        let lockout = Arc::clone(&self.lockout);
        lockout.decisions.admitted.increment(1);
        let (facts, slot) = (self.facts, Mutex::new(Some(slot)));
        let is_accepted = AtomicBool::new(false);
        let held = Arc::new(Held { lockout, facts, slot, has_queued, is_accepted });
        extensions.get_or_insert_default::<Listeners>().0.push(Arc::downgrade(&held));
        self.held = Some(held);
    }

    fn outcome<B>(&self, status: Option<Status>, response: &mut Response<B>) -> Option<Outcome> {
        self.lockout.predicates.outcome(status, response, self.facts.is_read_only)
    }

    /// Predicates see a late gRPC status as they would one that came in the headers.
    fn outcome_of_trailers(&self, trailers: HeaderMap) -> Outcome {
        let (status, mut response) = (Status::of_trailers(&trailers), Response::new(()));
        *response.headers_mut() = trailers;
        self.outcome(status, &mut response).unwrap_or(Outcome::Other)
    }

    /// Fails if the response must be withheld.
    fn settle(&self, outcome: Outcome, keeps_slot: bool) -> Result<(), Refusal> {
        let held = self.held.as_deref();
        let is_accepted = held.is_some_and(|held| held.is_accepted.load(Relaxed));
        let facts = Facts { is_proven: self.facts.is_proven || is_accepted, ..self.facts };
        let verdict = self.lockout.judge(&facts, outcome);
        // The slot is freed only now, so that the next in the queue meets the new count.
        if let Some(held) = held.filter(|_| !keeps_slot) {
            held.free_slot();
            if held.has_queued
                && !is_accepted
                && matches!(outcome, Outcome::Success | Outcome::SeeOther)
            {
                self.lockout.warnings.valid_request_queued();
            }
        }
        match verdict {
            Verdict::Withhold if !self.lockout.locks.is_shadow() => {
                Err(self.lockout.withhold(facts.address))
            }
            _ => Ok(()),
        }
    }
}

impl OnResponse for Attempt {
    type Answer = Wakeup;

    fn resume<B>(answer: Wakeup, request: &mut Request<B>) -> Step<Self> {
        answer.resume(request)
    }

    #[inline]
    fn on_routine<B>(&self, response: &mut Response<B>) -> bool {
        let Lockout { history, predicates, .. } = &*self.lockout;
        let Facts { guess, is_proven, epoch, .. } = &self.facts;
        predicates.also_count.is_empty()
            && Status::of(response).is_some_and(|status| status != Status::UNAUTHORIZED)
            && history.is_current(*epoch)
            && (*is_proven || guess.is_anonymous() && history.is_route_open(guess))
    }

    #[inline(never)]
    fn on_response<B>(
        self,
        response: &mut Response<B>,
        _has_ended: bool,
    ) -> Result<Option<Guard>, Rejection> {
        let outcome = self.outcome(Status::of(response), response);
        // The message that holds a login may not have been sent yet.
        let keeps_slot = outcome.is_none() && self.facts.guess.kind == Kind::Unique;
        self.settle(outcome.unwrap_or(Outcome::Other), keeps_slot)
            .map_err(|refusal| refusal.in_place_of_response(self.protocol))?;
        Ok(outcome.is_none().then(|| Guard::new(Stream { attempt: self, has_sent_data: false })))
    }

    #[cold]
    fn on_error<E: 'static>(self, error: &E) -> Result<(), Rejection> {
        let outcome = match error_trailers(error) {
            Some(trailers) => self.outcome_of_trailers(trailers),
            None => Outcome::Other,
        };
        self.settle(outcome, false).map_err(|it| it.in_place_of_response(self.protocol))
    }
}

impl Lockout {
    /// Judges a response, counts it if it counts, and learns from it.
    fn judge(self: &Arc<Self>, facts: &Facts, outcome: Outcome) -> Verdict {
        let Self { history, locks, .. } = &**self;
        let Facts { guess, epoch, admitted, .. } = facts;
        let address = locks.digest(facts.address);

        let judging = history.lock(*epoch);
        let now = locks.now();
        let has_proof = facts.is_proven || history.is_proven(guess);
        let is_locked = (outcome.is_failure() || !history.is_current(*epoch))
            && locks.access(address, now).is_locked_since(*admitted);
        let verdict = judge(Case {
            outcome,
            sent: history.sent(guess, has_proof, now.tick),
            is_locked,
            is_proven: has_proof && !history.is_in_doubt(address, *admitted),
            is_route_open: history.is_route_open(guess),
        });
        history.record(guess, outcome, verdict, now.tick);
        if !outcome.is_failure() || !(verdict.counts() || verdict == Verdict::Withhold) {
            return verdict;
        }

        if has_proof {
            history.doubt(address, now.tick);
        }
        let (lockout, facts) = (Arc::clone(self), *facts);
        let later = move |cooldown| lockout.on_counted(&facts, cooldown);
        let cooldown =
            verdict.counts().then(|| locks.count_failure(facts.address, *admitted, later));
        history.end_epoch(*epoch);
        // What follows may log, and so must not hold up other addresses.
        drop(judging);
        locks.report_room(now.tick);
        if let Some(cooldown @ Some(_)) = cooldown {
            self.on_counted(&facts, cooldown);
        }
        verdict
    }

    /// The store has a failure in its count, and `cooldown` is that of any lock which it earned.
    fn on_counted(&self, facts: &Facts, cooldown: Option<Micros>) {
        self.gate.review(self.locks.digest(facts.address));
        if let Some(cooldown) = cooldown {
            self.locks.report_lock(facts.address, cooldown);
            if facts.looks_like_proxy {
                self.warnings.proxy_locked(facts.address, self.locks.now().tick);
            }
        }
    }
}

impl BodyGuard for Stream {
    /// A stream's first frame gives the verdict away as a status would.
    fn on_frame(&mut self, trailers: Option<&HeaderMap>) -> Option<HeaderMap> {
        let was_answered = self.has_sent_data;
        self.has_sent_data = true;
        let outcome = match trailers {
            Some(trailers) => self.attempt.outcome_of_trailers(trailers.clone()),
            None if was_answered => return None,
            None => Outcome::Other,
        };
        let refusal = self.attempt.settle(outcome, false).err();
        refusal.filter(|_| !was_answered).map(|refusal| refusal.grpc_headers(None))
    }
}

impl Listeners {
    /// Tells each lockout that auth has accepted the request.
    pub(super) fn accept(self) {
        for held in self.0.iter().filter_map(Weak::upgrade) {
            let verdict = held.lockout.judge(&held.facts, Outcome::Success);
            held.is_accepted.store(verdict == Verdict::Pass, Relaxed);
            held.free_slot();
        }
    }
}

impl Held {
    fn free_slot(&self) {
        let slot = self.slot.lock().take();
        drop(slot);
    }
}

/// A slot that is still here had no verdict: the caller hung up, and auth may still be at work.
impl Drop for Held {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.get_mut().take() {
            slot.abandon();
        }
    }
}
