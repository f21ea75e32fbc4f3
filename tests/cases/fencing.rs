//! Keeping a host's writes out: by another host's reservation, or because its time has run out.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::kernel::{self, status_of};
use farblock_tests::raw::{self, Data, Report, Sharer, block_command};
use farblock_tests::{HOST, KIB, MIB, NQN, OTHER_HOST, Scratch, Serve, Signal};
use farblock_tests::{lab, run, sh, wait_until};

use crate::tcp::memory_target;

/// What a host can do about reservations. Types have NVMe's numbers, which 1 and 2 share with Linux.
#[derive(Clone, Copy, Debug)]
enum Action {
    Register,
    Acquire(u64),
    PreemptAndAbort(u64, u64),
    Release(u64),
    Clear,
}

/// Carries an action out, and says whether that succeeded or met a conflict.
type Tool = fn(&Node, Action) -> bool;

/// A host of the kernel's, with a disk of its own.
struct Node {
    host: kernel::Host,
    disk: String,
    key: u64,
}

impl Node {
    fn connect(address: &str, name: &str, key: u64) -> Self {
        let host = kernel::Host::connect_with(address, NQN, name, "");
        let disk = format!("{}n1", host.device());
        wait_until("the host's disk", || File::open(&disk).is_ok());
        Self { host, disk, key }
    }

    fn by_nvme_cli(&self, action: Action) -> bool {
        let key = self.key;
        let line = match action {
            Action::Register => format!("register --nrkey={key} --cptpl=3"),
            Action::Acquire(kind) => format!("acquire --crkey={key} --rtype={kind}"),
            Action::PreemptAndAbort(kind, victim) => {
                format!("acquire --crkey={key} --rtype={kind} --racqa=2 --prkey={victim}")
            }
            Action::Release(kind) => format!("release --crkey={key} --rtype={kind}"),
            Action::Clear => format!("release --crkey={key} --rrela=1"),
        };
        let output = run(format!("nvme resv-{line} -n 1 {}", self.disk)).output();
        assert!(output.status.success() || status_of(&output) == 0x83, "{output}");
        output.status.success()
    }

    #[expect(unsafe_code)]
    fn by_ioctl(&self, action: Action) -> bool {
        // The numbers and structures of linux/pr.h.
        let (number, argument) = match action {
            Action::Register => (200, vec![0, self.key, 0]),
            Action::Acquire(kind) => (201, vec![self.key, kind]),
            Action::Release(kind) => (202, vec![self.key, kind]),
            Action::PreemptAndAbort(kind, victim) => (204, vec![self.key, victim, kind]),
            Action::Clear => (205, vec![self.key, 0]),
        };
        let request = 1 << 30 | (size_of_val(&*argument) as u64) << 16 | 0x7000 | number;
        let disk = File::options().write(true).open(&self.disk).unwrap();
        // SAFETY: the descriptor is open, and the kernel only reads the bytes that `request` names.
        let result = unsafe { libc::ioctl(disk.as_raw_fd(), request, argument.as_ptr()) };
        assert!(matches!(result, 0 | 0x18), "{action:?} gave {result}");
        result == 0
    }

    fn report(&self) -> Report {
        let report = run(format!("nvme resv-report {} --eds --numd=63 -o binary", self.disk));
        Report::parse(&report.succeeds().stdout)
    }

    /// Expects that it can read and write as `rights` says, and that no refused write lands.
    #[track_caller]
    fn assert_rights(&self, rights: &str) {
        let (disk, drive) = (Direct::open(&self.disk), Direct::open(lab::DRIVE));
        let old = drive.read(MIB, 64 * KIB);
        let new = Vec::from_iter(old.iter().map(|it| it.wrapping_add(1)));
        let outcomes = [disk.try_read(MIB, 4 * KIB).map(drop), disk.try_write(MIB, &new)];
        let expected = ['r', 'w'].map(|it| (!rights.contains(it)).then_some(libc::EBADE));
        assert_eq!(outcomes.map(|it| it.err().and_then(|error| error.raw_os_error())), expected);
        drive.assert_holds(MIB, if rights.contains('w') { &new } else { &old });
    }
}

