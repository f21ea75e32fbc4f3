//! A host's writer is killed with writes on their way, and the next one writes the same blocks.
//!
//! Real processes learn of each other's controllers from files. Here they share the memory in which
//! one process keeps them, so this tests the fence that follows, and not those files.

use std::time::Duration;

use farblock::Error;

use crate::cluster::{Cluster, Role};
use crate::scenario::{RECOVERY, note};
use crate::workload::Work;

impl Cluster {
    /// Needs a calm cluster. The judge lets no write of the first land on one of the second.
    pub fn kill_a_writer(&mut self) {
        // The first application is the first host's.
        let write = |it: &mut Self| it.submit(0, 0, Work::Write { blocks: 0..4, durable: false });
        self.judge.is_calm = false;
        let until = self.now() + self.span();
        let wires = self.world.borrow().wires();
        for (wire, _) in wires.into_iter().filter(|_| self.rng.u8(..4) > 0) {
            self.world.borrow_mut().stall(wire, until);
        }
        write(self);
        let limit = self.now() + Duration::from_millis(1);
        (0..self.rng.u8(..40)).for_each(|_| self.step(limit));

        note!(self, "host 0 is killed");
        let own = Vec::from_iter(
            (0..self.applications.len()).filter(|&it| self.applications[it].host == 0),
        );
        let is_own = |role: &Role| match *role {
            Role::Control(host) => host == 0,
            Role::Application(index) => own.contains(&index),
            Role::Worker(_) => false,
        };
        let threads = self.threads.extract_if(.., |_, (role, _)| is_own(role));
        threads.for_each(|(thread, _)| self.world.borrow_mut().kill(thread));
        for id in Vec::from_iter(self.judge.outstanding().map(|it| it.id)) {
            self.judge.abandoned(id, Error::Closed);
        }
        let machine = self.spawn(Role::Control(0));
        self.hosts[0] = self.hosts[0].successor(machine);
        for index in own {
            self.applications[index] = self.application(0, index);
        }

        assert!(self.run_until(RECOVERY, |it| it.hosts[0].connected().is_some()));
        write(self);
        self.await_completions();
        self.run_until(Duration::from_secs(20), |_| false);
    }
}
