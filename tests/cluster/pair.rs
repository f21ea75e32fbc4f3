//! The replicated pair of `configs/cluster`, and a host that uses it and is its quorum device.

use std::env;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use farblock_tests::data::assert_same;
use farblock_tests::{KIB, MIB, repository, wait_for, wait_until};
use serde_json::Value;

use crate::machine::{Machine, on_both};
use crate::network::Network;
use crate::workload::{ANSWERS, DISKS, REQUESTS, Report};

pub const NQN: &str = "nqn.2026-12.org.example:db";

/// What Pacemaker logs once the other node is fenced.
pub const FENCED: &str = "was terminated";

const PATHS: &str = "rdma://192.0.2.{1,2}/nqn.2026-12.org.example:db/1";
const HOST2: &str = "--host-nqn nqn.2026-12.org.example:host2";

/// Where the nodes' drives have the data and the reservations, and how much of each is compared.
const VOLUMES: [(usize, usize); 2] = [(0, 512 * MIB), (520 * MIB, 64 * KIB)];

/// Nodes go by their index.
pub struct Pair {
    pub nodes: [Machine; 2],
    pub host: Machine,
    pub storage: Network,
    /// The quorum device is on this one too.
    pub replication: Network,
    pub corosync: Network,
    /// The node that last accepted writes.
    pub active: usize,
    reservations: Value,
    steps: u32,
    began: Instant,
}

