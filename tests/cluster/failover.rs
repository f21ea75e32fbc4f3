//! One replicated pair through one failure after another, under load.

use std::time::Instant;

use farblock_tests::lab;

use crate::pair::{FENCED, Pair};
use crate::workload;

#[test]
#[ignore = "make test-cluster runs it"]
fn a_pair_outlives_its_failures() {
    if lab::is_guest() {
        workload::serve();
    }
    let mut pair = Pair::set_up("failover::a_pair_outlives_its_failures");
    (0..2).for_each(|_| pair.switch_by_hand());
    a_second_primary_is_noticed(&mut pair);
    pair.hand_over_to_pacemaker();

    the_active_node_loses_power(&mut pair);
    replication_is_cut_and_then_corosync(&mut pair);
    the_active_node_is_cut_off(&mut pair, false);
    the_active_node_is_cut_off(&mut pair, true);
    the_hosts_lose_the_active_node(&mut pair);
    both_nodes_are_upgraded(&mut pair);
    the_active_daemon_crashes(&mut pair);
    pair.compare_replicas();
    the_standby_loses_power(&mut pair);
    a_lost_write_is_noticed(&mut pair);
}

fn the_active_node_loses_power(pair: &mut Pair) {
    let (old, new) = (pair.active, pair.standby());
    let known = pair.nodes[new].log().len();
    pair.ask("hurry");
    let lost = Instant::now();
    pair.nodes[old].power_off();
    let asked = "promote operation for db-target";
    let [detected, fenced, primary, asked] =
        ["state is now lost", FENCED, "Secondary -> Primary", asked].map(|words| {
            pair.nodes[new].wait_for_log(known, words);
            lost.elapsed().as_secs_f64()
        });
    pair.served_by(new, "the active node loses power");
    println!(
        "        The cluster noticed after {detected:.2} s, had fenced it after {fenced:.2} s, \
         made DRBD primary after {primary:.2} s, and called the agent after {asked:.2} s"
    );
    pair.check_reservations();
    pair.boot(old);
    pair.rejoin("it returns");
    pair.switch("it takes the role back");
}

/// The standby's data is stale from the first cut on, so it must win neither a request nor a vote.
fn replication_is_cut_and_then_corosync(pair: &mut Pair) {
    let (active, standby) = (pair.active, pair.standby());
    let known = pair.nodes[active].log().len();
    pair.cut_replication();
    pair.check_reservations();
    pair.request(standby);
    pair.wait_for_pacemaker();
    pair.served_by(active, "the stale standby is asked for");
    pair.withdraw_request();

    pair.corosync.cut(1, 2);
    pair.nodes[standby].wait_until_off();
    pair.served_by(active, "then Corosync is cut");
    pair.corosync.mend();
    pair.replication.mend();
    pair.boot(standby);
    pair.nodes[active].wait_for_log(known, FENCED);
    pair.rejoin("the standby returns");
}

/// It loses the other node and the quorum device, and the host still reaches it.
fn the_active_node_is_cut_off(pair: &mut Pair, from_replication_too: bool) {
    let (old, new) = (pair.active, pair.standby());
    if from_replication_too {
        pair.replication.cut(1, 2);
    }
    pair.corosync.cut(1, 2);
    pair.replication.cut(pair.nodes[old].number, pair.host.number);
    pair.ask(&format!("refuses {new}"));
    pair.nodes[old].wait_until_off();
    pair.corosync.mend();
    pair.replication.mend();
    pair.boot(old);
    pair.served_by(
        new,
        if from_replication_too { "both are cut at once" } else { "Corosync is cut" },
    );
    pair.check_reservations();
    pair.rejoin("the old active node returns");
}

/// The cluster itself is whole, so only its pings can tell.
fn the_hosts_lose_the_active_node(pair: &mut Pair) {
    let (old, new) = (pair.active, pair.standby());
    pair.ask("hurry");
    pair.storage.cut(pair.nodes[old].number, pair.host.number);
    pair.ask(&format!("accepts {new}"));
    pair.storage.mend();
    pair.served_by(new, "the hosts lose the active node");
    pair.check_reservations();
}

/// The manual's procedure, with each kind of switch. One node also lacks its daemon for a while.
fn both_nodes_are_upgraded(pair: &mut Pair) {
    let (first, second) = (pair.standby(), pair.active);
    pair.nodes[first].sh("end_farblockd TERM
         while crm_attribute --promotion=db-target --query; do sleep 2; done");
    pair.request(first);
    pair.wait_for_pacemaker();
    pair.withdraw_request();
    assert_eq!(pair.nodes[first].sh("start_farblockd"), "standby");
    pair.wait_until_redundant();
    pair.served_by(second, "the standby is upgraded");
    pair.switch("a planned switch");

    let restart = "farblockd check --config /etc/farblock/farblockd.toml &>/dev/null
         end_farblockd TERM; start_farblockd";
    assert_eq!(pair.nodes[second].sh(restart), "standby");
    pair.wait_until_redundant();
    pair.served_by(first, "the other node is upgraded");
    pair.wait_for_pacemaker();
    pair.set_maintenance(true);
    pair.switch_by_hand();
    pair.nodes[second].sh("crm_resource --refresh; crm_resource --wait");
    pair.set_maintenance(false);
    pair.served_by(second, "Pacemaker takes charge again");

    let status = pair.nodes[second].sh("crm_mon --output-as xml");
    assert!(!status.contains("<failure "), "{status}");
}

/// The first time it stays down, so DRBD has to follow the target to the other node.
fn the_active_daemon_crashes(pair: &mut Pair) {
    let (old, new) = (pair.active, pair.standby());
    pair.wait_for_pacemaker();
    pair.nodes[old].sh("end_farblockd KILL");
    pair.ask(&format!("accepts {new}"));
    assert_eq!(pair.nodes[old].sh("start_farblockd"), "standby");
    pair.served_by(new, "the active daemon crashes");
    pair.check_reservations();

    pair.wait_until_redundant();
    assert_eq!(pair.nodes[new].sh("end_farblockd KILL; start_farblockd"), "standby");
    pair.served_by_either("it crashes and is restarted");
    pair.check_reservations();
}

/// DRBD holds all writes until the standby is barred, which can outlast the hosts' timeouts.
fn the_standby_loses_power(pair: &mut Pair) {
    let (active, standby) = (pair.active, pair.standby());
    pair.ask("hurry");
    pair.nodes[standby].power_off();
    pair.served_by(active, "the standby loses power");
    pair.check_reservations();
}

/// This and the next show that the checks of every other step can fail.
fn a_second_primary_is_noticed(pair: &mut Pair) {
    let (active, standby) = (pair.active, pair.standby());
    pair.nodes[active].sh("drbdadm net-options --allow-two-primaries db");
    pair.nodes[standby]
        .sh("drbdadm net-options --allow-two-primaries db; drbdadm primary db; farblockd promote");
    pair.ask(&format!("accepts {standby}"));
    pair.ask(&format!("accepts {active}"));
    assert!(pair.report().both_accepted_writes());

    pair.nodes[standby].sh("farblockd demote; drbdadm secondary db; drbdadm adjust db");
    pair.nodes[active].sh("drbdadm adjust db; drbdsetup show db | (! grep allow-two-primaries)");
    pair.ask(&format!("refuses {standby}"));
    assert!(pair.report().failures.is_empty());
}

fn a_lost_write_is_noticed(pair: &mut Pair) {
    pair.host.sh(format!("dd if=/dev/zero of={} bs=512K count=1 oflag=direct", workload::DISKS[0]));
    pair.assert_a_write_is_lost();
}
