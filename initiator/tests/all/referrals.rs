//! Finding what a cluster offers, whatever its shape and whatever its nodes do.

use std::collections::BTreeSet;
use std::net::TcpListener;

use farblock::{Cluster, EntryKind, Error, Options, blocking};
use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use fastrand::Rng;

use crate::fake::Fake;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, SECOND, TIMEOUT, connect, finish, options};

pub fn service() -> Fake {
    Fake::serving(&Drive::new(1, MIB, 512))
}

/// An address that drops every connection.
pub fn dead() -> Relay {
    let relay = Relay::to_port(0);
    relay.cut();
    relay
}

fn discover(address: &str, patience: &Options) -> Cluster {
    blocking::discover_cluster(&address.parse().unwrap(), patience).unwrap()
}

/// With repeats, if there are any.
fn subsystems(cluster: &Cluster) -> Vec<String> {
    let storage = cluster.entries.iter().filter(|entry| entry.kind == EntryKind::Storage);
    let mut names = Vec::from_iter(storage.map(|entry| entry.nqn.to_string()));
    names.sort();
    names
}

fn unanswered(cluster: &Cluster) -> BTreeSet<String> {
    cluster.unanswered.iter().map(|(node, _)| node.to_string()).collect()
}

fn visits(node: &Fake) -> usize {
    node.seen(|asked| asked.is_admin(AdminOpcode::IDENTIFY)).len()
}

#[test]
fn a_hundred_nodes_are_each_asked_once_as_a_mesh_a_ring_or_a_star() {
    let nodes = Vec::from_iter((0..100).map(|_| service()));
    let names = Vec::from_iter((0..100).map(|node| format!("s{node:02}")));
    let shapes: [fn(usize) -> Vec<usize>; 3] = [
        |_| (0..100).collect(),
        |node| vec![(node + 1) % 100],
        |node| if node == 0 { (1..100).collect() } else { vec![0] },
    ];
    for (round, shape) in shapes.into_iter().enumerate() {
        for (index, node) in nodes.iter().enumerate() {
            let referrals = Vec::from_iter(shape(index).into_iter().map(|to| nodes[to].address()));
            node.list(&referrals, Some(&names[index]));
        }
        let by_name = format!("tcp://localhost:{}", nodes[7].port);
        let cluster = discover(&by_name, &options().keep_alive(TIMEOUT));
        assert_eq!((subsystems(&cluster), cluster.entries.len()), (names.clone(), 200));
        assert!(cluster.unanswered.is_empty());
        assert!(nodes.iter().all(|node| visits(node) == round + 1));
    }
}

#[test]
fn random_clusters_with_loops_aliases_and_dead_nodes_give_all_that_can_be_reached() {
    const SIZE: usize = 12;
    let (nodes, dead) = (Vec::from_iter((0..SIZE).map(|_| service())), [dead(), dead()]);
    let aliases = Vec::from_iter(nodes.iter().map(|node| Relay::to_port(node.port)));
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let graph =
            Vec::from_iter((0..SIZE).map(|_| {
                Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(..SIZE + dead.len())))
            }));
        for (index, node) in nodes.iter().enumerate() {
            let referrals = graph[index].iter().map(|&to| match to.checked_sub(SIZE) {
                Some(which) => dead[which].address(),
                None if rng.bool() => aliases[to].address(),
                None => nodes[to].address(),
            });
            node.list(&Vec::from_iter(referrals), Some(&format!("s{index:02}")));
        }
        let mut reached = BTreeSet::from([0]);
        for _ in 0..SIZE {
            reached.extend(reached.clone().iter().filter_map(|&it| graph.get(it)).flatten());
        }
        let cluster = discover(&nodes[0].address(), &options().keep_alive(TIMEOUT));
        let alive = Vec::from_iter(reached.range(..SIZE).map(|node| format!("s{node:02}")));
        let lost = reached.range(SIZE..).map(|node| dead[node - SIZE].address()).collect();
        assert_eq!((subsystems(&cluster), unanswered(&cluster)), (alive, lost), "seed {seed}");
    }
}

#[test]
fn nodes_that_are_silent_or_misbehave_cost_only_their_own_entries() {
    let (first, good, mute) = (service(), service(), TcpListener::bind("127.0.0.1:0").unwrap());
    good.list(&[], Some("good"));
    // So many that, asked in turn, they would outlast the whole search.
    let stalling = Vec::from_iter((0..40).map(|_| service()));
    for node in &stalling {
        node.list(&vec![first.address(); 20], Some("stalling"));
        node.script(|asked, answer| {
            let offset = asked.command.arguments::<GetLogPage>().offset;
            answer.retain(|_| !asked.is_admin(AdminOpcode::GET_LOG_PAGE) || offset == 0);
        });
    }
    let (endless, restless, mut generation) = (service(), service(), 0);
    endless.script(|asked, answer| {
        if asked.is_admin(AdminOpcode::GET_LOG_PAGE) {
            answer[0].data[8..16].fill(0xff);
        }
    });
    restless.list(&[], Some("restless"));
    restless.script(move |asked, answer| {
        if asked.is_admin(AdminOpcode::GET_LOG_PAGE) {
            generation += 1;
            answer[0].data[0] = generation;
        }
    });
    let mut bad = Vec::from_iter(stalling.iter().chain([&endless, &restless]).map(Fake::address));
    bad.push(format!("tcp://{}", mute.local_addr().unwrap()));
    first.list(&[&bad[..], &[good.address()]].concat(), None);

    let cluster = discover(&first.address(), &options().keep_alive(4 * SECOND));
    assert_eq!(subsystems(&cluster), ["good"]);
    assert_eq!(unanswered(&cluster), BTreeSet::from_iter(bad));
    assert!(cluster.unanswered.iter().all(|(_, why)| !why.to_string().contains("time ran out")));
}

#[test]
fn only_the_first_address_must_answer_and_it_can_be_asked_alone() {
    let (first, target, dead) = (service(), Target::new(), dead());
    first.list(&[target.address()], None);
    let address = first.address().parse().unwrap();
    assert_eq!(
        subsystems(&finish(farblock::discover_cluster(&address, &options())).unwrap()),
        [NQN]
    );
    let alone = discover(&first.address(), &options().follow_referrals(false));
    assert_eq!(alone.entries, blocking::discover(&address, &options()).unwrap());
    assert_eq!(alone.entries.len(), 1);

    let failed = blocking::discover_cluster(&dead.address().parse().unwrap(), &options());
    assert!(matches!(failed, Err(Error::Unreachable { .. })), "{failed:?}");
}

#[test]
fn a_wildcard_in_a_log_is_the_address_at_which_it_was_read() {
    let (front, further, target) = (service(), service(), Target::new());
    further.list(&[], Some("further"));
    let wildcard = |port| format!("tcp://[::]:{port}");
    front.front(&[wildcard(further.port)], NQN, wildcard(target.port));
    let cluster = discover(&front.address(), &options().keep_alive(TIMEOUT));
    assert_eq!(subsystems(&cluster), ["further", NQN]);
    assert!(cluster.entries.iter().all(|entry| entry.address.host() == "127.0.0.1"));
    for all_paths in [false, true] {
        let disk = connect(&front.address(), &options().all_paths(all_paths));
        let paths = Vec::from_iter(disk.paths().iter().map(|path| path.address.to_string()));
        assert_eq!(paths, [target.address()]);
    }
}
