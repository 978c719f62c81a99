//! The real limiter and driver against a model of Redis and of a bad network, with no sockets or sleeps.
//!
//! Each schedule comes from a seed. With `--release` there are 10,000 of them.

mod instance;
mod server;

use std::{collections::VecDeque, time::Duration};

use futures_util::{FutureExt, future::LocalBoxFuture};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};

use self::{
    instance::{Instance, Network},
    server::{Data, Hash, Servers},
};
use super::slot_of;
use crate::{
    ManualClock, Outage, Permit,
    util::{
        clock::Clock,
        time::{MILLISECOND, Now, SECOND},
    },
};

const LIMIT: u64 = 40;
const TOP_UP: u64 = 25;

/// What a caller comes back with.
enum Outcome {
    /// It has whether the request was admitted, and how many the server had granted others when it began.
    Checked(bool, u64),
    Reserved(Option<(Permit, u64)>),
    ToppedUp(bool),
    Flushed(bool),
}

#[derive(Default)]
struct Books {
    work: u64,
    top_ups_tried: u64,
    top_ups_acknowledged: u64,
    /// For each instance: what it admitted in all, what of that the server granted, and how many of
    /// the others' it is known to have heard of.
    rates: Vec<[u64; 3]>,
    /// Whether a call has been lost that may have run, and whether a failover has lost writes.
    has_doubts: bool,
    has_lost_writes: bool,
    has_had_faults: bool,
    flushes: usize,
}

