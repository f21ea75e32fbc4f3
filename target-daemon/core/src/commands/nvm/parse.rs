//! Parsing an NVM command's SQE, with every check that can be made before data moves. A transfer
//! may be as long as MDTS.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_nvme::nvm::{
    BlockRange, CopyRange, CopyTo, DatasetManagement, DatasetRange, IoOpcode,
};
use farblock_nvme::{Command, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::{CopyProgress, NvmCommand, NvmStep};
use crate::commands::QueueContext;
use crate::namespace::{AccessType, Namespace};
use crate::subsystem::view::NamespaceRef;

/// The most that one Write Zeroes (WZSL), Verify (VSL) or Copy (MCL) covers. It is the largest NLB,
/// in 512-byte blocks.
pub(crate) const MAX_UNBUFFERED_BYTES: usize = 32 << 20;

/// The most that a host is asked to discard with one command (DMSL, DMRSL).
pub(crate) const MAX_DISCARD_BYTES: u32 = 512 << 20;

/// The most blocks in a fused Compare and Write: ACWU + 1.
pub(crate) const MAX_FUSED_BLOCKS: u16 = 8;

/// The namespace and the blocks that a command's dwords name, and whether it must be durable.
pub(crate) struct Blocks {
    namespace: NamespaceRef,
    bytes: Range<u64>,
    durable: bool,
}

impl Blocks {
    /// Those of a Read, a Write or a Compare, whose data must be as long as they are.
    #[inline(always)]
    pub(crate) fn of_transfer(
        command: &Command,
        context: &mut QueueContext,
    ) -> Result<Self, Status> {
        let blocks = Self::of(command, context)?;
        let fits = u64::from(command.sgl.length()) == blocks.bytes.end - blocks.bytes.start;
        check(command, &blocks.namespace, IoOpcode(command.opcode) == IoOpcode::WRITE, fits)?;
        Ok(blocks)
    }

    /// Those of a command whose dwords have SLBA, NLB and FUA.
    #[inline(always)]
    fn of(command: &Command, context: &mut QueueContext) -> Result<Self, Status> {
        let range =
            BlockRange::ref_from_bytes(command.dwords.as_bytes()).expect("it has six dwords");
        let Self { namespace, durable, .. } = Self::none(command, context)?;
        let bytes = namespace.locate(range.start.into(), range.blocks())?;
        Ok(Self { namespace, bytes, durable: durable | range.control.force_unit_access() })
    }

    /// No blocks of the command's namespace.
    #[inline(always)]
    fn none(command: &Command, context: &mut QueueContext) -> Result<Self, Status> {
        let namespace = context.namespace(command.nsid.into())?;
        let durable = !namespace.caches_writes() || context.controller.write_through.load(Relaxed);
        Ok(Self { namespace, bytes: 0..0, durable })
    }

    /// The command that works on them, and starts with `step`.
    #[inline(always)]
    pub(crate) fn command(self, step: NvmStep, access_type: AccessType) -> NvmCommand {
        let Self { namespace, bytes, durable } = self;
        let mut nvm =
            NvmCommand { bytes, ..NvmCommand::new(namespace, step, access_type, durable) };
        nvm.cache_epoch = (nvm.is_write() && !durable).then_some(0);
        nvm
    }
}

/// The checks that all commands have. `fits` says whether the SGL has the command's length.
#[inline(always)]
fn check(
    command: &Command,
    namespace: &Namespace,
    is_write: bool,
    fits: bool,
) -> Result<(), Status> {
    if is_write && namespace.export.read_only {
        Err(Status::WRITE_PROTECTED)
    } else if command.sgl.length() as usize > MAX_TRANSFER_BYTES {
        Err(Status::INVALID_FIELD)
    } else if !fits {
        Err(Status::SGL_LENGTH_INVALID)
    } else {
        Ok(())
    }
}

impl NvmCommand {
    /// Parses any NVM command but a Flush of all namespaces.
    #[inline(never)]
    pub(crate) fn parse(command: &Command, context: &mut QueueContext) -> Result<Self, Status> {
        let data = command.sgl.length() as usize;
        let mut transfer = |step, access_type| {
            Blocks::of_transfer(command, context).map(|blocks| blocks.command(step, access_type))
        };
        let (nvm, fits) = match IoOpcode(command.opcode) {
            IoOpcode::READ => return transfer(NvmStep::Read, AccessType::Read),
            IoOpcode::WRITE => return transfer(NvmStep::Write, AccessType::Write),
            IoOpcode::COMPARE => {
                return transfer(NvmStep::Compare { then_write: false }, AccessType::Read);
            }
            IoOpcode::FLUSH if data != 0 => return Err(Status::SGL_LENGTH_INVALID),
            IoOpcode::FLUSH => return context.namespace(command.nsid.into()).map(Self::flush),
            IoOpcode::VERIFY => {
                let blocks = Blocks::of(command, context)?;
                let Range { start, end } = blocks.bytes;
                if end - start > MAX_UNBUFFERED_BYTES as u64 {
                    return Err(Status::INVALID_FIELD);
                }
                (blocks.command(NvmStep::Verify { end }, AccessType::Read), data == 0)
            }
            IoOpcode::WRITE_ZEROES => {
                let deallocate = command.arguments::<BlockRange>().control.deallocate();
                let step = NvmStep::Zero { deallocate };
                (Blocks::of(command, context)?.command(step, AccessType::Write), data == 0)
            }
            IoOpcode::DATASET_MANAGEMENT => {
                let management: DatasetManagement = command.arguments();
                let count = management.ranges();
                let step = match management.attributes.deallocate() {
                    true => NvmStep::Discard { range: 0, count },
                    false => NvmStep::Done,
                };
                // Linux sends a whole page, however few ranges it holds.
                let fits = data >= count * size_of::<DatasetRange>();
                (Blocks::none(command, context)?.command(step, AccessType::Write), fits)
            }
            IoOpcode::COPY => {
                let (copy, mut blocks) =
                    (command.arguments::<CopyTo>(), Blocks::none(command, context)?);
                if !copy.format.is_multiple_of(16) {
                    return Err(Status::INVALID_FIELD);
                }
                let (count, to) =
                    (copy.ranges(), blocks.namespace.locate(copy.start.into(), 0)?.start);
                let step =
                    NvmStep::CopyIn(CopyProgress { count: count as u16, to, ..Default::default() });
                blocks.durable |= copy.control.force_unit_access();
                (blocks.command(step, AccessType::Write), data >= count * size_of::<CopyRange>())
            }
            _ => return Err(Status::INVALID_OPCODE),
        };
        check(command, &nvm.namespace, nvm.is_write(), fits)?;
        Ok(nvm)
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
