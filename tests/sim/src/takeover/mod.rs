//! Gateways that take over from each other, on a model of Ceph.
//!
//! The decisions are the product's. Gateways are killed, frozen, cut off and drained, Ceph stalls or
//! is slow, and each clock runs at its own speed. A read is answered from what the gateway last
//! knew, as librbd's object map may answer it. A write can arrive long after its sender has gone.

mod ceph;
mod gateway;

use std::collections::BTreeMap;
use std::fmt;

use farblock::Uuid;
use farblock_fabric::Timestamp;
use farblock_target_core::cluster::{GatewayState, Group, GroupId};
use fastrand::Rng;

use self::ceph::Ceph;
use self::gateway::{BEAT_PERIOD_MS, LEASE_MS, Process};

const TICK_MS: u64 = 20;
/// Faults begin once the groups are spread, and the run then waits for that again.
const FAULTS_MS: std::ops::Range<u64> = 15_000..45_000;
const END_MS: u64 = 900_000;

/// A safeguard that a run leaves out, to show that the checks would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Omission {
    Blocklist,
    Lease,
}

#[derive(Debug, PartialEq)]
pub enum Breach {
    StaleWrite,
    StaleRead,
    /// Gateways were expelled although only Ceph had faults.
    Storm,
    /// The groups never came to be served and evenly spread.
    NoRecovery,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "among the gateways: {self:?}")
    }
}

/// Times are in milliseconds of the world's clock.
struct Machine {
    id: Uuid,
    process: Process,
    /// Its clock shows so many nanoseconds for each millisecond.
    rate: u64,
    next_beat: u64,
    runs_from: u64,
    reaches_ceph_from: u64,
    serves_from: u64,
}

struct Write {
    machine: usize,
    group: GroupId,
    client: String,
    number: u64,
    due: u64,
}

struct World {
    rng: Rng,
    now: u64,
    ceph: Ceph,
    groups: GroupId,
    machines: Vec<Machine>,
    writes: Vec<Write>,
    next_number: u64,
    has_only_ceph_faults: bool,
    ceph_answers_from: u64,
    /// Until when Ceph is slow, and about how long it then takes.
    slowness: (u64, u64),
}

/// Plays one seed, and says how many gateways were expelled.
pub fn play(seed: u64, omission: Option<Omission>) -> Result<usize, Breach> {
    let mut rng = Rng::with_seed(seed);
    let (groups, mut ceph) = (rng.u32(1..=8), Ceph { omission, ..Ceph::default() });
    ceph.board.map.groups = BTreeMap::from_iter((1..=groups).map(|id| (id, Group::default())));
    let machines = Vec::from_iter((0..rng.u128(1..=5)).map(|index| {
        let id = Uuid::from_u128(index);
        let (next_beat, runs_from, reaches_ceph_from, serves_from) = (0, rng.u64(..3000), 0, 0);
        let (process, rate) = (Process::start(id, &mut rng), rng.u64(975_000..=1_025_000));
        Machine { id, process, rate, next_beat, runs_from, reaches_ceph_from, serves_from }
    }));
    let (has_only_ceph_faults, writes) = (rng.u8(..4) == 0, Vec::new());
    let (now, next_number, ceph_answers_from, slowness) = Default::default();
    let mut world = World {
        rng,
        now,
        ceph,
        groups,
        machines,
        writes,
        next_number,
        has_only_ceph_faults,
        ceph_answers_from,
        slowness,
    };

    while world.now < FAULTS_MS.end + 15_000 || !world.has_recovered() {
        world.tick()?;
        if world.now > END_MS {
            return Err(Breach::NoRecovery);
        }
    }
    match world.ceph.expulsions {
        1.. if has_only_ceph_faults => Err(Breach::Storm),
        count => Ok(count),
    }
}

impl World {
    fn tick(&mut self) -> Result<(), Breach> {
        self.now += TICK_MS;
        if FAULTS_MS.contains(&self.now) && self.rng.u64(..2000) < TICK_MS {
            self.add_fault();
        }
        self.deliver_writes()?;
        for index in 0..self.machines.len() {
            if self.now >= self.machines[index].runs_from {
                self.run(index);
                self.use_volume(index)?;
            }
        }
        Ok(())
    }

