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
    gate::{Barred, Entry, Gate, Place},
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

pub(super) enum Admission {
    Exempt,
    Watched(Attempt),
    /// The store has yet to say how the address stands.
    Asked(Question),
    Queued(Attempt, Place),
    Refused(Refusal),
}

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
    #[inline]
    pub(super) fn admit(self: &Arc<Self>, request: RequestHead<'_>) -> Admission {
        if self.exemptions.covers_request(request) {
            return Admission::Exempt;
        }
        let Some(client) = self.resolver.client(request) else {
            return self.refuse_miswired(NO_PEER_FIX, request);
        };
        if self.exemptions.covers_client(&client) {
            return Admission::Exempt;
        }
        if client.is_trusted {
            self.warn_if_not_forwarded(client.address, request);
            return Admission::Exempt;
        }

        let now = self.locks.now();
        let address = (self.locks.digest(client.address), client.address);
        let footing = match self.locks.look_up(address, now) {
            Answer::Now(footing) => footing,
            // Shadow mode delays nobody. It goes by what is known so far.
            Answer::Later(_) if self.locks.is_shadow() => Footing::Record,
            Answer::Later(footing) => {
                let lockout = Arc::clone(self);
                return Admission::Asked(Question { lockout, client: client.address, footing });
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
                return Admission::Refused(self.refuse(Barred::UNAVAILABLE, client, request));
            }
            Footing::Trust | Footing::None => return Admission::Exempt,
        }
        let guess = match self.guesses.read(request) {
            Ok(guess) => guess,
            Err(fix) => return self.refuse_miswired(fix, request),
        };
        let claim =
            guess.known().map(|credential| self.guesses.claim(credential, address, request));
        let access = self.locks.access(address, now);
        if self.locks.is_shadow() {
            return self.observe(access, client, request, now.tick);
        }
        if let Access::Locked { wait } = access {
            return Admission::Refused(self.refuse(Barred::locked(wait), client, request));
        }
        let mut attempt = Attempt::new(Arc::clone(self), client, claim, now.tick);
        if matches!(guess, Guess::Nothing) || claim.is_some_and(|claim| self.proofs.contains(claim))
        {
            self.decisions.admitted.increment(1);
            return Admission::Watched(attempt);
        }
        match self.gate.enter(address, guess.known()) {
            Entry::Now(Ok(pass)) => {
                attempt.hold(pass);
                Admission::Watched(attempt)
            }
            Entry::Now(Err(barred)) => Admission::Refused(self.refuse(barred, client, request)),
            Entry::Queued(place) => Admission::Queued(attempt, place),
        }
    }

    /// In shadow mode failures are counted and locks are reported, but nobody is refused or queued.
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
        Admission::Watched(Attempt::new(Arc::clone(self), address, None, now))
    }

    pub(super) fn refuse(
        &self,
        barred: Barred,
        address: ClientAddr,
        request: RequestHead<'_>,
    ) -> Refusal {
        self.decisions.refused.increment(1);
        let caller = Caller { request, address: Some(address) };
        self.voice.refuse(barred.cause, Some(barred.wait), &caller, self.locks.now().tick)
    }

    /// A proxy that names no clients turns the lockout off. Its health checks have no credential.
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
            return Admission::Exempt;
        }
        let caller = Caller { request, address: None };
        Admission::Refused(self.voice.refuse(
            Cause::Misconfigured,
            None,
            &caller,
            self.locks.now().tick,
        ))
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
