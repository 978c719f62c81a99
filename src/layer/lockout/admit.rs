//! What a lockout does with a request on its way in.

use std::{fmt, sync::Arc};

use http::Request;

use super::{
    Locks,
    attempt::{Attempt, Facts},
    gate::{Arrival, Barred, Gate, QueueTicket, SlotGuard},
    guess::GuessReader,
    history::History,
    outcome::Predicates,
    warnings::Warnings,
};
use crate::{
    key::{
        Client, ClientAddr, Exemptions, NO_PEER_FIX, RequestHead, Resolver, has_forwarding_header,
    },
    layer::future::{Pending, Step},
    limit::Access,
    reply::{Caller, Cause, Protocol, Refusal, Responder},
    store::types::{Answer, Lookup},
    util::{digest::KeyDigest, metrics::Decisions, time::Now},
};

/// The state that all of a [`LockoutLayer`](super::LockoutLayer)'s services share.
pub(super) struct Lockout {
    pub(super) resolver: Resolver,
    pub(super) exemptions: Exemptions,
    pub(super) guesses: GuessReader,
    pub(super) predicates: Predicates,
    pub(super) locks: Locks,
    pub(super) gate: Arc<Gate>,
    pub(super) history: History,
    pub(super) responder: Arc<Responder>,
    pub(super) decisions: Decisions,
    pub(super) warnings: Warnings,
}

/// What a request has waited for.
pub(super) enum Wakeup {
    /// The store has said how the address stands.
    Lookup(Arc<Lockout>, Client, Lookup),
    /// The queue has come to it.
    Turn(Attempt, SlotGuard),
}

impl Wakeup {
    pub(super) fn resume<B>(self, request: &mut Request<B>) -> Step<Attempt> {
        match self {
            Self::Lookup(lockout, client, lookup) => {
                let (address, now) = (lockout.locks.digest(client.address), lockout.locks.now());
                lockout.admit_client(lookup, address, &client, request, now)
            }
            Self::Turn(mut attempt, slot) => {
                attempt.facts.admitted = attempt.lockout.locks.now().tick;
                pass_gate(attempt, slot.renew(), true, request)
            }
        }
    }
}

impl Lockout {
    #[inline(always)]
    pub(super) fn admit<B>(self: &Arc<Self>, whole: &mut Request<B>) -> Step<Attempt> {
        let request = RequestHead::of(whole);
        if self.exemptions.covers_request(request) {
            return Step::Forward(None);
        }
        let now = self.locks.now();
        let Some(client) = self.resolver.client(request) else {
            return self.refuse_miswired(NO_PEER_FIX, request);
        };
        if self.exemptions.covers_client(&client) {
            return Step::Forward(None);
        }
        if client.is_trusted {
            self.warn_if_not_forwarded(client.address, request);
            return Step::Forward(None);
        }

        let address = self.locks.digest(client.address);
        let lookup = match self.locks.look_up((address, client.address), now) {
            Answer::Now(lookup) => lookup,
            // Shadow mode delays nobody. It goes by what is known so far.
            Answer::Later(_) if self.locks.is_shadow() => Lookup::Known,
            Answer::Later(lookup) => {
                let lockout = Arc::clone(self);
                let answer =
                    Box::pin(async move { Ok(Wakeup::Lookup(lockout, client, lookup.await)) });
                return Step::Wait(Pending { answer, keeps_service_ready: true });
            }
        };
        self.admit_client(lookup, address, &client, whole, now)
    }

    #[inline(always)]
    fn admit_client<B>(
        self: &Arc<Self>,
        lookup: Lookup,
        address: KeyDigest,
        client: &Client,
        whole: &mut Request<B>,
        now: Now,
    ) -> Step<Attempt> {
        let request = RequestHead::of(whole);
        match lookup {
            Lookup::Known => {}
            Lookup::FailClosed if !self.locks.is_shadow() => {
                return self.halt(Barred::UNAVAILABLE, client.address, request);
            }
            Lookup::FailOpen | Lookup::FailClosed => return Step::Forward(None),
        }
        let guess = match self.guesses.read(request, address) {
            Ok(guess) => guess,
            Err(fix) => return self.refuse_miswired(fix, request),
        };
        // These come before the store is locked, so that all are fetched from memory at once.
        let (is_proven, epoch) = (self.history.is_proven(&guess), self.history.epoch(address));
        let access = self.locks.access(address, now);
        let facts = Facts {
            address: client.address,
            guess,
            admitted: now.tick,
            epoch,
            is_proven,
            is_read_only: request.method().is_safe(),
            looks_like_proxy: !is_proven
                && client.is_direct
                && has_forwarding_header(request.headers()),
        };
        let protocol = Protocol::of(request);
        let attempt = || Attempt { lockout: Arc::clone(self), facts, protocol, held: None };
        match access {
            Access::Locked { wait } if self.locks.is_shadow() => {
                self.decisions.shadow.increment(1);
                self.responder.note_shadow_lock(
                    wait,
                    &Caller::of(request, Some(client.address)),
                    now.tick,
                );
            }
            Access::Locked { wait } => {
                return self.halt(Barred::locked(wait), client.address, request);
            }
            Access::Open { failures_left: 1.., .. } if is_proven || guess.is_anonymous() => {
                self.decisions.admitted.increment(1);
            }
            _ if self.locks.is_shadow() => self.decisions.admitted.increment(1),
            _ => {
                return pass_gate(
                    attempt(),
                    self.gate.enter(address, guess.credential()),
                    false,
                    whole,
                );
            }
        }
        Step::Forward(Some(attempt()))
    }

