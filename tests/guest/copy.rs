//! Copy and Verify.

use farblock_tests::data::{Direct, pattern};
use farblock_tests::fixtures::copy::copy_in_model;
use farblock_tests::kernel::{self, status_of};
use farblock_tests::{MIB, Serve, Transport, device, lab, run};

#[test]
#[ignore = "make test-guest"]
fn nvme_cli_copies_and_verifies_and_hears_of_bad_blocks() {
    lab::in_guest(|| {
        let (drive, mut model) = (lab::DRIVE, pattern(1, 2 * MIB));
        Direct::open(drive).write(0, &model);
        let table = format!("0 4096 linear {drive} 0\n4096 8 error");
        let target = Serve::path(&device::mapped("faulty", &table)).start();
        let host = kernel::Host::connect(target.address(Transport::Rdma));
        let disk = host.disk(1);
        let nvme = |line: &str| run(format!("nvme {line} {disk}"));

        nvme("copy --sdlba=2000 --slbs=900,3,40 --blocks=699,0,15").succeeds();
        copy_in_model(&mut model, 2000, &[(900, 700), (3, 1), (40, 16)]);
        nvme("verify -s 0 -c 4095").succeeds();
        for (line, status) in [
            ("verify -s 0 -c 4096", 0x281),
            ("copy --sdlba=0 --slbs=4096 --blocks=0", 0x281),
            ("copy --sdlba=4096 --slbs=1 --blocks=0", 0x280),
        ] {
            assert_eq!(status_of(&nvme(line).output()), status, "{line}");
        }
        Direct::open(drive).assert_holds(0, &model);
        host.assert_undisturbed();
    });
}
