//! Every kind of medium ends up with the bytes that a vector does.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Duration;

use farblock_fabric::io::{DiskId, DiskOperation, Disks, Errno, Event, Io, TOO_LATE};
use farblock_fabric::{
    Account, Buf, CHUNK_BYTES, Medium, MemoryDisk, PoolSize, Purpose, Reactor, Role, Timestamp,
};
use proptest::prelude::*;

const BLOCKS: usize = 8192;

fn reactor() -> Reactor {
    let size = PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes: 0 };
    Reactor::new(Role::Target, size, size).unwrap()
}

fn file(file: File) -> Medium {
    file.set_len(BLOCKS as u64 * 512).unwrap();
    Medium::File(OwnedFd::from(file).into())
}

fn next(io: &mut Reactor) -> (u64, Result<Option<Buf>, Errno>) {
    let deadline = Timestamp::now() + Duration::from_secs(120);
    loop {
        io.poll(deadline);
        match io.event() {
            Some(Event::Disk { token, result, buffer }) => return (token, result.map(|()| buffer)),
            _ => assert!(Timestamp::now() < deadline, "the operation did not end"),
        }
    }
}

fn run(io: &mut Reactor, disk: DiskId, operation: DiskOperation) -> Result<Option<Buf>, Errno> {
    io.start(disk, operation, 0);
    next(io).1
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn writes_and_zeroes_change_their_range_and_no_other(
        steps in prop::collection::vec((0..BLOCKS, 1..BLOCKS, 0..4u8), 1..12),
    ) {
        // Shared memory has no way to zero a range but to write it.
        let shared = rustix::fs::memfd_create("disk", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let memory = Medium::Memory(MemoryDisk::new(BLOCKS * 512).unwrap());
        for medium in [memory, file(shared.into()), file(tempfile::tempfile().unwrap())] {
            let (mut io, mut model) = (reactor(), vec![0; BLOCKS * 512]);
            let disk = io.attach(&medium);
            let fill = (0..BLOCKS).step_by(2048).map(|start| (start, 2048, 0));
            for ((start, blocks, kind), mark) in fill.chain(steps.iter().copied()).zip(1..) {
                let (offset, most) = (start * 512, if kind < 2 { 2048 } else { BLOCKS });
                let length = blocks.min(BLOCKS - start).min(most) * 512;
                model[offset..][..length].fill(if kind < 2 { mark } else { 0 });
                let operation = if kind < 2 {
                    let mut buffer = io.allocate(Purpose::Transfer, length).unwrap();
                    buffer.fill(mark);
                    DiskOperation::Write { offset: offset as u64, buffer, durable: kind == 1 }
                } else {
                    DiskOperation::Zero { offset: offset as u64, length: length as u64, deallocate: kind == 2 }
                };
                run(&mut io, disk, operation).unwrap();
            }
            for (expected, offset) in model.chunks(CHUNK_BYTES).zip((0..).step_by(CHUNK_BYTES)) {
                let buffer = io.allocate(Purpose::Transfer, CHUNK_BYTES).unwrap();
                let read = run(&mut io, disk, DiskOperation::Read { offset, buffer }).unwrap();
                prop_assert!(read.as_deref() == Some(expected), "at {offset} of {medium:?}");
            }
        }
    }
}

#[test]
fn a_read_that_the_file_cuts_short_is_an_error() {
    let mut io = reactor();
    let disk = io.attach(&file(tempfile::tempfile().unwrap()));
    let (offset, buffer) =
        ((BLOCKS as u64 - 1) * 512, io.allocate(Purpose::Transfer, 1024).unwrap());
    assert_eq!(run(&mut io, disk, DiskOperation::Read { offset, buffer }).unwrap_err(), Errno::IO);
}

#[test]
fn zeroing_more_than_4_gib_of_memory_reaches_its_end() {
    const BYTES: usize = 5 << 30;
    let (mut io, memory, mut byte) = (reactor(), MemoryDisk::new(BYTES).unwrap(), [1]);
    memory.write(BYTES - 1, &byte);
    let disk = io.attach(&Medium::Memory(memory.clone()));
    run(&mut io, disk, DiskOperation::Zero { offset: 0, length: BYTES as u64, deallocate: false })
        .unwrap();
    memory.read(BYTES - 1, &mut byte);
    assert_eq!(byte, [0]);
}

#[test]
fn more_flushes_than_may_run_at_once_each_end_once() {
    let mut io = reactor();
    let disk = io.attach(&file(tempfile::tempfile().unwrap()));
    (0..100).for_each(|token| io.start(disk, DiskOperation::Flush, token));
    let mut tokens: Vec<_> = (0..100)
        .map(|_| next(&mut io))
        .map(|(token, result)| result.map(|_| token).unwrap())
        .collect();
    tokens.sort_unstable();
    assert_eq!(tokens, Vec::from_iter(0..100));
}

#[test]
fn a_write_that_has_missed_its_deadline_never_reaches_the_kernel() {
    let mut io = reactor().with_transfers_at_once(1);
    let disk = io.attach(&file(tempfile::tempfile().unwrap()));
    for (token, deadline) in
        [Timestamp::NEVER, Timestamp::now(), Timestamp::NEVER].into_iter().enumerate()
    {
        let mut buffer = io.allocate(Purpose::Transfer, 4096).unwrap();
        buffer.fill(1);
        let write = DiskOperation::Write { offset: token as u64 * 4096, buffer, durable: true };
        io.start_before(disk, write, token as u64, deadline);
    }
    let mut results = [(); 3].map(|()| next(&mut io)).map(|(token, it)| (token, it.err()));
    results.sort_by_key(|result| result.0);
    assert_eq!(results, [(0, None), (1, Some(TOO_LATE)), (2, None)]);

    let buffer = io.allocate(Purpose::Transfer, 3 * 4096).unwrap();
    io.start(disk, DiskOperation::Read { offset: 0, buffer }, 0);
    io.detach(disk);
    assert!(*next(&mut io).1.unwrap().unwrap() == [[1; 4096], [0; 4096], [1; 4096]].concat());
}

#[test]
fn a_medium_stays_for_its_operations_however_often_it_is_detached() {
    let mut io = reactor();
    let disk = io.attach(&Medium::Memory(MemoryDisk::new(BLOCKS * 512).unwrap()));
    // So much is left to the kernel, which must not be given an address that has been unmapped.
    io.start(disk, DiskOperation::Discard { offset: 0, length: BLOCKS as u64 * 512 }, 0);
    io.detach(disk);
    io.detach(disk);
    assert!(next(&mut io).1.is_ok());
}

#[test]
fn a_reactor_that_is_dropped_never_frees_a_buffer_that_the_kernel_has() {
    let (reader, _writer) = std::io::pipe().unwrap();
    let (mut io, account) = (reactor(), Account::new(&[]));
    let disk = io.attach(&Medium::File(OwnedFd::from(reader).into()));
    let buffer = io.allocate(Purpose::Transfer, 4096).unwrap().charged_to(&account);
    io.start(disk, DiskOperation::Read { offset: 0, buffer }, 0);
    io.poll(Timestamp::default());
    assert!(io.event().is_none());
    drop(io);
    assert_eq!(account.bytes(), 4096);
}

#[test]
fn releasing_memory_zeroes_any_range_and_no_more() {
    const BYTES: usize = 256 << 10;
    for range in [512..1024, 512..BYTES - 512, 0..512, 65_536..131_072, 100..100] {
        let (memory, mut model) = (MemoryDisk::new(BYTES).unwrap(), vec![1; BYTES]);
        memory.write(0, &model);
        memory.release(range.clone());
        model[range.clone()].fill(0);
        let mut found = vec![2; BYTES];
        memory.read(0, &mut found);
        assert!(found == model, "{range:?}");
    }
}

#[test]
fn more_releases_than_may_have_a_thread_each_end_once_even_if_they_are_too_late() {
    let mut io = reactor();
    let disks = [(); 5].map(|()| io.attach(&Medium::Memory(MemoryDisk::new(2 << 20).unwrap())));
    let is_late = |token: u64| token.is_multiple_of(3);
    for token in 0..100 {
        let deadline = if is_late(token) { Timestamp::default() } else { Timestamp::NEVER };
        let discard = DiskOperation::Discard { offset: 0, length: 2 << 20 };
        io.start_before(disks[token as usize % 5], discard, token, deadline);
    }
    let ended = (0..100).map(|_| next(&mut io)).map(|(token, result)| (token, result.err()));
    let mut ended = Vec::from_iter(ended);
    ended.sort_unstable_by_key(|it| it.0);
    assert_eq!(ended, Vec::from_iter((0..100).map(|it| (it, is_late(it).then_some(TOO_LATE)))));
}
