//! Three gateways on three OSDs, under verified load, while each thing that can fail does.

use std::sync::Arc;
use std::time::Duration;

use farblock::blocking::Namespace;
use farblock::{Options, PathState};
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::assert_same;
use farblock_tests::fixtures::volumes::*;
use farblock_tests::raw::{Data, Sharer, block_command};
use farblock_tests::{
    Ceph, DEADLINE, Gateways, HOST, Load, MIB, OTHER_HOST, Signal, Transport, lab, wait_until,
};

use crate::linux::{self, LinuxHost};
use crate::{CONFLICT, INACCESSIBLE, LEASE, connect_served};

const THIRD_HOST: &str = "nqn.2026-12.org.example:third-host";

struct Scene {
    loads: Vec<(&'static str, Arc<Namespace>, Load)>,
    linux: LinuxHost,
    gateways: Gateways,
}

impl Scene {
    /// Each load's host is given one address. `held` is reserved, and nothing writes to it.
    fn start() -> Self {
        let gateways = Gateways::start(Ceph::start_replicated(), &[LEASE; 3]);
        let loads =
            [("rdma", Transport::Rdma), ("tcp", Transport::Tcp)].map(|(name, transport)| {
                create(&gateways[0], &format!("{name} --size 4M"));
                let host = farblock::Host::from_nqn(HOST.parse().unwrap());
                let options = Options::default()
                    .host(host)
                    .keep_alive(Duration::from_secs(15))
                    .deadline(Some(DEADLINE));
                let location = format!("{}/{name}", gateways[0].address(transport));
                let namespace = Arc::new(
                    Namespace::connect_with(&[location.parse().unwrap()], &options).unwrap(),
                );
                let load = Load::on(&namespace);
                (name, namespace, load)
            });
        let linux = LinuxHost::start(
            &gateways,
            create(&gateways[1], "linux --size 4M")["nqn"].as_str().unwrap(),
        );

        create(
            &gateways[2],
            &format!("held --size 1G --shared --allow-host {OTHER_HOST} --allow-host {THIRD_HOST}"),
        );
        let mut scene = Self { loads: loads.into(), linux, gateways };
        scene.recover();
        let (controller, queue) =
            connect_served(&scene.gateways[scene.gateways.server_of(0, "held")], "held", HOST);
        let mut holder = Sharer { id: [0; 16], controller, queue };
        assert_eq!([holder.register(7), holder.acquire(7, 1)], [0, 0]);
        scene
    }

    /// Every load goes on, and the reservation holds.
    #[track_caller]
    fn check(&mut self, witness: usize) {
        self.loads.iter().for_each(|it| it.2.wait_for_progress());
        self.linux.wait_for_progress();
        wait_until("the reserved volume", || {
            let server = &self.gateways[self.gateways.server_of(witness, "held")];
            let code =
                connect(server, &show(server, "held"), OTHER_HOST).1.write(0, &[1; 512]).code();
            assert!([CONFLICT, INACCESSIBLE].contains(&code), "{code:#x}");
            code == CONFLICT
        });
    }

    /// All gateways are back, with their share of the groups and of the paths.
    #[track_caller]
    fn recover(&mut self) {
        self.gateways.wait_until_even();
        for (_, namespace, load) in &self.loads {
            wait_until("three paths", || {
                namespace.paths().iter().filter(|it| it.state != PathState::Connecting).count() == 3
            });
            load.wait_for_progress();
        }
        self.linux.wait_for_progress();
    }

    #[track_caller]
    fn wait_until_replaced(&self, victim: usize) -> usize {
        let witness = (victim + 1) % 3;
        wait_until("the takeover", || {
            let cluster = self.gateways.cluster(witness);
            cluster["gateways"][victim]["state"] == "down"
                && cluster["groups"].as_array().unwrap().iter().all(|it| !it["gateway"].is_null())
        });
        witness
    }

