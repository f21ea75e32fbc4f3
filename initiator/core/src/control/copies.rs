//! Telling a copy of a target from its successor, when both give one namespace the same names.
//!
//! The two nodes of a pair never serve at the same time, and two copies do. So when a second
//! running `farblockd` says that it serves the namespace, it is not used until the first has been
//! asked again. If the first has stopped serving or is lost, the second is its successor. If the
//! first still serves, the second is asked again too, since it may be the one whose word was old.
//! Only if it still serves as well is it refused. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};

/// One running `farblockd`. A restart makes another.
pub(super) type Instance = [u8; 16];

/// What one live controller last said of the namespace.
#[derive(Clone, Copy, Debug)]
pub(super) struct Report {
    pub path: usize,
    /// `None` for a target that does not say.
    pub instance: Option<Instance>,
    pub serves: bool,
    /// How many rescans had been asked for when its scan began.
    pub round: u64,
}

/// Whether I/O to the namespace may go through a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Accepted,
    /// Not until it is known whether it is a copy.
    Undecided,
    Copy,
}

/// Who must still confirm that it serves, in a scan of this round or a later one.
#[derive(Clone, Copy, Debug)]
enum Awaited {
    Server(u64),
    Newcomer(u64),
}

/// The targets that have offered one namespace.
#[derive(Debug, Default)]
pub(super) struct CopyCheck {
    /// The instance that I/O goes to, or last went to.
    server: Option<Instance>,
    /// The other instances that say that they serve it.
    newcomers: BTreeMap<Instance, Awaited>,
    /// The refused paths, each with what it last led to. They outlast the loss of either target.
    copies: BTreeSet<(usize, Option<Instance>)>,
}

impl CopyCheck {
    /// Takes in the reports, in the order of their paths. True if every controller must be scanned
    /// again, which will be round `next_round`.
    pub(super) fn update(&mut self, reports: &[Report], next_round: u64) -> bool {
        self.follow_copies(reports);
        let serves_since = |instance: Option<Instance>, round| {
            let mut its = reports.iter().filter(|it| instance.is_some() && it.instance == instance);
            its.any(|report| report.serves && report.round >= round)
        };
        let server_serves = serves_since(self.server, 0);
        let server_is_live = reports.iter().any(|report| report.instance == self.server);
        let (mut asks, before) = (false, std::mem::take(&mut self.newcomers));
        for report in reports.iter().filter(|report| report.serves) {
            let Some(instance) = report.instance else { continue };
            if self.standing(report.path, report.instance) != Standing::Undecided {
                continue;
            }
            let awaited = match before.get(&instance).copied() {
                // The server has confirmed. Its loss takes nothing from that, but a handover does.
                Some(Awaited::Newcomer(round)) if server_serves || !server_is_live => {
                    if serves_since(report.instance, round) {
                        self.copies.insert((report.path, report.instance));
                        continue;
                    }
                    Awaited::Newcomer(round)
                }
                _ if !serves_since(self.server, 0) => {
                    self.server = report.instance;
                    continue;
                }
                Some(Awaited::Server(round)) if !serves_since(self.server, round) => {
                    Awaited::Server(round)
                }
                Some(Awaited::Server(_)) if server_serves => {
                    asks = true;
                    Awaited::Newcomer(next_round)
                }
                _ => {
                    asks = true;
                    Awaited::Server(next_round)
                }
            };
            self.newcomers.insert(instance, awaited);
        }
        self.follow_copies(reports);
        if server_serves {
            self.forgive_standbys(reports);
        }
        asks
    }

    pub(super) fn standing(&self, path: usize, instance: Option<Instance>) -> Standing {
        let is_copy =
            |copy: &(usize, _)| copy.0 == path || instance.is_some() && copy.1 == instance;
        match instance {
            Some(_) if instance == self.server => Standing::Accepted,
            _ if self.copies.iter().any(is_copy) => Standing::Copy,
            Some(_) => Standing::Undecided,
            None => Standing::Accepted,
        }
    }

    /// Whether an answer is awaited.
    pub(super) fn is_open(&self) -> bool {
        !self.newcomers.is_empty()
    }

    /// A copy is still one after a restart, and at its other addresses.
    fn follow_copies(&mut self, reports: &[Report]) {
        let found = reports.iter().map(|report| (report.path, report.instance));
        let live = Vec::from_iter(found.filter(|it| self.standing(it.0, it.1) == Standing::Copy));
        self.copies.retain(|copy| reports.iter().all(|report| report.path != copy.0));
        self.copies.extend(live);
    }

