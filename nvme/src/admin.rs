//! The admin command set.

use zerocopy::little_endian::{U16, U32, U64};

use crate::log::LogId;

codes! {
    /// The opcode of an admin command.
    pub struct AdminOpcode {
        /// Read a log.
        GET_LOG_PAGE = 0x02,
        /// Describe the controller or a namespace.
        IDENTIFY = 0x06,
        /// Try to stop another command.
        ABORT = 0x08,
        /// Change a setting.
        SET_FEATURES = 0x09,
        /// Read a setting.
        GET_FEATURES = 0x0a,
        /// Asynchronous Event Request (AER): wait for something to happen.
        EVENT_REQUEST = 0x0c,
        /// Keep Alive: restart the keep-alive timer.
        KEEP_ALIVE = 0x18,
        /// Farblock's own: see [`crate::vendor`].
        FENCE = 0xc0,
    }
}

codes! {
    /// CNS: what Identify is to describe.
    pub struct Subject {
        /// [`crate::identify::Namespace`].
        NAMESPACE = 0x00,
        /// [`crate::identify::Controller`].
        CONTROLLER = 0x01,
        /// The active namespace IDs above the one given.
        ACTIVE_NAMESPACES = 0x02,
        /// [`crate::identify::Identifiers`].
        IDENTIFIERS = 0x03,
        /// What a command set adds to a namespace.
        COMMAND_SET_NAMESPACE = 0x05,
        /// What a command set adds to the controller: [`crate::identify::NvmLimits`].
        COMMAND_SET_CONTROLLER = 0x06,
    }
}

wire! {
    /// The arguments of Identify.
    pub struct Identify: 24 {
        /// What to describe.
        pub subject: Subject,
        reserved_1: [u8; 6],
        /// CSI: 0 is the NVM command set.
        pub command_set: u8,
        reserved_8: [u8; 16],
    }
}

impl Identify {
    /// Asks about `subject`, in the NVM command set.
    pub fn new(subject: Subject) -> Self {
        Self { subject, ..Self::default() }
    }
}

wire! {
    /// The arguments of Get Log Page.
    pub struct GetLogPage: 24 {
        /// LID: which log.
        pub log: LogId,
        /// How to read it.
        pub flags: LogFlags,
        /// NUMD, 0's based.
        dwords_less_one: U32,
        specific_id: U16,
        /// LPOL and LPOU: where to start, in bytes.
        pub offset: U64,
        reserved: [u8; 8],
    }
}

bits! {
    /// The flags of [`GetLogPage`].
    pub struct LogFlags: u8 {
        /// LSP: the log defines its meaning.
        #[bits(7)]
        pub specific: u8,
        /// RAE: leave the log's event masked.
        pub retain_event: bool,
    }
}

impl GetLogPage {
    /// Reads `bytes` bytes, rounded up to whole dwords, from `offset` on.
    pub fn new(log: LogId, offset: u64, bytes: u32) -> Self {
        let dwords_less_one = bytes.div_ceil(4).saturating_sub(1).into();
        Self { log, dwords_less_one, offset: offset.into(), ..Self::default() }
    }

    /// How many bytes are asked for.
    pub fn bytes(&self) -> u64 {
        (u64::from(self.dwords_less_one.get()) + 1) * 4
    }
}

codes! {
    /// A setting of a controller.
    pub struct FeatureId {
        /// How queues take turns.
        ARBITRATION = 0x01,
        /// The power state.
        POWER_MANAGEMENT = 0x02,
        /// When to warn of heat.
        TEMPERATURE_THRESHOLD = 0x04,
        /// How long to try after an error.
        ERROR_RECOVERY = 0x05,
        /// Whether the write cache is on.
        VOLATILE_WRITE_CACHE = 0x06,
        /// [`QueueCounts`].
        QUEUE_COUNT = 0x07,
        /// Whether only the power-fail atomicity is needed.
        WRITE_ATOMICITY = 0x0a,
        /// [`EventMask`].
        EVENT_MASK = 0x0b,
        /// KATO: the keep-alive timeout in milliseconds.
        KEEP_ALIVE_TIMER = 0x0f,
        /// The host's 128-bit ID, as data.
        HOST_ID = 0x81,
        /// Which of a namespace's reservation notifications to leave out.
        RESERVATION_MASK = 0x82,
        /// PTPL: whether a namespace's reservations outlast a power loss.
        RESERVATION_PERSISTENCE = 0x83,
    }
}

