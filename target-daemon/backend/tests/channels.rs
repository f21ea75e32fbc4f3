//! Every backend ends up with the bytes that a vector does.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use farblock_backend::{
    Backend, ChannelId, Channels, DiskCompletion, DiskOperation, DiskRequest, Errno, MemoryDisk,
    TOO_LATE,
};
use farblock_fabric::io::Io;
use farblock_fabric::{Account, Buf, CHUNK_BYTES, PoolSize, Purpose, Reactor, Role, Timestamp};
use proptest::prelude::*;

const BLOCKS: usize = 8192;

struct Worker {
    reactor: Reactor,
    channels: Channels,
}

impl Worker {
    fn new(max_transfers: usize) -> Self {
        let size = PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes: 0 };
        let reactor = Reactor::new(Role::Target, size, size).unwrap();
        Self { channels: Channels::new(reactor.waker(), max_transfers), reactor }
    }

    fn buffer(&mut self, bytes: usize) -> Buf {
        self.reactor.allocate(Purpose::Transfer, bytes).unwrap()
    }

    fn submit(&mut self, channel: ChannelId, operation: DiskOperation, token: u64) {
        self.channels.submit(channel, DiskRequest { operation, token, deadline: Timestamp::NEVER });
    }

    fn poll(&mut self, deadline: Timestamp) {
        self.channels.poll(&mut self.reactor, deadline);
        while self.reactor.event().is_some() {}
    }

    fn next(&mut self) -> (u64, Result<Option<Buf>, Errno>) {
        let deadline = Timestamp::now() + Duration::from_secs(120);
        loop {
            if let Some(DiskCompletion { token, result, buffer }) = self.channels.completion() {
                return (token, result.map(|()| buffer));
            }
            assert!(Timestamp::now() < deadline, "the operation did not end");
            self.poll(deadline);
        }
    }

    fn run(&mut self, channel: ChannelId, operation: DiskOperation) -> Result<Option<Buf>, Errno> {
        self.submit(channel, operation, 0);
        self.next().1
    }
}

