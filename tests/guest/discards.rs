//! Discards and zeroing on slow and thin drives.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, Instant};

use farblock_tests::data::{Direct, pattern};
use farblock_tests::fixtures::discards::ranges;
use farblock_tests::raw::{Data, Sharer, command};
use farblock_tests::{MIB, NQN, Scratch, Serve, Target, Transport, device, kernel, lab, run};

/// Serves these as namespaces 1, 2 and so on.
fn serve(paths: &[&str]) -> Target {
    let table = |(path, id)| format!("[[subsystem.namespace]]\nid = {id}\npath = '{path}'\n");
    let tables = String::from_iter(paths.iter().zip(1..).map(table));
    Serve::config(&format!("[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n{tables}")).start()
}

#[test]
#[ignore = "make test-guest"]
fn on_linux_6_1_discards_reach_a_thin_volume_and_end_in_time_on_a_slow_drive() {
    lab::in_guest_with_linux("6.1", || {
        let metadata = device::mapped("metadata", &format!("0 16384 linear {} 0", lab::DRIVE));
        let data = device::mapped("data", &format!("0 262144 linear {} 16384", lab::DRIVE));
        let pool = device::mapped("pool", &format!("0 262144 thin-pool {metadata} {data} 384 0"));
        device::dmsetup("message pool 0").arg("create_thin 0").succeeds();
        let thin = device::mapped("thin", &format!("0 786432 thin {pool} 0"));
        // It takes 10 ms for each MiB.
        let settings = "size=8192 discard=1 irqmode=2 completion_nsec=10000000 hw_queue_depth=1";
        let slow = device::null_block("slow", settings);
        let name = slow.trim_start_matches("/dev/");
        fs::write(format!("/sys/block/{name}/queue/discard_max_bytes"), MIB.to_string()).unwrap();
        let target = serve(&[&slow, &thin]);
        let raw = Sharer::connect(target.tcp(), "raw");
        let host = kernel::Host::connect(target.address(Transport::Tcp));

        // The first discard would outlast any host's timeout, and the second cannot start in time.
        let mut queue = raw.controller.queue(2, 16);
        let slow_discards = thread::spawn(move || {
            let (start, lists) = (Instant::now(), [ranges(&[(0, 8192)]), ranges(&[(0, 2)])]);
            let discards =
                lists.each_ref().map(|it| (command(0x09, 1, &[0, 4]), Data::InCapsule(it)));
            (queue.statuses(discards), start.elapsed())
        });

        let (disk, written) = (host.disk(2), pattern(1, 3 * MIB));
        let used_chunks = || {
            let status = device::dmsetup("status pool").succeeds().text();
            status.split_whitespace().nth(5).unwrap().split('/').next().unwrap().to_owned()
        };
        // Its chunks of 192 KiB don't divide 128 MiB.
        [0, 126 * MIB].into_iter().for_each(|at| Direct::open(&disk).write(at, &written));
        assert_eq!(used_chunks(), "32");
        run(format!("blkdiscard -f -o 3M {disk}")).succeeds();
        assert_eq!(used_chunks(), "16");
        Direct::open(&disk).assert_holds(0, &written);

        let (statuses, took) = slow_discards.join().unwrap();
        assert_eq!(statuses, [0, 0x300]);
        assert!(took < Duration::from_secs(30), "{took:?}");
        let before = device::counters(&slow).discarded_bytes;
        run(format!("blkdiscard -f -l 600M {}", host.disk(1))).succeeds();
        assert_eq!(device::counters(&slow).discarded_bytes - before, 600 * MIB);
        let log = target.process.log();
        assert!(log.contains("keep their space") && !log.contains("has not finished"), "{log}");
        host.assert_undisturbed();
    });
}

#[test]
#[ignore = "make test-guest"]
fn linux_frees_space_with_write_zeroes_where_freed_blocks_are_known_to_read_as_zeroes() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let file = scratch.file("file", pattern(1, 4 * MIB));
        let target =
            serve(&[&file, lab::DRIVE, &device::null_block("unknown", "size=8 discard=1")]);
        let host = kernel::Host::connect(target.address(Transport::Tcp));
        let dlfeat = |nsid| host.report(&format!("id-ns -n {nsid}"))["dlfeat"].clone();
        assert_eq!([1, 2, 3].map(dlfeat), [0b1001, 0b1001, 0b1000]);
        run(format!("fallocate --punch-hole --length 3M {}", host.disk(1))).succeeds();
        assert_eq!(fs::metadata(&file).unwrap().blocks() * 512, MIB as u64);
        Direct::open(&host.disk(1)).assert_holds(0, &vec![0; 3 * MIB]);
    });
}
