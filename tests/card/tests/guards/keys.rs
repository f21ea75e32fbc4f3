//! Keys, protection domains, bounds and rights.

use farblock_card::api::*;
use farblock_card::sys::*;

use crate::process::{IWARP, ROCE, breaches, faults, passes};
use crate::rig::{End, LOCAL, Memory, OPEN, Request, connect, errno};

/// Makes memory that an end must not accept, given the end and the rights that would do.
type Flaw = fn(&End, u32) -> Memory;

const FLAWS: [(&str, Flaw); 5] = [
    ("no region has that key", |end, access| {
        let memory = end.memory(&[1; 64], access);
        unsafe { ibv_dereg_mr(memory.region) };
        memory
    }),
    (": no region has that key", |end, access| {
        let mut memory = end.memory(&[1; 64], access);
        std::mem::swap(&mut memory.segment.lkey, &mut memory.remote_key);
        memory
    }),
    ("another protection domain", |end, access| {
        Memory::new(ibv_alloc_pd(unsafe { (*end.pd).context }), &[1; 64], access)
    }),
    ("outside the key's region", |end, access| end.memory(&[1; 64], access).shifted(1)),
    ("are outside the key's region", |end, access| end.memory(&[1; 64], access).shifted(-1)),
];

#[test]
fn good_keys_move_data_of_any_size_both_ways() {
    for settings in [ROCE, IWARP] {
        passes(settings, || {
            let (a, b) = connect();
            for length in [1, 4096, (32 << 10) + 1, 1 << 20] {
                let data = Vec::from_iter((0..length).map(|index| (index % 251) as u8 + 1));
                let [middle, sink] = [&b, &a].map(|end| end.memory(&vec![0; length], OPEN));
                a.post(Request::rdma(IBV_WR_RDMA_WRITE, a.memory(&data, 0), middle).flags(0));
                a.post(Request::rdma(IBV_WR_RDMA_READ, sink, middle).id(7));
                assert_eq!(a.expect(7, IBV_WC_SUCCESS).byte_len as usize, length);
                assert!(middle.bytes() == data && sink.bytes() == data);
            }
        });
    }
}

#[test]
fn a_send_from_memory_that_its_key_does_not_cover_is_a_breach() {
    for (words, flaw) in FLAWS {
        breaches(ROCE, words, || {
            let (a, _) = connect();
            a.post(Request::send(flaw(&a, 0)));
        });
    }
}

#[test]
fn a_receive_into_memory_that_its_key_does_not_cover_is_a_breach() {
    let read_only: (_, Flaw) = ("lacks the right", |end, _| end.memory(&[1; 64], 0));
    for (words, flaw) in FLAWS.into_iter().chain([read_only]) {
        breaches(ROCE, words, || {
            let (a, _) = connect();
            a.receive(0, flaw(&a, LOCAL));
        });
    }
}

#[test]
fn deregistering_a_posted_receive_is_a_breach_once_a_message_comes() {
    breaches(ROCE, "a receive names 8 bytes", || {
        let (a, b) = connect();
        let into = b.memory(&[0; 8], LOCAL);
        b.receive(0, into);
        unsafe { ibv_dereg_mr(into.region) };
        a.post(Request::send(a.memory(&[1; 8], 0)));
        a.expect(0, IBV_WC_SUCCESS);
    });
}

#[test]
fn the_sink_of_a_read_must_be_writable_and_on_iwarp_by_the_peer() {
    let read_into = |access| {
        let (a, b) = connect();
        a.post(Request::rdma(IBV_WR_RDMA_READ, a.memory(&[0], access), b.memory(&[1], OPEN)));
        a.expect(0, IBV_WC_SUCCESS);
    };
    passes(ROCE, || read_into(LOCAL));
    breaches(ROCE, "lacks the right", || read_into(0));
    breaches(IWARP, "lacks the right", || read_into(LOCAL));
}

/// Expects the peer to refuse `opcode`, whose right is `right`, and both queue pairs to fail.
fn a_peer_refuses(opcode: ibv_wr_opcode, right: u32) {
    let no_right: (_, Flaw) =
        ("lacks the right", |end, needed| end.memory(&[1; 64], OPEN & !needed | LOCAL));
    for (words, flaw) in FLAWS.into_iter().chain([no_right]) {
        faults(ROCE, words, || {
            let (a, b) = connect();
            let (own, theirs) = (a.memory(&[2; 64], LOCAL), flaw(&b, LOCAL | right));
            b.receive(5, b.memory(&[0], LOCAL));
            a.post(Request::rdma(opcode, own, theirs).id(1).flags(0));
            a.post(Request::send(a.memory(&[0], 0)).id(2));
            a.expect(1, IBV_WC_REM_ACCESS_ERR);
            a.expect(2, IBV_WC_WR_FLUSH_ERR);
            b.expect(5, IBV_WC_WR_FLUSH_ERR);
            b.expect_async(IBV_EVENT_QP_ACCESS_ERR);
            assert!(own.bytes() == [2; 64] && theirs.bytes()[1..63] == [1; 62]);
        });
    }
}

#[test]
fn a_peer_refuses_a_write_that_its_key_does_not_cover() {
    a_peer_refuses(IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE);
}

#[test]
fn a_peer_refuses_a_read_that_its_key_does_not_cover() {
    a_peer_refuses(IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ);
}

#[test]
fn a_key_that_a_send_has_invalidated_is_refused() {
    let write_after_invalidating = || {
        let (a, b) = connect();
        let (own, theirs) = (a.memory(&[1], 0), b.memory(&[0], OPEN));
        b.receive(0, b.memory(&[0], LOCAL));
        let mut send = Request::send(own).flags(0);
        send.raw.opcode = IBV_WR_SEND_WITH_INV;
        send.raw.__bindgen_anon_1.invalidate_rkey = theirs.remote_key;
        a.post(send);
        let wc = b.expect(0, IBV_WC_SUCCESS);
        assert_eq!(unsafe { wc.__bindgen_anon_1.invalidated_rkey }, theirs.remote_key);
        a.post(Request::rdma(IBV_WR_RDMA_WRITE, own, theirs).id(1));
        a.expect(1, IBV_WC_REM_ACCESS_ERR);
    };
    faults(ROCE, "lacks the right", write_after_invalidating);
    breaches(IWARP, "cannot post opcode 9", write_after_invalidating);
}

#[test]
fn registration_needs_mapped_memory_and_rights_that_agree() {
    passes(ROCE, || {
        let (pd, mut byte) = (ibv_alloc_pd(ibv_open_device(std::ptr::null_mut())), 0_u8);
        let refusal = |start, access: u32| {
            unsafe { ibv_reg_mr(pd, start, 1, access as i32) }.is_null().then(errno)
        };
        assert_eq!(refusal((&raw mut byte).cast(), IBV_ACCESS_REMOTE_WRITE), Some(libc::EINVAL));
        assert_eq!(refusal(4096 as _, LOCAL), Some(libc::EFAULT));
        assert_eq!(refusal((&raw mut byte).cast(), OPEN), None);
    });
}
