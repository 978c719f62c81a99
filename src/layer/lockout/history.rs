//! What a lockout remembers of earlier responses, besides the failures that the store counts.
//!
//! It is all in this process and has a fixed size. Forgetting something makes a request queue or
//! a failure count.

use std::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Release},
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    guess::{Guess, Kind},
    seen::Seen,
    verdict::{Accepted, Grace, Outcome, Sent, Verdict},
};
use crate::util::{
    cache::{BoundedCache, Note},
    digest::KeyDigest,
    time::{Micros, SECOND, Tick},
};

const GRACE_TIME: Micros = 5 * SECOND;
const GRACE_FAILURES: u8 = 64;
const STRIPES: usize = 256;

pub(super) struct History {
    /// Each credential that an address has had accepted, with the route.
    proofs: Seen,
    /// The same, without the route.
    accepted: Seen,
    open_routes: Seen,
    /// By caller: how many failures its grace has had. The note's time is the grace's end.
    graces: BoundedCache<u8>,
    /// By caller: until when its challenge is in the count.
    challenges: BoundedCache<Tick>,
    /// By address: when a proven credential last failed.
    doubts: BoundedCache<Tick>,
    stripes: [Stripe; STRIPES],
    /// How long a failure stays in the count.
    window: Micros,
}

/// The part of the history that some addresses share.
#[derive(Default)]
struct Stripe {
    failures: AtomicU32,
    judging: Mutex<()>,
}

/// How many failures an address's stripe has had. While it stays the same, the address has earned
/// no lock here, so a response can go out without asking the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Epoch {
    stripe: u8,
    failures: u32,
}

impl History {
    pub(super) fn new(window: Micros) -> Self {
        Self {
            proofs: Seen::default(),
            accepted: Seen::default(),
            open_routes: Seen::default(),
            graces: BoundedCache::default(),
            challenges: BoundedCache::default(),
            doubts: BoundedCache::default(),
            stripes: std::array::from_fn(|_| Stripe::default()),
            window,
        }
    }

    /// Read this before the address's record, so that no failure can fall between the two.
    #[inline]
    pub(super) fn epoch(&self, address: KeyDigest) -> Epoch {
        let stripe = address.high as u8;
        Epoch { stripe, failures: self.stripes[usize::from(stripe)].failures.load(Acquire) }
    }

    #[inline]
    pub(super) fn is_current(&self, epoch: Epoch) -> bool {
        self.stripes[usize::from(epoch.stripe)].failures.load(Acquire) == epoch.failures
    }

    /// Call this once a failure is in the count.
    pub(super) fn end_epoch(&self, epoch: Epoch) {
        self.stripes[usize::from(epoch.stripe)].failures.fetch_add(1, Release);
    }

    /// Makes an address's responses be judged and counted one at a time.
    pub(super) fn lock(&self, epoch: Epoch) -> MutexGuard<'_, ()> {
        self.stripes[usize::from(epoch.stripe)].judging.lock()
    }

    #[inline]
    pub(super) fn is_proven(&self, guess: &Guess) -> bool {
        guess.kind == Kind::Credential && self.proofs.contains(guess.proof)
    }

    #[inline]
    pub(super) fn is_route_open(&self, guess: &Guess) -> bool {
        self.open_routes.contains(guess.route)
    }

    /// Whether a proven credential from `address` has failed since `admitted`. Its other proofs may
    /// then be cover for guesses in some other part of the request.
    pub(super) fn is_in_doubt(&self, address: KeyDigest, admitted: Tick) -> bool {
        self.doubts.with(address, |&mut at| at >= admitted).unwrap_or(false)
    }

    pub(super) fn doubt(&self, address: KeyDigest, now: Tick) {
        self.doubts.write(address, |_| Note { matters_until: now, value: now });
    }

    pub(super) fn sent(&self, guess: &Guess, is_proven: bool, now: Tick) -> Sent {
        match guess.kind {
            Kind::Body | Kind::Unique => Sent::Unseen,
            Kind::Bare => {
                let is_repeat = self.challenges.with(id(guess), |&mut until| now < until);
                Sent::Nothing { is_repeat: is_repeat.unwrap_or(false) }
            }
            Kind::Credential => {
                let accepted = match is_proven {
                    true => Accepted::OnThisRoute,
                    false if self.accepted.contains(guess.caller) => Accepted::Elsewhere,
                    false => Accepted::Never,
                };
                let grace = self.graces.read(id(guess), |note| {
                    let is_running = now < note.matters_until && note.value < GRACE_FAILURES;
                    if is_running { Grace::Running } else { Grace::Over }
                });
                Sent::Credential(accepted, grace.unwrap_or(Grace::Unused))
            }
        }
    }

    /// Learns from a response that has been judged.
    pub(super) fn record(&self, guess: &Guess, outcome: Outcome, verdict: Verdict, now: Tick) {
        if outcome.is_failure() {
            self.proofs.remove(guess.proof);
        }
        match (verdict, outcome, guess.kind) {
            (Verdict::Pass, Outcome::Success, Kind::Credential) => {
                self.proofs.insert(guess.proof);
                if !self.is_route_open(guess) {
                    self.accepted.insert(guess.caller);
                }
            }
            (Verdict::Pass, Outcome::Success | Outcome::SeeOther, Kind::Bare | Kind::Body) => {
                self.open_routes.insert(guess.route);
            }
            (Verdict::FirstChallenge, ..) => {
                let until = now.plus(self.window);
                self.challenges.write(id(guess), |_| Note { matters_until: until, value: until });
            }
            (Verdict::Expiry { .. }, ..) => self.graces.write(id(guess), |note| match note {
                Some(note) => Note { value: note.value + 1, ..note },
                None => Note { matters_until: now.plus(GRACE_TIME), value: 1 },
            }),
            _ => {}
        }
    }
}

fn id(guess: &Guess) -> KeyDigest {
    KeyDigest { high: guess.caller, low: guess.caller }
}
