//! Address families, wildcards, and several RDMA devices.

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::kernel::{self, Host};
use farblock_tests::{HOST, KIB, MIB, NQN, Serve, farblock, lab, sh};

/// Sends data each way between the kernel's host and `farblock`, both connected to `address`.
fn exchange(address: &str, seed: u64) {
    let host = Host::connect(address);
    let (disk, data) = (Direct::open(&host.disk(1)), pattern(seed, 256 * KIB));
    farblock(format!("write {address}/{NQN}/1")).input(&data).succeeds();
    disk.assert_holds(0, &data);
    disk.write(MIB, &data);
    let read = farblock(format!("read {address}/{NQN}/1 --offset 1M --length 256K"));
    assert_same(&read.succeeds().stdout, &data);
    host.assert_undisturbed();
}

#[test]
#[ignore = "make test-guest"]
fn ipv6_and_wildcard_listeners_serve_and_report_a_real_address() {
    lab::in_guest(|| {
        sh("ip address add 2001:db8::1/64 dev eth0 nodad");
        let mut seeds = 0..;
        for transport in lab::TRANSPORTS {
            let at = |socket: &str| format!("{transport}://{socket}");
            let listeners = ["0.0.0.0:4420", "[::]:4421", "[2001:db8::1]:4422"].map(at);
            let serve = Serve::namespace("memory = '2M'");
            let mut target = serve.listen(&listeners.each_ref().map(String::as_str)).start();
            for (socket, family, ip, port) in [
                ("192.0.2.1:4420", "ipv4", lab::IP, "4420"),
                ("[2001:db8::1]:4421", "ipv6", "2001:db8::1", "4421"),
                ("[2001:db8::1]:4422", "ipv6", "2001:db8::1", "4422"),
            ] {
                let entries = kernel::discover(&at(socket), HOST);
                let entry = entries.iter().find(|it| it["subnqn"] == NQN && it["trsvcid"] == port);
                let entry = entry.expect("an entry for this listener");
                assert!(entry["adrfam"] == family && entry["traddr"] == ip, "{entry}");
                assert!(entries.iter().all(|it| it["traddr"] != "0.0.0.0" && it["traddr"] != "::"));
                exchange(&at(socket), seeds.next().unwrap());
            }
            target.stop();
        }
    });
}

#[test]
#[ignore = "make test-guest"]
fn two_rdma_devices_serve_at_once() {
    lab::in_guest(|| {
        sh("ip link add eth1 type dummy; ip link set eth1 mtu 9000 up
            ip address add 198.51.100.1/24 dev eth1; rdma link add rxe1 type rxe netdev eth1");
        let addresses = ["rdma://192.0.2.1:4420", "rdma://198.51.100.1:4420"];
        let drive = Direct::open(lab::DRIVE);
        for (round, listeners) in [&addresses[..], &["rdma://0.0.0.0:4420"]].iter().enumerate() {
            let mut target = Serve::path(lab::DRIVE).listen(listeners).start();
            let hosts = addresses.map(Host::connect);
            // The host's queue pairs are the kernel's, so only the target's have a user's domain.
            let queue_pairs = sh("rdma resource show qp").text();
            for device in ["rxe0", "rxe1"] {
                let ours = |line: &str| line.contains(device) && line.contains(" pdn ");
                assert!(queue_pairs.lines().any(ours), "{queue_pairs}");
            }

            let data = pattern(round as u64, 16 * MIB);
            let writers = [0, 1].map(|index| {
                let write = format!("write {}/{NQN}/1 --offset {}M", addresses[index], index * 8);
                farblock(write).input(&data[index * 8 * MIB..][..8 * MIB]).spawn()
            });
            writers.into_iter().for_each(|mut writer| drop(writer.wait().exited(0)));
            drive.assert_holds(0, &data);
            // A command sent to a controller's own device takes that path and no other.
            for host in &hosts {
                let read = host.nvme("io-passthru -n 1 -o 2 -r -b -l 65536 --cdw12=127");
                assert_same(&read.succeeds().stdout, &data[..64 * KIB]);
                host.assert_undisturbed();
            }
            drop(hosts);
            target.stop();
        }
    });
}
