//! Books that are kept apart from the limiter, over arbitrary timelines.
//!
//! They know what each request owes by the manual, and nothing of how it is held or split.

use std::{collections::HashSet, time::Duration};

use jiff::{Timestamp, ToSpan, tz::TimeZone};
use proptest::{prelude::*, test_runner::TestRunner};
use tower_quota::{Key, Meter, Store, TopUpError, UsageCap};

use super::*;
use crate::model::seeded;

const INCLUDED: u64 = 100;

/// Usage and debts stop here.
const MAX_USED: u64 = 2 * MAX_COUNT;

/// A store, and a way to put it out of reach and back.
pub(crate) struct Subject<'a> {
    pub(crate) store: Store,
    pub(crate) set_outage: Option<SetOutage<'a>>,
}

type SetOutage<'a> = &'a dyn Fn(&Store, bool);

#[derive(Clone, Copy, Debug)]
enum Step {
    Start(u64),
    /// It is done to one of the requests in progress.
    Act(usize, Act),
    TopUp(u8, u64),
    Debit(u8, u64),
    Pass(Duration),
    BillingDay(u8),
    Outage(bool),
}

#[derive(Clone, Copy, Debug)]
enum Act {
    Reserve(u64),
    Add(u64),
    Charge(u64),
    Respond(u16),
    /// The body ends, or the caller hangs up. A task keeps the meter.
    End,
    Panic,
    /// That task ends too.
    Forget,
}

fn any_step() -> impl Strategy<Value = Step> {
    let huge =
        || prop::sample::select(vec![MAX_COUNT, MAX_COUNT + 1, 4 * MAX_COUNT, 1 << 60, u64::MAX]);
    let units = |rarity| prop_oneof![rarity => 0..40_u64, 1 => huge()];
    let act = prop_oneof![
        4 => units(5).prop_map(Act::Reserve),
        3 => units(60).prop_map(Act::Add),
        4 => units(60).prop_map(Act::Charge),
        3 => prop::sample::select(vec![200, 200, 404, 401, 503]).prop_map(Act::Respond),
        2 => Just(Act::End),
        1 => Just(Act::Panic),
        3 => Just(Act::Forget),
    ];
    prop_oneof![
        8 => units(30).prop_map(Step::Start),
        30 => (0..9_usize, act).prop_map(|(request, act)| Step::Act(request, act)),
        4 => (0..30_u8, units(20)).prop_map(|(id, amount)| Step::TopUp(id, amount)),
        1 => (0..9_u8, units(20)).prop_map(|(id, amount)| Step::Debit(id, amount)),
        3 => prop_oneof![1..7_200_u64, 86_400..20 * 86_400_u64].prop_map(|it| Step::Pass(Duration::from_secs(it))),
        1 => (1..=31_u8).prop_map(Step::BillingDay),
        2 => any::<bool>().prop_map(Step::Outage),
    ]
}

struct Request {
    real: Option<InFlight>,
    meter: Meter,
    cost: u128,
    /// This and the next are totals from the request's start.
    reserved: Option<u128>,
    added: Option<u128>,
    status: Option<u16>,
    was_refused: bool,
}

struct Books<'a> {
    subject: Subject<'a>,
    clock: ManualClock,
    layer: RateLimitLayer,
    heard: Heard,
    is_out: bool,
    billing_day: u8,
    period_end: Timestamp,
    requests: Vec<Request>,
    ids: HashSet<(bool, u8)>,
    /// Top-ups less debits.
    funds: i128,
    work: u128,
    /// What the events add up to: for credits, for the cap in all, and for its last and current periods.
    from_credits: u128,
    from_cap: u128,
    periods: [u64; 2],
    may_overdraw: bool,
    has_met_the_bound: bool,
}

