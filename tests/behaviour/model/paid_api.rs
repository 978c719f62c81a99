//! Two stacked Layers of mixed limits, with costs, meters, refunds, hang-ups and changes of plan.

use std::collections::HashSet;

use proptest::prelude::*;
use tower_quota::{Key, Limiter, ManualClock, Plan, Policy, RateLimitLayer};

use super::{
    KEYS,
    ledger::{KINDS, Kind, Ledger, Mode, Spec},
    seeded,
};
use crate::support::{in_flight::InFlight, *};

/// A Layer's default plan and its `pro` plan.
type Plans = [Vec<Spec>; 2];

#[derive(Clone, Debug)]
enum Step {
    Pass(u32),
    Start {
        key: usize,
        plan: usize,
        cost: u64,
    },
    Reserve {
        request: usize,
        units: u64,
    },
    Add {
        request: usize,
        units: u64,
    },
    Respond {
        request: usize,
        status: u16,
    },
    /// The body ends, or before that, the caller hangs up.
    End {
        request: usize,
    },
    TopUp {
        layer: usize,
        key: usize,
        id: u8,
        amount: u64,
    },
    Replace {
        layer: usize,
        plans: Plans,
    },
}

fn any_plans() -> impl Strategy<Value = Plans> {
    let mode = prop::sample::select(vec![
        Mode::Plain,
        Mode::Plain,
        Mode::Metered,
        Mode::Metered,
        Mode::Shadow,
    ]);
    let plan = (
        prop::sample::subsequence(KINDS.to_vec(), 1..=6).prop_shuffle(),
        prop::array::uniform6((3..30_u64, mode)),
    );
    let spec = |(kind, (count, mode))| Spec {
        kind,
        count: if kind == Kind::Slots { count / 6 + 1 } else { count },
        mode,
    };
    prop::array::uniform2(
        plan.prop_map(move |(kinds, settings)| kinds.into_iter().zip(settings).map(spec).collect()),
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    let key = || prop_oneof![5 => Just(0_usize), 1 => Just(1)];
    let status = prop::sample::select(vec![200, 200, 404, 401, 503]);
    prop_oneof![
        6 => prop_oneof![10 => 1..6_u32, 1 => Just(86_395)].prop_map(Step::Pass),
        12 => (key(), 0..2_usize, prop_oneof![Just(1), 0..6_u64]).prop_map(|(key, plan, cost)| Step::Start { key, plan, cost }),
        4 => (0..9_usize, 0..12_u64).prop_map(|(request, units)| Step::Reserve { request, units }),
        4 => (0..9_usize, 0..9_u64).prop_map(|(request, units)| Step::Add { request, units }),
        6 => (0..9_usize, status).prop_map(|(request, status)| Step::Respond { request, status }),
        9 => (0..9_usize).prop_map(|request| Step::End { request }),
        4 => (0..2_usize, key(), 0..12_u8, 0..40_u64).prop_map(|(layer, key, id, amount)| Step::TopUp { layer, key, id, amount }),
        1 => (0..2_usize, any_plans()).prop_map(|(layer, plans)| Step::Replace { layer, plans }),
    ]
}

/// A third plan has every kind, to read usage and take top-ups through.
fn policy(plans: &Plans) -> Policy {
    let plan =
        |specs: &[Spec]| specs.iter().fold(Plan::new(), |plan, spec| plan.limit(spec.limit()));
    let every_kind = KINDS.map(|kind| Spec { kind, count: 1, mode: Mode::Metered });
    Policy::new(plan(&plans[0])).plan("pro", plan(&plans[1])).plan("all", plan(&every_kind))
}

/// What one limit holds of one request.
struct Holding {
    layer: usize,
    spec: Spec,
    charges: Vec<usize>,
    last_held: u64,
}

struct Request {
    real: InFlight,
    key: usize,
    started: u64,
    cost: u64,
    holdings: Vec<Holding>,
    reserved: Option<u64>,
    added: Option<u64>,
    status: Option<u16>,
    was_refused: bool,
    /// Whether each Layer has given the handler a meter, and so must wait to see if it adds work.
    is_metered: [bool; 2],
}

struct World {
    clock: ManualClock,
    now: u64,
    layers: [RateLimitLayer; 2],
    plans: [Plans; 2],
    /// By Layer, key and kind.
    ledgers: [[[Ledger; 6]; 2]; 2],
    top_ups: HashSet<(usize, usize, u8)>,
    /// By Layer and key: what ended requests owed in credits.
    settled: [[u64; 2]; 2],
    requests: Vec<Request>,
}

impl World {
    fn new(plans: [Plans; 2]) -> Self {
        let clock = ManualClock::new();
        let layers = plans.each_ref().map(|plans| {
            let layer = RateLimitLayer::builder(Key::header("x-api-key")).policy(policy(plans));
            let layer = layer.plan_by(|request| request.extensions().get().copied());
            let layer = layer.cost_by(|request| *request.extensions().get().unwrap());
            layer.clock(&clock).in_store().build().unwrap()
        });
        let (ledgers, top_ups, settled, requests) = Default::default();
        Self { clock, now: 0, layers, plans, ledgers, top_ups, settled, requests }
    }

    fn all(&self, layer: usize) -> Limiter {
        self.layers[layer].limiter().plan("all")
    }

    fn ledger(&mut self, layer: usize, key: usize, spec: Spec) -> &mut Ledger {
        &mut self.ledgers[layer][key][spec.kind as usize]
    }

    fn play(&mut self, step: Step) {
        let count = self.requests.len();
        match step {
            Step::Pass(seconds) => {
                // The model knows of only two periods.
                let today = (self.now + u64::from(seconds)) / 86_400;
                while let Some(request) =
                    self.requests.iter().position(|it| it.started / 86_400 + 1 < today)
                {
                    self.play(Step::End { request });
                }
                self.clock.advance(seconds * SECOND);
                self.now += u64::from(seconds);
            }
            Step::Start { key, plan, cost } => self.start(key, plan, cost),
            Step::TopUp { layer, key, id, amount } => {
                let top_up =
                    at_once(self.all(layer).top_up(KEYS[key], &id.to_string(), amount)).unwrap();
                assert_eq!(top_up.is_new, self.top_ups.insert((layer, key, id)));
                self.ledgers[layer][key][Kind::Credits as usize].topped_up +=
                    amount * u64::from(top_up.is_new);
            }
            Step::Replace { layer, plans } => {
                self.layers[layer].limiter().replace(policy(&plans)).unwrap();
                self.plans[layer] = plans;
            }
            _ if count == 0 => {}
            Step::Add { request, units } => {
                self.with_request(request % count, |world, request| world.add(request, units))
            }
            Step::Reserve { request, units } => {
                self.with_request(request % count, |world, request| world.reserve(request, units))
            }
            Step::Respond { request, status } => {
                self.with_request(request % count, |world, request| {
                    if !request.real.has_responded() {
                        request.real.respond(status);
                        request.status = Some(status);
                        let is_metered = request.is_metered;
                        world.settle(request, |it| {
                            !is_metered[it.layer] && it.spec.kind != Kind::Slots
                        });
                    }
                })
            }
            Step::End { request } => {
                let mut request = self.requests.remove(request % count);
                self.settle(&mut request, |_| true);
            }
        }
    }

    fn with_request(&mut self, index: usize, act: impl FnOnce(&mut Self, &mut Request)) {
        let mut request = self.requests.remove(index);
        act(self, &mut request);
        self.requests.insert(index, request);
    }

    fn start(&mut self, key: usize, plan: usize, cost: u64) {
        let request = keyed(KEYS[key]).extension(["unknown", "pro"][plan]).extension(cost);
        let real = InFlight::start(&(&self.layers[0], &self.layers[1]), request);

        let now = self.now;
        let units = |spec: Spec| if spec.kind == Kind::Slots { 1 } else { cost };
        let specs = [0, 1].map(|layer| self.plans[layer][plan].clone());
        let mut fitting = Vec::new();
        for (layer, specs) in specs.iter().enumerate() {
            let waits: Vec<_> = specs
                .iter()
                .map(|&spec| (spec, self.ledger(layer, key, spec).wait(spec, now, units(spec))))
                .collect();
            let enforced = waits.iter().filter(|(spec, _)| spec.mode != Mode::Shadow);
            let longest = enforced.map(|(_, wait)| wait.unwrap_or(u64::MAX)).max().unwrap_or(0);
            if longest > 0 {
                let reply = real.err().expect("admitted past a limit");
                assert_eq!(reply.retry_after().unwrap_or(u64::MAX), longest);
                return;
            }
            fitting.extend(
                waits
                    .into_iter()
                    .filter(|&(_, wait)| wait == Some(0))
                    .map(|(spec, _)| (layer, spec)),
            );
        }
        let real = real.expect("refused within every limit");
        let holding = |(layer, spec)| Holding {
            layer,
            spec,
            last_held: now,
            charges: vec![self.ledger(layer, key, spec).charge(now, units(spec))],
        };
        let holdings = fitting.into_iter().map(holding).collect();
        let is_metered = specs.map(|specs| specs.iter().any(|spec| spec.is_metered()));
        let (reserved, added, status, was_refused) = Default::default();
        self.requests.push(Request {
            real,
            key,
            started: now,
            cost,
            holdings,
            reserved,
            added,
            status,
            was_refused,
            is_metered,
        });
    }

    fn held(&mut self, key: usize, holding: &Holding) -> u64 {
        let ledger = self.ledger(holding.layer, key, holding.spec);
        holding.charges.iter().map(|&charge| ledger.left_of(charge)).sum()
    }

    fn add(&mut self, request: &mut Request, units: u64) {
        request.real.meter.add(units);
        let (now, key, added) = (self.now, request.key, request.added.unwrap_or(0) + units);
        request.added = Some(added);
        for holding in request.holdings.iter_mut().filter(|holding| holding.spec.is_metered()) {
            if let Some(more @ 1..) = added.checked_sub(self.held(key, holding)) {
                let is_cap = holding.spec.kind == Kind::Cap;
                let at =
                    if is_cap { holding.last_held.max(now.saturating_sub(3_600)) } else { now };
                holding
                    .charges
                    .push(self.ledger(holding.layer, key, holding.spec).charge(at, more));
            }
        }
    }

    fn reserve(&mut self, request: &mut Request, units: u64) {
        let (now, key) = (self.now, request.key);
        let total = request.reserved.unwrap_or(0).max(request.added.unwrap_or(0)) + units;
        let mut shortfalls = Vec::new();
        for holding in request.holdings.iter_mut().filter(|holding| holding.spec.is_metered()) {
            shortfalls.extend(
                total
                    .checked_sub(self.held(key, holding))
                    .filter(|&more| more > 0)
                    .map(|more| (holding, more)),
            );
        }
        let fits = shortfalls.iter().all(|(it, more)| {
            self.ledger(it.layer, key, it.spec).wait(it.spec, now, *more) == Some(0)
        });
        assert_eq!(request.real.reserve(units).is_ok(), fits);
        if fits {
            for (holding, more) in shortfalls {
                holding.last_held = now;
                holding
                    .charges
                    .push(self.ledger(holding.layer, key, holding.spec).charge(now, more));
            }
        }
        request.was_refused |= !fits;
        request.reserved = Some(if fits { total } else { request.reserved.unwrap_or(0) });
        for holding in request.holdings.iter().filter(|holding| holding.spec.is_metered()) {
            self.refund_above(key, holding, request.reserved.max(request.added).unwrap());
        }
    }

    fn settle(&mut self, request: &mut Request, is_due: impl Fn(&Holding) -> bool) {
        for holding in request.holdings.extract_if(.., |it| is_due(it)).collect::<Vec<_>>() {
            let did_work = request.is_metered[holding.layer] && request.added > Some(0);
            let set_aside = request.reserved.unwrap_or(request.cost);
            let owed = match holding.spec.kind {
                Kind::Slots => 0,
                Kind::Cap | Kind::Credits
                    if matches!(request.status, Some(401 | 503)) && !did_work =>
                {
                    0
                }
                _ if !holding.spec.is_metered() => request.cost,
                _ if request.status.is_none() => set_aside.max(request.added.unwrap_or(0)),
                _ if request.was_refused && request.status >= Some(400) => {
                    request.added.unwrap_or(0)
                }
                _ => request.added.unwrap_or(set_aside),
            };
            self.settled[holding.layer][request.key] +=
                owed * u64::from(holding.spec.kind == Kind::Credits);
            self.refund_above(request.key, &holding, owed);
        }
    }

    fn refund_above(&mut self, key: usize, holding: &Holding, kept: u64) {
        let (now, mut excess) = (self.now, self.held(key, holding) - kept);
        let ledger = self.ledger(holding.layer, key, holding.spec);
        for &charge in holding.charges.iter().rev() {
            let units = ledger.left_of(charge).min(excess);
            ledger.refund(now, charge, units);
            excess -= units;
        }
    }

    /// Credits are read as a balance, and so each is what is left rather than what is used.
    fn assert_usage_agrees(&self) {
        for (layer, key) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let usage = at_once(self.all(layer).usage(KEYS[key])).unwrap();
            for ((kind, ledger), real) in
                KINDS.into_iter().zip(&self.ledgers[layer][key]).zip(usage)
            {
                let granted = if kind == Kind::Credits { real.limit() } else { 0 };
                let expected = ledger.topped_up as i64 - ledger.used(kind, self.now) as i64;
                assert_eq!(
                    granted as i64 - real.used() as i64,
                    expected,
                    "{kind:?} of Layer {layer}"
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn stacked_layers_of_mixed_limits_agree_with_their_ledgers(
        plans in prop::array::uniform2(any_plans()),
        steps in prop::collection::vec(any_step(), 1..120),
    ) {
        let mut world = World::new(plans);
        let funding = (0..2).map(|layer| Step::TopUp { layer, key: 0, id: 0, amount: 20 });
        for step in funding.chain(steps) {
            world.play(step);
            world.assert_usage_agrees();
        }
        while !world.requests.is_empty() {
            world.play(Step::End { request: 0 });
        }
        world.assert_usage_agrees();

        // Credits are conserved: top-ups minus settled charges equal the balance.
        for (layer, key) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let balance = at_once(world.all(layer).top_up(KEYS[key], "nothing", 0)).unwrap().balance;
            let topped_up = world.ledgers[layer][key][Kind::Credits as usize].topped_up;
            prop_assert_eq!(balance, topped_up as i64 - world.settled[layer][key] as i64);
        }
    }
}
