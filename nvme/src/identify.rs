//! What Identify returns.

use zerocopy::little_endian::{U16, U32, U64, U128};

use crate::admin::EventMask;
use crate::vendor::Association;
use crate::{PAGE_BYTES, Text};

/// The size of every answer to Identify.
pub const BYTES: usize = 4096;

codes! {
    /// CNTRLTYPE.
    pub struct ControllerKind {
        /// It has namespaces.
        IO = 1,
        /// It lists subsystems.
        DISCOVERY = 2,
    }
}

wire! {
    /// The description of a controller.
    pub struct Controller: 4096 {
        pci_ids: [U16; 2],
        /// SN: the subsystem's serial number.
        pub serial: Text<20>,
        /// MN: the product.
        pub model: Text<40>,
        /// FR: its version.
        pub firmware: Text<8>,
        /// RAB: how many commands to take from a queue at once, as a power of two.
        pub burst_shift: u8,
        ieee_oui: [u8; 3],
        /// CMIC.
        pub sharing: Sharing,
        /// MDTS. See [`limit_bytes`].
        pub max_transfer_shift: u8,
        /// CNTLID.
        pub id: U16,
        /// VER: the version of the specification.
        pub version: U32,
        reserved_84: [u8; 8],
        /// OAES.
        pub events: EventMask,
        /// CTRATT.
        pub attributes: ControllerAttributes,
        reserved_100: [u8; 11],
        /// CNTRLTYPE.
        pub kind: ControllerKind,
        reserved_112: [u8; 16],
        /// CRDT: the delays that a status can ask for, in tenths of a second.
        pub retry_delays: [U16; 3],
        reserved_134: [u8; 124],
        /// ACL: Abort commands at once, 0's based.
        pub aborts_less_one: u8,
        /// AERL: event requests at once, 0's based.
        pub event_requests_less_one: u8,
        /// FRMW.
        pub firmware_slots: FirmwareSlots,
        /// LPA.
        pub logs: LogAttributes,
        /// ELPE: entries of the error log, 0's based.
        pub error_entries_less_one: u8,
        reserved_263: [u8; 57],
        /// KAS: the keep-alive timer's step, in tenths of a second.
        pub keep_alive_step: U16,
        reserved_322: [u8; 20],
        /// ANATT: how long an ANA change may take, in seconds.
        pub ana_transition_seconds: u8,
        /// ANACAP: a bit for each state that can be reported, and bit 6 if no namespace changes
        /// group.
        pub ana_capabilities: u8,
        /// ANAGRPMAX: the highest ANA group ID.
        pub max_ana_group: U32,
        /// NANAGRPID: how many ANA groups there can be.
        pub ana_groups: U32,
        reserved_352: [u8; 34],
        /// CQT: how long commands may go on after the controller is lost.
        pub quiesce_ms: U16,
        reserved_388: [u8; 124],
        /// SQES and CQES: the least and greatest entry sizes, as powers of two.
        pub entry_sizes: [u8; 2],
        /// MAXCMD: commands at once on one queue. Not 0's based.
        pub max_commands: U16,
        /// NN: the highest namespace ID.
        pub max_namespace_id: U32,
        /// ONCS.
        pub commands: OptionalCommands,
        /// FUSES: 1 in the lowest bit if Compare and Write can be fused.
        pub fused: U16,
        reserved_524: u8,
        /// VWC.
        pub write_cache: WriteCache,
        reserved_526: [u8; 6],
        /// ACWU: the most blocks in a fused pair, 0's based.
        pub compare_and_write_less_one: U16,
        /// OCFS: a bit for each format of Copy's list.
        pub copy_formats: U16,
        /// SGLS.
        pub sgl: SglSupport,
        /// MNAN: how many namespaces there can be.
        pub max_namespaces: U32,
        reserved_544: [u8; 224],
        /// SUBNQN: the subsystem's NQN.
        pub subsystem: Text<256>,
        reserved_1024: [u8; 768],
        /// IOCCSZ: the size of an I/O command with its data, in units of 16 bytes.
        pub command_capsule_units: U32,
        /// IORCSZ: the size of a response, in units of 16 bytes.
        pub response_capsule_units: U32,
        /// ICDOFF: where in a capsule the data starts.
        pub in_capsule_offset: U16,
        reserved_1802: u8,
        /// MSDBD: descriptors in one command.
        pub max_descriptors: u8,
        reserved_1804: [u8; 1268],
        /// The start of the vendor's area, as Farblock fills it.
        pub association: Association,
        /// Tells one running Farblock target from every other. Zeroes unless the target has
        /// Claim, Hold and the cache epoch: see [`crate::vendor`].
        pub instance: [u8; 16],
        /// 1 if the target is one of several gateways, which the Paths log page lists.
        pub is_gateway: u8,
        reserved_3121: [u8; 975],
    }
}

impl Controller {
    /// How much data fits in an I/O command's capsule.
    pub fn in_capsule_bytes(&self) -> usize {
        (self.command_capsule_units.get() as usize * 16).saturating_sub(64)
    }