impl<'a> Books<'a> {
    fn new(subject: Subject<'a>) -> Self {
        let (clock, heard) = (ManualClock::new(), Heard::default());
        let layer = RateLimitLayer::builder(Key::header("x-api-key"))
            .limit(UsageCap::monthly(INCLUDED).metered().then(Credits::new()))
            .cost_by(|request| *request.extensions().get().unwrap())
            .billing_day_by(|request| request.extensions().get().copied())
            .on_usage(heard.hook());
        let layer = layer.name("books").store(subject.store.clone()).clock(&clock).build().unwrap();
        let (requests, ids, funds, work, from_credits, from_cap, periods, period_end) =
            Default::default();
        let (is_out, may_overdraw, billing_day) = (false, false, 1);
        let mut books = Self {
            subject,
            clock,
            layer,
            heard,
            is_out,
            billing_day,
            period_end,
            requests,
            ids,
            funds,
            work,
            from_credits,
            from_cap,
            periods,
            may_overdraw,
            has_met_the_bound: false,
        };
        books.tell_billing_day();
        books
    }

    fn now(&self) -> Timestamp {
        self.clock.wall_time().try_into().unwrap()
    }

    fn play(&mut self, step: Step) {
        match step {
            Step::Start(cost) => {
                let request = keyed("a").extension(cost).extension(self.billing_day);
                if let Ok(real) = InFlight::start(&self.layer, request) {
                    let (meter, cost) = (real.meter.clone(), cost.min(MAX_COUNT + 1).into());
                    let (reserved, added, status, was_refused) = Default::default();
                    self.requests.push(Request {
                        real: Some(real),
                        meter,
                        cost,
                        reserved,
                        added,
                        status,
                        was_refused,
                    });
                }
            }
            Step::Act(..) if self.requests.is_empty() => {}
            Step::Act(request, act) => self.act(request % self.requests.len(), act),
            Step::TopUp(id, amount) => self.transfer(true, id, amount),
            Step::Debit(id, amount) => self.transfer(false, id, amount),
            Step::Pass(time) if self.is_out && self.now() + time < self.period_end => {
                self.clock.advance(time)
            }
            Step::Pass(time) => {
                self.set_outage(false);
                self.clock.advance(time);
                if self.now() >= self.period_end {
                    self.periods = [self.periods[1], 0];
                }
                self.tell_billing_day();
            }
            Step::BillingDay(day) => {
                self.set_outage(false);
                self.billing_day = day;
                self.tell_billing_day();
            }
            Step::Outage(is_out) => self.set_outage(is_out),
        }
    }

    /// Makes a free call, so that the store's period is the one that the books expect.
    fn tell_billing_day(&mut self) {
        _ = at_once(self.layer.limiter().billing_day(self.billing_day).check_n("a", 0));
        let days = TimeZone::UTC.to_datetime(self.now()).date().series(1.day()).skip(1);
        let mut starts =
            days.filter(|it| it.day() == it.days_in_month().min(self.billing_day as i8));
        self.period_end =
            starts.next().unwrap().to_zoned_datetime(TimeZone::UTC).unwrap().timestamp();
    }

    fn set_outage(&mut self, is_out: bool) {
        if let Some(set_outage) = self.subject.set_outage.filter(|_| is_out != self.is_out) {
            set_outage(&self.subject.store, is_out);
            (self.is_out, self.may_overdraw) = (is_out, true);
        }
        self.read_events();
    }

    fn transfer(&mut self, is_top_up: bool, id: u8, amount: u64) {
        let (limiter, text) = (self.layer.limiter(), id.to_string());
        let outcome = if is_top_up {
            at_once(limiter.top_up("a", &text, amount))
        } else {
            at_once(limiter.debit("a", &text, amount))
        };
        match outcome {
            Ok(outcome) => {
                assert_eq!(outcome.is_new, self.ids.insert((is_top_up, id)));
                self.funds += i128::from(amount)
                    * i128::from(outcome.is_new)
                    * if is_top_up { 1 } else { -1 };
                self.may_overdraw |= !is_top_up;
            }
            Err(TopUpError::TooLarge) => assert!(
                amount >= MAX_COUNT
                    || self.funds.unsigned_abs() + self.work >= (MAX_COUNT / 2).into()
            ),
            Err(error) => assert!(self.is_out, "{error}"),
        }
    }

