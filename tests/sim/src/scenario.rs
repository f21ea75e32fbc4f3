//! One seed from start to end: connect, work through faults, calm down, and leave.

use std::sync::LazyLock;
use std::time::Duration;

use crate::cluster::{Cluster, NAMESPACES, Role};
use crate::workload::Work;

/// With `SIM_TRACE` set, everything that happens is printed.
pub static TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SIM_TRACE").is_some());

macro_rules! note {
    ($cluster:expr, $($text:tt)*) => {
        if *crate::scenario::TRACING {
            eprintln!("{:10.6} {}", $cluster.world.borrow().now.0 as f64 / 1e9, format!($($text)*));
        }
    };
}
pub(crate) use note;

/// Longer than any stall, and than all the timeouts that can follow one.
pub const RECOVERY: Duration = Duration::from_secs(300);

/// What happened. The same seed gives the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Turns of threads and moves of the world.
    pub steps: u64,
    /// Faults that were injected.
    pub faults: u64,
    /// Operations that succeeded.
    pub successes: u64,
    /// Operations that failed in a way that the faults allow.
    pub failures: u64,
}

/// Plays a seed, and panics if a promise is broken.
pub fn simulate(seed: u64) -> Summary {
    let mut cluster = Cluster::new(seed);
    let connected =
        cluster.run_until(RECOVERY, |it| it.hosts.iter().all(|host| host.connected().is_some()));
    assert!(connected && cluster.hosts.iter().all(|host| host.connected().unwrap().is_ok()));
    for host in 0..cluster.hosts.len() {
        (0..cluster.rng.usize(1..=2)).for_each(|_| cluster.add_application(host));
    }
    let faults = (0..cluster.rng.u8(3..12)).map(|_| cluster.round()).sum();

    note!(cluster, "the faults stop");
    cluster.calm_down();
    cluster.await_completions();
    cluster.run_until(Duration::from_secs(15), |_| false);
    assert!(cluster.run_until(RECOVERY, |it| !it.world.borrow().disks_are_busy()));
    cluster.run_until(Duration::from_secs(5), |_| false);
    cluster.judge.is_calm = true;
    for application in 0..cluster.applications.len() {
        for namespace in 0..NAMESPACES {
            for work in [Work::Report, Work::everything(), Work::Flush] {
                cluster.submit(application, namespace, work);
            }
        }
    }
    cluster.await_completions();
    match seed % 4 {
        0 => cluster.reuse_an_id(),
        1 => cluster.kill_a_writer(),
        _ => {}
    }
    cluster.leave();
    // What has been promised must outlast one more loss of power.
    cluster.crash(true, Duration::ZERO);
    let (successes, failures) = cluster.judge.outcomes();
    Summary { steps: cluster.steps, faults, successes, failures }
}

impl Cluster {
    /// Bursts of work, with faults that strike while it is under way. Says how many did.
    fn round(&mut self) -> u64 {
        let mut faults = 0;
        for _ in 0..self.rng.u8(1..=3) {
            (0..self.rng.u8(1..8)).for_each(|_| self.submit_anything());
            let limit = self.now() + Duration::from_millis(5);
            (0..self.rng.u16(..150)).for_each(|_| self.step(limit));
            if self.rng.u8(..5) < 2 {
                self.inject_fault();
                faults += 1;
            }
        }
        let most = self.rng.choice([5, 5, 100, 100, 1000, 4000, 4000, 30_000]).unwrap();
        let span = Duration::from_millis(self.rng.u64(..most));
        self.run_until(span, |_| false);
        if self.rng.u8(..4) == 0 {
            self.calm_down();
        }
        faults
    }

    pub fn await_completions(&mut self) {
        let is_done = self.run_until(RECOVERY, |it| it.judge.outstanding().next().is_none());
        assert!(is_done, "these never ended: {:#?}", Vec::from_iter(self.judge.outstanding()));
    }

    /// Disconnects every host. No connection and no buffer may be left.
    fn leave(&mut self) {
        self.applications.iter_mut().for_each(|it| it.release_buffers(0));
        self.hosts.iter().for_each(|host| host.close());
        let has_left = |it: &Self| !it.threads.values().any(|it| matches!(it.0, Role::Control(_)));
        assert!(self.run_until(RECOVERY, has_left), "a host cannot leave");
        self.hosts.clear();
        let is_empty = |it: &Self| {
            let world = it.world.borrow();
            world.wires().is_empty()
                && it.threads.keys().all(|&thread| world.used_bytes(thread) == 0)
        };
        if !self.run_until(RECOVERY, is_empty) {
            let world = self.world.borrow();
            let held =
                Vec::from_iter(self.threads.iter().map(|(&id, it)| (it.0, world.used_bytes(id))));
            panic!("buffers or connections have leaked: {held:?}, {:?}", world.wires());
        }
    }
}
