//! Failures that leave a pair without a safe node, or need an operator, under the same load.

use farblock_tests::lab;

use crate::machine::on_both;
use crate::pair::{FENCED, Pair};
use crate::workload::{self, DISKS};

/// Deletes the constraint that DRBD's handler places.
const UNBAR: &str =
    r#"cibadmin --delete --xml-text '<rsc_location id="drbd-fence-by-handler-db-db-drbd-clone"/>'"#;

#[test]
#[ignore = "make test-cluster runs it"]
fn a_pair_waits_rather_than_lose_a_write() {
    if lab::is_guest() {
        workload::serve();
    }
    let mut pair = Pair::set_up("recovery::a_pair_waits_rather_than_lose_a_write");
    // The load stays far from this, so only a resync can bring it to a new node.
    pair.host.sh(format!("dd if=/dev/urandom of={} bs=1M seek=400 count=1 oflag=direct", DISKS[0]));
    pair.hand_over_to_pacemaker();

    both_lose_power_and_one_is_gone_for_good(&mut pair);
    a_new_node_takes_its_place(&mut pair);
    the_quorum_device_is_down(&mut pair);
    a_control_socket_is_deleted(&mut pair);
    only_a_stale_node_is_left(&mut pair);
    only_a_barred_node_is_left(&mut pair);
    the_node_that_was_given_up_returns(&mut pair);
}

/// The survivor has every acknowledged write, but only the operator can know that.
fn both_lose_power_and_one_is_gone_for_good(pair: &mut Pair) {
    let (gone, survivor) = (pair.active, pair.standby());
    pair.ask("hurry");
    [gone, survivor].into_iter().for_each(|node| pair.nodes[node].power_off());
    returns_alone(pair, survivor);

    declare_current(pair, survivor);
    pair.served_by(survivor, "the survivor is declared current");
    pair.check_reservations();
}

fn a_new_node_takes_its_place(pair: &mut Pair) {
    let new = pair.standby();
    pair.nodes[new].replace_drive();
    pair.nodes[new].power_on();
    let role =
        pair.nodes[new].sh("install_node; drbdadm create-md db &>/dev/null; start_farblockd");
    assert_eq!(role, "standby");
    pair.rejoin("a new node has copied the data");
    pair.withdraw_request();
    pair.switch("it takes the role");
    pair.compare_replicas();
}

fn the_quorum_device_is_down(pair: &mut Pair) {
    pair.nodes.iter().for_each(|node| pair.replication.cut(node.number, pair.host.number));
    on_both(&mut pair.nodes, "wait_for_votes 2");
    pair.wait_for_pacemaker();
    pair.served_by(pair.active, "the quorum device is down");
    pair.replication.mend();
    on_both(&mut pair.nodes, "wait_for_votes 3");
}

/// The node has quorum and goes on serving, so only a fencing that Pacemaker asks for can stop it.
fn a_control_socket_is_deleted(pair: &mut Pair) {
    let (old, new) = (pair.active, pair.standby());
    pair.nodes[old].sh("rm /run/farblock/control");
    pair.nodes[old].wait_until_off();
    pair.boot(old);
    pair.served_by(new, "its control socket is deleted");
    pair.check_reservations();
    pair.rejoin("it returns");
}

/// The standby is off when it is barred, so it never hears of the constraint.
fn only_a_stale_node_is_left(pair: &mut Pair) {
    let (fresh, stale) = (pair.active, pair.standby());
    pair.nodes[stale].power_off();
    pair.served_by(fresh, "the standby loses power");
    pair.check_reservations();
    pair.ask("hurry");
    pair.nodes[fresh].power_off();
    returns_alone(pair, stale);

    pair.boot(fresh);
    pair.nodes[fresh].sh("start_cluster");
    pair.wait_until_redundant();
    pair.served_by_either("the node with the last writes returns");
    pair.check_reservations();
}

/// Only the constraint holds it back. The operator overrules that, and the loss must show.
fn only_a_barred_node_is_left(pair: &mut Pair) {
    let (gone, barred) = (pair.active, pair.standby());
    pair.cut_replication();
    pair.ask("hurry");
    let known = pair.nodes[barred].log().len();
    pair.nodes[gone].power_off();
    pair.nodes[barred].wait_for_log(known, FENCED);
    assert_waits(pair, barred);

    declare_current(pair, barred);
    pair.ask(&format!("accepts {barred}"));
    pair.assert_a_write_is_lost();
    pair.active = barred;
}

/// It holds its own data to be the latest, and must not serve even when the survivor cannot.
fn the_node_that_was_given_up_returns(pair: &mut Pair) {
    let (survivor, old) = (pair.active, pair.standby());
    pair.replication.mend();
    pair.boot(old);
    pair.nodes[old].sh("start_cluster
         until grep -qs ro:Secondary /proc/drbd && crm_attribute --promotion=db-target --query
         do sleep 2; done");
    pair.wait_for_pacemaker();
    // The forced promotion has barred it too. This leaves only the ban.
    pair.nodes[survivor].sh(UNBAR);
    pair.nodes[survivor].sh("end_farblockd TERM
         until [[ $(drbdadm role db) == Secondary* ]]; do sleep 2; done");
    assert_waits(pair, old);
}

/// The manual's commands for a survivor that waits.
fn declare_current(pair: &mut Pair, survivor: usize) {
    let gone = pair.nodes[1 - survivor].name;
    pair.nodes[survivor].sh(format!(
        r#"cibadmin --modify --xml-text '<cib admin_epoch="admin_epoch++"/>'
           crm_resource --ban --promoted --resource db-drbd-clone --node {gone}
           {UNBAR}
           drbdadm primary --force db && crm_resource --refresh"#
    ));
}

/// Pacemaker has nothing left to do, and has promoted nothing on this node.
#[track_caller]
fn assert_waits(pair: &mut Pair, node: usize) {
    let state = pair.nodes[node].sh("crm_resource --wait; farblockd role; drbdadm role db");
    assert_eq!(state, "standby\nSecondary/Unknown\nSecondary/Unknown");
    pair.ask(&format!("refuses {node}"));
}

/// It gets quorum, and neither Pacemaker nor a careless operator can make it serve.
fn returns_alone(pair: &mut Pair, node: usize) {
    pair.boot(node);
    pair.nodes[node].sh("start_cluster 2
         until grep -qs ds:Consistent /proc/drbd && crm_attribute --promotion=db-target --query
         do sleep 2; done
         crm_resource --wait
         if drbdadm primary db || farblockd promote; then exit 1; fi");
    assert_waits(pair, node);
}
