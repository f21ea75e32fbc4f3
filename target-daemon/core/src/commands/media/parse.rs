//! All that can be checked of a media command before any data moves.

use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_nvme::nvm::{
    BlockRange, CopyRange, CopyTo, DatasetManagement, DatasetRange, IoOpcode,
};
use farblock_nvme::{ALL_NAMESPACES, Command, Status};

use super::{Copying, Job, Step};
use crate::catalog::{Held, Snapshot};
use crate::controller::Controller;
use crate::gate::Need;

/// The most that one Write Zeroes, Verify or Copy covers: as many of the smallest blocks as one
/// command can name.
pub(crate) const SWEEP_BYTES: usize = 32 << 20;

/// The most that a host is asked to discard with one command.
pub(crate) const DISCARD_BYTES: u32 = 512 << 20;

/// The most blocks of a compare-and-write.
pub(crate) const FUSED_BLOCKS: u16 = 8;

impl Job {
    pub(crate) fn parse(
        command: &Command,
        subsystem: &Snapshot,
        controller: &Controller,
    ) -> Result<Self, Status> {
        let (opcode, nsid, data) =
            (IoOpcode(command.opcode), command.nsid.get(), command.sgl.length() as usize);
        let blocks: BlockRange = command.arguments();
        let (step, need) = match opcode {
            IoOpcode::READ => (Step::Read, Need::Read),
            IoOpcode::WRITE => (Step::Write, Need::Write),
            IoOpcode::FLUSH if data != 0 => return Err(Status::SGL_LENGTH_INVALID),
            IoOpcode::FLUSH if nsid == ALL_NAMESPACES => return Ok(Self::flush_all(subsystem)),
            IoOpcode::FLUSH => {
                return subsystem
                    .position(nsid)
                    .map(|at| Self::flush(subsystem, at..at + 1, Need::Write));
            }
            IoOpcode::COMPARE => (Step::Compare { then_write: false }, Need::Read),
            IoOpcode::VERIFY => (Step::Verify { end: 0 }, Need::Read),
            IoOpcode::WRITE_ZEROES => {
                (Step::Zero { deallocate: blocks.control.deallocate() }, Need::Write)
            }
            IoOpcode::DATASET_MANAGEMENT => (
                Step::Discard {
                    range: 0,
                    count: command.arguments::<DatasetManagement>().ranges(),
                },
                Need::Write,
            ),
            IoOpcode::COPY => (Step::CopyIn(Copying::default()), Need::Write),
            _ => return Err(Status::INVALID_OPCODE),
        };
        let held = Held::find(subsystem, nsid)?;
        let namespace = &subsystem.namespaces[held.position];
        let durable = !namespace.caches_writes() || controller.write_through.load(Relaxed);
        let mut job = Self::new(held, step, need, durable);
        let fits = match &mut job.step {
            &mut Step::Discard { count, .. } => {
                if !command.arguments::<DatasetManagement>().attributes.deallocate() {
                    job.step = Step::Done;
                }
                // Linux sends a whole page, however few ranges it holds.
                data >= count * size_of::<DatasetRange>()
            }
            Step::CopyIn(copying) => {
                let to: CopyTo = command.arguments();
                if !to.format.is_multiple_of(16) {
                    return Err(Status::INVALID_FIELD);
                }
                (copying.count, copying.to) =
                    (to.ranges() as u16, namespace.locate(to.start.get(), 0)?.start);
                job.durable |= to.control.force_unit_access();
                data >= to.ranges() * size_of::<CopyRange>()
            }
            step => {
                job.bytes = namespace.locate(blocks.start.get(), blocks.blocks())?;
                job.durable |= blocks.control.force_unit_access();
                let length = job.bytes.end - job.bytes.start;
                match step {
                    Step::Verify { .. } if length > SWEEP_BYTES as u64 => {
                        return Err(Status::INVALID_FIELD);
                    }
                    Step::Verify { end } => {
                        *end = job.bytes.end;
                        data == 0
                    }
                    Step::Zero { .. } => data == 0,
                    _ => data as u64 == length,
                }
            }
        };
        job.cache_epoch = (job.is_write() && !job.durable).then_some(0);
        if need == Need::Write && job.step != Step::Done && namespace.export.read_only {
            Err(Status::WRITE_PROTECTED)
        } else if data > MAX_TRANSFER_BYTES {
            Err(Status::INVALID_FIELD)
        } else if !fits {
            Err(Status::SGL_LENGTH_INVALID)
        } else {
            Ok(job)
        }
    }

    /// This Compare and that Write as one job.
    pub(crate) fn fuse(self, write: Self) -> Result<Self, Status> {
        let block_bytes = || u64::from(self.namespace.export.geometry.block_bytes);
        if !matches!((self.step, write.step), (Step::Compare { .. }, Step::Write))
            || (self.namespace.index, &self.bytes) != (write.namespace.index, &write.bytes)
        {
            Err(Status::INVALID_FIELD)
        } else if self.length() > u64::from(FUSED_BLOCKS) * block_bytes() {
            Err(Status::ATOMIC_UNIT_EXCEEDED)
        } else {
            Ok(Self { step: Step::Compare { then_write: true }, ..write })
        }
    }
}
