//! What a lockout does with a request on its way in.

use std::{fmt, sync::Arc};

use super::{
    attempt::{Attempt, Facts},
    gate::{Barred, Entry, Gate, QueueTicket, SlotGuard},
    guess::GuessReader,
    history::History,
    outcome::Predicates,
    warnings::Warnings,
};
use crate::{
    Cause, ClientAddr, KeyDigest, Locks, Refusal, RequestHead, RequestId,
    decision::{Answer, Footing, Wait},
    key::{Client, Exemptions, NO_PEER_FIX, Resolver, has_forwarding_header},
    limit::Access,
    metrics::Decisions,
    reply::{Protocol, Subject, Voice},
    time::Now,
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
    pub(super) voice: Arc<Voice>,
    pub(super) decisions: Decisions,
    pub(super) warnings: Warnings,
}

/// Why a request does not go straight in. Boxed, since the others would pay to move it.
pub(super) enum Halt {
    /// The store has yet to say how the address stands.
    Asked(Question),
    Queued(Attempt, QueueTicket),
    Refused(Refusal),
}

/// A request that is exempt is no attempt.
pub(super) type Admission = Result<Option<Attempt>, Box<Halt>>;

pub(super) struct Question {
    lockout: Arc<Lockout>,
    client: Client,
    pub(super) footing: Wait<Footing>,
}

impl Question {
    /// Carries on with the request, now that the store has answered.
    pub(super) fn resume(&self, footing: Footing, request: RequestHead<'_>) -> Admission {
        let Self { lockout, client, .. } = self;
        let address = lockout.locks.digest(client.address);
        lockout.admit_client(footing, address, client, request, lockout.locks.now())
    }
}

impl Lockout {
    #[inline(always)]
    pub(super) fn admit(self: &Arc<Self>, request: RequestHead<'_>) -> Admission {
        if self.exemptions.covers_request(request) {
            return Ok(None);
        }
        let now = self.locks.now();
        let Some(client) = self.resolver.client(request) else {
            return self.refuse_miswired(NO_PEER_FIX, request);
        };
        if self.exemptions.covers_client(&client) {
            return Ok(None);
        }
        if client.is_trusted {
            self.warn_if_not_forwarded(client.address, request);
            return Ok(None);
        }

        let address = self.locks.digest(client.address);
        let footing = match self.locks.look_up((address, client.address), now) {
            Answer::Now(footing) => footing,
            // Shadow mode delays nobody. It goes by what is known so far.
            Answer::Later(_) if self.locks.is_shadow() => Footing::Record,
            Answer::Later(footing) => {
                let question = Question { lockout: Arc::clone(self), client, footing };
                return Err(Box::new(Halt::Asked(question)));
            }
        };
        self.admit_client(footing, address, &client, request, now)
    }

    #[inline(always)]
    fn admit_client(
        self: &Arc<Self>,
        footing: Footing,
        address: KeyDigest,
        client: &Client,
        request: RequestHead<'_>,
        now: Now,
    ) -> Admission {
        match footing {
            Footing::Record => {}
            Footing::None if !self.locks.is_shadow() => {
                return self.halt(Barred::UNAVAILABLE, client.address, request);
            }
            Footing::Trust | Footing::None => return Ok(None),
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
                self.voice.note_shadow_lock(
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
            _ => return self.enter_gate(attempt(), address, request),
        }
        Ok(Some(attempt()))
    }

    #[inline(never)]
    fn enter_gate(
        &self,
        mut attempt: Attempt,
        address: KeyDigest,
        request: RequestHead<'_>,
    ) -> Admission {
        match self.gate.enter(address, attempt.facts.guess.credential()) {
            Entry::Now(Ok(slot)) => {
                attempt.hold(slot, false);
                Ok(Some(attempt))
            }
            Entry::Now(Err(barred)) => self.halt(barred, attempt.facts.address, request),
            Entry::Queued(ticket) => Err(Box::new(Halt::Queued(attempt, ticket))),
        }
    }

    /// Waits for a slot in the gate, and then for any news of the address from other instances.
    pub(super) fn wait_for(
        &self,
        ticket: QueueTicket,
        client: ClientAddr,
    ) -> Wait<Result<SlotGuard, Barred>> {
        let locks = self.locks.clone();
        Box::pin(async move {
            let turn = ticket.wait().await?;
            match locks.look_up((locks.digest(client), client), locks.now()).get().await {
                Footing::Record | Footing::Trust => Ok(turn),
                Footing::None => Err(Barred::UNAVAILABLE),
            }
        })
    }

    /// Makes the refusal that goes out in a response's place.
    #[cold]
    pub(super) fn withhold(&self, address: ClientAddr) -> Refusal {
        let caller = Caller { request_id: RequestId::current(), address: Some(address) };
        self.voice.refuse(Cause::Withheld, None, &caller, self.locks.now().tick)
    }

    #[cold]
    pub(super) fn halt(
        &self,
        barred: Barred,
        client: ClientAddr,
        request: RequestHead<'_>,
    ) -> Admission {
        self.decisions.refused.increment(1);
        let caller = Caller::of(request, Some(client));
        let refusal =
            self.voice.refuse(barred.cause, Some(barred.wait), &caller, self.locks.now().tick);
        Err(Box::new(Halt::Refused(refusal)))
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
    fn refuse_miswired(&self, fix: &str, request: RequestHead<'_>) -> Admission {
        self.voice.name_the_fix(fix);
        if self.locks.is_shadow() {
            return Ok(None);
        }
        let caller = Caller::of(request, None);
        let refusal = self.voice.refuse(Cause::Misconfigured, None, &caller, self.locks.now().tick);
        Err(Box::new(Halt::Refused(refusal)))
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

struct Caller {
    request_id: Option<RequestId>,
    address: Option<ClientAddr>,
}

impl Caller {
    fn of(request: RequestHead<'_>, address: Option<ClientAddr>) -> Self {
        Self { request_id: request.extensions().get().cloned(), address }
    }
}

impl Subject for Caller {
    fn request_id(&self) -> Option<RequestId> {
        self.request_id.clone()
    }

    fn address(&self) -> Option<ClientAddr> {
        self.address
    }
}
