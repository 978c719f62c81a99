//! This version beside version 0.1 on one server. The script of that version stands in for its instances.

use std::io::Read;

use tower_quota::{Credits, UsageCap};

use super::*;
use crate::support::{DAY, START};

/// The key `a` as an instance of version 0.1 sees it, with a monthly cap of 100 and credits.
struct Released<'a> {
    server: &'a Server,
    clock: &'a ManualClock,
    key: String,
}

impl Released<'_> {
    /// Runs `steps`, which are Lua values, and returns their answers. The sets of limits are 1 for both,
    /// 2 for the cap and 3 for the credits.
    fn run(&self, steps: &str) -> Vec<u64> {
        let mut script = String::new();
        let packed = include_bytes!("../fixtures/redis-script-0.1.lua.gz");
        flate2::read::GzDecoder::new(&packed[..]).read_to_string(&mut script).unwrap();
        let now = self.clock.wall_time().duration_since(std::time::UNIX_EPOCH).unwrap().as_micros();
        let [january, february, march] =
            [0, 31, 59].map(|days| (START + days * 86_400) * 1_000_000);
        let call = format!(
            "local cap = {{ field = 'cap-month', kind = 'cap', limit = 100, memory = 32 * 86400e6,
               from = {january}, first_end = {february}, second_end = {march} }}
             local credits, now = {{ field = 'credits', kind = 'credits' }}, {now}
             local steps = {{ 0, 1, 0, 'clock', now, now, {steps} }}
             steps[3] = #steps
             local heading = {{ instance = 1, number = 1, lease = 1e7, spare = 3600e6, journal_life = 1 }}
             local ARGV = {{ cmsgpack.pack(heading), cmsgpack.pack({{ {{ cap, credits }}, {{ cap }}, {{ credits }} }}),
               cmsgpack.pack(steps) }}
             return cmsgpack.unpack((function() {script} end)())"
        );
        let mut eval = redis::cmd("EVAL");
        let reply: Vec<u64> = eval
            .arg(call)
            .arg(1)
            .arg(&self.key)
            .query(&mut self.server.connection().unwrap())
            .unwrap();
        reply[2..].into()
    }

    /// Returns how many of `count` requests are admitted.
    fn passes(&self, count: u64) -> u64 {
        self.run(&format!("'charge', 1, 1, {count}, 0"))[0]
    }
}

fn side_by_side<'a>(server: &'a Server, clock: &'a ManualClock) -> (Limiter, Released<'a>) {
    let new =
        Limiter::builder().limit(UsageCap::monthly(100).metered()).limit(Credits::new().metered());
    let new = new.name("api").store(patient(server)).clock(clock).build().unwrap();
    let key = format!("tower-quota:1:api:{{{}}}", new.digest("a"));
    (new, Released { server, clock, key })
}

/// The cap's last total and usage, and the balance.
fn standing(limiter: &Limiter) -> (Option<u64>, u64, u64) {
    let usage = block_on(limiter.usage("a")).unwrap();
    (usage[0].previous_used(), usage[0].used(), usage[1].remaining())
}

#[test]
#[ignore = "needs redis-server"]
fn both_versions_count_together_and_respect_each_others_reservations() {
    let (_turn, server, clock) = (turn(), Server::start(), ManualClock::new());
    let (new, old) = side_by_side(&server, &clock);
    block_on(new.top_up("a", "first", 120)).unwrap();
    let stream = block_on(new.check("a")).unwrap();
    block_on(stream.meter().reserve(60)).unwrap();
    assert_eq!(old.passes(500), 40);

    old.run("'top_up', 3, 'second', 30, 'refund', 2, 10, now, now, 'refund', 3, 10, now, now");
    assert_eq!(standing(&new), (Some(0), 90, 60));
    stream.meter().add(25);
    drop(stream);
    assert_eq!(standing(&new), (Some(0), 55, 95));
    assert_eq!((passes(&new, "a", 20), old.passes(500), passes(&new, "a", 1)), (20, 25, 0));

    clock.advance(31 * DAY);
    assert_eq!((passes(&new, "a", 5), old.passes(500)), (5, 45));
    assert_eq!(standing(&new), (Some(100), 50, 0));
}

#[test]
#[ignore = "needs redis-server"]
fn period_that_the_older_version_begins_or_resets_gives_nothing_back_and_invents_no_total() {
    let (_turn, server, clock) = (turn(), Server::start(), ManualClock::new());
    let (new, old) = side_by_side(&server, &clock);
    block_on(new.top_up("a", "first", 1_000)).unwrap();
    for (wait, step, previous) in [(SECOND, "'reset', 2", Some(0)), (31 * DAY, "", None)] {
        let request = block_on(new.check_n("a", 60)).unwrap();
        clock.advance(wait);
        old.run(step);
        assert_eq!(old.passes(30), 30);
        request.cancel();
        let (last, used, _) = standing(&new);
        assert_eq!((last, used), (previous, 30));
    }
    assert_eq!(standing(&new).2, 940);
}
