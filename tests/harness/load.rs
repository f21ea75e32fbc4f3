//! Writes that go on while a test breaks things, with a model of what the disk must hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use farblock::blocking::Namespace;

use crate::data::{Direct, Random, assert_same, pattern};
use crate::{KIB, wait_until};

const WRITERS: usize = 8;
const REGION_BYTES: usize = 512 * KIB;
const BLOCK_BYTES: usize = 4 * KIB;

/// Threads that each keep rewriting and checking their own part of the start of a disk.
///
/// Every write has new contents, so one that is lost, or lands late, shows.
pub struct Load {
    stop: Arc<AtomicBool>,
    writers: Vec<(Arc<AtomicU64>, JoinHandle<Vec<u8>>)>,
}

impl Load {
    /// How much of the disk it uses.
    pub const BYTES: usize = WRITERS * REGION_BYTES;

    /// Starts on the drive or file at `path`, and returns once every writer is under way.
    pub fn start(path: &str) -> Self {
        Self::start_with(|| Disk::Path(Direct::open(path)))
    }

    /// The same on a namespace that the library has connected to.
    pub fn on(namespace: &Arc<Namespace>) -> Self {
        Self::start_with(|| Disk::Namespace(namespace.clone()))
    }

    fn start_with(open: impl Fn() -> Disk) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let start = |index| {
            let (disk, stop, writes) = (open(), stop.clone(), Arc::default());
            (Arc::clone(&writes), thread::spawn(move || rewrite(&disk, index, &stop, &writes)))
        };
        let writers = (0..WRITERS).map(start).collect();
        let load = Self { stop, writers };
        load.wait_for_progress();
        load
    }

    /// Waits until every writer has begun and finished more writes.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        for (writes, thread) in &self.writers {
            let goal = writes.load(Relaxed) + 3;
            wait_until("the load to go on", || {
                assert!(!thread.is_finished(), "a writer failed");
                writes.load(Relaxed) >= goal
            });
        }
    }

    /// Stops, and gives the bytes that the disk must now start with.
    #[track_caller]
    pub fn finish(mut self) -> Vec<u8> {
        self.stop.store(true, Relaxed);
        wait_until("the load to end", || self.writers.iter().all(|(_, it)| it.is_finished()));
        self.writers.drain(..).flat_map(|(_, it)| it.join().expect("a writer failed")).collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

enum Disk {
    Path(Direct),
    Namespace(Arc<Namespace>),
}

impl Disk {
    fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        match self {
            Self::Path(disk) => disk.read(offset, length),
            Self::Namespace(namespace) => {
                let mut bytes = vec![0; length];
                namespace.read_at(offset as u64, &mut bytes).unwrap();
                bytes
            }
        }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Path(disk) => disk.write(offset, bytes),
            Self::Namespace(namespace) => namespace.write_at(offset as u64, bytes).unwrap(),
        }
    }
}

fn rewrite(disk: &Disk, index: usize, stop: &AtomicBool, writes: &AtomicU64) -> Vec<u8> {
    let base = index * REGION_BYTES;
    let mut random = Random::new(index as u64);
    let mut model = disk.read(base, REGION_BYTES);
    while !stop.load(Relaxed) {
        let length = BLOCK_BYTES << random.below(6);
        let offset = random.below((REGION_BYTES - length) / BLOCK_BYTES + 1) * BLOCK_BYTES;
        let part = &mut model[offset..][..length];
        assert_same(&disk.read(base + offset, length), part);
        part.copy_from_slice(&pattern(random.word(), length));
        disk.write(base + offset, part);
        writes.fetch_add(1, Relaxed);
    }
    model
}
