//! Steady reads and writes allocate nothing, at either end.
//!
//! Both ends run in the test's process. In the guest, each case has a process to itself.

use std::fs::File;

use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use farblock::polled::{Operation, Queue, Subsystem};
use farblock::{Host, Options, Uuid};
use farblock_sim::Counting;
use farblock_target_core::export::{Access, Geometry, NamespaceExport, Storage, SubsystemExport};
use farblock_target_core::{Settings, Target};
use farblock_tests::{KIB, MIB, NQN, lab};

#[global_allocator]
static ALLOCATOR: Counting = Counting::new();

fn export() -> SubsystemExport {
    let drive =
        File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(lab::DRIVE);
    let storage = Storage::new(farblock_backend::from_file(drive.unwrap()).unwrap());
    let namespace =
        NamespaceExport::new(1, Uuid::new_v4(), Some(storage), Geometry::plain(512, 512 << 20));
    SubsystemExport::new(NQN.parse().unwrap(), "1".into(), Access::AnyHost, vec![namespace])
}

/// Reads and writes in the capsule, outside it, and split. Returns the allocations of all threads.
fn round(queue: &mut Queue) -> usize {
    let before = ALLOCATOR.allocations();
    for length in [4 * KIB; 16].into_iter().chain([64 * KIB; 4]).chain([MIB + 4 * KIB]) {
        for token in 0..8 {
            let (offset, buffer) = (token * 2 * MIB as u64, queue.buffer(length).unwrap());
            let operation = match token % 2 {
                0 => Operation::Read { offset, buffer },
                _ => Operation::Write { offset, buffer, durable: false },
            };
            queue.submit(1, operation, token);
        }
        let mut outstanding = 8;
        while outstanding > 0 {
            queue.wait(None);
            while let Some(done) = queue.completion() {
                done.result.unwrap();
                outstanding -= 1;
            }
        }
    }
    ALLOCATOR.allocations() - before
}

#[test]
#[ignore = "make test-guest"]
fn steady_reads_and_writes_allocate_nothing() {
    lab::in_guest(|| {
        let target = Target::start(vec![export()], Settings::default()).unwrap();
        let host = Host::from_id([1; 16]);
        let options =
            Options::new().host(host).keep_alive(Duration::from_secs(3600)).data_digest(true);
        for transport in lab::TRANSPORTS {
            let address = lab::address(transport).parse().unwrap();
            target.listen(std::slice::from_ref(&address)).unwrap();
            let subsystem =
                Subsystem::connect(&[address], &NQN.parse().unwrap(), &options).unwrap();
            let mut queue = subsystem.queue().unwrap();
            assert_ne!(round(&mut queue), 0, "connecting allocates, so the count is broken");
            // Lists grow until they have seen their largest batch, which depends on timing.
            let counts: Vec<_> = (0..6).map(|_| round(&mut queue)).collect();
            assert!(counts.contains(&0), "every round allocated on {transport}: {counts:?}");
        }
    });
}
