//! The switches for timing.

use farblock_card::api::*;
use farblock_card::sys::*;

use crate::process::{Settings, breaches, passes};
use crate::rig::{LOCAL, Memory, OPEN, Options, Request, USUAL, connect, connect_with};

const UNCHECKED: Settings = &[("CHECKS", "off")];

#[test]
fn without_checks_any_key_moves_data_and_a_sleeping_peer_is_woken() {
    passes(UNCHECKED, || {
        let (a, b) = connect();
        let data = Vec::from_iter((0..1 << 20).map(|index| (index % 251) as u8));
        let (from, to) = (a.memory(&data, 0), b.memory(&vec![0; data.len()], 0));
        b.receive(2, b.memory(&[0], 0));
        b.arm();
        a.post(Request::rdma(IBV_WR_RDMA_WRITE, from, Memory { remote_key: 0, ..to }).flags(0));
        a.post(Request::send(a.memory(&[1], 0)).id(1));
        a.expect(1, IBV_WC_SUCCESS);
        b.wait_until_fired();
        b.expect(2, IBV_WC_SUCCESS);
        assert!(to.bytes() == data);
    });
}

#[test]
fn without_payload_an_io_queue_moves_only_capsules_and_connect_data() {
    for settings in [&[("PAYLOAD", "off")], &[("PAYLOAD", "off"), ("CHECKS", "off")][..]] {
        passes(settings, || {
            // How many bytes arrive of a WRITE of `length`, and of a capsule with that much data.
            let moved = |private_data, length| {
                let (a, b) = connect_with(Options { private_data, ..USUAL });
                let (sink, capsule) = (b.memory(&vec![0; length], OPEN), vec![1; 64 + length]);
                let into = b.memory(&vec![0; capsule.len()], LOCAL);
                b.receive(0, into);
                a.post(Request::rdma(IBV_WR_RDMA_WRITE, a.memory(&capsule[64..], 0), sink));
                a.post(Request::send(a.memory(&capsule, 0)));
                assert_eq!(b.expect(0, IBV_WC_SUCCESS).byte_len as usize, capsule.len());
                (0..2).for_each(|_| _ = a.expect(0, IBV_WC_SUCCESS));
                [sink, into].map(|it| it.bytes().iter().filter(|&&byte| byte == 1).count())
            };
            assert_eq!(moved(&[0, 0, 0, 0], 4096), [4096, 4160]);
            assert_eq!(moved(&[0, 0, 1, 0], 4096), [0, 64]);
            assert_eq!(moved(&[0, 0, 1, 0], 1024), [1024, 1088]);
        });
    }
}

#[test]
fn a_setting_that_means_nothing_is_a_breach() {
    breaches(&[("PROFILE", "rocky")], r#"Set it to one of ["roce", "iwarp", "#, || _ = connect());
    breaches(&[("CHECKS", "0")], "Set it to on or off", || _ = rdma_create_event_channel());
}