#[test]
fn two_hosts_fence_each_other_before_and_after_a_crash() {
    lab::in_guest(|| {
        // With multipathing, the kernel would make one disk of both hosts' controllers.
        sh("rmmod nvme nvme_rdma nvme_tcp nvme_fabrics nvme_core
            modprobe nvme_core multipath=N; modprobe -a nvme nvme_rdma");
        wait_until("the drive to return", || File::open(lab::DRIVE).is_ok());
        // nvme-cli makes only one connection to an address, whichever host asks.
        let [one, two] = [4420, 4421].map(|port| format!("rdma://{}:{port}", lab::IP));
        let mut target = Serve::path(lab::DRIVE).listen(&[&one, &two]).start();
        let (a, b) = (Node::connect(&one, HOST, 0xa), Node::connect(&two, OTHER_HOST, 0xb));

        for by in [Node::by_nvme_cli as Tool, Node::by_ioctl] {
            assert!(by(&a, Action::Register) && by(&b, Action::Register));
            assert!(by(&a, Action::Acquire(1)) && !by(&b, Action::Acquire(1)));
            a.assert_rights("rw");
            b.assert_rights("r");
            assert!(by(&b, Action::PreemptAndAbort(2, a.key)));
            a.assert_rights("");
            b.assert_rights("rw");
            let before = a.report();
            assert_eq!((before.kind, &before.keys[..]), (2, &[(b.key, true)][..]));

            target.kill();
            target.restart();
            wait_until("both hosts to return", || target.controllers().len() == 2);
            [&a, &b].iter().for_each(|node| node.host.wait_until_live());
            assert_eq!(a.report(), before);
            a.assert_rights("");
            b.assert_rights("rw");
            assert!(!by(&a, Action::PreemptAndAbort(1, b.key)), "it is no registrant any more");
            assert!(by(&a, Action::Register) && by(&a, Action::PreemptAndAbort(1, b.key)));
            a.assert_rights("rw");
            b.assert_rights("r");
            assert!(by(&a, Action::Release(1)));
            b.assert_rights("rw");
            assert!(by(&a, Action::Clear));
            assert_eq!(b.report().keys, []);
        }
    });
}

#[test]
fn a_victim_that_stalls_mid_transfer_neither_delays_nor_outlives_its_preemption() {
    for registers_again in [false, true] {
        let target = memory_target();
        let [mut victim, mut other] =
            ["victim", "other"].map(|it| Sharer::connect(target.tcp(), it));
        assert_eq!([victim.register(1), other.register(2), victim.acquire(1, 3)], [0; 3]);
        let mut stalled = victim.controller.queue(2, 8);
        let pdu = stalled.begin_write(&pattern(1, 4 * KIB));
        stalled.connection.send(&pdu[..2 * KIB]);

        assert_eq!(other.preempt_and_abort(2, 3, 1), 0);
        let kept = pattern(2, 4 * KIB);
        other.queue.write(0, &kept).result();
        if registers_again {
            // It may write again, but what was aborted stays so.
            assert_eq!(victim.register(1), 0);
            victim.queue.write(8, &kept).result();
        }
        stalled.connection.send(&pdu[2 * KIB..]);
        // Had the preemption waited for the target to give up on it, there would be no answer.
        let status = stalled.next_reply().expect("the connection is open").code();
        assert!(status == 0x1b || status == 0x83 && !registers_again, "{status:#x}");
        assert_same(&other.queue.read(0, 4 * KIB).into_data(), &kept);
    }
}

#[test]
fn a_target_paused_past_a_keep_alive_writes_nothing_for_that_controller() {
    let (scratch, old) = (Scratch::new(), pattern(1, MIB));
    let file = scratch.file("disk", &old);
    let mut target = Serve::namespace(&format!("path = '{file}'\nblock_size = 512")).start();
    let mut patient = Sharer::connect(target.tcp(), "patient");
    let host = raw::Host { keep_alive_ms: 3000, ..raw::Host::new(target.tcp()) };
    let (mut controller, new) = (host.connect(), pattern(2, 4 * KIB));
    let (mut midway, mut fresh) = (controller.queue(1, 8), controller.queue(2, 8));
    let rest = midway.begin_write(&new);

    target.process.signal(Signal::STOP);
    wait_until("every thread to stop", || {
        let threads = fs::read_dir(format!("/proc/{}/task", target.process.id())).unwrap();
        let mut states = threads.flat_map(|it| fs::read_to_string(it?.path().join("stat")));
        states.all(|it| it.contains(") T "))
    });
    let paused = Instant::now();
    // All of this is waiting in its sockets when it wakes, and none of it is a sign of life.
    controller.admin.submit(raw::command(0x18, 0, &[]), Data::None);
    midway.connection.send(&rest);
    fresh.submit(block_command(IoOpcode::WRITE, 8, 8), Data::InCapsule(&new));
    fresh.submit(block_command(IoOpcode::WRITE_ZEROES, 16, 8), Data::None);
    fresh.submit(raw::command(0x0d, 1, &[]), Data::InCapsule(&[1; 16]));
    wait_until("the keep-alive to run out", || paused.elapsed() > Duration::from_secs(4));
    target.process.signal(Signal::CONT);

    for queue in [&mut midway, &mut fresh] {
        while let Some(reply) = queue.next_reply() {
            assert_ne!(reply.code(), 0);
        }
    }
    wait_until("the controller to go", || target.controllers().len() == 1);
    assert_eq!(patient.report().keys, []);
    patient.queue.write(64, &old[64 * 512..][..512]).result();
    target.stop();
    assert_same(&fs::read(file).unwrap(), &old);
}
