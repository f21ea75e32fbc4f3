//! A host that breaks the rules, or vanishes, hurts only itself.

use std::iter;

use farblock_fabric::ConnectionError;
use farblock_nvme::Sgl;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::rdma::Rejection;
use farblock_tests::Transport::Rdma;
use farblock_tests::card::{self, Profile};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::misbehaving::{BYSTANDERS_BLOCK, assert_flat, serve};
use farblock_tests::raw::{Host, Pair, RdmaHost, block_command};
use farblock_tests::{KIB, MIB, NQN, Target, on_each_card, wait_until};

/// A target with one worker, a host that will misbehave, and one that keeps the rules.
struct Scene {
    target: Target,
    offender: RdmaHost,
    bystander: RdmaHost,
    bystanders_queue: Pair,
    rounds: u64,
}

impl Scene {
    fn new() -> Self {
        let keys = "buffer_memory = '8M'\nmax_connections = 64\nmax_host_connections = 16";
        let target = serve(keys).through(&["prlimit", "--nofile=256"]).start();
        let [offender, mut bystander] = ["offender", "bystander"]
            .map(|name| RdmaHost::new(Host::named(target.address(Rdma), name)));
        let [_admin, bystanders_queue] = bystander.connect(8);
        Self { target, offender, bystander, bystanders_queue, rounds: 0 }
    }

    /// What the bystander reads from `block` on.
    fn read(&mut self, block: u64, length: usize) -> &[u8] {
        self.bystander.buffer.fill(0xff);
        let read = block_command(IoOpcode::READ, block, length as u32 / 512);
        self.bystander.execute(&self.bystanders_queue, read, length);
        &self.bystander.buffer[..length]
    }

    #[track_caller]
    fn assert_bystander_unharmed(&mut self) {
        self.rounds += 1;
        let (data, write) =
            (pattern(self.rounds, MIB), block_command(IoOpcode::WRITE, BYSTANDERS_BLOCK, 2048));
        self.bystander.buffer.copy_from_slice(&data);
        self.bystander.execute(&self.bystanders_queue, write, MIB);
        assert_same(self.read(BYSTANDERS_BLOCK, MIB), &data);
    }

    /// Closes these pairs of the offender's, and expects only the bystander's to be left.
    #[track_caller]
    fn close(&mut self, pairs: impl IntoIterator<Item = Pair>) {
        pairs.into_iter().for_each(|pair| self.offender.close(pair));
        wait_until("the queue pairs to go", || self.target.process.rdma_connections() == 2);
        self.assert_bystander_unharmed();
    }

    /// Opens queue pairs, and sends nothing on them, until the target rejects one.
    fn open_until_rejected(&mut self, depth: u16) -> Vec<Pair> {
        Vec::from_iter(iter::from_fn(|| match self.offender.open(0, depth) {
            Err(ConnectionError::Rejected(Rejection::NO_RESOURCES)) => None,
            opened => Some(opened.unwrap()),
        }))
    }

    /// Sends more commands than a queue of 4 holds, and gives that queue and its admin queue.
    fn overrun(&mut self) -> [Pair; 2] {
        // These wait for the cap, so that none is answered before the last has come.
        self.target.ask(format!("namespace limit {NQN} 1 --max-iops 1")).succeeds();
        let [admin, queue] = self.offender.connect(4);
        let sgl = self.offender.sgl(&queue, 512);
        (0..64)
            .for_each(|_| self.offender.submit(&queue, block_command(IoOpcode::READ, 0, 1), sgl));
        while self.offender.next_reply(&queue).is_some() {}
        self.target.ask(format!("namespace limit {NQN} 1 --max-iops none")).succeeds();
        [queue, admin]
    }
}

on_each_card! {
    fn a_bad_key_or_address_ends_that_connection_and_stores_nothing() {
        let mut scene = Scene::new();
        for opcode in [IoOpcode::WRITE, IoOpcode::READ] {
            for (shift, flip, reason) in [(0, 0x5a5a, "no region"), (1 << 40, 0, "outside")] {
                let [admin, queue] = scene.offender.connect(8);
                let good = scene.offender.sgl(&queue, 4 * KIB);
                let bad = Sgl::keyed(good.address.get() + shift, 4096, good.key().unwrap() ^ flip);
                scene.offender.submit(&queue, block_command(opcode, 0, 8), bad);
                assert!(scene.offender.next_reply(&queue).is_none());
                card::expect_faults(&[reason]);
                // The target ends the connection without waiting for the host to.
                wait_until("its queue pair to go", || scene.target.process.rdma_connections() < 4);
                scene.close([queue, admin]);
            }
        }
        assert_same(scene.read(0, 4 * KIB), &[0; 4 * KIB]);
    }

    fn connections_that_stay_silent_are_limited() {
        let mut scene = Scene::new();
        let silent = scene.open_until_rejected(2);
        // One address may have an eighth of the descriptors that the target has left.
        assert!((16..=32).contains(&silent.len()), "{}", silent.len());
        let reason = format!("{} connections from its address", silent.len());
        scene.target.process.logs(&["rdma://", &reason]);
        scene.assert_bystander_unharmed();
        scene.close(silent);
    }

    fn hosts_that_vanish_mid_transfer_leave_nothing_behind() {
        let mut scene = Scene::new();
        scene.assert_bystander_unharmed();
        let host = &mut scene.offender;
        assert_flat(&scene.target.process, 60, |visit| {
            let [admin, queue] = host.connect(8);
            let opcodes = [IoOpcode::READ, IoOpcode::WRITE].into_iter().cycle();
            for opcode in opcodes.skip(visit % 2).take(4) {
                host.submit(&queue, block_command(opcode, 0, 128), host.sgl(&queue, 64 * KIB));
            }
            if visit % 3 == 0 {
                host.next_reply(&queue).unwrap();
            }
            let pairs = if visit % 5 == 0 { [admin, queue] } else { [queue, admin] };
            pairs.into_iter().for_each(|pair| host.close(pair));
        });
        scene.close([]);
        assert_eq!(scene.target.controllers().len(), 1);
    }
}

#[test]
fn on_roce_a_host_that_overruns_its_queue_loses_that_connection() {
    card::run(Profile::Roce, || {
        let mut scene = Scene::new();
        let pairs = scene.overrun();
        scene.target.process.logs(&["example:offender", "more commands than its queue holds"]);
        scene.close(pairs);
    });
}

#[test]
fn on_iwarp_a_host_that_overruns_its_queue_loses_that_connection() {
    card::run(Profile::Iwarp, || {
        let mut scene = Scene::new();
        let pairs = scene.overrun();
        // The card ends it, unless the target posts its receives again in time to see it.
        card::allow_faults("no receive is posted");
        scene.close(pairs);
    });
}