struct World {
    random: StdRng,
    clock: ManualClock,
    outage: Outage,
    servers: Servers,
    network: Network,
    /// The data as a replica may have it.
    lagging: VecDeque<Data>,
    /// The instances that have yet to hear of a failover, and when they will.
    news: Vec<(u64, usize)>,
    instances: Vec<Instance>,
    callers: Vec<(usize, LocalBoxFuture<'static, Outcome>)>,
    streams: Vec<(Permit, u64)>,
    books: Books,
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut random, clock) = (StdRng::seed_from_u64(seed), ManualClock::new());
        let (count, now) = (random.random_range(1..=3), Clock::Manual(clock.clone()).now());
        let outage =
            [Outage::CountLocally, Outage::CountLocally, Outage::AllowAll, Outage::RefuseAll]
                [seed as usize % 4];
        let servers = Servers { ports: [1, 2], ..Servers::default() };
        let mut instances: Vec<_> =
            (0..count).map(|it| Instance::new(it.into(), (count, outage), &clock, now)).collect();
        instances.iter_mut().for_each(|instance| instance.learn_layout(&servers));
        let books = Books { rates: vec![[0; 3]; instances.len()], ..Books::default() };
        let (network, lagging, news, callers, streams) = Default::default();
        Self {
            random,
            clock,
            outage,
            servers,
            network,
            lagging,
            news,
            instances,
            callers,
            streams,
            books,
        }
    }

    fn now(&self) -> Now {
        Clock::Manual(self.clock.clone()).now()
    }

    /// Returns the slots of the balance and of the window.
    fn slots(&self) -> [u16; 2] {
        [self.instances[0].paid.digest("paid"), self.instances[0].rate.digest("rate")]
            .map(|it| it.with_hex(slot_of))
    }

    fn call(&mut self) {
        let place = self.random.random_range(0..self.instances.len());
        let (paid, rate) = (self.instances[place].paid.clone(), self.instances[place].rate.clone());
        let caller = match self.random.random_range(0..10) {
            0 => {
                self.books.top_ups_tried += 1;
                let id = self.books.top_ups_tried.to_string();
                async move { Outcome::ToppedUp(paid.top_up("paid", &id, TOP_UP).await.is_ok()) }
                    .boxed_local()
            }
            1..4 => {
                let others = self.books.rates.iter().map(|it| it[1]).sum::<u64>()
                    - self.books.rates[place][1];
                async move { Outcome::Checked(rate.check("rate").await.is_ok(), others) }
                    .boxed_local()
            }
            4..6 => {
                let reserve = async move {
                    let permit = paid.check("paid").await.ok()?;
                    permit.meter().add(0);
                    permit.meter().reserve(8).await.ok().map(|()| (permit, 8))
                };
                reserve.map(Outcome::Reserved).boxed_local()
            }
            _ => return self.work(),
        };
        self.callers.push((place, caller));
    }

    /// A stream does some of what it has reserved, and may end.
    fn work(&mut self) {
        if let Some(stream) = (0..self.streams.len()).choose(&mut self.random) {
            let (permit, left) = &mut self.streams[stream];
            let units = self.random.random_range(0..=*left);
            permit.meter().add(units);
            (*left, self.books.work) = (*left - units, self.books.work + units);
            if self.random.random_bool(0.7) {
                self.streams.swap_remove(stream);
            }
        }
    }

    fn fault(&mut self) {
        let (time, place) = (self.now().unix, self.random.random_range(0..self.instances.len()));
        let later = time + self.random.random_range(0..300) * MILLISECOND;
        let kind = self.random.random_range(0..12);
        self.books.has_had_faults |= kind >= 5;
        match kind {
            0..2 => self.network.latency = self.random.random_range(0..20) * MILLISECOND,
            2 => self.servers.with_script.clear(),
            3..5 => {
                let slot = self.slots()[self.random.random_range(0..2)];
                _ = self.servers.moved.remove(&slot) || self.servers.moved.insert(slot);
                self.news.extend((0..self.instances.len()).map(|place| (later, place)));
            }
            5..7 => self.network.stalled_until = later,
            7..10 => self.cut(place, later),
            // A restart, which keeps the data.
            10 => {
                (0..self.instances.len()).for_each(|place| self.cut(place, later));
                self.servers.with_script.clear();
            }
            // A failover, to replicas that lack the last moment.
            _ => {
                (0..self.instances.len()).for_each(|place| self.cut(place, u64::MAX));
                self.network.strays.clear();
                self.servers.ports = self.servers.ports.map(|port| port + 2);
                if let Some(data) = self.lagging.drain(..).choose(&mut self.random) {
                    (self.servers.data, self.books.has_lost_writes) = (data, true);
                }
                self.news.extend((0..self.instances.len()).map(|place| (later, place)));
            }
        }
    }

    fn cut(&mut self, place: usize, until: u64) {
        let (time, instance) = (self.now().unix, &mut self.instances[place]);
        for (node, port) in
            instance.lines.iter().map(|(&node, line)| (node, line.port)).collect::<Vec<_>>()
        {
            let (calls, unanswered) = instance.cut(node, until);
            self.books.has_doubts |= unanswered > 0;
            for call in calls {
                if self.random.random_bool(0.3) {
                    self.books.has_doubts = true;
                    self.network.strays.push((
                        time + self.random.random_range(0..SECOND),
                        port,
                        call,
                    ));
                }
            }
        }
    }

    fn pass(&mut self, time: u64) {
        self.clock.advance(Duration::from_micros(time));
        let (now, [_, rate_slot]) = (self.now(), self.slots());
        for (_, port, calls) in self.network.strays.extract_if(.., |it| it.0 <= now.unix) {
            calls.cmd_iter().for_each(|call| _ = self.servers.run(port, call, now.unix));
        }
        for (_, place) in self.news.extract_if(.., |it| it.0 <= now.unix) {
            self.instances[place].learn_layout(&self.servers);
        }
        for instance in &mut self.instances {
            instance.turn(now, &mut self.servers, &self.network);
        }
        for (place, mut caller) in std::mem::take(&mut self.callers) {
            match (&mut caller).now_or_never() {
                None => self.callers.push((place, caller)),
                Some(Outcome::ToppedUp(is_done)) => {
                    self.books.top_ups_acknowledged += u64::from(is_done)
                }
                Some(Outcome::Reserved(stream)) => self.streams.extend(stream),
                Some(Outcome::Flushed(is_done)) => self.books.flushes += usize::from(is_done),
                Some(Outcome::Checked(is_admitted, others)) => {
                    let Instance { driver, has_heard_of_window, .. } = &self.instances[place];
                    let is_up = driver.route(rate_slot).is_some()
                        && !driver.has_trouble()
                        && *has_heard_of_window;
                    let [admitted, granted, heard] = &mut self.books.rates[place];
                    *admitted += u64::from(is_admitted);
                    *granted += u64::from(is_admitted && is_up);
                    *heard = if is_up { others.max(*heard) } else { *heard };
                    let is_bound = self.outage != Outage::AllowAll && !self.books.has_lost_writes;
                    assert!(
                        !is_admitted || !is_bound || *admitted + *heard <= LIMIT,
                        "{admitted} and {heard}"
                    );
                }
            }
        }
    }

    fn run(mut self) -> Books {
        let has_faults = self.random.random_bool(0.9);
        (0..10).for_each(|_| self.pass(MILLISECOND));
        for _ in 0..250 {
            (0..self.random.random_range(0..4)).for_each(|_| self.call());
            if has_faults && self.random.random_bool(0.04) {
                self.fault();
            }
            if self.random.random_bool(0.2) {
                self.lagging.truncate(3);
                self.lagging.push_front(self.servers.data.clone());
            }
            let time = self.random.random_range(0..8 * MILLISECOND);
            self.pass(time);
        }
        (0..200).for_each(|_| self.pass(10 * MILLISECOND));
        assert!(self.callers.is_empty(), "a caller was never answered");
        self.streams.clear();
        for (place, instance) in self.instances.iter().enumerate() {
            let store = instance.paid.store().clone();
            self.callers.push((
                place,
                async move { Outcome::Flushed(store.flush().await.is_ok()) }.boxed_local(),
            ));
        }
        (0..60).for_each(|_| self.pass(10 * MILLISECOND));
        self.check();
        self.books
    }

    fn check(&self) {
        let Self { books, instances, servers, .. } = self;
        let hash = |layer| {
            let mut hashes =
                servers.data.iter().filter(|(key, _)| key.contains(layer) && !key.contains("{000"));
            hashes.next().map_or_else(Hash::default, |(_, hash)| hash.clone())
        };
        let (paid, rate) = (hash(":paid:"), hash(":rate:"));
        assert_eq!(books.flushes, instances.len());
        assert!(instances.iter().all(|it| it.driver.queues.is_empty()), "work is left over");

        assert!(
            paid.spent == books.work || books.has_lost_writes && paid.spent < books.work,
            "{} of {}",
            paid.spent,
            books.work
        );
        assert!(
            (books.top_ups_acknowledged..=books.top_ups_tried).contains(&(paid.granted / TOP_UP))
        );
        assert!(
            books.has_doubts
                || books.has_lost_writes
                || paid.leases.values().all(|lease| lease.0 == 0)
        );

        let admitted: u64 = books.rates.iter().map(|rate| rate[0]).sum();
        if self.outage == Outage::CountLocally && !books.has_lost_writes {
            assert!(
                rate.used == admitted || books.has_doubts && rate.used > admitted,
                "{} for {admitted}",
                rate.used
            );
        }
        assert!(books.has_had_faults || admitted == LIMIT && paid.spent <= paid.granted);
        assert!(
            books.has_had_faults || books.rates.iter().any(|rate| rate[1] > 0),
            "nothing was heard"
        );
    }
}

#[test]
fn nothing_is_charged_twice_lost_or_admitted_past_the_bound() {
    let (mut work, mut doubts, mut failovers) = (0, 0, 0);
    for seed in 0..if cfg!(debug_assertions) { 300 } else { 10_000 } {
        let books = std::panic::catch_unwind(|| World::new(seed).run());
        let books = books.unwrap_or_else(|_| panic!("the schedule with the seed {seed} failed"));
        (work, doubts) = (work + books.work, doubts + u64::from(books.has_doubts));
        failovers += u64::from(books.has_lost_writes);
    }
    assert!(work > 10_000 && doubts > 100 && failovers > 50, "{work} {doubts} {failovers}");
}
