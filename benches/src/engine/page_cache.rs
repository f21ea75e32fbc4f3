//! I/O that is not whole blocks, which fio leaves to the kernel's page cache.
//!
//! As there, whole pages are read and written, one operation at a time. In a job that flushes, a
//! write only marks its pages, and the flush writes them. So the flush's latency has the whole cost,
//! which is what a check of `fdatasync` looks at.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use farblock_fabric::Timestamp;

use super::{Done, Engine, Failure, NO_MEMORY, Operation};
use crate::contents::Contents;

const PAGE_BYTES: u64 = 4096;

/// The most that one operation moves.
const MAX_BYTES: u64 = 1 << 20;

pub struct PageCache<'a, E> {
    engine: E,
    contents: Contents<'a>,
    holds_writes: bool,
    files: Vec<File>,
    done: VecDeque<Done<Vec<u8>>>,
}

struct File {
    /// The job's region, in whole blocks. No page reaches beyond it.
    region: Range<u64>,
    page_bytes: u64,
    dirty: Range<u64>,
}

type Outcome = Result<(), Box<Failure>>;

impl<'a, E: Engine> PageCache<'a, E> {
    /// Each file comes with the job's region in it, and its block size.
    pub fn new(
        engine: E,
        files: impl Iterator<Item = (Range<u64>, u64)>,
        contents: Contents<'a>,
        holds_writes: bool,
    ) -> Self {
        let file = |(region, block): (Range<u64>, u64)| File {
            region: region.start..region.end.next_multiple_of(block),
            page_bytes: block.max(PAGE_BYTES),
            dirty: 0..0,
        };
        let (files, done) = (files.map(file).collect(), VecDeque::new());
        Self { engine, contents, holds_writes, files, done }
    }

    fn pages(&self, file: usize, offset: u64, bytes: usize) -> Range<u64> {
        let File { region, page_bytes, .. } = &self.files[file];
        let end = (offset + bytes as u64).next_multiple_of(*page_bytes);
        (offset - offset % page_bytes).max(region.start)..end.min(region.end)
    }

    /// Reads, or with `durable` writes.
    fn transfer(&mut self, file: usize, pages: Range<u64>, durable: Option<bool>) -> Outcome {
        for offset in pages.clone().step_by(MAX_BYTES as usize) {
            let bytes = MAX_BYTES.min(pages.end - offset) as usize;
            let buffer = self.engine.buffer(self.engine.pool(file), bytes);
            let mut buffer = buffer.ok_or_else(|| Failure::new(libc::ENOMEM, NO_MEMORY))?;
            let operation = match durable {
                None => Operation::Read { offset, buffer },
                Some(durable) => {
                    self.contents.prepare(&mut buffer);
                    Operation::Write { offset, buffer, durable }
                }
            };
            self.engine.run_now(file, operation).result?;
        }
        Ok(())
    }

    fn write_back(&mut self, file: usize, durable: bool) -> Outcome {
        let pages = mem::take(&mut self.files[file].dirty);
        self.transfer(file, pages, Some(durable))
    }

    fn write(&mut self, file: usize, pages: Range<u64>, durable: bool) -> Outcome {
        let dirty = &mut self.files[file].dirty;
        if (dirty.start..=dirty.end).contains(&pages.start) && dirty.end - dirty.start < MAX_BYTES {
            dirty.end = dirty.end.max(pages.end);
        } else {
            self.write_back(file, false)?;
            self.files[file].dirty = pages;
        }
        if durable || !self.holds_writes { self.write_back(file, durable) } else { Ok(()) }
    }
}

impl<E: Engine> Engine for PageCache<'_, E> {
    /// Only its length counts.
    type Buffer = Vec<u8>;

    fn buffer(&mut self, _pool: usize, bytes: usize) -> Option<Vec<u8>> {
        Some(vec![0; bytes])
    }

    fn submit(&mut self, file: usize, operation: Operation<Vec<u8>>, token: usize) {
        let (result, buffer) = match operation {
            Operation::Read { offset, buffer } => {
                (self.transfer(file, self.pages(file, offset, buffer.len()), None), Some(buffer))
            }
            Operation::Write { offset, buffer, durable } => {
                (self.write(file, self.pages(file, offset, buffer.len()), durable), Some(buffer))
            }
            Operation::Flush => {
                let written = self.write_back(file, false);
                (written.and_then(|()| self.engine.run_now(file, Operation::Flush).result), None)
            }
            Operation::Trim { .. } => unreachable!("trims are whole blocks"),
        };
        self.done.push_back(Done { token, result, buffer });
    }

    fn wait(&mut self, limit: Timestamp) {
        if self.done.is_empty() {
            self.engine.wait(limit);
        }
    }

    fn completion(&mut self) -> Option<Done<Vec<u8>>> {
        self.done.pop_front()
    }

    fn finish(&mut self) -> Outcome {
        (0..self.files.len()).try_for_each(|file| self.write_back(file, false))
    }
}
