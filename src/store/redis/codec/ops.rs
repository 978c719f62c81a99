//! Each operation as steps of the script, and each answer back as data.

use smallvec::SmallVec;

use super::{Call, Garbled, Reply};
use crate::{
    error::{StoreError, TopUpError},
    limit::{Balance, Change, MAX_COUNT},
    store::{
        redis::link::Leases,
        remote::{Action, AddressRecord, AddressRequest, Context, Op, Reading},
        types::{Adjustment, LimitPart, TopUp},
    },
    util::time::Tick,
};

/// More than any limit or balance, and small enough for Lua to add to one.
const MAX_UNITS: u64 = 1 << 52;

const FIRST_PAGE: &str = "0";

pub(in crate::store::redis) fn write(op: &Op, call: &mut Call, leases: &mut Leases) {
    match &op.action {
        Action::Charge(requests) => {
            let target = &requests.target;
            leases.expect(target);
            call.step("charge").limits(target, None).number(target.charge.cost.min(MAX_COUNT + 1));
            call.number(requests.len() as u64).number(requests.wants_usage.into());
        }
        Action::Adjust(changes) => {
            for adjustment in changes.iter() {
                let (target, limit) = (&changes.target, Some(adjustment.limit()));
                match adjustment {
                    Adjustment::Charge { units: 0, .. } | Adjustment::Refund { units: 0, .. } => {
                        continue;
                    }
                    Adjustment::Charge { units, .. } => {
                        call.step("add").limits(target, limit).number(units)
                    }
                    Adjustment::Refund { units, stamp, .. } => call
                        .step("refund")
                        .limits(target, limit)
                        .number(units)
                        .number(stamp.tick.0)
                        .number(stamp.unix),
                };
            }
        }
        Action::Usage(target, _) => _ = call.step("usage").limits(target, None),
        Action::Reset(target, _) => _ = call.step("reset").limits(target, None),
        Action::TopUp(target, receipt, _) => {
            call.step("top_up").limits(target, None);
            receipt
                .with_hex(|receipt| call.text(receipt).number(target.charge.cost.min(MAX_UNITS)));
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
        Action::Barrier(_) => {}
    }
}

/// Takes the answers to the steps that [`write`] wrote, and passes them on.
pub(in crate::store::redis) fn read(
    op: &mut Op,
    reply: &mut Reply<'_>,
    context: &Context<'_>,
    leases: &mut Leases,
) -> Result<(), Garbled> {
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
            let mut readings = SmallVec::<[_; 4]>::new();
            for part in requests.target.parts() {
                let is_short = if part.rule.is_shadow && part.cost.is_some() {
                    reply.number()? == 0
                } else {
                    is_any_refused
                };
                if requests.wants_usage || is_any_refused {
                    readings.push((Reading::new(reply.numbers()?, part), is_short));
                }
            }
            let admission =
                requests.finish(admitted as usize, now, &readings, context).ok_or(Garbled)?;
            leases.take(&requests.target, &admission, admitted);
        }
        Action::Adjust(changes) => changes.outdate_refusals(context.layer, context.key),
        Action::Usage(target, respond) => {
            let usage = |part: LimitPart<'_>| {
                let now = target.charge.now.moved_to(context.now).not_before(Tick(reply.number()?));
                Ok(Reading::new(reply.numbers()?, part).assess(part, now).1)
            };
            respond.with(target.parts().map(usage).collect::<Result<_, Garbled>>()?);
        }
        Action::Reset(target, respond) => {
            context.forget_refusals(target);
            respond.with(());
        }
        Action::TopUp(target, _, respond) => {
            let [outcome, granted, spent] = reply.numbers()?;
            context.forget_refusals(target);
            let top_up = TopUp { is_new: outcome == 1, balance: Balance { granted, spent }.net() };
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
        Action::Enlist(..) | Action::Barrier(_) => {}
    }
    Ok(())
}