fn file(file: File) -> Arc<dyn Backend> {
    file.set_len(BLOCKS as u64 * 512).unwrap();
    farblock_backend::from_file(file).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn writes_and_zeroes_change_their_range_and_no_other(
        steps in prop::collection::vec((0..BLOCKS, 1..BLOCKS, 0..4u8), 1..12),
    ) {
        // Shared memory has no way to zero a range but to write it.
        let shared = rustix::fs::memfd_create("disk", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let memory: Arc<dyn Backend> = Arc::new(MemoryDisk::new(BLOCKS * 512).unwrap());
        for backend in [memory, file(shared.into()), file(tempfile::tempfile().unwrap())] {
            let (mut worker, mut model) = (Worker::new(256), vec![0; BLOCKS * 512]);
            let disk = worker.channels.open(&*backend);
            let fill = (0..BLOCKS).step_by(2048).map(|start| (start, 2048, 0));
            for ((start, blocks, kind), mark) in fill.chain(steps.iter().copied()).zip(1..) {
                let (offset, most) = (start * 512, if kind < 2 { 2048 } else { BLOCKS });
                let length = blocks.min(BLOCKS - start).min(most) * 512;
                model[offset..][..length].fill(if kind < 2 { mark } else { 0 });
                let operation = if kind < 2 {
                    let mut buffer = worker.buffer(length);
                    buffer.fill(mark);
                    DiskOperation::Write { offset: offset as u64, buffer, durable: kind == 1 }
                } else {
                    DiskOperation::Zero { offset: offset as u64, length: length as u64, deallocate: kind == 2 }
                };
                worker.run(disk, operation).unwrap();
            }
            for (expected, offset) in model.chunks(CHUNK_BYTES).zip((0..).step_by(CHUNK_BYTES)) {
                let buffer = worker.buffer(CHUNK_BYTES);
                let read = worker.run(disk, DiskOperation::Read { offset, buffer }).unwrap();
                prop_assert!(read.as_deref() == Some(expected), "at {offset} of {backend:?}");
            }
        }
    }
}

#[test]
fn a_read_that_the_file_cuts_short_is_an_error() {
    let mut worker = Worker::new(256);
    let disk = worker.channels.open(&*file(tempfile::tempfile().unwrap()));
    let (offset, buffer) = ((BLOCKS as u64 - 1) * 512, worker.buffer(1024));
    assert_eq!(worker.run(disk, DiskOperation::Read { offset, buffer }).unwrap_err(), Errno::IO);
}

#[test]
fn zeroing_more_than_4_gib_of_memory_reaches_its_end() {
    const BYTES: usize = 5 << 30;
    let (mut worker, memory, mut byte) = (Worker::new(256), MemoryDisk::new(BYTES).unwrap(), [1]);
    memory.write(BYTES - 1, &byte);
    let disk = worker.channels.open(&memory.clone());
    worker
        .run(disk, DiskOperation::Zero { offset: 0, length: BYTES as u64, deallocate: false })
        .unwrap();
    memory.read(BYTES - 1, &mut byte);
    assert_eq!(byte, [0]);
}

#[test]
fn more_flushes_than_may_run_at_once_each_end_once() {
    let mut worker = Worker::new(256);
    let disk = worker.channels.open(&*file(tempfile::tempfile().unwrap()));
    (0..100).for_each(|token| worker.submit(disk, DiskOperation::Flush, token));
    let mut tokens: Vec<_> = (0..100)
        .map(|_| worker.next())
        .map(|(token, result)| result.map(|_| token).unwrap())
        .collect();
    tokens.sort_unstable();
    assert_eq!(tokens, Vec::from_iter(0..100));
}

#[test]
fn a_write_that_has_missed_its_deadline_never_reaches_the_kernel() {
    let mut worker = Worker::new(1);
    let disk = worker.channels.open(&*file(tempfile::tempfile().unwrap()));
    for (token, deadline) in
        [Timestamp::NEVER, Timestamp::now(), Timestamp::NEVER].into_iter().enumerate()
    {
        let mut buffer = worker.buffer(4096);
        buffer.fill(1);
        let write = DiskOperation::Write { offset: token as u64 * 4096, buffer, durable: true };
        worker
            .channels
            .submit(disk, DiskRequest { operation: write, token: token as u64, deadline });
    }
    let mut results = [(); 3].map(|()| worker.next()).map(|(token, it)| (token, it.err()));
    results.sort_by_key(|result| result.0);
    assert_eq!(results, [(0, None), (1, Some(TOO_LATE)), (2, None)]);

    let buffer = worker.buffer(3 * 4096);
    worker.submit(disk, DiskOperation::Read { offset: 0, buffer }, 0);
    worker.channels.close(disk);
    assert!(*worker.next().1.unwrap().unwrap() == [[1; 4096], [0; 4096], [1; 4096]].concat());
}

#[test]
fn a_backend_stays_for_its_operations_however_often_it_is_closed() {
    let mut worker = Worker::new(256);
    let disk = worker.channels.open(&MemoryDisk::new(BLOCKS * 512).unwrap());
    // So much is released on a thread, which must not be given an address that has been unmapped.
    worker.submit(disk, DiskOperation::Discard { offset: 0, length: BLOCKS as u64 * 512 }, 0);
    worker.channels.close(disk);
    worker.channels.close(disk);
    assert!(worker.next().1.is_ok());
}

#[test]
fn a_worker_that_is_dropped_never_frees_a_buffer_that_the_kernel_has() {
    let (reader, _writer) = std::io::pipe().unwrap();
    let (mut worker, account) = (Worker::new(256), Account::new(&[]));
    let disk =
        worker.channels.open(&*farblock_backend::from_file(OwnedFd::from(reader).into()).unwrap());
    let buffer = worker.buffer(4096).charged_to(&account);
    worker.submit(disk, DiskOperation::Read { offset: 0, buffer }, 0);
    worker.poll(Timestamp::default());
    assert!(worker.channels.completion().is_none());
    drop(worker);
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
    let mut worker = Worker::new(256);
    let disks = [(); 5].map(|()| worker.channels.open(&MemoryDisk::new(2 << 20).unwrap()));
    let is_late = |token: u64| token.is_multiple_of(3);
    for token in 0..100 {
        let deadline = if is_late(token) { Timestamp::default() } else { Timestamp::NEVER };
        let discard = DiskOperation::Discard { offset: 0, length: 2 << 20 };
        worker
            .channels
            .submit(disks[token as usize % 5], DiskRequest { operation: discard, token, deadline });
    }
    let ended = (0..100).map(|_| worker.next()).map(|(token, result)| (token, result.err()));
    let mut ended = Vec::from_iter(ended);
    ended.sort_unstable_by_key(|it| it.0);
    assert_eq!(ended, Vec::from_iter((0..100).map(|it| (it, is_late(it).then_some(TOO_LATE)))));
}

#[test]
fn what_a_resize_adds_reads_as_zeroes_even_where_there_was_data() {
    let memory: Arc<dyn Backend> = Arc::new(MemoryDisk::with_capacity(8192, 1 << 20).unwrap());
    for backend in [memory.clone(), file(tempfile::tempfile().unwrap())] {
        let mut worker = Worker::new(256);
        let (channel, mut buffer) = (worker.channels.open(&*backend), worker.buffer(8192));
        buffer.fill(1);
        worker.run(channel, DiskOperation::Write { offset: 0, buffer, durable: true }).unwrap();
        for bytes in [512, 12_288] {
            backend.resize(bytes).unwrap();
            assert_eq!(backend.bytes().unwrap(), bytes);
        }
        let buffer = worker.buffer(12_288);
        let read = worker.run(channel, DiskOperation::Read { offset: 0, buffer }).unwrap().unwrap();
        assert!(*read == [&[1; 512][..], &[0; 11_776]].concat(), "{backend:?}");
    }
    assert!(memory.resize((1 << 20) + 512).is_err());
}

#[test]
fn a_file_stays_locked_until_its_backend_and_its_channels_are_gone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("disk");
    std::fs::write(&path, [0; 4096]).unwrap();
    let open = || farblock_backend::open(&path, false, Duration::from_secs(120));
    let mut worker = Worker::new(256);
    let channel = worker.channels.open(&*open().unwrap().0);
    assert!(open().is_err());
    worker.channels.close(channel);
    let channel = worker.channels.open(&*open().unwrap().0);
    worker.submit(channel, DiskOperation::Flush, 0);
    worker.channels.close(channel);
    assert!(open().is_err());
    worker.next().1.unwrap();
    open().unwrap();
}