    /// Makes the refusal that goes out in a response's place.
    #[cold]
    pub(super) fn withhold(&self, address: ClientAddr) -> Refusal {
        let caller = Caller { address: Some(address), ..Caller::of_task() };
        self.responder.refuse(Cause::Withheld, None, caller, self.locks.now().tick)
    }

    #[cold]
    fn halt(&self, barred: Barred, client: ClientAddr, request: RequestHead<'_>) -> Step<Attempt> {
        Step::Refuse(self.refuse(barred, Caller::of(request, Some(client))))
    }

    fn refuse(&self, Barred { cause, wait }: Barred, caller: Caller) -> Refusal {
        self.decisions.refused.increment(1);
        let now = self.locks.now();
        self.responder.refuse(cause, Some(wait), caller, now.tick).dated(now.unix)
    }

    /// A proxy that names no clients turns the lockout off. Its health checks have no credential.
    #[inline(never)]
    fn warn_if_not_forwarded(&self, proxy: ClientAddr, request: RequestHead<'_>) {
        self.warnings.proxy_named_nobody(proxy, || {
            let header = self.resolver.missing_header(request)?;
            let guess = self.guesses.read(request, self.locks.digest(proxy)).ok()?;
            (!guess.is_anonymous()).then_some(header)
        });
    }

    #[cold]
    fn refuse_miswired(&self, fix: &str, request: RequestHead<'_>) -> Step<Attempt> {
        self.responder.log.name_the_fix(fix);
        if self.locks.is_shadow() {
            return Step::Forward(None);
        }
        let caller = Caller::of(request, None);
        let refusal =
            self.responder.refuse(Cause::Misconfigured, None, caller, self.locks.now().tick);
        Step::Refuse(refusal)
    }
}

/// Does what the gate has said of a request.
#[inline(never)]
fn pass_gate<B>(
    mut attempt: Attempt,
    entry: Arrival,
    has_queued: bool,
    request: &mut Request<B>,
) -> Step<Attempt> {
    let client = attempt.facts.address;
    match entry {
        Arrival::Now(Ok(slot)) => {
            attempt.hold(slot, has_queued, request.extensions_mut());
            Step::Forward(Some(attempt))
        }
        Arrival::Now(Err(barred)) => attempt.lockout.halt(barred, client, RequestHead::of(request)),
        Arrival::Queued(ticket) => {
            let caller = Caller::of(RequestHead::of(request), Some(client));
            let answer = Box::pin(async move {
                match await_turn(&attempt.lockout.locks, ticket, client).await {
                    Ok(slot) => Ok(Wakeup::Turn(attempt, slot)),
                    Err(barred) => Err(attempt.lockout.refuse(barred, caller)),
                }
            });
            Step::Wait(Pending { answer, keeps_service_ready: false })
        }
    }
}

/// Waits for a slot in the gate, and then for any news of the address from other instances.
async fn await_turn(
    locks: &Locks,
    ticket: QueueTicket,
    client: ClientAddr,
) -> Result<SlotGuard, Barred> {
    let slot = ticket.wait().await?;
    match locks.look_up((locks.digest(client), client), locks.now()).get().await {
        Lookup::Known | Lookup::FailOpen => Ok(slot),
        Lookup::FailClosed => Err(Barred::UNAVAILABLE),
    }
}

impl fmt::Debug for Lockout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lockout")
            .field("client_ip", &self.resolver)
            .field("locks", &self.locks)
            .finish_non_exhaustive()
    }
}
