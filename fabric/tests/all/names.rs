//! Addresses and sizes, as people type them.

use farblock_fabric::{Address, Size, Transport, parse_time, parse_tos};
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
}

#[test]
fn an_address_prints_in_its_full_form() {
    for (text, full) in [
        ("tcp://node1", "tcp://node1:4420"),
        ("RDMA://192.0.2.1:1/", "rdma://192.0.2.1:1"),
        (" tcp://[::1] ", "tcp://[::1]:4420"),
        ("tcp://[fe80::1%eth0]:8009", "tcp://[fe80::1%eth0]:8009"),
        ("rdma://ib0@node1", "rdma://ib0@node1:4420"),
        ("tcp://fd00::2@[fd00::1]", "tcp://[fd00::2]@[fd00::1]:4420"),
    ] {
        assert_eq!(text.parse::<Address>().unwrap().to_string(), full);
    }
}

#[test]
fn each_mistake_in_an_address_gets_its_remedy() {
    for (text, remedy) in [
        ("node1:4420", "rdma:// or tcp://"),
        ("fc://node1", "rdma:// or tcp://"),
        ("tcp://::1", "brackets"),
        ("tcp://[::1", "close"),
        ("tcp://[node1]", "only an IPv6"),
        ("tcp://[::1]4420", "port"),
        ("tcp://node1:65536", "port"),
        ("tcp://node1:", "port"),
        ("tcp://:4420", "host name"),
        ("tcp://", "host name"),
        ("tcp://@node1", "before the @"),
        ("tcp://a@b@node1", "host name"),
        ("tcp://node1/nqn", "only the host"),
    ] {
        let message = text.parse::<Address>().unwrap_err().to_string();
        assert!(message.contains(remedy), "{message}");
    }
}

#[test]
fn sizes_are_in_powers_of_1024_however_spelt() {
    for (text, bytes) in [("512", 512), ("4k", 4096), ("1MiB", 1 << 20), ("2T", 2 << 40)] {
        assert_eq!(text.parse::<Size>().unwrap().0, bytes);
    }
    for text in ["1536m", "1536M", "1536MB", "1536Mi", " 1536 MiB ", "1.5G", "1610612736"] {
        assert_eq!(text.parse(), Ok(Size(1_610_612_736)), "{text}");
    }
}

#[test]
fn a_size_that_could_be_misread_is_refused() {
    for text in ["", "G", "-1", "1,000", "1.000", "1.2.3G", "1X", "16384P", "1 G B"] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
}

#[test]
fn a_drives_nominal_size_is_binary_and_shows_its_bytes() {
    // 3.84 * 2**40 is 4222124650659.84.
    assert_eq!("3.84TB".parse(), Ok(Size(4_222_124_650_659)));
    assert_eq!(Size(4_222_124_650_496).exact(), "3.84 TiB (4222124650496 bytes)");
    assert_eq!(Size(1536).exact(), "1.50 KiB");
}

#[test]
fn a_time_is_in_seconds_unless_it_has_a_unit() {
    for (text, millis) in [
        ("2", 2000),
        ("0.5", 500),
        ("500ms", 500),
        ("5m", 300_000),
        ("5M", 300_000),
        ("1h 1s", 3_601_000),
    ] {
        assert_eq!(parse_time(text).unwrap().as_millis(), millis, "{text}");
    }
    assert!(["", "-1", "inf", "NaN", "5 parsecs"].iter().all(|it| parse_time(it).is_err()));
    assert_eq!(["104", "0x68", "256"].map(|it| parse_tos(it).ok()), [Some(104), Some(104), None]);
}

#[test]
fn sizes_show_in_the_largest_unit() {
    let shown = [0, 1023, 1 << 30, 1536].map(|bytes| Size(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1 GiB", "1.50 KiB"]);
}

proptest! {
    #[test]
    fn an_address_that_parses_prints_as_the_same_address(text in "(tcp|rdma)://[\\[\\]a-c0-2:.%@]{0,12}") {
        if let Ok(address) = text.parse::<Address>() {
            prop_assert_eq!(address.to_string().parse::<Address>(), Ok(address));
        }
    }
}
