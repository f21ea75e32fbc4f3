//! What the addresses in a discovery log mean to the host that has read it.
//!
//! A log is written from its own machine's point of view. Taken as they stand, its wildcard and
//! loopback addresses would lead to this machine, which may have a target with the same names.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use farblock_fabric::Endpoint;

use crate::types::{Address, DiscoveryEntry, EntryKind};

/// What `/etc/hosts` calls loopback on the usual distributions.
const LOOPBACK_NAMES: [&str; 5] =
    ["localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"];

enum Scope {
    /// Every address of the log's machine.
    Wildcard,
    Loopback,
    Elsewhere,
    /// Neither an IP address nor a name, such as `127.1`. The resolver would make a guess.
    Malformed,
}

fn scope(address: &Address) -> Scope {
    let host = address.host().split('%').next().unwrap_or_default().to_ascii_lowercase();
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    match host.parse().map(|ip: IpAddr| ip.to_canonical()) {
        Ok(ip) if ip.is_unspecified() => Scope::Wildcard,
        Ok(ip) if ip.is_loopback() => Scope::Loopback,
        Ok(_) => Scope::Elsewhere,
        Err(_) if is_number(last_label) => Scope::Malformed,
        Err(_) if host.split('.').any(|label| LOOPBACK_NAMES.contains(&label)) => Scope::Loopback,
        Err(_) => Scope::Elsewhere,
    }
}

fn is_number(label: &str) -> bool {
    label.starts_with("0x") || label.bytes().all(|byte| byte.is_ascii_digit())
}

/// Makes a listed address leave this machine as the discovery connection did.
///
/// A link-local address gets that connection's `zone`, since any zone in the log is the other
/// machine's. A `source` that the user gave holds for every address of its family.
pub(super) fn by_the_same_way(
    address: Address,
    zone: Option<u32>,
    source: Option<&str>,
) -> Address {
    let ip = address.host().split('%').next().and_then(|it| it.parse::<IpAddr>().ok());
    let own = source.and_then(|it| it.parse::<IpAddr>().ok());
    let source = source.filter(|_| ip.zip(own).is_none_or(|(a, b)| a.is_ipv4() == b.is_ipv4()));
    match ip {
        Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() => {
            let socket =
                SocketAddr::V6(SocketAddrV6::new(ip, address.port(), 0, zone.unwrap_or(0)));
            Address::from(Endpoint { transport: address.transport(), socket }).with_source(source)
        }
        _ => address.with_source(source),
    }
}

