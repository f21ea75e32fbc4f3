//! Flushes, undefined fields and events.

use std::time::{Duration, Instant};

use farblock_card::api::*;
use farblock_card::sys::*;

use crate::process::{IWARP, ROCE, breaches, passes};
use crate::rig::{End, Id, LOCAL, OPEN, Options, Request, USUAL, connect, connect_with};

const POISON: u32 = 0xdbdb_dbdb;

#[test]
fn flushes_come_late_and_for_unsignalled_requests_too() {
    passes(ROCE, || {
        let (a, _) = connect();
        a.post(Request::send(a.memory(&[1], 0)).id(1).flags(0));
        a.receive(2, a.memory(&[0], LOCAL));
        let start = Instant::now();
        a.fail();
        a.expect(1, IBV_WC_WR_FLUSH_ERR);
        assert!(start.elapsed() >= Duration::from_millis(5));
        a.expect(2, IBV_WC_WR_FLUSH_ERR);

        // What is posted from now on is flushed too, even if nobody polls.
        a.arm();
        a.receive(3, a.memory(&[0], LOCAL));
        a.wait_until_fired();
        a.expect(3, IBV_WC_WR_FLUSH_ERR);
    });
}

#[test]
fn shared_receives_are_not_flushed_and_the_last_one_is_announced() {
    passes(ROCE, || {
        let (a, _) = connect_with(Options { shares_receives: true, ..USUAL });
        a.receive(1, a.memory(&[0], LOCAL));
        a.fail();
        a.expect_async(IBV_EVENT_QP_LAST_WQE_REACHED);
        assert!(a.poll().is_none());
    });
}

#[test]
fn a_destroyed_queue_pairs_completions_are_lost_on_roce_and_stay_on_iwarp() {
    for (settings, stays) in [(ROCE, false), (IWARP, true)] {
        passes(settings, || {
            let (a, b) = connect();
            b.receive(0, b.memory(&[0], LOCAL));
            a.post(Request::send(a.memory(&[1], 0)));
            a.expect(0, IBV_WC_SUCCESS);
            unsafe { rdma_destroy_qp(b.id.0) };
            assert_eq!(b.poll().is_some(), stays);
        });
    }
}

#[test]
fn the_fields_that_a_completion_leaves_undefined_are_poisoned() {
    passes(ROCE, || {
        let (a, b) = connect();
        let fields = |wc: ibv_wc| {
            [wc.opcode, wc.byte_len, wc.wc_flags, unsafe { wc.__bindgen_anon_1.imm_data }]
        };
        (0..2).for_each(|id| b.receive(id, b.memory(&[0; 8], LOCAL)));
        a.post(Request::send(a.memory(&[1; 3], 0)));
        assert_eq!(fields(a.expect(0, IBV_WC_SUCCESS)), [IBV_WC_SEND, POISON, 0, POISON]);
        assert_eq!(fields(b.expect(0, IBV_WC_SUCCESS)), [IBV_WC_RECV, 3, 0, POISON]);
        b.fail();
        let flushed = b.expect(1, IBV_WC_WR_FLUSH_ERR);
        assert_eq!((flushed.qp_num, fields(flushed)), (unsafe { (*b.qp).qp_num }, [POISON; 4]));
    });
}

#[test]
fn arming_gives_one_event_and_only_for_a_new_completion() {
    passes(ROCE, || {
        let (a, b) = connect();
        let deliver = || {
            b.receive(0, b.memory(&[0], LOCAL));
            a.post(Request::send(a.memory(&[1], 0)));
            a.expect(0, IBV_WC_SUCCESS);
        };
        deliver();
        b.arm();
        assert!(!b.has_fired());
        deliver();
        deliver();
        assert!(b.has_fired() && !b.has_fired());
    });
}

#[test]
fn destroying_an_object_whose_event_is_unacknowledged_is_a_breach() {
    let destroy_cq = |acknowledged| {
        let (a, b) = connect();
        a.arm();
        a.post(Request::rdma(IBV_WR_RDMA_WRITE, a.memory(&[1], 0), b.memory(&[0], OPEN)));
        a.wait_until_fired();
        unsafe {
            ibv_ack_cq_events(a.cq, acknowledged);
            rdma_destroy_qp(a.id.0);
            ibv_destroy_cq(a.cq);
        }
    };
    passes(ROCE, || destroy_cq(1));
    breaches(ROCE, "ibv_destroy_cq would hang", || destroy_cq(0));
    breaches(ROCE, "more events were acknowledged than were taken", || destroy_cq(2));
    breaches(ROCE, "rdma_destroy_qp would hang", || {
        let (a, _) = connect_with(Options { shares_receives: true, ..USUAL });
        a.fail();
        a.expect_async(IBV_EVENT_QP_LAST_WQE_REACHED);
        unsafe { rdma_destroy_qp(a.id.0) };
    });
    breaches(ROCE, "rdma_destroy_id would hang", || {
        let id = Id::towards("127.0.0.1:1");
        id.take();
        rdma_destroy_id(id.0);
    });
    breaches(ROCE, "rdma_migrate_id would hang", || {
        let id = Id::towards("127.0.0.1:1");
        id.take();
        unsafe { rdma_migrate_id(id.0, rdma_create_event_channel()) };
    });
}

#[test]
fn destroying_an_object_that_is_in_use_is_a_breach() {
    let cases: [(_, fn(End)); 7] = [
        ("a protection domain was destroyed", |end| _ = unsafe { ibv_dealloc_pd(end.pd) }),
        ("a completion queue was destroyed", |end| _ = unsafe { ibv_destroy_cq(end.cq) }),
        ("a shared receive queue was destroyed", |end| _ = unsafe { ibv_destroy_srq(end.srq) }),
        ("a completion channel was destroyed", |end| unsafe {
            ibv_destroy_comp_channel((*end.cq).channel);
        }),
        ("connection manager was destroyed", |end| unsafe {
            rdma_destroy_event_channel((*end.id.0).channel);
        }),
        ("an ID was destroyed before its queue pair", |end| _ = rdma_destroy_id(end.id.0)),
        ("an ID was used after it was destroyed", |end| {
            unsafe { rdma_destroy_qp(end.id.0) };
            rdma_destroy_id(end.id.0);
            rdma_disconnect(end.id.0);
        }),
    ];
    for (words, destroy) in cases {
        breaches(ROCE, words, || {
            destroy(End::routed(1, Options { shares_receives: true, ..USUAL }))
        });
    }
}