    /// Sets how much data fits in an I/O command's capsule.
    pub fn set_in_capsule_bytes(&mut self, bytes: usize) {
        self.command_capsule_units = (((bytes + 64) / 16) as u32).into();
    }
}

/// The bytes that a limit such as MDTS or WZSL stands for. `None` if there is no limit.
pub fn limit_bytes(shift: u8) -> Option<u64> {
    (1..48).contains(&shift).then(|| (PAGE_BYTES as u64) << shift)
}

/// The value of a limit such as MDTS or WZSL that allows at most `bytes`, which is 8 KiB or more.
pub const fn limit_shift(bytes: usize) -> u8 {
    (bytes / PAGE_BYTES).ilog2() as u8
}

bits! {
    /// CMIC.
    pub struct Sharing: u8 {
        /// The subsystem may have several ports.
        pub many_ports: bool,
        /// It may have several controllers.
        pub many_controllers: bool,
        __: bool,
        /// It reports ANA states.
        pub ana: bool,
        #[bits(4)]
        __: u8,
    }
}

bits! {
    /// CTRATT.
    pub struct ControllerAttributes: u32 as U32 {
        /// Host IDs have 128 bits.
        pub long_host_id: bool,
        #[bits(5)]
        __: u8,
        /// TBKAS: any command restarts the keep-alive timer.
        pub traffic_keeps_alive: bool,
        #[bits(25)]
        __: u32,
    }
}

bits! {
    /// FRMW.
    pub struct FirmwareSlots: u8 {
        /// The first slot can't be replaced.
        pub first_is_read_only: bool,
        /// How many slots there are.
        #[bits(3)]
        pub count: u8,
        #[bits(4)]
        __: u8,
    }
}

bits! {
    /// LPA.
    pub struct LogAttributes: u8 {
        /// The health log can be read for one namespace.
        pub health_per_namespace: bool,
        /// There is a log of command effects.
        pub effects: bool,
        /// Logs can be read from an offset.
        pub offsets: bool,
        #[bits(5)]
        __: u8,
    }
}

bits! {
    /// ONCS.
    pub struct OptionalCommands: u16 as U16 {
        /// Compare.
        pub compare: bool,
        __: bool,
        /// Dataset Management.
        pub dataset_management: bool,
        /// Write Zeroes.
        pub write_zeroes: bool,
        /// The Save and Select fields of features.
        pub feature_select: bool,
        /// Reservations.
        pub reservations: bool,
        __: bool,
        /// Verify.
        pub verify: bool,
        /// Copy.
        pub copy: bool,
        #[bits(7)]
        __: u8,
    }
}

bits! {
    /// VWC.
    pub struct WriteCache: u8 {
        /// Writes may be cached, so Flush and FUA matter.
        pub present: bool,
        /// 3 if Flush accepts all namespaces at once, 2 if not.
        #[bits(2)]
        pub flush_all: u8,
        #[bits(5)]
        __: u8,
    }
}

bits! {
    /// SGLS.
    pub struct SglSupport: u32 as U32 {
        /// 1 if data needs no alignment, 2 if it needs that of a dword.
        #[bits(2)]
        pub alignment: u8,
        /// Keyed descriptors work.
        pub keyed: bool,
        #[bits(17)]
        __: u32,
        /// In-capsule descriptors work.
        pub in_capsule: bool,
        /// Transport descriptors work.
        pub transport: bool,
        #[bits(10)]
        __: u16,
    }
}

wire! {
    /// The NVM command set's limits on commands that carry no data.
    pub struct NvmLimits: 4096 {
        /// VSL. See [`limit_bytes`].
        pub verify_shift: u8,
        /// WZSL. See [`limit_bytes`].
        pub write_zeroes_shift: u8,
        write_uncorrectable_shift: u8,
        /// DMRL: ranges in one Dataset Management command.
        pub max_ranges: u8,
        /// DMRSL: blocks in one of its ranges.
        pub max_range_blocks: U32,
        /// DMSL: blocks in all of its ranges.
        pub max_dataset_blocks: U64,
        reserved: [u8; 4080],
    }
}

