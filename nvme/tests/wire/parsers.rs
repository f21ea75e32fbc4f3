//! Descriptors, lists and requests: each reads what a peer writes, and survives any bytes.

use farblock_nvme::identify::Identifiers;
use farblock_nvme::log::{AnaState, ana_states};
use farblock_nvme::rdma::{Rejection, Request};
use farblock_nvme::{Completion, Sgl, Status};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use zerocopy::{IntoBytes, transmute};

/// Bytes with many small values, which pass for types, lengths and counts.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![4 => Just(0), 3 => 1..=16u8, 1 => any::<u8>()], 0..200)
}

fn zero_or_any<const N: usize>() -> impl Strategy<Value = [u8; N]> {
    prop_oneof![Just([0; N]), any::<[u8; N]>()]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2048))]

    #[test]
    fn a_keyed_descriptor_has_24_bits_of_length(address: u64, length in 0..1u32 << 24, key: u32) {
        let sgl = Sgl::keyed(address, length, key);
        let bytes = sgl.as_bytes();
        prop_assert_eq!(&bytes[..8], address.to_le_bytes());
        prop_assert_eq!(&bytes[8..11], &length.to_le_bytes()[..3]);
        prop_assert_eq!((&bytes[11..15], bytes[15]), (&key.to_le_bytes()[..], 0x40));
        prop_assert_eq!((sgl.length(), sgl.key()), (length, Some(key)));
    }

    #[test]
    fn a_plain_descriptor_has_32_bits_of_length(length: u32) {
        for (sgl, kind) in [(Sgl::in_capsule(length), 0x01), (Sgl::transport(length), 0x5a)] {
            let parts = [[0; 4], [0; 4], length.to_le_bytes(), [0, 0, 0, kind]];
            prop_assert_eq!(sgl.as_bytes(), parts.concat());
            prop_assert_eq!((sgl.length(), sgl.key()), (length, None));
        }
    }

    #[test]
    fn a_descriptors_type_decides_how_it_reads(
        mut bytes: [u8; 16],
        kind in prop_oneof![Just(0x40), Just(0x4f), any::<u8>()],
    ) {
        bytes[15] = kind;
        let sgl: Sgl = transmute!(bytes);
        let dword = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
        let keyed = matches!(kind, 0x40 | 0x4f);
        let expected =
            if keyed { (dword(8) & 0xff_ffff, Some(dword(11))) } else { (dword(8), None) };
        prop_assert_eq!((sgl.length(), sgl.key()), expected);
    }

    #[test]
    fn a_completion_holds_its_status_above_the_phase(id: u16, status in 0..0x8000u16, result: u64) {
        let completion = Completion::new(id, Status::from_bits(status), result);
        let parts =
            [&result.to_le_bytes()[..], &[0; 4], &id.to_le_bytes(), &(status << 1).to_le_bytes()];
        prop_assert_eq!(completion.as_bytes(), parts.concat());
        let read = completion.status();
        prop_assert_eq!(read.kind().into_bits(), status & 0x7ff);
        prop_assert_eq!(read.do_not_retry(), status >= 0x4000);
    }

    #[test]
    fn identifiers_round_trip_past_unknown_descriptors(
        eui64 in zero_or_any(),
        nguid in zero_or_any(),
        uuid in zero_or_any(),
        [command_set] in zero_or_any(),
        unknown in vec(any::<u8>(), 1..40),
    ) {
        let identifiers = Identifiers { eui64, nguid, uuid, command_set };
        let mut list =
            [&[0x77, unknown.len() as u8, 0, 0][..], &unknown, &identifiers.encode()].concat();
        prop_assert_eq!(Identifiers::decode(&list), Some(identifiers));
        prop_assert_eq!(Identifiers::decode(&list[..list.len() - 1]), None);
        list.resize(4096, 0);
        prop_assert_eq!(Identifiers::decode(&list), Some(identifiers));
    }

    #[test]
    fn any_list_of_identifiers_is_refused_or_stable(list in noise()) {
        if let Some(identifiers) = Identifiers::decode(&list) {
            prop_assert_eq!(Identifiers::decode(&identifiers.encode()), Some(identifiers));
        }
    }

    #[test]
    fn an_ana_log_gives_each_group_unless_it_is_cut(
        groups in vec((any::<u32>(), any::<u8>(), vec(any::<u32>(), 0..5)), 0..6),
        cut: Index,
    ) {
        let mut log = [&[9; 8][..], &[groups.len() as u8, 0], &[0; 6]].concat();
        for (id, state, namespaces) in &groups {
            let group = [*id, namespaces.len() as u32, 7, 0, u32::from(*state), 0, 0, 0];
            log.extend(group.iter().chain(namespaces).flat_map(|it| it.to_le_bytes()));
        }
        let expected = groups.iter().map(|&(id, state, _)| (id, AnaState(state & 0xf))).collect();
        prop_assert_eq!(ana_states(&log), Some(expected));
        prop_assert_eq!(ana_states(&log[..cut.index(log.len())]), None);
    }

    #[test]
    fn any_ana_log_gives_no_more_groups_than_it_holds(log in noise()) {
        if let Some(groups) = ana_states(&log) {
            prop_assert!(16 + 32 * groups.len() <= log.len());
        }
    }

    #[test]
    fn an_rdma_request_reads_with_any_padding_if_its_depth_is_served(
        queue: u16,
        depth in 1..300u16,
        controller: u16,
        limit in 2..300u16,
        length in 0..=56usize,
    ) {
        let request = Request::new(queue, depth, controller);
        let mut bytes = [0, queue, depth, depth - 1, controller].map(u16::to_le_bytes).concat();
        bytes.resize(32, 0);
        prop_assert_eq!(request.as_bytes(), &bytes);
        bytes.resize(length, 0);
        let expected = match depth {
            _ if length < 32 => Err(Rejection(1)),
            _ if depth < 2 || depth > limit => Err(Rejection(4)),
            _ => Ok(request),
        };
        prop_assert_eq!(Request::decode(&bytes, limit), expected);
    }

    #[test]
    fn any_accepted_rdma_request_is_within_the_limit(bytes in noise(), limit: u16) {
        if let Ok(request) = Request::decode(&bytes, limit) {
            prop_assert!((2..=limit).contains(&request.depth()) && bytes[..2] == [0, 0]);
        }
    }
}

#[test]
fn identifiers_have_the_standard_types() {
    let list = [
        &[1, 8, 0, 0][..],
        &[1; 8],
        &[2, 16, 0, 0],
        &[2; 16],
        &[3, 16, 0, 0],
        &[3; 16],
        &[4, 1, 0, 0, 2],
    ];
    let expected = Identifiers { eui64: [1; 8], nguid: [2; 16], uuid: [3; 16], command_set: 2 };
    assert_eq!(Identifiers::decode(&list.concat()), Some(expected));
    assert_eq!(Identifiers::decode(&[3, 4, 0, 0, 1, 1, 1, 1]), None);
}
