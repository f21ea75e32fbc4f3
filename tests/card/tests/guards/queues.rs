//! The sizes of queues, when their slots come free, and when a request's data is read.

use farblock_card::api::*;
use farblock_card::sys::*;

use crate::process::{IWARP, ROCE, breaches, faults, passes};
use crate::rig::{DEPTH, End, LOCAL, OPEN, Options, Request, USUAL, connect, connect_with};

fn write(a: &End, b: &End) -> Request {
    Request::rdma(IBV_WR_RDMA_WRITE, a.memory(&[1], 0), b.memory(&[0], OPEN))
}

#[test]
fn a_send_slot_is_free_only_once_a_later_completion_is_polled() {
    let overfill = |polls: bool| {
        let (a, b) = connect();
        a.arm();
        (1..DEPTH).for_each(|_| a.post(write(&a, &b).flags(0)));
        a.post(write(&a, &b));
        a.wait_until_fired();
        if polls {
            a.expect(0, IBV_WC_SUCCESS);
            (1..DEPTH).for_each(|_| a.post(write(&a, &b).flags(0)));
        }
        a.post(write(&a, &b));
    };
    passes(ROCE, || overfill(true));
    breaches(ROCE, "a send queue of 4 entries has overflowed", || overfill(false));
}

#[test]
fn unsignalled_requests_alone_never_free_their_slots() {
    breaches(ROCE, "a send queue of 4 entries has overflowed", || {
        let (a, b) = connect();
        for _ in 0..=DEPTH {
            b.receive(0, b.memory(&[0], LOCAL));
            a.post(Request::send(a.memory(&[1], 0)).flags(0));
            b.expect(0, IBV_WC_SUCCESS);
            assert!(a.poll().is_none());
        }
    });
}

fn a_receive_slot_is_free_only_once_polled(shares_receives: bool) {
    let overfill = |polls: bool| {
        let (a, b) = connect_with(Options { shares_receives, ..USUAL });
        (0..DEPTH).for_each(|id| b.receive(id, b.memory(&[0], LOCAL)));
        a.post(Request::send(a.memory(&[1], 0)));
        a.expect(0, IBV_WC_SUCCESS);
        if polls {
            b.expect(0, IBV_WC_SUCCESS);
        }
        b.receive(DEPTH, b.memory(&[0], LOCAL));
    };
    passes(ROCE, || overfill(true));
    breaches(ROCE, "a receive queue of 4 entries has overflowed", || overfill(false));
}

#[test]
fn a_receive_queue_overflows() {
    a_receive_slot_is_free_only_once_polled(false);
}

#[test]
fn a_shared_receive_queue_overflows() {
    a_receive_slot_is_free_only_once_polled(true);
}

#[test]
fn a_completion_queue_overflows() {
    let send = |count| {
        let (a, b) = connect_with(Options { completions: 2, ..USUAL });
        for _ in 0..count {
            b.receive(0, b.memory(&[0], LOCAL));
            a.post(Request::send(a.memory(&[1], 0)));
            a.expect(0, IBV_WC_SUCCESS);
        }
    };
    passes(ROCE, || send(2));
    breaches(ROCE, "a completion queue of 2 entries has overflowed", || send(3));
}

#[test]
fn a_request_that_exceeds_its_queue_pair_is_a_breach() {
    let post_with = |options, change: fn(&mut Request)| {
        let (a, b) = connect_with(options);
        let mut request =
            Request::rdma(IBV_WR_RDMA_READ, a.memory(&[0; 17], OPEN), b.memory(&[0; 64], OPEN));
        change(&mut request);
        a.post(request);
    };
    breaches(ROCE, "3 segments, but its queue takes 2", || {
        post_with(USUAL, |request| request.segments = request.segments.repeat(3));
    });
    breaches(IWARP, "more than max_sge_rd", || {
        post_with(USUAL, |request| request.segments = request.segments.repeat(2));
    });
    breaches(ROCE, "17 bytes are inline, but the queue takes 16", || {
        post_with(USUAL, |request| {
            (request.raw.opcode, request.raw.send_flags) = (IBV_WR_SEND, IBV_SEND_INLINE);
        });
    });
    breaches(ROCE, "initiator depth is 0", || {
        post_with(Options { reads: (0, 0), ..USUAL }, |_| {})
    });
    breaches(ROCE, "before its queue pair was connected", || {
        let end = End::routed(1, USUAL);
        end.post(Request::send(end.memory(&[1], 0)));
    });
}

