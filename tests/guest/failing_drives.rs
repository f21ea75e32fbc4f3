//! A drive that stalls, fails or goes away, beside one that is sound.

use std::{fs, thread};

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{Direct, pattern};
use farblock_tests::device::{self, dmsetup};
use farblock_tests::kernel::{self, status_of};
use farblock_tests::raw::{Data, Sharer, block_command, command};
use farblock_tests::{HOST, KIB, Load, MIB, NQN, Serve, Target, Transport, lab, run, wait_until};

const STALLING: u32 = 1;

const FAILING: u32 = 2;

const REMOVED: u32 = 3;

const SOUND: u32 = 4;

/// Expects the sound namespace and the admin queue to work, on a controller that never failed.
type Unharmed<'a> = &'a dyn Fn();

#[test]
#[ignore = "make test-guest"]
fn a_stalled_a_failing_and_a_removed_drive_affect_only_their_own_namespaces() {
    lab::in_guest(|| {
        let [under_stalling, under_failing, sound] =
            ["one", "two", "three"].map(|name| device::null_block(name, "size=16 cache_size=16"));
        let stalling = device::mapped("stalling", &format!("0 32768 linear {under_stalling} 0"));
        let failing = device::mapped("failing", &format!("0 32768 linear {under_failing} 0"));
        let mut keys = format!("path = '{stalling}'");
        for (id, path) in [(FAILING, &*failing), (REMOVED, lab::DRIVE), (SOUND, &sound)] {
            keys += &format!("\n[[subsystem.namespace]]\nid = {id}\npath = '{path}'");
            keys += "\nwrite_cache = 'back'";
        }
        let mut target = Serve::config(&format!(
            "drive_timeout = 15\n[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n\
             [[subsystem.namespace]]\nid = {STALLING}\n{keys}"
        ))
        .start();
        // KATO is shorter than the stall, so that an unanswered keep-alive would show.
        let address = target.address(Transport::Rdma);
        let host = kernel::Host::connect_with(address, NQN, HOST, "--keep-alive-tmo=10");
        let sound_disk = host.disk(SOUND);
        let unharmed = || {
            let load = Load::start(&sound_disk);
            host.report("id-ctrl");
            host.report("smart-log");
            Direct::open(&sound).assert_holds(0, &load.finish());
            run(format!("nvme flush {sound_disk}")).succeeds();
            host.assert_undisturbed();
        };

        stalls(&target, &host.disk(STALLING), &under_stalling, &unharmed);
        fails(&host.disk(FAILING), &under_failing, &unharmed);
        goes_away(&host.disk(REMOVED), &unharmed);
        assert!(target.process.is_running());
    });
}

fn stalls(target: &Target, disk: &str, drive: &str, unharmed: Unharmed) {
    let [mut victim, mut other] = ["victim", "other"].map(|it| Sharer::connect(target.tcp(), it));
    assert_eq!([victim.register(1), other.register(2)], [0, 0]);
    let (disk, drive) = (Direct::open(disk), Direct::open(drive));
    let (stale, newer, bulk) = (pattern(1, 4 * KIB), pattern(2, 4 * KIB), pattern(3, 4 * MIB));

    dmsetup("suspend --nolockfs --noflush stalling").succeeds();
    let written = bulk.clone();
    let writer = thread::spawn(move || disk.write(MIB, &written));
    victim.queue.submit(block_command(IoOpcode::WRITE, 0, 8), Data::InCapsule(&stale));
    // This overtakes the write, which is then at the drive.
    victim.queue.execute(command(0x02, SOUND, &[]), Data::Expect(512)).result();
    unharmed();
    assert_eq!(other.preempt_and_abort(2, 1, 1), 0x21, "the victim's write can still land");
    let given_up = victim.queue.next_reply().unwrap().completion.status();
    assert_eq!(given_up.into_bits(), 0x300, "a path error without DNR");
    assert_eq!(other.queue.write(0, &newer).code(), 0x300);
    unharmed();
    assert!(!writer.is_finished());

    dmsetup("resume stalling").succeeds();
    wait_until("writes to resume", || other.queue.write(0, &newer).code() == 0);
    wait_until("the kernel's write to end", || writer.is_finished());
    writer.join().unwrap();
    drive.assert_holds(0, &newer);
    drive.assert_holds(MIB, &bulk);
}

fn nvme_status(line: &str, disk: &str) -> u16 {
    status_of(&run(format!("nvme {line} {disk}")).output())
}

fn assert_io_fails(disk: &str) {
    let lines = ["read -z 512", "write -z 512 -d /dev/zero", "flush"];
    assert_eq!(lines.map(|line| nvme_status(line, disk)), [0x281, 0x280, 0x280]);
}

fn fails(disk: &str, drive: &str, unharmed: Unharmed) {
    let data = pattern(4, 64 * KIB);
    Direct::open(disk).write(0, &data);
    run(format!("nvme flush {disk}")).succeeds();
    Direct::open(disk).write(MIB, &data);
    device::remap("failing", &format!("0 32768 flakey {drive} 0 0 1000"));
    assert_io_fails(disk);
    unharmed();

    device::remap("failing", &format!("0 32768 linear {drive} 0"));
    Direct::open(disk).assert_holds(0, &data);
    for block in [4096, 8192] {
        Direct::open(disk).write(block * 512, &data);
        Direct::open(drive).assert_holds(block * 512, &data);
        assert_eq!(nvme_status("flush", disk), 0x280, "what the failed flush covered may be lost");
    }
}

fn goes_away(disk: &str, unharmed: Unharmed) {
    Direct::open(disk).write(0, &[1; 512]);
    fs::write("/sys/class/nvme/nvme0/device/remove", "1").unwrap();
    assert_io_fails(disk);
    unharmed();
}
