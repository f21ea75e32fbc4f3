//! The lengths and flags of NVMe/TCP's PDUs.

use farblock_nvme::tcp::{Common, Digests, Fatal, Layout, PduFlags, PduKind, Terminate, Violation};
use proptest::prelude::*;
use proptest::sample::select;
use zerocopy::{IntoBytes, transmute};

/// Each type with the size of its header, and whether data may follow.
const KINDS: &[(u8, u8, bool)] = &[
    (0, 128, false),
    (1, 128, false),
    (2, 24, true),
    (3, 24, true),
    (4, 72, true),
    (5, 24, false),
    (6, 24, true),
    (7, 24, true),
    (9, 24, false),
];

fn digests() -> impl Strategy<Value = Digests> {
    (0..4u8).prop_map(Digests::from_bits)
}

fn total(layout: &Layout) -> usize {
    let digests = usize::from(layout.header_digest) + usize::from(layout.data_digest);
    layout.header + layout.padding + layout.data + 4 * digests
}

/// Starts that are nearly right, because wholly random ones fail the first check.
fn plausible_start() -> impl Strategy<Value = [u8; 8]> {
    let offset = prop_oneof![select(&[0, 24, 28, 72, 76][..]), any::<u8>()];
    let length = prop_oneof![0..160u32, u32::MAX - 8.., any::<u32>()];
    (select(KINDS), 0..16u8, offset, length).prop_map(
        |((kind, header, _), flags, offset, length)| {
            transmute!([[kind, flags, header, offset], length.to_le_bytes()])
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2048))]

    #[test]
    fn a_layout_round_trips(
        (kind, header, takes_data) in select(KINDS),
        data in prop_oneof![0..8usize, 0..1usize << 24],
        digests in digests(),
        dwords in 1..=32usize,
    ) {
        let data = if takes_data { data } else { 0 };
        let layout = Layout::new(PduKind(kind), data, digests, dwords * 4);
        let common = Common::new(PduKind(kind), PduFlags::new(), &layout);
        prop_assert_eq!(common.layout(digests), Ok(layout));

        let bytes = common.as_bytes();
        prop_assert_eq!((bytes[0], bytes[2], layout.data), (kind, header, data));
        prop_assert_eq!(&bytes[4..], (total(&layout) as u32).to_le_bytes());
        prop_assert_eq!(usize::from(bytes[3]) % (dwords * 4), 0);
        prop_assert_eq!(bytes[3] == 0, data == 0 || kind < 4);
    }

    #[test]
    fn an_accepted_start_accounts_for_every_byte_and_digest(
        bytes in prop_oneof![1 => any::<[u8; 8]>(), 9 => plausible_start()],
        digests in digests(),
    ) {
        let common: Common = transmute!(bytes);
        match common.layout(digests) {
            Ok(layout) => {
                let &(kind, header, takes_data) = KINDS.iter().find(|it| it.0 == bytes[0]).unwrap();
                prop_assert_eq!(total(&layout) as u64, u64::from_le_bytes(bytes) >> 32);
                prop_assert_eq!(layout.header, usize::from(header));
                prop_assert!(takes_data || layout.data == 0);
                prop_assert_eq!(layout.header_digest, kind >= 4 && digests.header());
                prop_assert_eq!(layout.data_digest, kind >= 4 && digests.data() && layout.data > 0);
            }
            Err(violation) => prop_assert!(violation.fatal == Fatal(1) && violation.field <= 4),
        }
    }

    #[test]
    fn a_violation_round_trips(fatal: u8, field: u32) {
        let violation = Violation { fatal: Fatal(fatal), field };
        let terminate = Terminate::from(violation);
        prop_assert_eq!(&terminate.as_bytes()[8..10], [fatal, 0]);
        prop_assert_eq!(&terminate.as_bytes()[10..14], field.to_le_bytes());
        prop_assert_eq!(Violation::from(terminate), violation);
    }
}

#[test]
fn the_last_data_of_a_read_starts_as_linux_sends_it() {
    let layout = Layout::new(PduKind::TARGET_DATA, 4096, Digests::from_bits(3), 4);
    let common = Common::new(PduKind::TARGET_DATA, PduFlags::new().with_last(true), &layout);
    assert_eq!(common.as_bytes(), [7, 7, 24, 28, 0x20, 0x10, 0, 0]);
    assert_eq!(PduFlags::new().with_success(true).into_bits(), 8);
}