wire! {
    /// The arguments of Get Features and Set Features.
    pub struct Features: 24 {
        /// FID: which setting.
        pub feature: FeatureId,
        /// Which of its values.
        pub flags: FeatureFlags,
        /// Whether it is to last.
        pub persistence: Persistence,
        /// The new value, for Set Features.
        pub value: U32,
        reserved: [u8; 16],
    }
}

bits! {
    /// The flags of [`Features`].
    pub struct FeatureFlags: u16 as U16 {
        /// SEL, for Get Features: 0 current, 1 default, 2 saved, 3 capabilities.
        #[bits(3)]
        pub select: u8,
        #[bits(13)]
        __: u16,
    }
}

bits! {
    /// The last byte of the first dword of [`Features`].
    pub struct Persistence: u8 {
        #[bits(7)]
        __: u8,
        /// SV, for Set Features: keep the value across restarts.
        pub save: bool,
    }
}

impl Features {
    /// Reads `feature`, or sets it to `value`.
    pub fn new(feature: FeatureId, value: u32) -> Self {
        Self { feature, value: value.into(), ..Self::default() }
    }
}

bits! {
    /// How many I/O queues a host wants, or was given.
    pub struct QueueCounts: u32 as U32 {
        /// NSQR or NSQA: submission queues, 0's based.
        pub submission_less_one: u16,
        /// NCQR or NCQA: completion queues, 0's based.
        pub completion_less_one: u16,
    }
}

impl QueueCounts {
    /// `count` pairs of queues, and at least one.
    pub fn pairs(count: u16) -> Self {
        let less_one = count.saturating_sub(1);
        Self::new().with_submission_less_one(less_one).with_completion_less_one(less_one)
    }

    /// How many pairs these counts allow.
    pub fn pair_count(self) -> u16 {
        self.submission_less_one().min(self.completion_less_one()).saturating_add(1)
    }
}

bits! {
    /// The events that a controller can report (OAES), or that a host wants.
    pub struct EventMask: u32 as U32 {
        /// The critical warnings of the health log.
        pub health: u8,
        /// A namespace came, went or changed.
        pub namespace_changed: bool,
        #[bits(2)]
        __: u8,
        /// An ANA group changed state.
        pub ana_changed: bool,
        #[bits(19)]
        __: u32,
        /// The discovery log changed.
        pub discovery_changed: bool,
    }
}

bits! {
    /// AEN: the result of an event request.
    pub struct Event: u32 as U32 {
        /// AET: error, health, notice and so on.
        #[bits(3)]
        pub kind: u8,
        #[bits(5)]
        __: u8,
        /// AEI: which event of that kind.
        pub detail: u8,
        /// LID: the log to read, which unmasks the event.
        pub log: u8,
        __: u8,
    }
}

impl Event {
    /// A namespace came, went or changed.
    pub const NAMESPACE_CHANGED: Self = Self::from_value(0x04_0002);
    /// An ANA group changed state.
    pub const ANA_CHANGED: Self = Self::from_value(0x0c_0302);
    /// The discovery log changed.
    pub const DISCOVERY_CHANGED: Self = Self::from_value(0x70_f002);
    /// The log of reservation notifications has a record.
    pub const RESERVATION: Self = Self::from_value(0x80_0006);
    /// The medium has become unreliable.
    pub const RELIABILITY_DEGRADED: Self = Self::from_value(0x02_0001);
    /// The temperature has crossed a threshold.
    pub const TEMPERATURE: Self = Self::from_value(0x02_0101);
    /// Spare capacity has fallen below its threshold.
    pub const SPARE_LOW: Self = Self::from_value(0x02_0201);
}

wire! {
    /// The arguments of Abort. Its result is 0 if the command was stopped, and 1 if not.
    pub struct Abort: 24 {
        /// SQID: the queue of the command to stop.
        pub queue_id: U16,
        /// CID: the command.
        pub command_id: U16,
        reserved: [u8; 20],
    }
}

arguments!(Identify, GetLogPage, Features, Abort);
