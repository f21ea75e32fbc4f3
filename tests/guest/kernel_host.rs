//! Linux's own host against `farblockd`, on an NVMe drive.

use farblock_tests::data::{Direct, pattern};
use farblock_tests::kernel::{self, Host};
use farblock_tests::{Fio, HOST, KIB, Load, MIB, NQN, Scratch, Serve, Transport};
use farblock_tests::{device, lab, over_each_transport, run, sh, wait_until};

over_each_transport! {
    fn discovers_connects_and_passes_fio_from_512_bytes_to_4_mib(transport) {
        let target = Serve::path(lab::DRIVE).start();
        let entries = kernel::discover(target.address(transport), HOST);
        let is_ours = |entry: &&serde_json::Value| {
            entry["subnqn"] == NQN && entry["trtype"] == *transport.to_string()
        };
        let entry = entries.iter().find(is_ours).expect("an entry for the subsystem");
        assert!(entry["traddr"] == lab::IP && entry["trsvcid"] == "4420", "{entry}");

        let host = Host::connect(target.address(transport));
        let disk = host.disk(1);
        assert_eq!(kernel::disk_attribute(&disk, "size"), "2097152");
        assert_eq!(host.attribute("sqsize"), "127");
        // Each job has a part of the drive to itself, so none can pass on another's data.
        for job in [
            "--offset=0 --size=1M --bs=512",
            "--offset=8M --size=16M --bsrange=512-32k",
            "--offset=64M --size=128M --bssplit=512/20:4k/20:68k/30:516k/15:1m/10:4m/5",
            "--offset=992M --size=32M --bs=4m",
        ] {
            let job = Fio::new(&format!("{job} --iodepth=128"));
            job.write_and_verify(&disk);
            job.verify(lab::DRIVE);
        }
        host.assert_undisturbed();
        assert_eq!(target.controllers()[0]["transport"], *transport.to_string());

        drop(host);
        wait_until("the controller to go", || target.controllers().is_empty());
    }

    fn makes_fills_trims_and_checks_ext4(transport) {
        let mut target = Serve::path(lab::DRIVE).start();
        let host = Host::connect(target.address(transport));
        let (disk, scratch) = (host.disk(1), Scratch::new());
        let (folder, source) = (scratch.folder("ext4"), scratch.file("source", pattern(1, MIB)));
        sh(format!("mkfs.ext4 -q -m 0 {disk} 48M; mount {disk} {folder}"));
        sh(format!("cp {source} {folder}/kept"));
        let full = run(format!("dd if=/dev/zero of={folder}/filler bs=1M conv=fsync")).fails();
        full.says(&["no space left"]);

        let before = device::counters(lab::DRIVE).discarded_bytes;
        sh(format!("rm {folder}/filler; sync -f {folder}; fstrim {folder}; umount {folder}"));
        assert!(device::counters(lab::DRIVE).discarded_bytes - before > 32 * MIB);
        sh(format!("e2fsck -fn {disk}"));
        host.assert_undisturbed();

        drop(host);
        target.stop();
        sh(format!("mount -o ro {} {folder}; cmp {source} {folder}/kept", lab::DRIVE));
        sh(format!("umount {folder}"));
    }

    fn survives_resets_and_restarts_under_load(transport) {
        let mut target = Serve::path(lab::DRIVE).start();
        let host = Host::connect(target.address(transport));
        let load = Load::start(&host.disk(1));
        for _ in 0..2 {
            host.nvme("reset").succeeds();
            load.wait_for_progress();
        }
        for _ in 0..2 {
            target.kill();
            target.restart();
            wait_until("the host to come back", || !target.controllers().is_empty());
            load.wait_for_progress();
        }
        target.stop();
        target.restart();
        wait_until("the host to come back", || !target.controllers().is_empty());
        load.wait_for_progress();
        Direct::open(lab::DRIVE).assert_holds(0, &load.finish());
    }

    fn a_restarted_target_waits_for_the_old_write_to_land(transport) {
        let slow = device::slow_to_write(12);
        let mut target = Serve::path(&slow).start();
        let host = Host::connect(target.address(transport));
        let (drive, scratch, old) = (Direct::open(lab::DRIVE), Scratch::new(), pattern(1, 4 * KIB));

        // The kernel never resends a command from `nvme`, so only the old process can land it.
        let file = scratch.file("old", &old);
        let _write = run(format!("nvme write {} -c 7 -z 4096 -d {file}", host.disk(1))).spawn();
        wait_until("the write to be held", || device::held_writes() > 0);
        target.kill();
        drive.assert_holds(0, &[0; 4 * KIB]);

        target.restart();
        drive.assert_holds(0, &old);
        assert_eq!(device::held_writes(), 0);
        assert!(target.process.log().contains("waiting"), "it never said why it was slow");
        Direct::open(&host.disk(1)).assert_holds(0, &old);
    }
}

#[test]
#[ignore = "make test-guest"]
fn every_choice_of_digests_carries_data() {
    lab::in_guest(|| {
        let target = Serve::path(lab::DRIVE).start();
        for (index, digests) in ["-g", "-G", "-g -G"].into_iter().enumerate() {
            let host = Host::connect_with(target.address(Transport::Tcp), NQN, HOST, digests);
            let sizes = "--bssplit=512/30:4k/30:20k/30:1m/10 --iodepth=32";
            let job = Fio::new(&format!("--offset={}M --size=8M {sizes}", index * 8));
            job.write_and_verify(&host.disk(1));
            job.verify(lab::DRIVE);
            host.assert_undisturbed();
        }
    });
}
