//! Telling a copy of a target from its successor, when both give one namespace the same names.
//!
//! The two nodes of a pair never serve at the same time, and two copies do. So when a second
//! running `farblockd` says that it serves the namespace, it is not used until the first has been
//! asked again. If the first has stopped serving or is lost, the second is its successor. If the
//! first still serves, the second is asked again too, since it may be the one whose last scan was
//! stale. Only if it still serves as well is it refused. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};

/// One running `farblockd`. A restart makes another.
pub(super) type Instance = [u8; 16];

/// What one live controller last said of the namespace.
#[derive(Clone, Copy, Debug)]
pub(super) struct Observation {
    pub path: usize,
    /// `None` for a target that does not say.
    pub instance: Option<Instance>,
    pub serves: bool,
    /// The scan round in which this was seen.
    pub round: u64,
}

/// Whether I/O to the namespace may go through a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CopyStatus {
    Accepted,
    /// No I/O, until it is known whether the target is a copy.
    Undecided,
    Copy,
}

/// Which target must still confirm that it serves, in a scan of this round or a later one.
#[derive(Clone, Copy, Debug)]
enum Confirmation {
    Server(u64),
    Candidate(u64),
}

/// The targets that have offered one namespace.
#[derive(Debug, Default)]
pub(super) struct CopyCheck {
    /// The instance that I/O goes to, or last went to.
    server: Option<Instance>,
    /// The other instances that say that they serve it.
    candidates: BTreeMap<Instance, Confirmation>,
    /// The refused paths, each with what it last led to. They outlast the loss of either target.
    copies: BTreeSet<(usize, Option<Instance>)>,
}

impl CopyCheck {
    /// Takes in the observations, in the order of their paths. True if every controller must be
    /// scanned again, which will be round `next_round`.
    pub(super) fn update(&mut self, observations: &[Observation], next_round: u64) -> bool {
        self.track_copies(observations);
        let serves_since = |instance: Option<Instance>, round| {
            let mut own =
                observations.iter().filter(|it| instance.is_some() && it.instance == instance);
            own.any(|seen| seen.serves && seen.round >= round)
        };
        let server_serves = serves_since(self.server, 0);
        let server_is_live = observations.iter().any(|seen| seen.instance == self.server);
        let (mut needs_rescan, before) = (false, std::mem::take(&mut self.candidates));
        for seen in observations.iter().filter(|seen| seen.serves) {
            let Some(instance) = seen.instance else { continue };
            if self.status(seen.path, seen.instance) != CopyStatus::Undecided {
                continue;
            }
            let awaited = match before.get(&instance).copied() {
                // The server has confirmed. That still counts if it is lost, but not if it stands
                // by.
                Some(Confirmation::Candidate(round)) if server_serves || !server_is_live => {
                    if serves_since(seen.instance, round) {
                        self.copies.insert((seen.path, seen.instance));
                        continue;
                    }
                    Confirmation::Candidate(round)
                }
                _ if !serves_since(self.server, 0) => {
                    self.server = seen.instance;
                    continue;
                }
                Some(Confirmation::Server(round)) if !serves_since(self.server, round) => {
                    Confirmation::Server(round)
                }
                Some(Confirmation::Server(_)) if server_serves => {
                    needs_rescan = true;
                    Confirmation::Candidate(next_round)
                }
                _ => {
                    needs_rescan = true;
                    Confirmation::Server(next_round)
                }
            };
            self.candidates.insert(instance, awaited);
        }
        self.track_copies(observations);
        if server_serves {
            self.readmit_standbys(observations);
        }
        needs_rescan
    }

    pub(super) fn status(&self, path: usize, instance: Option<Instance>) -> CopyStatus {
        let is_copy =
            |copy: &(usize, _)| copy.0 == path || instance.is_some() && copy.1 == instance;
        match instance {
            Some(_) if instance == self.server => CopyStatus::Accepted,
            _ if self.copies.iter().any(is_copy) => CopyStatus::Copy,
            Some(_) => CopyStatus::Undecided,
            None => CopyStatus::Accepted,
        }
    }

    /// Whether a confirmation is awaited.
    pub(super) fn is_open(&self) -> bool {
        !self.candidates.is_empty()
    }

    /// A copy is still one after a restart, and at its other addresses.
    fn track_copies(&mut self, observations: &[Observation]) {
        let found = observations.iter().map(|seen| (seen.path, seen.instance));
        let live = Vec::from_iter(found.filter(|it| self.status(it.0, it.1) == CopyStatus::Copy));
        self.copies.retain(|copy| observations.iter().all(|seen| seen.path != copy.0));
        self.copies.extend(live);
    }

