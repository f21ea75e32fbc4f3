//! What an RDMA peer can reach.

use farblock_fabric::Role;
use farblock_fabric::io::{Capsule, QpEvent, RemoteBuffer, Verbs, WorkRequest};
use farblock_tests::card::{self, Profile};
use farblock_tests::fixtures::rdma_memory::{self, End, holds};
use farblock_tests::fixtures::recycling::{self, SECRET};
use farblock_tests::{MIB, Scratch, on_each_card};

#[test]
fn a_targets_buffers_are_closed_even_to_a_peer_that_has_their_key() {
    card::run(Profile::Roce, || {
        rdma_memory::a_targets_buffers_are_closed_even_to_a_peer_that_has_their_key();
        card::expect_faults(&["lacks the right"; 4]);
    });
}

#[test]
fn a_target_reaches_one_queues_pool_and_nothing_else_of_a_host() {
    card::run(Profile::Roce, || {
        rdma_memory::a_target_reaches_one_queues_pool_and_nothing_else_of_a_host();
        card::expect_faults(&[["outside"; 2], ["another protection domain"; 2]].concat());
    });
}

on_each_card! {
    fn a_write_whose_data_cannot_all_be_fetched_stores_nothing() {
        let scratch = Scratch::new();
        let path = scratch.file("disk", vec![0; MIB]);
        let target = recycling::serve(&path);
        rdma_memory::a_write_whose_data_cannot_all_be_fetched_stores_nothing(&target, &path);
        card::expect_faults(&["outside", "no region has that key"]);
    }
}

const SINK_BYTES: usize = 3 * 4096 - 512;

/// What each iWARP connection of a target registers for its data.
const STAGING_BYTES: usize = 192 << 10;

#[test]
fn on_iwarp_a_host_can_write_only_to_its_own_connections_staging() {
    card::run(Profile::Iwarp, || {
        let (mut target, mut host, mut other) =
            (End::new(Role::Target), End::new(Role::Host), End::new(Role::Host));
        let (hosts_pair, pair) = host.join(2, &mut target);
        let key = card::remote_key_of_region(STAGING_BYTES).expect("the pair has its own region");
        let (others_pair, _) = other.join(2, &mut target);
        let buffer = target.buffer(SINK_BYTES, SECRET);
        let in_pool = target.io.remote_buffer(pair, &buffer);

        other.write(others_pair, RemoteBuffer { key, ..in_pool });
        assert!(matches!(other.next_event(), QpEvent::Failed(_)));
        card::expect_faults(&["another protection domain"]);
        host.write(hosts_pair, RemoteBuffer { key, ..in_pool });
        assert!(matches!(host.next_event(), QpEvent::Failed(_)));
        card::expect_faults(&["outside"]);
        assert!(holds(&buffer, SECRET));
        assert_eq!(card::regions_of(MIB).0, 2, "only the hosts' pools are registered");
    });
}

#[test]
fn on_iwarp_data_moves_both_ways() {
    card::run(Profile::Iwarp, || {
        let (mut target, mut host) = (End::new(Role::Target), End::new(Role::Host));
        let (hosts_pair, pair) = host.join(8, &mut target);
        let (into, theirs) = (target.buffer(SINK_BYTES, SECRET), host.buffer(SINK_BYTES, 2));
        let remote = host.io.remote_buffer(hosts_pair, &theirs);
        target.io.post(pair, WorkRequest::Read { tag: 7, into, from: remote });
        let QpEvent::Done(7, data) = target.next_event() else { panic!("the RDMA READ failed") };
        assert!(holds(&data, 2));

        target.write(pair, remote);
        assert!(matches!(host.next_event(), QpEvent::Received(..)));
        assert!(holds(&theirs[..512], 1) && holds(&theirs[512..], 2));

        // More than there are receives, so each must have been posted again.
        for mark in 0..40 {
            host.io.post(
                hosts_pair,
                WorkRequest::Send {
                    capsule: Capsule::new(&[mark; 64]),
                    data: None,
                    invalidate: None,
                },
            );
            host.step();
            let QpEvent::Received(capsule, None) = target.next_event() else { panic!("none came") };
            assert!(capsule.bytes() == [mark; 64]);
        }
    });
}