    /// A target that stands by at all of its addresses, while the server serves, is a pair's other
    /// node. It was refused because both had been promoted, and that has been mended.
    fn forgive_standbys(&mut self, reports: &[Report]) {
        let stands_by = |path: usize| {
            let mut its = reports.iter().filter(|report| report.path == path).peekable();
            its.peek().is_some() && its.all(|report| !report.serves)
        };
        if self.copies.iter().all(|copy| stands_by(copy.0)) {
            self.copies.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Two targets with two paths each, whose answers take any time to arrive.
    struct World {
        check: CopyCheck,
        round: u64,
        /// Each target's instance, and whether it serves. `None` while it is down.
        targets: [Option<(Instance, bool)>; 2],
        /// What each path last said, and the answer that is on its way.
        paths: [(Option<Report>, Option<Report>); 4],
        rng: Rng,
    }

    impl World {
        fn new(seed: u64) -> Self {
            let (check, targets, paths) = Default::default();
            Self { check, round: 0, targets, paths, rng: Rng::with_seed(seed) }
        }

        fn start(&mut self, target: usize, serves: bool) {
            self.targets[target] = Some((self.rng.u128(..).to_le_bytes(), serves));
        }

        fn truth(&self, path: usize) -> Option<Report> {
            let (instance, serves) = self.targets[path / 2]?;
            Some(Report { path, instance: Some(instance), serves, round: self.round })
        }

        /// One path's scan begins or ends, or its loss is noticed.
        fn step(&mut self) {
            let path = self.rng.usize(..4);
            let truth = self.truth(path);
            let (known, coming) = &mut self.paths[path];
            match coming.take() {
                Some(answer) => *known = Some(answer),
                None if known.is_some_and(|it| it.instance != truth.and_then(|it| it.instance)) => {
                    *known = None;
                }
                None => *coming = truth,
            }
            let reports = Vec::from_iter(self.paths.iter().filter_map(|path| path.0));
            self.round += u64::from(self.check.update(&reports, self.round + 1));
        }

        fn settle(&mut self, holds: impl Fn(&Self) -> bool) {
            for _ in 0..300 {
                self.step();
                assert!(holds(self), "{:?}", self.check);
            }
            assert!(!self.check.is_open());
        }

        /// The paths that I/O may take.
        fn used(&self) -> Vec<usize> {
            let serving = self.paths.iter().filter_map(|path| path.0).filter(|it| it.serves);
            let is_accepted =
                |it: &Report| self.check.standing(it.path, it.instance) == Standing::Accepted;
            serving.filter(is_accepted).map(|report| report.path).collect()
        }
    }

    #[test]
    fn a_successor_is_never_refused_however_late_the_old_nodes_answers_come() {
        for seed in 0..100 {
            let (mut world, mut active) = (World::new(seed), 0);
            world.start(0, true);
            world.start(1, false);
            for _ in 0..6 {
                (0..world.rng.usize(..12)).for_each(|_| world.step());
                match world.rng.usize(..4) {
                    0 => world.start(active, true),
                    change => {
                        match change {
                            1 => world.targets[active] = None,
                            2 => world.start(active, false),
                            _ => world.targets[active].as_mut().unwrap().1 = false,
                        }
                        active = 1 - active;
                        match &mut world.targets[active] {
                            Some(standby) => standby.1 = true,
                            None => world.start(active, true),
                        }
                    }
                }
                world.settle(|world| world.check.copies.is_empty());
                assert_eq!(world.used(), [2 * active, 2 * active + 1], "seed {seed}");
            }
        }
    }

    #[test]
    fn a_copy_is_never_used_whichever_of_the_two_then_dies_or_restarts() {
        for seed in 0..100 {
            let (mut world, first) = (World::new(seed), seed as usize % 2);
            let spares_the_copy = |world: &World| world.used().iter().all(|it| it / 2 == first);
            world.start(first, true);
            world.settle(spares_the_copy);
            world.start(1 - first, true);
            for _ in 0..6 {
                world.settle(spares_the_copy);
                assert_eq!(world.used().len(), 2 * world.targets[first].iter().len());
                let target = world.rng.usize(..2);
                if world.rng.bool() {
                    world.start(target, true)
                } else {
                    world.targets[target] = None
                }
            }
        }
    }

    fn report(path: usize, instance: u8, round: u64) -> Report {
        Report { path, instance: (instance > 0).then_some([instance; 16]), serves: true, round }
    }

    #[test]
    fn a_server_that_dies_just_after_it_has_confirmed_lets_no_copy_in() {
        let (mut check, copy) = (CopyCheck::default(), report(1, 2, 0));
        assert!(check.update(&[report(0, 1, 0), copy], 1));
        assert!(check.update(&[report(0, 1, 1), copy], 2));
        check.update(&[copy], 3);
        assert_eq!(check.standing(1, copy.instance), Standing::Undecided);
        check.update(&[report(1, 2, 2)], 3);
        assert_eq!(check.standing(1, copy.instance), Standing::Copy);
        assert_eq!(check.standing(7, copy.instance), Standing::Copy);
        assert_eq!(check.standing(1, None), Standing::Copy);
    }

    #[test]
    fn a_pair_that_was_promoted_twice_works_again_once_one_node_stands_by() {
        let mut world = World::new(1);
        for target in 0..2 {
            world.start(target, true);
            world.settle(|world| world.used().iter().all(|&path| path < 2));
        }
        for serves in [[true, false], [false, true]] {
            (0..2).for_each(|it| world.targets[it].as_mut().unwrap().1 = serves[it]);
            world.settle(|_| true);
        }
        assert_eq!(world.used(), [2, 3]);
    }

    #[test]
    fn targets_that_name_no_instance_are_not_questioned() {
        let mut check = CopyCheck::default();
        assert!(!check.update(&[report(0, 0, 0), report(1, 1, 0), report(2, 0, 0)], 1));
        assert!([0, 2].iter().all(|&path| check.standing(path, None) == Standing::Accepted));
    }
}