    /// What Ceph has is what each load wrote last.
    fn finish(self) {
        self.linux.finish();
        for (name, _, load) in self.loads {
            let (model, path) = (load.finish(), show(&self.gateways[0], name)["path"].clone());
            assert_same(
                &self
                    .gateways
                    .ceph
                    .run(format!("rbd export {} -", path.as_str().unwrap()))
                    .succeeds()
                    .stdout,
                &model,
            );
        }
    }
}

fn run(case: impl FnOnce(&mut Scene)) {
    if lab::is_guest() {
        return linux::serve();
    }
    Gateways::isolated(|| {
        let mut scene = Scene::start();
        case(&mut scene);
        scene.finish();
    });
}

/// Tries a fault on the gateway of each load in turn.
fn for_each_gateway(scene: &mut Scene, fault: impl Fn(&mut Scene, usize)) {
    for name in ["rdma", "tcp", "linux"] {
        fault(scene, scene.gateways.server_of(0, name));
        scene.recover();
        scene.check(0);
    }
}

#[test]
#[ignore = "make test-ceph"]
fn a_gateway_is_killed() {
    run(|scene| {
        for_each_gateway(scene, |scene, victim| {
            scene.gateways[victim].kill();
            scene.check(scene.wait_until_replaced(victim));
            scene.gateways[victim].restart();
        });
    });
}

#[test]
#[ignore = "make test-ceph"]
fn a_gateway_is_frozen_past_its_takeover_and_woken() {
    run(|scene| {
        for_each_gateway(scene, |scene, victim| {
            scene.gateways[victim].process.signal(Signal::STOP);
            scene.check(scene.wait_until_replaced(victim));
            scene.gateways[victim].process.signal(Signal::CONT);
        });

        let (victim, block) = (scene.gateways.server_of(0, "held"), 512 * MIB as u64 / 512);
        let (_controller, mut old) = connect_served(&scene.gateways[victim], "held", HOST);
        scene.gateways[victim].process.signal(Signal::STOP);
        let successor = scene.gateways.server_of(scene.wait_until_replaced(victim), "held");
        let (_controller, mut new) = connect_served(&scene.gateways[successor], "held", HOST);
        assert_eq!(new.write(block, &[3; 512]).code(), 0);
        old.submit(block_command(IoOpcode::READ, block, 1), Data::Expect(512));
        old.submit(block_command(IoOpcode::WRITE, block, 1), Data::InCapsule(&[2; 512]));
        scene.gateways[victim].process.signal(Signal::CONT);
        // It may rejoin first, and then ends the controller. `fencing` makes sure of an answer.
        while let Some(reply) = old.next_reply() {
            assert_eq!(reply.code(), INACCESSIBLE);
        }
        assert_eq!(new.read(block, 512).into_data(), [3; 512]);
    });
}

#[test]
#[ignore = "make test-ceph"]
fn a_gateway_is_cut_off_from_ceph_and_a_revoked_host_stays_out() {
    run(|scene| {
        for_each_gateway(scene, |scene, victim| {
            scene.gateways.cut_off(victim);
            scene.check(scene.wait_until_replaced(victim));
            let refusal = scene.gateways[victim].ask("volume label held a=b").fails();
            refusal.says(&["cannot be changed now"]);
            scene.gateways.reconnect(victim);
        });

        // The gateway that serves it cannot hear of the revocation.
        let victim = scene.gateways.server_of(0, "held");
        let (witness, volume) = ((victim + 1) % 3, show(&scene.gateways[0], "held"));
        let (_controller, mut queue) = connect_served(&scene.gateways[victim], "held", THIRD_HOST);
        scene.gateways.cut_off(victim);
        scene.gateways[witness].ask(format!("volume revoke held {THIRD_HOST}")).succeeds();
        assert_eq!(queue.read(1 << 20, 512).code(), INACCESSIBLE);
        scene.gateways.reconnect(victim);
        scene.recover();
        let server = scene.gateways.server_of(0, "held");
        scene.gateways[server].kill();
        scene.wait_until_replaced(server);
        scene.gateways[server].restart();
        scene.recover();
        for gateway in scene.gateways.iter() {
            let (_, reply) = raw_host(gateway, &volume, THIRD_HOST).try_connect(0xffff, 0, 32);
            assert_eq!(reply.code(), 0x184, "Connect Invalid Host");
        }
    });
}

#[test]
#[ignore = "make test-ceph"]
fn an_osd_is_killed_or_stalls_and_no_gateway_takes_over() {
    run(|scene| {
        let osd = scene.gateways.ceph.primary_of("farblock");
        scene.gateways.ceph.signal_osd(osd, Signal::KILL);
        scene.check(0);
        scene.gateways.ceph.restart_osd(osd);
        scene.check(1);

        (0..3).for_each(|osd| scene.gateways.ceph.signal_osd(osd, Signal::STOP));
        wait_until("every lease to lapse", || {
            (0..3).all(|it| scene.gateways.cluster(it)["has_lease"] == false)
        });
        (0..3).for_each(|osd| scene.gateways.ceph.signal_osd(osd, Signal::CONT));
        scene.recover();
        scene.check(2);
        assert_eq!(scene.gateways.ceph.blocklist(), [""; 0]);
        assert!(pool(&scene.gateways[0])["used_bytes"].as_u64() > Some(0));
    });
}

#[test]
#[ignore = "make test-ceph"]
fn a_rolling_restart_blocklists_nobody() {
    run(|scene| {
        for index in 0..3 {
            scene.gateways[index].ask("drain").succeeds();
            scene.gateways[index].stop();
            scene.check((index + 1) % 3);
            scene.gateways[index].restart();
            scene.gateways.wait_until_serving(index);
        }
        scene.recover();
        scene.gateways[0].ask("snapshot create rdma tcp linux busy").succeeds();
        scene.check(0);
        assert_eq!(scene.gateways.ceph.blocklist(), [""; 0]);
    });
}
