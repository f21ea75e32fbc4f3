//! A write to part of a block: read the block, change it, and write it back.
//!
//! Another host may write the block in between. So where the target can, it is written back by
//! compare-and-write, and all starts again if that finds other data or its outcome is unknown.
//! Elsewhere this host must be the only writer, and the job has a lock among its processes.

use std::time::{Duration, Instant};

use crate::api::polled::Queue;
use crate::io::{BlockIo, Buffer, IoKind};
use crate::types::{Error, Result};

/// It gives up only once it has had both so many tries and so much time.
const MIN_TRIES: u32 = 8;
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct ReadModifyWrite {
    offset: u64,
    stage: Stage,
    /// How often it has had to start again, and since when.
    restarts: Option<(u32, Instant)>,
}

/// Both buffers are taken at the start, so that it never waits for one while it holds the other.
enum Stage {
    /// With the buffer for a compare-and-write, if the target has that.
    Reading(Option<Buffer>),
    /// With the buffer for another read, if there can be one.
    Writing(Option<Buffer>),
}

impl ReadModifyWrite {
    /// Gives the first operation too, unless the queue has no buffers for it now.
    pub fn start(
        offset: u64,
        block_size: usize,
        is_atomic: bool,
        queue: &mut Queue,
    ) -> Option<(Self, BlockIo)> {
        let halves = if is_atomic { Some(queue.engine.buffer(2 * block_size)?) } else { None };
        let read = BlockIo::transfer(IoKind::Read, offset, queue.engine.buffer(block_size)?);
        Some((Self { offset, stage: Stage::Reading(halves), restarts: None }, read))
    }

    /// Takes in how the last operation ended, and gives the next if there is one. `modify` puts
    /// the new bytes in a block.
    pub fn next(
        &mut self,
        result: Result<u64>,
        buffer: Option<Buffer>,
        durable: bool,
        modify: impl FnOnce(&mut [u8]),
    ) -> Result<Option<BlockIo>> {
        let (offset, mut buffer) = (self.offset, buffer.expect("each of its operations has one"));
        let (stage, next) = match (&mut self.stage, result) {
            (Stage::Reading(halves), Ok(_)) => match halves.take() {
                Some(mut halves) => {
                    let (expected, new) = halves.split_at_mut(buffer.len());
                    expected.copy_from_slice(&buffer);
                    new.copy_from_slice(&buffer);
                    modify(new);
                    let both =
                        BlockIo::transfer(IoKind::CompareAndWrite { durable }, offset, halves);
                    let write = BlockIo { length: buffer.len() as u64, ..both };
                    (Stage::Writing(Some(buffer)), write)
                }
                None => {
                    modify(&mut buffer);
                    (
                        Stage::Writing(None),
                        BlockIo::transfer(IoKind::Write { durable }, offset, buffer),
                    )
                }
            },
            (Stage::Writing(_), Ok(_)) => return Ok(None),
            (Stage::Writing(block), Err(error @ (Error::Miscompare | Error::OutcomeUnknown))) => {
                let (tries, since) = self.restarts.get_or_insert_with(|| (0, Instant::now()));
                *tries += 1;
                let goes_on = *tries < MIN_TRIES || since.elapsed() < RETRY_TIMEOUT;
                let block = block.take().filter(|_| goes_on).ok_or(error)?;
                (Stage::Reading(Some(buffer)), BlockIo::transfer(IoKind::Read, offset, block))
            }
            (_, Err(error)) => return Err(error),
        };
        self.stage = stage;
        Ok(Some(next))
    }
}
