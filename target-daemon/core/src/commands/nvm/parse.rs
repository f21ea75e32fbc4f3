//! Parsing an NVM command's SQE, with every check that can be made before data moves. A transfer
//! may be as long as MDTS.

use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_nvme::nvm::{
    BlockRange, CopyRange, CopyTo, DatasetManagement, DatasetRange, IoOpcode,
};
use farblock_nvme::{Command, Nsid, Status};

use super::{CopyProgress, NvmCommand, NvmStep};
use crate::namespace::AccessType;
use crate::subsystem::controller::Controller;
use crate::subsystem::{NamespaceRef, SubsystemRef};

/// The most that one Write Zeroes (WZSL), Verify (VSL) or Copy (MCL) covers. It is the largest NLB,
/// in 512-byte blocks.
pub(crate) const MAX_UNBUFFERED_BYTES: usize = 32 << 20;

/// The most that a host is asked to discard with one command (DMSL, DMRSL).
pub(crate) const MAX_DISCARD_BYTES: u32 = 512 << 20;

/// The most blocks in a fused Compare and Write: ACWU + 1.
pub(crate) const MAX_FUSED_BLOCKS: u16 = 8;

impl NvmCommand {
    pub(crate) fn parse(
        command: &Command,
        subsystem: &SubsystemRef,
        controller: &Controller,
    ) -> Result<Self, Status> {
        let (opcode, nsid, data) =
            (IoOpcode(command.opcode), Nsid::from(command.nsid), command.sgl.length() as usize);
        let blocks: BlockRange = command.arguments();
        let (step, access_type) = match opcode {
            IoOpcode::READ => (NvmStep::Read, AccessType::Read),
            IoOpcode::WRITE => (NvmStep::Write, AccessType::Write),
            IoOpcode::FLUSH if data != 0 => return Err(Status::SGL_LENGTH_INVALID),
            IoOpcode::FLUSH if nsid == Nsid::ALL => return Ok(Self::flush_all(subsystem)),
            IoOpcode::FLUSH => {
                let position = subsystem.position(nsid)?;
                return Ok(Self::flush(subsystem, position..position + 1, AccessType::Write));
            }
            IoOpcode::COMPARE => (NvmStep::Compare { then_write: false }, AccessType::Read),
            IoOpcode::VERIFY => (NvmStep::Verify { end: 0 }, AccessType::Read),
            IoOpcode::WRITE_ZEROES => {
                (NvmStep::Zero { deallocate: blocks.control.deallocate() }, AccessType::Write)
            }
            IoOpcode::DATASET_MANAGEMENT => {
                let count = command.arguments::<DatasetManagement>().ranges();
                (NvmStep::Discard { range: 0, count }, AccessType::Write)
            }
            IoOpcode::COPY => (NvmStep::CopyIn(CopyProgress::default()), AccessType::Write),
            _ => return Err(Status::INVALID_OPCODE),
        };
        let held = NamespaceRef::find(subsystem, nsid)?;
        let namespace = &subsystem.namespaces[held.position];
        let durable = !namespace.caches_writes() || controller.write_through.load(Relaxed);
        let mut nvm = Self::new(held, step, access_type, durable);
        let fits = match &mut nvm.step {
            &mut NvmStep::Discard { count, .. } => {
                if !command.arguments::<DatasetManagement>().attributes.deallocate() {
                    nvm.step = NvmStep::Done;
                }
                // Linux sends a whole page, however few ranges it holds.
                data >= count * size_of::<DatasetRange>()
            }
            NvmStep::CopyIn(copying) => {
                let to: CopyTo = command.arguments();
                if !to.format.is_multiple_of(16) {
                    return Err(Status::INVALID_FIELD);
                }
                (copying.count, copying.to) =
                    (to.ranges() as u16, namespace.locate(to.start.into(), 0)?.start);
                nvm.durable |= to.control.force_unit_access();
                data >= to.ranges() * size_of::<CopyRange>()
            }
            step => {
                nvm.bytes = namespace.locate(blocks.start.into(), blocks.blocks())?;
                nvm.durable |= blocks.control.force_unit_access();
                let length = nvm.bytes.end - nvm.bytes.start;
                match step {
                    NvmStep::Verify { .. } if length > MAX_UNBUFFERED_BYTES as u64 => {
                        return Err(Status::INVALID_FIELD);
                    }
                    NvmStep::Verify { end } => {
                        *end = nvm.bytes.end;
                        data == 0
                    }
                    NvmStep::Zero { .. } => data == 0,
                    _ => data as u64 == length,
                }
            }
        };
        nvm.cache_epoch = (nvm.is_write() && !nvm.durable).then_some(0);
        if nvm.is_write() && namespace.export.read_only {
            Err(Status::WRITE_PROTECTED)
        } else if data > MAX_TRANSFER_BYTES {
            Err(Status::INVALID_FIELD)
        } else if !fits {
            Err(Status::SGL_LENGTH_INVALID)
        } else {
            Ok(nvm)
        }
    }

    /// Joins this Compare and its fused Write into one command.
    pub(crate) fn fuse(self, write: Self) -> Result<Self, Status> {
        let block_bytes = || u64::from(self.namespace.export.geometry.block_bytes);
        if !matches!((self.step, write.step), (NvmStep::Compare { .. }, NvmStep::Write))
            || (self.namespace.index, &self.bytes) != (write.namespace.index, &write.bytes)
        {
            Err(Status::INVALID_FIELD)
        } else if self.length() > u64::from(MAX_FUSED_BLOCKS) * block_bytes() {
            Err(Status::ATOMIC_UNIT_EXCEEDED)
        } else {
            Ok(Self { step: NvmStep::Compare { then_write: true }, ..write })
        }
    }
}
