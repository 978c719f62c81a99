//! Each operation as steps of the script, and each answer back as data.

use smallvec::SmallVec;

use super::{Call, Garbled, Reply, Sequence};
use crate::{
    error::{StoreError, TopUpError},
    limit::{Algorithm, Balance, Change, Class, MAX_COUNT, Moment, Spending, Transfer},
    store::{
        redis::link::Leases,
        remote::{
            Action, AddressRecord, AddressRequest, Context, Effect, Op, Reading, Respond, Target,
        },
        types::{LimitPart, TopUp},
    },
    util::time::Tick,
};

/// What the script says of a settlement. Anything else means that it ran, and its answers are gone.
const RAN_NOW: u64 = 0;
const RAN_BEFORE: u64 = 1;

const FIRST_PAGE: &str = "0";

pub(in crate::store::redis) fn write(op: &Op, sequence: Option<Sequence>, call: &mut Call) {
    if let Some(sequence) = sequence {
        return call.once(sequence, |call| write(op, None, call));
    }
    match &op.action {
        Action::Charge(requests) => {
            let target = &requests.target;
            call.step("charge").all_limits(target).number(target.charge.cost.min(MAX_COUNT + 1));
            call.number(requests.len() as u64).number(requests.wants_usage.into());
        }
        Action::Adjust(changes) => {
            for change in &changes.list {
                let (stamp, units) = (change.stamp, change.units);
                let step = match change.effect {
                    Effect::Add | Effect::Arrears => "add",
                    Effect::Refund => "refund",
                    Effect::Spend => "spend",
                };
                call.step(step).limits(&change.target, change.limits()).number(units);
                match change.effect {
                    Effect::Add | Effect::Arrears => {}
                    Effect::Refund => _ = call.number(stamp.tick.0),
                    Effect::Spend => _ = call.number(change.covered).number(stamp.unix),
                }
            }
        }
        Action::Usage(target, _) => _ = call.step("usage").all_limits(target),
        Action::Reset(target, _) => _ = call.step("reset").all_limits(target),
        Action::Transfer(target, transfer, receipt, _) => {
            let kind = if *transfer == Transfer::TopUp { "top_up" } else { "debit" };
            call.step("transfer").all_limits(target).text(kind);
            receipt.with_hex(|it| call.text(it).number(target.charge.cost.min(MAX_COUNT + 1)));
        }
        Action::Lockout(visit) => {
            let now = call.tick();
            let (change, time) = match visit.request {
                AddressRequest::Count { admitted, .. }
                | AddressRequest::Order(Some(Change::Count { admitted }), _) => {
                    ("count", now.since(admitted))
                }
                AddressRequest::Order(Some(Change::Lock { until }), _) => {
                    ("lock", until.since(op.now.tick))
                }
                AddressRequest::Order(Some(Change::Lift), _) => ("lift", 0),
                AddressRequest::HandOver { until } if until > now => ("extend", until.since(now)),
                AddressRequest::Look(_)
                | AddressRequest::Order(None, _)
                | AddressRequest::HandOver { .. } => ("look", 0),
            };
            call.step("lockout").lockout(&visit.rule).text(change).number(time);
        }
        Action::Enlist(address, until) => {
            _ = call.step("enlist").text(&address.to_string()).number(*until)
        }
        Action::ListLocks(cursor, _) => {
            _ = call.step("list").text(cursor.as_deref().unwrap_or(FIRST_PAGE))
        }
        Action::Tidy(target, limit) => _ = call.step("tidy").limits(target, *limit..limit + 1),
        Action::Names => _ = call.step("names"),
        Action::AddName(entry) => _ = call.step("add_name").text(entry),
        Action::Barrier(_) => {}
    }
}