/// The entries of a log that was read at `reached`, with addresses that this host can use.
///
/// A wildcard becomes the address that was reached. Another machine's loopback is left out. If a
/// subsystem is listed nowhere else, `reached` stands in for it, since that may be a relay to it.
pub(super) fn as_seen_from_here(
    entries: Vec<DiscoveryEntry>,
    reached: Endpoint,
) -> Vec<DiscoveryEntry> {
    let is_remote = matches!(scope(&reached.into()), Scope::Elsewhere);
    let (mut usable, mut hidden) = (Vec::new(), Vec::new());
    for mut entry in entries {
        match scope(&entry.address) {
            Scope::Wildcard => {
                let mut endpoint = Endpoint { transport: entry.address.transport(), ..reached };
                endpoint.socket.set_port(entry.address.port());
                entry.address = endpoint.into();
                usable.push(entry);
            }
            Scope::Loopback if is_remote => hidden.push(entry),
            Scope::Loopback | Scope::Elsewhere => usable.push(entry),
            Scope::Malformed => {}
        }
    }
    let is_storage_here = |entry: &DiscoveryEntry| {
        entry.kind == EntryKind::Storage && entry.address.transport() == reached.transport
    };
    let listed = usable.iter().filter(|entry| is_storage_here(entry));
    let mut listed = HashSet::<_>::from_iter(listed.map(|entry| entry.nqn.clone()));
    hidden.retain(|entry| is_storage_here(entry) && listed.insert(entry.nqn.clone()));
    usable.extend(hidden.into_iter().map(|it| DiscoveryEntry { address: reached.into(), ..it }));
    usable
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Nqn, Transport};

    /// Each line is `ADDRESS NQN`, or `ADDRESS` for a referral.
    fn seen(reached: &str, lines: &[&str]) -> Vec<String> {
        let entries = Vec::from_iter(lines.iter().map(|line| {
            let (address, nqn, kind) = match line.split_once(' ') {
                Some((address, nqn)) => (address, nqn.parse().unwrap(), EntryKind::Storage),
                None => (*line, Nqn::discovery(), EntryKind::Referral),
            };
            DiscoveryEntry { address: address.parse().unwrap(), nqn, kind, requires_tls: false }
        }));
        let reached = Endpoint { transport: Transport::Tcp, socket: reached.parse().unwrap() };
        let line = |entry: DiscoveryEntry| match entry.kind {
            EntryKind::Storage => format!("{} {}", entry.address, entry.nqn),
            _ => entry.address.to_string(),
        };
        as_seen_from_here(entries, reached).into_iter().map(line).collect()
    }

    #[test]
    fn a_wildcard_is_the_address_that_was_reached_with_its_own_port_and_transport() {
        for wildcard in ["0.0.0.0", "[::]", "[0:0::0]", "[::ffff:0.0.0.0]", "[::%eth0]"] {
            let lines = [&format!("rdma://{wildcard}:1 s")[..], &format!("tcp://{wildcard}:2")];
            for ip in ["192.0.2.7", "127.0.0.9", "[2001:db8::7]", "[fe80::7%3]"] {
                let expected = [format!("rdma://{ip}:1 s"), format!("tcp://{ip}:2")];
                assert_eq!(seen(&format!("{ip}:8009"), &lines), expected);
            }
        }
    }

    #[test]
    fn a_listed_address_takes_this_machines_zone_and_the_given_source() {
        for (listed, source, expected) in [
            ("tcp://[fe80::7]:1", None, "tcp://[fe80::7%3]:1"),
            ("tcp://[fe80::7%ens9]:1", Some("ib0"), "tcp://ib0@[fe80::7%3]:1"),
            ("rdma://192.0.2.7:1", Some("192.0.2.1"), "rdma://192.0.2.1@192.0.2.7:1"),
            ("tcp://[2001:db8::7]:1", Some("192.0.2.1"), "tcp://[2001:db8::7]:1"),
            ("tcp://theirs@node2:1", None, "tcp://node2:1"),
        ] {
            assert_eq!(
                by_the_same_way(listed.parse().unwrap(), Some(3), source).to_string(),
                expected
            );
        }
    }

    #[test]
    fn loopback_is_taken_only_from_this_machine() {
        let names = ["localhost", "LocalHost.", "localhost.localdomain", "ip6-loopback"];
        let ips = ["127.0.0.1", "127.8.9.1", "[::1]", "[::1%lo]", "[::ffff:127.0.0.1]"];
        for host in names.into_iter().chain(ips) {
            let [storage, referral] = [format!("tcp://{host}:1 s"), format!("tcp://{host}:2")];
            let lines = [&storage[..], &referral, "tcp://node2:3 s"];
            assert_eq!(seen("192.0.2.7:8009", &lines), ["tcp://node2:3 s"]);
            assert_eq!(seen("127.0.0.1:8009", &lines), lines);
        }
    }

    #[test]
    fn a_subsystem_that_is_listed_only_on_loopback_is_tried_where_its_log_was_read() {
        let lines = ["tcp://127.0.0.1:1 s", "tcp://[::1]:1 s", "rdma://127.0.0.1:1 t"];
        assert_eq!(seen("192.0.2.7:9", &lines), ["tcp://192.0.2.7:9 s"]);
    }

    #[test]
    fn short_forms_that_the_resolver_would_take_for_this_machine_are_left_out() {
        for host in ["0", "127.1", "2130706433", "0x7f000001", "000.000.000.000", "127.0.0.1."] {
            assert_eq!(seen("192.0.2.7:9", &[&format!("tcp://{host}:1 s")]), [""; 0], "{host}");
        }
    }
}