    fn act(&mut self, index: usize, act: Act) {
        let request = &mut self.requests[index];
        let added = request.added.unwrap_or(0);
        match (act, &mut request.real) {
            (Act::Reserve(units), _) => {
                let is_granted = at_once(request.meter.reserve(units)).is_ok();
                let granted = if is_granted { units.into() } else { 0 };
                request.was_refused |= !is_granted;
                let total = request.reserved.unwrap_or(0).max(added) + granted;
                request.reserved = Some(total.min(added + u128::from(MAX_COUNT)));
            }
            (Act::Charge(units), _) if at_once(request.meter.charge(units)).is_err() => {
                request.reserved.get_or_insert(0);
                request.was_refused = true;
            }
            (Act::Add(units) | Act::Charge(units), _) => {
                request.added = Some(added + u128::from(units.min(MAX_USED)));
                if let Act::Add(_) = act {
                    request.meter.add(units);
                    self.may_overdraw |= request.added > request.reserved;
                }
            }
            (Act::Respond(status), Some(real)) if request.status.is_none() => {
                real.respond(status);
                request.status = Some(status);
            }
            (Act::Panic, Some(_)) if request.status.is_none() => {
                request.real.take().unwrap().panic();
                request.status = Some(500);
            }
            (Act::End, real) => *real = None,
            (Act::Forget, _) => {
                let Request { cost, reserved, added, status, was_refused, .. } =
                    self.requests.remove(index);
                self.work += match status {
                    None => reserved.unwrap_or(cost).max(added.unwrap_or(0)),
                    Some(401 | 500..) => added.unwrap_or(0),
                    Some(400..) if was_refused => added.unwrap_or(0),
                    Some(_) => added.or(reserved).unwrap_or(cost),
                };
            }
            (Act::Respond(_) | Act::Panic, _) => {}
        }
    }

    fn read_events(&mut self) {
        for event in if self.is_out { Vec::new() } else { self.heard.take(&self.layer.limiter()) } {
            if event.limit_name() == "credits" {
                self.has_met_the_bound |= event.used_after() >= MAX_USED - 2 * INCLUDED;
                self.from_credits += u128::from(event.units());
            } else {
                let total = &mut self.periods[usize::from(!event.is_late())];
                assert_eq!(std::mem::replace(total, event.used_after()), event.used_before());
                self.from_cap += u128::from(event.units());
            }
        }
    }

    fn close(mut self) {
        while !self.requests.is_empty() {
            self.act(0, Act::Forget);
        }
        self.set_outage(false);
        let (limiter, billed) = (self.layer.limiter(), self.from_cap + self.from_credits);
        // A debt stops at its bound, and only work beyond that goes unbilled.
        assert!(
            billed == self.work || billed < self.work && self.has_met_the_bound,
            "{billed} of {}",
            self.work
        );
        assert_eq!(i128::from(balance(&limiter)), self.funds - self.from_credits as i128);
        assert!(self.may_overdraw || balance(&limiter) >= 0);
        assert!(self.periods.iter().all(|&total| total <= INCLUDED), "{:?}", self.periods);
        let cap = at_once(limiter.usage("a")).unwrap().remove(0);
        assert_eq!([cap.previous_used().unwrap(), cap.used()], self.periods);
    }
}

pub(crate) fn check_on<'a>(cases: u32, subject: impl Fn() -> Subject<'a>) {
    MAY_WAIT.set(true);
    let timelines = prop::collection::vec(any_step(), 1..100);
    let outcome = TestRunner::new(ProptestConfig { max_shrink_time: 20_000, ..seeded(cases) }).run(
        &timelines,
        |steps| {
            let mut books = Books::new(subject());
            steps.into_iter().for_each(|step| books.play(step));
            books.close();
            Ok(())
        },
    );
    outcome.unwrap();
}

#[test]
fn books_balance() {
    check_on(400, || Subject { store: new_store(), set_outage: None });
}

#[cfg(feature = "persist")]
#[test]
fn books_balance_on_a_file() {
    let folder = tempfile::tempdir().unwrap();
    check_on(40, || {
        let path = tempfile::NamedTempFile::new_in(&folder).unwrap().keep().unwrap().1;
        Subject { store: tower_quota::FileStore::open(path).unwrap().into(), set_outage: None }
    });
}