    /// A target that stands by at all of its addresses, while the server serves, is a pair's other
    /// node. It was refused because both had been promoted, and that has been corrected.
    fn readmit_standbys(&mut self, observations: &[Observation]) {
        let stands_by = |path: usize| {
            let mut own = observations.iter().filter(|seen| seen.path == path).peekable();
            own.peek().is_some() && own.all(|seen| !seen.serves)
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
    struct Cluster {
        check: CopyCheck,
        round: u64,
        /// Each target's instance, and whether it serves. `None` while it is down.
        targets: [Option<(Instance, bool)>; 2],
        /// What each path last said, and the answer that is on its way.
        paths: [(Option<Observation>, Option<Observation>); 4],
        rng: Rng,
    }

    impl Cluster {
        fn new(seed: u64) -> Self {
            let (check, targets, paths) = Default::default();
            Self { check, round: 0, targets, paths, rng: Rng::with_seed(seed) }
        }

        fn start(&mut self, target: usize, serves: bool) {
            self.targets[target] = Some((self.rng.u128(..).to_le_bytes(), serves));
        }

        fn truth(&self, path: usize) -> Option<Observation> {
            let (instance, serves) = self.targets[path / 2]?;
            Some(Observation { path, instance: Some(instance), serves, round: self.round })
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
            let observations = Vec::from_iter(self.paths.iter().filter_map(|path| path.0));
            self.round += u64::from(self.check.update(&observations, self.round + 1));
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
                |it: &Observation| self.check.status(it.path, it.instance) == CopyStatus::Accepted;
            serving.filter(is_accepted).map(|seen| seen.path).collect()
        }
    }

    #[test]
    fn a_successor_is_never_refused_however_late_the_old_nodes_answers_come() {
        for seed in 0..100 {
            let (mut cluster, mut active) = (Cluster::new(seed), 0);
            cluster.start(0, true);
            cluster.start(1, false);
            for _ in 0..6 {
                (0..cluster.rng.usize(..12)).for_each(|_| cluster.step());
                match cluster.rng.usize(..4) {
                    0 => cluster.start(active, true),
                    change => {
                        match change {
                            1 => cluster.targets[active] = None,
                            2 => cluster.start(active, false),
                            _ => cluster.targets[active].as_mut().unwrap().1 = false,
                        }
                        active = 1 - active;
                        match &mut cluster.targets[active] {
                            Some(standby) => standby.1 = true,
                            None => cluster.start(active, true),
                        }
                    }
                }
                cluster.settle(|cluster| cluster.check.copies.is_empty());
                assert_eq!(cluster.used(), [2 * active, 2 * active + 1], "seed {seed}");
            }
        }
    }

    #[test]
    fn a_copy_is_never_used_whichever_of_the_two_then_dies_or_restarts() {
        for seed in 0..100 {
            let (mut cluster, first) = (Cluster::new(seed), seed as usize % 2);
            let spares_the_copy =
                |cluster: &Cluster| cluster.used().iter().all(|it| it / 2 == first);
            cluster.start(first, true);
            cluster.settle(spares_the_copy);
            cluster.start(1 - first, true);
            for _ in 0..6 {
                cluster.settle(spares_the_copy);
                assert_eq!(cluster.used().len(), 2 * cluster.targets[first].iter().len());
                let target = cluster.rng.usize(..2);
                if cluster.rng.bool() {
                    cluster.start(target, true)
                } else {
                    cluster.targets[target] = None
                }
            }
        }
    }

    fn observation(path: usize, instance: u8, round: u64) -> Observation {
        Observation {
            path,
            instance: (instance > 0).then_some([instance; 16]),
            serves: true,
            round,
        }
    }

    #[test]
    fn a_server_that_dies_just_after_it_has_confirmed_lets_no_copy_in() {
        let (mut check, copy) = (CopyCheck::default(), observation(1, 2, 0));
        assert!(check.update(&[observation(0, 1, 0), copy], 1));
        assert!(check.update(&[observation(0, 1, 1), copy], 2));
        check.update(&[copy], 3);
        assert_eq!(check.status(1, copy.instance), CopyStatus::Undecided);
        check.update(&[observation(1, 2, 2)], 3);
        assert_eq!(check.status(1, copy.instance), CopyStatus::Copy);
        assert_eq!(check.status(7, copy.instance), CopyStatus::Copy);
        assert_eq!(check.status(1, None), CopyStatus::Copy);
    }

    #[test]
    fn a_pair_that_was_promoted_twice_works_again_once_one_node_stands_by() {
        let mut cluster = Cluster::new(1);
        for target in 0..2 {
            cluster.start(target, true);
            cluster.settle(|cluster| cluster.used().iter().all(|&path| path < 2));
        }
        for serves in [[true, false], [false, true]] {
            (0..2).for_each(|it| cluster.targets[it].as_mut().unwrap().1 = serves[it]);
            cluster.settle(|_| true);
        }
        assert_eq!(cluster.used(), [2, 3]);
    }

    #[test]
    fn targets_that_name_no_instance_are_accepted_without_a_check() {
        let mut check = CopyCheck::default();
        assert!(
            !check.update(&[observation(0, 0, 0), observation(1, 1, 0), observation(2, 0, 0)], 1)
        );
        assert!([0, 2].iter().all(|&path| check.status(path, None) == CopyStatus::Accepted));
    }
}
