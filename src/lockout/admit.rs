//! What a lockout does with a request on its way in.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::response::Parts;

use super::{
    attempt::Attempt,
    gate::{Barred, Entry, Gate, Place, Turn},
    guess::{Guess, Guesses},
    proofs::Proofs,
};
use crate::{
    Cause, ClientAddr, KeyDigest, Locks, Refusal, RequestHead, RequestId,
    decision::{Answer, Footing, Wait},
    key::{Exemptions, NO_PEER_FIX, Resolver},
    limit::Access,
    metrics::Decisions,
    reply::{Subject, Voice},
    time::{Now, Tick},
};

pub(super) type IsFailure = Box<dyn Fn(&Parts) -> bool + Send + Sync>;

pub(super) struct Lockout {
    pub(super) resolver: Resolver,
    pub(super) exemptions: Exemptions,
    pub(super) guesses: Guesses,
    pub(super) also_fails: Vec<IsFailure>,
    pub(super) locks: Locks,
    pub(super) gate: Arc<Gate>,
    pub(super) proofs: Proofs,
    pub(super) voice: Arc<Voice>,
    pub(super) decisions: Decisions,
    pub(super) warned: AtomicBool,
}

/// Why a request does not go straight in. Boxed, since the others would pay to move it.
pub(super) enum Halt {
    /// The store has yet to say how the address stands.
    Asked(Question),
    Queued(Attempt, Place),
    Refused(Refusal),
}

/// A request that is exempt is no attempt.
pub(super) type Admission = Result<Option<Attempt>, Box<Halt>>;

pub(super) struct Question {
    lockout: Arc<Lockout>,
    client: ClientAddr,
    pub(super) footing: Wait<Footing>,
}

impl Question {
    /// Carries on with the request, now that the store has answered.
    pub(super) fn resume(&self, footing: Footing, request: RequestHead<'_>) -> Admission {
        let Self { lockout, client, .. } = self;
        let address = (lockout.locks.digest(*client), *client);
        lockout.admit_client(footing, address, request, lockout.locks.now())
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

        let address = (self.locks.digest(client.address), client.address);
        let footing = match self.locks.look_up(address, now) {
            Answer::Now(footing) => footing,
            // Shadow mode delays nobody. It goes by what is known so far.
            Answer::Later(_) if self.locks.is_shadow() => Footing::Record,
            Answer::Later(footing) => {
                let question =
                    Question { lockout: Arc::clone(self), client: client.address, footing };
                return Err(Box::new(Halt::Asked(question)));
            }
        };
        self.admit_client(footing, address, request, now)
    }

    #[inline(always)]
    fn admit_client(
        self: &Arc<Self>,
        footing: Footing,
        (address, client): (KeyDigest, ClientAddr),
        request: RequestHead<'_>,
        now: Now,
    ) -> Admission {
        match footing {
            Footing::Record => {}
            Footing::None if !self.locks.is_shadow() => {
                return self.halt(Barred::UNAVAILABLE, client, request);
            }
            Footing::Trust | Footing::None => return Ok(None),
        }
        let guess = match self.guesses.read(request) {
            Ok(guess) => guess,
            Err(fix) => return self.refuse_miswired(fix, request),
        };
        let claim = match guess {
            Guess::Known(credential) => Some(self.guesses.claim(credential, address, request)),
            Guess::Nothing | Guess::Unique => None,
        };
        // Before the store is locked, so that the two are fetched from memory at once.
        let is_proven =
            claim.map_or(matches!(guess, Guess::Nothing), |claim| self.proofs.contains(claim));
        let access = self.locks.access(address, now);
        if self.locks.is_shadow() {
            return self.observe(access, client, request, now.tick);
        }
        if let Access::Locked { wait } = access {
            return self.halt(Barred::locked(wait), client, request);
        }
        let attempt = Attempt::new(self, client, claim, now.tick);
        if is_proven {
            self.decisions.admitted.increment(1);
            return Ok(Some(attempt));
        }
        self.enter_gate(attempt, (address, client), guess, request)
    }

    #[inline(never)]
    fn enter_gate(
        &self,
        mut attempt: Attempt,
        (address, client): (KeyDigest, ClientAddr),
        guess: Guess,
        request: RequestHead<'_>,
    ) -> Admission {
        match self.gate.enter(address, guess.known()) {
            Entry::Now(Ok(pass)) => {
                attempt.hold(pass);
                Ok(Some(attempt))
            }
            Entry::Now(Err(barred)) => self.halt(barred, client, request),
            Entry::Queued(place) => Err(Box::new(Halt::Queued(attempt, place))),
        }
    }

    /// Waits for a place in the gate, and then for any news of the address from other instances.
    pub(super) fn wait_for(&self, place: Place, client: ClientAddr) -> Wait<Result<Turn, Barred>> {
        let locks = self.locks.clone();
        Box::pin(async move {
            let turn = place.wait().await?;
            match locks.look_up((locks.digest(client), client), locks.now()).get().await {
                Footing::Record | Footing::Trust => Ok(turn),
                Footing::None => Err(Barred::UNAVAILABLE),
            }
        })
    }

    /// In shadow mode failures are counted and locks are reported, but nobody is refused or queued.
    #[inline(never)]
    fn observe(
        self: &Arc<Self>,
        access: Access,
        address: ClientAddr,
        request: RequestHead<'_>,
        now: Tick,
    ) -> Admission {
        if let Access::Locked { wait } = access {
            self.decisions.shadow.increment(1);
            self.voice.note_shadow_lock(wait, &Caller { request, address: Some(address) }, now);
        } else {
            self.decisions.admitted.increment(1);
        }
        Ok(Some(Attempt::new(self, address, None, now)))
    }

    #[cold]
    pub(super) fn halt(
        &self,
        barred: Barred,
        client: ClientAddr,
        request: RequestHead<'_>,
    ) -> Admission {
        self.decisions.refused.increment(1);
        let caller = Caller { request, address: Some(client) };
        let refusal =
            self.voice.refuse(barred.cause, Some(barred.wait), &caller, self.locks.now().tick);
        Err(Box::new(Halt::Refused(refusal)))
    }

    /// A proxy that names no clients turns the lockout off. Its health checks have no credential.
    #[inline(never)]
    fn warn_if_not_forwarded(&self, proxy: ClientAddr, request: RequestHead<'_>) {
        if !self.warned.load(Relaxed)
            && let Some(header) = self.resolver.missing_header(request)
            && let Ok(Guess::Known(_) | Guess::Unique) = self.guesses.read(request)
            && !self.warned.swap(true, Relaxed)
        {
            tracing::warn!(
                target: "tower_quota",
                "{proxy} is trusted but sent a credential without `{header}`, so its failures lock \
                 nobody; if it is your proxy, have it send that header",
            );
        }
    }

    #[cold]
    fn refuse_miswired(&self, fix: &str, request: RequestHead<'_>) -> Admission {
        self.voice.name_the_fix(fix);
        if self.locks.is_shadow() {
            return Ok(None);
        }
        let caller = Caller { request, address: None };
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

struct Caller<'a> {
    request: RequestHead<'a>,
    address: Option<ClientAddr>,
}

impl Subject for Caller<'_> {
    fn request_id(&self) -> Option<RequestId> {
        self.request.extensions().get().cloned()
    }

    fn address(&self) -> Option<ClientAddr> {
        self.address
    }
}