#[test]
fn data_must_stay_as_it_is_until_its_request_completes_unless_it_is_inline() {
    let change_after_posting = |flags| {
        let (a, b) = connect();
        let (from, into) = (a.memory(&[1; 16], 0), b.memory(&[0; 16], LOCAL));
        a.post(Request::send(from).flags(IBV_SEND_SIGNALED | flags));
        from.bytes()[15] = 2;
        b.receive(0, into);
        a.expect(0, IBV_WC_SUCCESS);
        assert_eq!(into.bytes(), [1; 16]);
    };
    passes(ROCE, || change_after_posting(IBV_SEND_INLINE));
    breaches(ROCE, "was changed before it completed", || change_after_posting(0));
}

#[test]
fn deregistering_data_before_its_request_completes_is_a_breach() {
    breaches(ROCE, "a SEND names 1 bytes", || {
        let (a, b) = connect();
        let from = a.memory(&[1], 0);
        a.post(Request::send(from));
        unsafe { ibv_dereg_mr(from.region) };
        b.receive(0, b.memory(&[0], LOCAL));
        a.expect(0, IBV_WC_SUCCESS);
    });
}

#[test]
fn on_roce_a_send_waits_for_a_receive_and_holds_up_only_the_requests_behind_it() {
    passes(ROCE, || {
        let (a, b) = connect();
        let behind = b.memory(&[0], OPEN);
        a.post(Request::send(a.memory(&[1], 0)).id(1));
        a.post(Request::rdma(IBV_WR_RDMA_WRITE, a.memory(&[1], 0), behind).id(2));
        assert!(a.poll().is_none());
        b.post(Request::rdma(IBV_WR_RDMA_READ, b.memory(&[0], LOCAL), a.memory(&[1], OPEN)).id(3));
        b.expect(3, IBV_WC_SUCCESS);
        assert!(a.poll().is_none() && behind.bytes() == [0]);

        b.receive(4, b.memory(&[0], LOCAL));
        a.expect(1, IBV_WC_SUCCESS);
        a.expect(2, IBV_WC_SUCCESS);
        b.expect(4, IBV_WC_SUCCESS);
    });
}

#[test]
fn a_send_that_finds_no_receive_fails_on_iwarp_or_without_retries() {
    for (settings, rnr_retry_count) in [(IWARP, 7), (ROCE, 0)] {
        faults(settings, "no receive is posted", || {
            let (a, b) = connect_with(Options { rnr_retry_count, ..USUAL });
            a.post(Request::send(a.memory(&[1], 0)));
            a.expect(0, IBV_WC_RNR_RETRY_EXC_ERR);
            b.expect_async(IBV_EVENT_QP_FATAL);
        });
    }
}

#[test]
fn a_send_that_is_longer_than_its_receive_fails_both() {
    faults(ROCE, "the receive is too short", || {
        let (a, b) = connect();
        b.receive(1, b.memory(&[0; 8], LOCAL));
        a.post(Request::send(a.memory(&[1; 9], 0)).id(2));
        b.expect(1, IBV_WC_LOC_LEN_ERR);
        a.expect(2, IBV_WC_REM_INV_REQ_ERR);
    });
}

#[test]
fn reads_beyond_the_initiator_depth_wait_their_turn() {
    passes(ROCE, || {
        let (a, b) = connect();
        let (source, sinks) = (b.memory(&[1], OPEN), [0, 1, 2].map(|_| a.memory(&[0], LOCAL)));
        farblock_card_hold_reads(true);
        for (id, sink) in (0..).zip(sinks) {
            a.post(Request::rdma(IBV_WR_RDMA_READ, sink, source).id(id));
        }
        assert!(a.poll().is_none() && b.poll().is_none() && a.poll().is_none());
        farblock_card_hold_reads(false);
        (0..3).for_each(|id| _ = a.expect(id, IBV_WC_SUCCESS));
        assert_eq!(sinks.map(|sink| sink.bytes()[0]), [1; 3]);
    });
}
