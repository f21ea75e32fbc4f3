//! Two of Linux's hosts fence each other with reservations.

use std::fs::File;
use std::os::fd::AsRawFd;

use farblock_tests::data::Direct;
use farblock_tests::kernel::{self, status_of};
use farblock_tests::raw::Report;
use farblock_tests::{HOST, KIB, MIB, NQN, OTHER_HOST, Serve};
use farblock_tests::{lab, run, sh, wait_until};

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
#[ignore = "make test-guest"]
fn two_hosts_fence_each_other_before_and_after_a_crash() {
    lab::in_guest(|| {
        // With multipathing, the kernel would make one disk of both hosts' controllers.
        sh("rmmod nvmet_rdma nvmet_tcp nvmet nvme nvme_rdma nvme_tcp nvme_fabrics nvme_core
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