wire! {
    /// The description of a namespace. All zeroes if it is inactive.
    pub struct Namespace: 4096 {
        /// NSZE: its size in blocks.
        pub blocks: U64,
        /// NCAP: how many of them can be allocated.
        pub capacity: U64,
        /// NUSE: how many are.
        pub used: U64,
        /// NSFEAT.
        pub features: NamespaceFeatures,
        /// NLBAF: how many formats there are, 0's based.
        pub formats_less_one: u8,
        /// FLBAS.
        pub format_in_use: FormatChoice,
        reserved_27: [u8; 3],
        /// NMIC: 1 if several controllers may reach it.
        pub shared: u8,
        /// RESCAP: bit 0 for persistence, one bit for each type, and bit 7 for IEKEY as in NVMe
        /// 1.3.
        pub reservations: u8,
        reserved_32: u8,
        /// DLFEAT.
        pub deallocation: Deallocation,
        reserved_34: [u8; 4],
        /// NACWU: the most blocks in a fused pair, 0's based. 0 leaves it to the controller.
        pub compare_and_write_less_one: U16,
        reserved_40: [u8; 8],
        /// NVMCAP: its size in bytes.
        pub bytes: U128,
        /// NPWG and NPWA: the best size and alignment of a write, in blocks, 0's based.
        pub preferred_write_less_one: [U16; 2],
        /// NPDG and NPDA: the same for deallocation.
        pub preferred_deallocate_less_one: [U16; 2],
        /// NOWS: the optimal size of a write, in blocks, 0's based.
        pub optimal_write_less_one: U16,
        /// MSSRL: the most blocks in one source of a Copy.
        pub max_copy_range_blocks: U16,
        /// MCL: the most in all of them.
        pub max_copy_blocks: U32,
        /// MSRC: the most sources, 0's based.
        pub copy_ranges_less_one: u8,
        reserved_81: [u8; 11],
        /// ANAGRPID.
        pub ana_group: U32,
        reserved_96: [u8; 3],
        /// NSATTR.
        pub attributes: NamespaceAttributes,
        reserved_100: [u8; 4],
        /// NGUID: its globally unique identifier.
        pub nguid: [u8; 16],
        /// EUI64: its IEEE identifier.
        pub eui64: [u8; 8],
        /// LBAF: the ways in which it can be formatted.
        pub formats: [BlockFormat; 64],
        reserved_384: [u8; 3712],
    }
}

impl Namespace {
    /// The way it is formatted.
    pub fn format(&self) -> BlockFormat {
        self.formats[usize::from(self.format_in_use.high() * 16 + self.format_in_use.low())]
    }
}

bits! {
    /// NSFEAT.
    pub struct NamespaceFeatures: u8 {
        /// THINP: NUSE says how many blocks are allocated.
        pub thin: bool,
        /// NSABP: the namespace's own atomic sizes are filled in.
        pub atomic_sizes: bool,
        #[bits(2)]
        __: u8,
        /// OPTPERF: the preferred and optimal sizes are filled in.
        pub preferred_sizes: bool,
        #[bits(3)]
        __: u8,
    }
}

bits! {
    /// FLBAS.
    pub struct FormatChoice: u8 {
        /// The low bits of the format's index.
        #[bits(4)]
        pub low: u8,
        __: bool,
        /// Its high bits.
        #[bits(2)]
        pub high: u8,
        __: bool,
    }
}

bits! {
    /// DLFEAT.
    pub struct Deallocation: u8 {
        /// What a deallocated block reads as: 0 unknown, 1 zeroes, 2 ones.
        #[bits(3)]
        pub reads_as: u8,
        /// Write Zeroes can deallocate.
        pub by_write_zeroes: bool,
        #[bits(4)]
        __: u8,
    }
}

bits! {
    /// NSATTR.
    pub struct NamespaceAttributes: u8 {
        /// Writes are refused.
        pub write_protected: bool,
        #[bits(7)]
        __: u8,
    }
}

wire! {
    /// One way to format a namespace.
    pub struct BlockFormat: 4 {
        /// MS: bytes of metadata with each block.
        pub metadata_bytes: U16,
        /// LBADS: the size of a block, as a power of two.
        pub block_shift: u8,
        performance: u8,
    }
}

/// What tells one namespace from all others. An identifier that is absent is all zeroes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identifiers {
    /// The IEEE identifier.
    pub eui64: [u8; 8],
    /// The globally unique identifier.
    pub nguid: [u8; 16],
    /// The UUID.
    pub uuid: [u8; 16],
    /// CSI: 0 is the NVM command set.
    pub command_set: u8,
}

impl Identifiers {
    const EUI64: u8 = 1;
    const NGUID: u8 = 2;
    const UUID: u8 = 3;
    const COMMAND_SET: u8 = 4;

    /// Reads a list of descriptors. `None` if one is cut short or has the wrong length.
    pub fn decode(mut list: &[u8]) -> Option<Self> {
        let mut found = Self::default();
        while let [kind, length @ 1..=255, _, _, rest @ ..] = list {
            let (value, rest) = rest.split_at_checked(usize::from(*length))?;
            match *kind {
                Self::EUI64 => found.eui64 = value.try_into().ok()?,
                Self::NGUID => found.nguid = value.try_into().ok()?,
                Self::UUID => found.uuid = value.try_into().ok()?,
                Self::COMMAND_SET => [found.command_set] = value.try_into().ok()?,
                _ => {}
            }
            list = rest;
        }
        Some(found)
    }

    /// The list of descriptors, without those that are zero and without its padding.
    pub fn encode(&self) -> Vec<u8> {
        let all: [(u8, &[u8]); 4] = [
            (Self::EUI64, &self.eui64),
            (Self::NGUID, &self.nguid),
            (Self::UUID, &self.uuid),
            (Self::COMMAND_SET, &[self.command_set]),
        ];
        all.into_iter()
            .filter(|(_, value)| value.iter().any(|&byte| byte != 0))
            .flat_map(|(kind, value)| [&[kind, value.len() as u8, 0, 0], value].concat())
            .collect()
    }
}
