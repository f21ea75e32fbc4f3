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

/// A size that no other region has.
const SINK_BYTES: usize = 3 * 4096 - 512;

#[test]
fn on_iwarp_a_sink_is_open_to_its_own_host_alone_and_starts_clean() {
    card::run(Profile::Iwarp, || {
        let (mut target, mut host, mut other) =
            (End::new(Role::Target), End::new(Role::Host), End::new(Role::Host));
        let (hosts_pair, pair) = host.join(2, &mut target);
        let (others_pair, _) = other.join(2, &mut target);
        let (into, neighbour) = (target.buffer(SINK_BYTES, SECRET), target.buffer(512, SECRET));
        let (source, address) = (host.buffer(SINK_BYTES, 2), into.as_ptr() as u64);

        card::hold_reads(true);
        target.io.post(
            pair,
            WorkRequest::Read { tag: 7, into, from: host.io.remote_buffer(hosts_pair, &source) },
        );
        target.step();
        let key = card::remote_key_of_region(SINK_BYTES).expect("the sink has a region of its own");

        other.write(others_pair, RemoteBuffer { address: address + 512, key });
        assert!(matches!(other.next_event(), QpEvent::Failed(_)));
        card::expect_faults(&["another protection domain"]);
        assert!(matches!(target.next_event(), QpEvent::Failed(_)));
        host.write(hosts_pair, RemoteBuffer { address, key });
        assert!(matches!(target.next_event(), QpEvent::Received(..)));
        host.write(hosts_pair, RemoteBuffer { address: neighbour.as_ptr() as u64, key });
        assert!(matches!(target.next_event(), QpEvent::Failed(_)));
        card::expect_faults(&["outside"]);

        target.io.disconnect(pair);
        let QpEvent::Cancelled(7, sink) = target.next_event() else {
            panic!("the sink did not come back")
        };
        assert!(holds(&sink[..512], 1) && holds(&sink[512..], 0) && holds(&neighbour, SECRET));
        assert_eq!(card::remote_key_of_region(SINK_BYTES), None);
    });
}

#[test]
fn on_iwarp_data_moves_both_ways_and_no_sink_stays_open() {
    card::run(Profile::Iwarp, || {
        let (mut target, mut host) = (End::new(Role::Target), End::new(Role::Host));
        let (hosts_pair, pair) = host.join(8, &mut target);
        let (into, theirs) = (target.buffer(SINK_BYTES, SECRET), host.buffer(SINK_BYTES, 2));
        let remote = host.io.remote_buffer(hosts_pair, &theirs);
        target.io.post(pair, WorkRequest::Read { tag: 7, into, from: remote });
        let QpEvent::Done(7, data) = target.next_event() else { panic!("the RDMA READ failed") };
        assert!(holds(&data, 2));
        assert_eq!(card::remote_key_of_region(SINK_BYTES), None);

        target.write(pair, remote);
        assert!(matches!(host.next_event(), QpEvent::Received(..)));
        assert!(holds(&theirs[..512], 1) && holds(&theirs[512..], 2));

        // More than there are receives, so each must have been posted again.
        for mark in 0..40 {
            let data = Some((0, host.buffer(1024, mark)));
            host.io.post(
                hosts_pair,
                WorkRequest::Send { capsule: Capsule::new(&[0; 64]), data, invalidate: None },
            );
            assert!(matches!(host.next_event(), QpEvent::Done(..)));
            let QpEvent::Received(_, Some(data)) = target.next_event() else {
                panic!("no data came")
            };
            assert!(*data == [mark; 1024]);
        }
    });
}