/// Takes the answers to the steps that [`write`] wrote, and passes them on. `keep` is given
/// what would repeat a top-up or debit.
pub(in crate::store::redis) fn read(
    op: &mut Op,
    has_serial: bool,
    reply: &mut Reply<'_>,
    mut context: Context<'_>,
    leases: &mut Leases,
    keep: &mut dyn FnMut(Box<Op>),
) -> Result<(), Garbled> {
    match if has_serial { reply.number()? } else { RAN_NOW } {
        RAN_NOW => {}
        RAN_BEFORE => context.is_current = false,
        _ => return Ok(()),
    }
    let context = &context;
    match &mut op.action {
        Action::Charge(requests) => {
            let [admitted, lead] = reply.numbers()?;
            let now = requests
                .target
                .charge
                .now
                .moved_to(context.now)
                .not_before(context.now.tick.plus(lead));
            let is_any_refused = admitted < requests.len() as u64;
            let mut readings = SmallVec::<_, 4>::new();
            let (mut periods, mut overage) = (SmallVec::<_, 4>::new(), 0);
            for part in requests.target.parts() {
                let [period, rest] =
                    if part.rule.class == Class::Cap { reply.numbers()? } else { [0; 2] };
                periods.push(period);
                overage = overage.max(rest);
                let is_short = if part.rule.is_shadow && part.cost.is_some() {
                    reply.number()? == 0
                } else {
                    is_any_refused
                };
                if requests.wants_usage || is_any_refused {
                    readings.push((Reading::new(reply.numbers()?, part), is_short));
                }
            }
            let hold = |id, limit: usize, units| leases.take(id, units, now.unix, periods[limit]);
            requests
                .finish((admitted as usize, overage), now, &readings, context, hold)
                .ok_or(Garbled)?;
        }
        Action::Adjust(changes) => {
            changes.forget_refusals(context);
            for change in &mut changes.list {
                let mut spendings = SmallVec::<_, 2>::new();
                for _ in change.limits().filter(|_| change.effect == Effect::Spend) {
                    let [before, units, capacity, is_late] = reply.numbers()?;
                    let after = before.checked_add(units).ok_or(Garbled)?;
                    spendings.push(Spending { before, after, capacity, is_late: is_late == 1 });
                }
                if change.effect != Effect::Spend {
                    let part = change.target.part(change.limit);
                    let (reading, now) = report(reply, &change.target, part, context)?;
                    context.hear(part, reading.assess(part, now).1, 0);
                }
                change.finish(&mut spendings, context);
            }
        }
        Action::Usage(target, respond) => {
            let statement = |part: LimitPart<'_>| {
                let (reading, now) = report(reply, target, part, context)?;
                let previous = match part.algorithm {
                    Algorithm::Cap(cap) => reading.previous(cap, reply.numbers()?, now),
                    _ => None,
                };
                Ok((reading.assess(part, now).1, previous))
            };
            respond.with(target.parts().map(statement).collect::<Result<_, Garbled>>()?);
        }
        Action::Reset(target, respond) => {
            context.forget_refusals(target);
            respond.with(());
        }
        Action::Transfer(target, transfer, receipt, respond) => {
            let [outcome, granted, spent] = reply.numbers()?;
            context.forget_refusals(target);
            let top_up =
                TopUp { is_new: outcome == 1, balance: Balance { granted, spent, held: 0 }.net() };
            if outcome <= 1 {
                let action =
                    Action::Transfer(target.clone(), *transfer, *receipt, Respond::nobody());
                keep(Box::new(Op { now: op.now, action }));
            }
            respond.with(if outcome <= 1 { Ok(top_up) } else { Err(TopUpError::TooLarge) });
        }
        Action::Lockout(visit) => {
            let [now, locked_until, counted_from, failures, cooldown] = reply.numbers()?;
            visit.finish(
                AddressRecord { now, locked_until, counted_from, failures, cooldown },
                op.now,
                context,
            );
        }
        Action::ListLocks(_, respond) => {
            let (cursor, count) = (reply.text()?, reply.number()?);
            let members = (0..count).map(|_| reply.text()).collect::<Result<Vec<_>, _>>()?;
            match members.into_iter().map(str::parse).collect() {
                Ok(addresses) => {
                    respond.with(((cursor != FIRST_PAGE).then(|| cursor.into()), addresses))
                }
                Err(_) => respond
                    .fail(&StoreError::new("the list of locks in Redis is in an unknown format")),
            }
        }
        Action::Names => context.layer.on_names(Some(&reply.text()?.lines().collect::<Vec<_>>())),
        Action::Enlist(..) | Action::Tidy(..) | Action::AddName(_) | Action::Barrier(_) => {}
    }
    Ok(())
}

/// Reads how a key stands under one limit, and at what time.
fn report(
    reply: &mut Reply<'_>,
    target: &Target,
    part: LimitPart<'_>,
    context: &Context<'_>,
) -> Result<(Reading, Moment), Garbled> {
    let now = target.charge.now.moved_to(context.now).not_before(Tick(reply.number()?));
    Ok((Reading::new(reply.numbers()?, part), now))
}