impl Pair {
    /// Follows the manual, up to where Pacemaker runs and has no resources yet.
    pub fn set_up(test: &str) -> Self {
        let began = Instant::now();
        let [storage, replication, corosync] =
            ["192.0.2", "198.51.100", "203.0.113"].map(Network::new);
        let (module, _) = test.split_once("::").unwrap();
        let node =
            |name, number| Machine::new(module, name, number, &[&storage, &replication, &corosync]);
        let mut pair = Self {
            nodes: [node("node1", 1), node("node2", 2)],
            host: Machine::new(module, "host1", 3, &[&storage, &replication]),
            storage,
            replication,
            corosync,
            active: 0,
            reservations: Value::Null,
            steps: 0,
            began,
        };
        pair.host.sh("start_quorum_device");
        on_both(
            &mut pair.nodes,
            "install_node; drbdadm create-md db; drbdadm up db; start_farblockd",
        );
        pair.nodes[0].sh("drbdadm wait-connect db
             drbdadm new-current-uuid --clear-bitmap db/0 db/1
             drbdadm primary db
             farblockd promote --init");
        pair.nodes.iter_mut().for_each(|node| node.start("start_cluster"));
        pair.start_workload(test);
        pair.nodes.iter_mut().for_each(|node| _ = node.finish());
        wait_until("Pacemaker to elect a leader", || {
            pair.nodes.iter().any(|node| node.log().contains("-> S_IDLE"))
        });
        pair.served_by(0, "set up");
        pair
    }

    fn start_workload(&mut self, test: &str) {
        let (program, [kernel, ublk]) = (env::current_exe().unwrap(), DISKS);
        self.host.sh(format!(
            "for node in 1 2; do
               nvme connect -t rdma -a 192.0.2.$node -n {NQN} --ctrl-loss-tmo=-1 --reconnect-delay=2
             done
             test $(farblock connect {PATHS} 2>>$LAB_OUT/farblock.log) = {ublk}
             until test -b {kernel}; do sleep 0.1; done
             mkfifo {REQUESTS} {ANSWERS}
             ln -s '{}' /usr/bin/workload
             launch workload --exact {test} --ignored --nocapture",
            program.display()
        ));
        for (node, other) in [(1, 2), (2, 1)] {
            let found = self.host.sh(format!("farblock info --all-paths rdma://192.0.2.{node}"));
            assert!(found.contains(&format!("rdma://192.0.2.{other}")), "{found}");
        }
        self.reservations = self.reservation("acquire --type write-exclusive");
        assert_eq!(self.reservations["type"], "write-exclusive");
    }

    /// Gives Pacemaker the example's resources, and waits until it has chosen a node.
    pub fn hand_over_to_pacemaker(&mut self) {
        let example = repository().join("configs/cluster/pacemaker.xml");
        self.nodes[self.active].sh(format!(
            "farblockd demote; drbdadm secondary db; cibadmin --modify --xml-file '{}'",
            example.display()
        ));
        self.wait_until_redundant();
        self.served_by_either("Pacemaker takes charge");
    }

    pub fn standby(&self) -> usize {
        1 - self.active
    }

    /// Makes a request of the workload.
    #[track_caller]
    pub fn ask(&mut self, request: &str) -> String {
        self.host.sh(format!("echo {request} >{REQUESTS}; read -r line <{ANSWERS}; echo \"$line\""))
    }

    /// Has the workload check all that it has written.
    #[track_caller]
    pub fn report(&mut self) -> Report {
        serde_json::from_str(&self.ask("report")).unwrap()
    }

    /// Waits until this node accepts writes, and checks all that must hold since the last step.
    ///
    /// If it was the active one already, the other must have accepted none.
    #[track_caller]
    pub fn served_by(&mut self, node: usize, step: &str) -> Report {
        self.ask(&format!("accepts {node}"));
        if self.nodes[1 - node].is_on() {
            self.ask(&format!("refuses {}", 1 - node));
        }
        let report = self.report();
        assert!(report.failures.is_empty(), "{step}: {report:#?}");
        assert!(!report.both_accepted_writes(), "{step}: both accepted writes: {report:#?}");
        assert!(node != self.active || report.accepting[1 - node].is_none(), "{step}: {report:#?}");
        self.active = node;
        let [kernel, farblock] = report.pauses.map(|pause| pause.as_secs_f64());
        println!(
            "{:4} s  {step}: {} serves. The longest pause was {kernel:.2} s for Linux and \
             {farblock:.2} s for farblock, in {:?} writes",
            self.began.elapsed().as_secs(),
            self.nodes[node].name,
            report.writes,
        );
        report
    }

    /// Waits for Pacemaker to promote a node of its own choice, and then checks the pair.
    #[track_caller]
    pub fn served_by_either(&mut self, step: &str) {
        let chosen = wait_for("a promotion", || {
            self.wait_for_pacemaker();
            self.nodes.iter_mut().position(|node| node.sh("farblockd role") == "active")
        });
        self.served_by(chosen, step);
    }

    /// Expects the workload to miss a write that was acknowledged.
    #[track_caller]
    pub fn assert_a_write_is_lost(&mut self) {
        let failures = self.report().failures;
        assert!(failures.iter().any(|it| it.contains("a write is lost")), "{failures:?}");
    }

    fn reservation(&mut self, action: &str) -> Value {
        let node = self.nodes[self.active].number;
        let list = self
            .host
            .sh(format!("farblock reservation {action} --json rdma://192.0.2.{node}/{NQN}/1"));
        serde_json::from_str(&list).unwrap_or_else(|error| panic!("{error} in {list}"))
    }

    /// Expects the reservations as they were left, and in force. It then changes a registration,
    /// so that a node which remembered them from its last turn would show.
    #[track_caller]
    pub fn check_reservations(&mut self) {
        let (found, node) = (self.reservation("show"), self.nodes[self.active].number);
        assert_eq!(found, self.reservations);
        let refusal = self.host.sh(format!(
            "! head -c 4096 /dev/zero | farblock write {HOST2} rdma://192.0.2.{node}/{NQN}/1"
        ));
        assert!(refusal.contains("reserv"), "{refusal}");
        self.steps += 1;
        self.reservation(&format!("register {HOST2} --key {}", self.steps));
        self.reservations = self.reservation("show");
        assert_ne!(self.reservations, found);
    }

    /// Cuts the nodes' DRBD link, and waits until the active one goes on alone.
    #[track_caller]
    pub fn cut_replication(&mut self) {
        let active = &self.nodes[self.active];
        let known = active.log().len();
        self.replication.cut(1, 2);
        active.wait_for_log(known, "placed constraint");
        self.served_by(self.active, "replication is cut");
    }

    /// Asks Pacemaker to make this node the active one.
    pub fn request(&mut self, node: usize) {
        let name = self.nodes[node].name;
        self.nodes[self.active]
            .sh(format!("crm_resource --move --promoted --resource db-drbd-clone --node {name}"));
    }

    /// Takes that request back.
    pub fn withdraw_request(&mut self) {
        self.nodes[self.active].sh("crm_resource --clear --resource db-drbd-clone");
    }

    /// Waits until Pacemaker has nothing left to do.
    pub fn wait_for_pacemaker(&mut self) {
        self.nodes[self.active].sh("crm_resource --wait");
    }

    /// The manual's planned switch.
    #[track_caller]
    pub fn switch(&mut self, step: &str) {
        let node = self.standby();
        self.request(node);
        self.served_by(node, step);
        self.withdraw_request();
        self.check_reservations();
    }

    /// The manual's quick switch, for which Pacemaker must be standing by.
    #[track_caller]
    pub fn switch_by_hand(&mut self) {
        let (old, new) = (self.active, self.standby());
        self.nodes[old].sh("farblockd demote; drbdadm secondary db");
        self.nodes[new].sh("drbdadm primary db; farblockd promote");
        self.served_by(new, "a switch by hand");
        self.check_reservations();
    }

    /// Tells Pacemaker to stand by, or to go on.
    pub fn set_maintenance(&mut self, is_on: bool) {
        self.nodes[self.active]
            .sh(format!("crm_attribute --name maintenance-mode --update {is_on}"));
        self.wait_for_pacemaker();
    }

    /// Boots a node that is off, up to where it would join the cluster. It must not serve.
    #[track_caller]
    pub fn boot(&mut self, node: usize) {
        self.nodes[node].power_on();
        assert_eq!(self.nodes[node].sh("install_node; start_farblockd"), "standby");
    }

    /// Lets the standby join, and waits until it could take over.
    #[track_caller]
    pub fn rejoin(&mut self, step: &str) {
        self.nodes[self.standby()].sh("start_cluster");
        self.wait_until_redundant();
        self.served_by(self.active, step);
    }

    /// Waits until both have all the data, and Pacemaker may promote either.
    #[track_caller]
    pub fn wait_until_redundant(&mut self) {
        let is_deaf = |line: &str| line.contains("-fenced[") && line.contains("connect to the CIB");
        assert!(
            !self.nodes.iter().any(|node| node.log().lines().any(is_deaf)),
            "Pacemaker started too slowly, and cannot fence. Run this on an idle machine"
        );
        self.nodes[self.active].sh(
            "until [[ $(</proc/drbd) == *ds:UpToDate/UpToDate*ds:UpToDate/UpToDate* ]]; do sleep 1; done
             until cib=$(cibadmin --query) && [[ $cib != *drbd-fence-by-handler* &&
               $cib == *'name=\"master-db-target\" value'*'name=\"master-db-target\" value'* ]]
             do sleep 2; done",
        );
        self.wait_for_pacemaker();
    }

    /// Holds all writes, and expects the same bytes on both nodes' drives.
    pub fn compare_replicas(&mut self) {
        self.set_maintenance(true);
        self.nodes[self.active].sh("farblockd demote");
        let drives = self.nodes.each_ref().map(|node| File::open(node.drive()).unwrap());
        for (start, length) in VOLUMES {
            let [one, other] = drives.each_ref().map(|drive| {
                let mut bytes = vec![0; length];
                drive.read_exact_at(&mut bytes, start as u64).unwrap();
                bytes
            });
            assert!(one.iter().any(|&byte| byte != 0), "nothing was written at byte {start}");
            assert_same(&one, &other);
        }
        self.nodes[self.active].sh("farblockd promote");
        self.served_by(self.active, "the replicas are compared");
        self.set_maintenance(false);
    }
}
