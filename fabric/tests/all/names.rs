//! Addresses and sizes, as people type them.

use farblock_fabric::{Address, Size, Transport};
use proptest::prelude::*;

#[test]
fn an_address_has_a_transport_a_host_and_by_default_port_4420() {
    for (text, transport, host, port) in [
        ("tcp://node1", Transport::Tcp, "node1", 4420),
        ("rdma://192.0.2.1:4421", Transport::Rdma, "192.0.2.1", 4421),
        ("tcp://[::1]:9", Transport::Tcp, "::1", 9),
    ] {
        let address: Address = text.parse().unwrap();
        assert_eq!((address.transport(), address.host(), address.port()), (transport, host, port));
    }
    for text in ["node1", "udp://node1", "tcp://", "tcp://node1:65536", "tcp://::1", "tcp://[::1"] {
        assert!(text.parse::<Address>().is_err(), "{text}");
    }
}

#[test]
fn sizes_are_in_powers_of_1024() {
    for (text, bytes) in [("512", 512), ("4k", 4096), ("1MiB", 1 << 20), ("2T", 2 << 40)] {
        assert_eq!(text.parse::<Size>().unwrap().0, bytes);
    }
    for text in ["", "K", "-1", "1Q", "99999999999T"] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_address_that_parses_prints_as_the_same_address(text in "(tcp|rdma)://[\\[\\]a-c0-2:.%]{0,12}") {
        if let Ok(address) = text.parse::<Address>() {
            prop_assert_eq!(address.to_string().parse::<Address>(), Ok(address));
        }
    }
}
