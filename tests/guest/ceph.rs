//! One failover between gateways of Ceph, all in the guest. `tests/ceph` has the other cases.

use farblock_tests::data::Direct;
use farblock_tests::fixtures::volumes::create;
use farblock_tests::{Ceph, Gateways, HOST, Load, Mount, Transport, kernel, lab};

#[test]
#[ignore = "make test-guest"]
fn linux_and_farblock_write_on_over_rdma_when_their_gateway_is_killed() {
    Ceph::unpack();
    lab::in_guest(|| {
        let mut gateways = Gateways::start(Ceph::start(), &[15]);
        let nqns = ["linux", "own"]
            .map(|name| create(&gateways[0], &format!("{name} --size 4M"))["nqn"].clone());
        let [linux, own] = nqns.each_ref().map(|it| it.as_str().unwrap());
        gateways.add(15, &[]);
        gateways[1].ask("drain").succeeds();

        // Both hosts are given only the first gateway.
        let given = gateways[0].address(Transport::Rdma).to_owned();
        let records = kernel::discover(&given, HOST);
        let listed = records.iter().filter(|it| it["subnqn"] == linux && it["trtype"] == "rdma");
        let hosts = Vec::from_iter(listed.map(|it| {
            let [ip, port] = ["traddr", "trsvcid"].map(|key| it[key].as_str().unwrap());
            kernel::Host::connect_with(
                &format!("rdma://{ip}:{port}"),
                linux,
                HOST,
                "--keep-alive-tmo=20",
            )
        }));
        assert_eq!(hosts.len(), 2);
        let mount = Mount::start(&format!("{given}/own --keep-alive 20s --deadline 170s"));
        mount.wait_for_paths(&["live", "inaccessible"]);
        let disks = [hosts[0].disk(1), mount.file(own, 1)];
        let loads = disks.each_ref().map(|it| Load::start(it));

        gateways[0].kill();
        loads.iter().for_each(Load::wait_for_progress);
        hosts[1].wait_for_ana_state("optimized");
        for (disk, load) in disks.iter().zip(loads) {
            Direct::open(disk).assert_holds(0, &load.finish());
        }
        assert_eq!(gateways.cluster(1)["takeovers"], 2);
        mount.stop();
    });
}