    fn add_fault(&mut self) {
        let (rng, now) = (&mut self.rng, self.now);
        let (index, until) = (rng.usize(..self.machines.len()), now + rng.u64(..4 * LEASE_MS));
        let machine = &mut self.machines[index];
        match rng.u8(..if self.has_only_ceph_faults { 2 } else { 7 }) {
            0 => self.ceph_answers_from = until,
            1 => self.slowness = (until, rng.u64(..LEASE_MS)),
            2 => (machine.process, machine.runs_from) = (Process::start(machine.id, rng), until),
            3 => machine.runs_from = until,
            4 => machine.reaches_ceph_from = until,
            5 => machine.process.holdings.values_mut().take(1).for_each(|it| it.is_broken = true),
            _ => {
                let states =
                    [GatewayState::Draining, GatewayState::DrainingNow, GatewayState::NoListener];
                (machine.process.state, machine.serves_from) = (states[rng.usize(..3)], until);
            }
        }
    }

    fn reaches_ceph(&self, machine: usize) -> bool {
        self.now >= self.ceph_answers_from.max(self.machines[machine].reaches_ceph_from)
    }

    fn delay(&mut self) -> u64 {
        match self.slowness {
            (until, usual) if self.now < until => self.rng.u64(usual * 3 / 4..=usual * 5 / 4),
            _ => self.rng.u64(..=TICK_MS),
        }
    }

    fn run(&mut self, index: usize) {
        let (reaches_ceph, delay) = (self.reaches_ceph(index), self.delay());
        let Machine { process, rate, next_beat, serves_from, .. } = &mut self.machines[index];
        if self.now >= *serves_from {
            process.state = GatewayState::Serving;
        }
        if self.now >= *next_beat && (reaches_ceph || !process.needs_ceph()) {
            let is_over = process.beat(&mut self.ceph, Timestamp(self.now * *rate), &mut self.rng);
            *next_beat = self.now
                + if is_over { BEAT_PERIOD_MS } else { delay * u64::from(process.needs_ceph()) };
        }
        if reaches_ceph {
            process.do_duty(self.rng.u32(1..=self.groups), &mut self.ceph, &mut self.rng);
        }
    }

    /// A host reads and writes wherever a gateway lets it.
    fn use_volume(&mut self, machine: usize) -> Result<(), Breach> {
        let (group, due) = (self.rng.u32(1..=self.groups), self.now + self.delay());
        let Machine { process, rate, .. } = &mut self.machines[machine];
        let has_lease = Timestamp(self.now * *rate) < process.lease_end
            || self.ceph.omission == Some(Omission::Lease);
        let holding = process.holdings.get_mut(&group).filter(|it| has_lease && !it.is_broken);
        let Some((cached, holding)) = holding.and_then(|it| Some((it.cached?, it))) else {
            return Ok(());
        };
        if cached < self.ceph.images[&group].acknowledged {
            return Err(Breach::StaleRead);
        } else if !std::mem::replace(&mut holding.is_writing, true) {
            self.next_number += 1;
            self.writes.push(Write {
                machine,
                group,
                client: holding.client.clone(),
                number: self.next_number,
                due,
            });
        }
        Ok(())
    }

    fn deliver_writes(&mut self) -> Result<(), Breach> {
        for write in std::mem::take(&mut self.writes) {
            if self.now < write.due || !self.reaches_ceph(write.machine) {
                self.writes.push(write);
                continue;
            }
            let has_landed = self.ceph.write(write.group, &write.client, write.number)?;
            let holding = self.machines[write.machine].process.holdings.get_mut(&write.group);
            if let Some(holding) = holding.filter(|it| it.client == write.client) {
                (holding.is_writing, holding.is_broken) = (false, holding.is_broken || !has_landed);
                if has_landed {
                    holding.cached = holding.cached.and(Some(write.number));
                    self.ceph.images.entry(write.group).or_default().acknowledged = write.number;
                }
            }
        }
        Ok(())
    }

    /// Every gateway is up, and has its share of the groups open. Each group has all its paths.
    fn has_recovered(&self) -> bool {
        let map = &self.ceph.board.map;
        let open = |it: &Machine| {
            it.process.holdings.values().filter(|it| it.cached.is_some() && !it.is_broken).count()
        };
        let (loads, count) = (Vec::from_iter(self.machines.iter().map(open)), self.machines.len());
        let has_paths = |it: &Group| {
            it.paths.len() == count.min(3)
                && it.owner.is_some_and(|owner| it.paths.contains(&owner))
        };
        map.incarnations().count() == count
            && !map.has_move()
            && map.groups.values().all(has_paths)
            && loads.iter().sum::<usize>() == map.groups.len()
            && loads.iter().all(|&load| loads.iter().all(|&other| other <= load + 1))
    }
}
