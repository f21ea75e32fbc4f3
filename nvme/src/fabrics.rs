//! The Fabrics command set: connecting, and the properties that stand in for PCIe's registers.

use std::mem::offset_of;

use zerocopy::little_endian::{U16, U32, U64};

use crate::{Arguments, Command, Nqn, Text};

/// The opcode of every Fabrics command.
pub const OPCODE: u8 = 0x7f;

/// The controller ID with which a host asks for a new controller.
pub const ANY_CONTROLLER: u16 = 0xffff;

/// The highest controller ID.
pub const MAX_CONTROLLER_ID: u16 = 0xffef;

/// The depth of an admin queue, which every target accepts.
pub const ADMIN_QUEUE_DEPTH: u16 = 32;

codes! {
    /// FCTYPE: which Fabrics command.
    pub struct FabricsType {
        /// Write a property.
        PROPERTY_SET = 0x00,
        /// Bind a queue to a controller.
        CONNECT = 0x01,
        /// Read a property.
        PROPERTY_GET = 0x04,
        /// Give the controller an authentication message.
        AUTH_SEND = 0x05,
        /// Fetch the controller's authentication message.
        AUTH_RECEIVE = 0x06,
    }
}

impl FabricsType {
    /// A command of this type.
    pub fn command(self, arguments: impl Arguments) -> Command {
        Command::new(OPCODE, self.0.into(), arguments)
    }
}

wire! {
    /// The arguments of Connect. Its data is a [`ConnectData`].
    pub struct Connect: 24 {
        /// RECFMT: 0.
        pub format: U16,
        /// QID: 0 for the admin queue.
        pub queue_id: U16,
        /// SQSIZE: the entries of the queue, 0's based.
        pub depth_less_one: U16,
        /// CATTR.
        pub attributes: ConnectAttributes,
        reserved_7: u8,
        /// KATO. 0 asks for no keep-alive.
        pub keep_alive_ms: U32,
        reserved_12: [u8; 12],
    }
}

bits! {
    /// The flags of [`Connect`].
    pub struct ConnectAttributes: u8 {
        #[bits(2)]
        __: u8,
        /// The host doesn't need to be told the queue's head.
        pub no_flow_control: bool,
        #[bits(5)]
        __: u8,
    }
}

wire! {
    /// Who connects to what.
    pub struct ConnectData: 1024 {
        /// HOSTID: the host's 128-bit ID.
        pub host_id: [u8; 16],
        /// CNTLID: the controller to join, or [`ANY_CONTROLLER`].
        pub controller_id: U16,
        reserved_18: [u8; 238],
        /// SUBNQN: the subsystem.
        pub subsystem: Text<256>,
        /// HOSTNQN: the host.
        pub host: Text<256>,
        reserved_768: [u8; 256],
    }
}

impl ConnectData {
    /// `host` asks for a queue of a controller of `subsystem`.
    pub fn new(host: &Nqn, host_id: [u8; 16], subsystem: &Nqn, controller_id: u16) -> Self {
        Self {
            host_id,
            controller_id: controller_id.into(),
            subsystem: subsystem.to_wire(),
            host: host.to_wire(),
            ..Self::default()
        }
    }
}

bits! {
    /// The result of a Connect that succeeded.
    pub struct Connected: u32 as U32 {
        /// CNTLID: the controller that the queue belongs to.
        pub controller_id: u16,
        __: bool,
        /// AUTHREQ.ATR: the host must authenticate before anything else.
        pub authenticate: bool,
        /// AUTHREQ.ASCR: the host must go on to set up TLS.
        pub secure: bool,
        #[bits(13)]
        __: u16,
    }
}

bits! {
    /// The result of a Connect that failed for an invalid parameter: which one.
    pub struct BadParameter: u32 as U32 {
        /// IPO: its offset in bytes.
        pub offset: u16,
        /// IATTR.IPS: whether it is in the data rather than in the command.
        pub in_data: bool,
        #[bits(15)]
        __: u16,
    }
}

impl BadParameter {
    /// The queue ID.
    pub const QUEUE_ID: Self = Self::of_command(offset_of!(Connect, queue_id));
    /// The queue's depth.
    pub const DEPTH: Self = Self::of_command(offset_of!(Connect, depth_less_one));
    /// The controller ID.
    pub const CONTROLLER_ID: Self = Self::of_data(offset_of!(ConnectData, controller_id));
    /// The subsystem's NQN.
    pub const SUBSYSTEM: Self = Self::of_data(offset_of!(ConnectData, subsystem));
    /// The host's NQN.
    pub const HOST: Self = Self::of_data(offset_of!(ConnectData, host));

    const fn of_command(offset: usize) -> Self {
        Self::new().with_offset((offset_of!(Command, dwords) + offset) as u16)
    }

    const fn of_data(offset: usize) -> Self {
        Self::new().with_offset(offset as u16).with_in_data(true)
    }
}

wire! {
    /// The arguments of Property Get and Property Set.
    pub struct Property: 24 {
        /// ATTRIB: 0 for a property of four bytes, 1 for one of eight.
        pub width: u8,
        reserved_1: [u8; 3],
        /// OFST: which property.
        pub offset: U32,
        /// The new value, for Property Set.
        pub value: U64,
        reserved_16: [u8; 8],
    }
}

impl Property {
    /// The offset of [`Capabilities`].
    pub const CAPABILITIES: u32 = 0x00;
    /// The offset of the version of the specification.
    pub const VERSION: u32 = 0x08;
    /// The offset of [`Configuration`].
    pub const CONFIGURATION: u32 = 0x14;
    /// The offset of [`ControllerStatus`].
    pub const STATUS: u32 = 0x1c;

    /// Reads the property at `offset`, or sets it to `value`.
    pub fn new(offset: u32, value: u64) -> Self {
        let width = (offset == Self::CAPABILITIES).into();
        Self { width, offset: offset.into(), value: value.into(), ..Self::default() }
    }
}

bits! {
    /// CAP: what a controller can do.
    pub struct Capabilities: u64 as U64 {
        /// MQES: the deepest I/O queue, 0's based.
        pub max_depth_less_one: u16,
        /// CQR: always set on fabrics.
        pub contiguous_queues: bool,
        #[bits(7)]
        __: u8,
        /// TO: how long enabling may take, in half seconds.
        pub timeout_half_seconds: u8,
        #[bits(5)]
        __: u8,
        /// CSS: the NVM command set is supported.
        pub nvm_command_set: bool,
        #[bits(10)]
        __: u16,
        /// MPSMIN: the smallest page is 4 KiB shifted left by this.
        #[bits(4)]
        pub min_page_shift: u8,
        #[bits(12)]
        __: u16,
    }
}

bits! {
    /// CC: how the host has set a controller up.
    pub struct Configuration: u32 as U32 {
        /// EN. Clearing it resets the controller.
        pub enable: bool,
        #[bits(3)]
        __: u8,
        /// CSS: 0 is the NVM command set.
        #[bits(3)]
        pub command_set: u8,
        /// MPS: the page is 4 KiB shifted left by this.
        #[bits(4)]
        pub page_shift: u8,
        /// AMS: 0 is round robin.
        #[bits(3)]
        pub arbitration: u8,
        /// SHN: 1 asks for a normal shutdown, 2 for an abrupt one.
        #[bits(2)]
        pub shutdown: u8,
        /// IOSQES: the size of a command, as a power of two.
        #[bits(4)]
        pub command_shift: u8,
        /// IOCQES: the size of a completion, as a power of two.
        #[bits(4)]
        pub completion_shift: u8,
        __: u8,
    }
}

impl Configuration {
    /// The one set-up that works on fabrics, not yet enabled.
    pub const STANDARD: Self = Self::new().with_command_shift(6).with_completion_shift(4);
}

bits! {
    /// CSTS: the state of a controller.
    pub struct ControllerStatus: u32 as U32 {
        /// RDY: it takes commands.
        pub ready: bool,
        /// CFS: it has failed.
        pub fatal: bool,
        /// SHST: 0, then 1 while a shutdown is under way, and then [`Self::SHUT_DOWN`].
        #[bits(2)]
        pub shutdown: u8,
        #[bits(28)]
        __: u32,
    }
}

impl ControllerStatus {
    /// The shutdown is complete.
    pub const SHUT_DOWN: u8 = 2;
}

wire! {
    /// The arguments of Authentication Send and Receive. [`crate::auth`] has their messages.
    pub struct Authentication: 24 {
        reserved_0: u8,
        /// SPSP0, SPSP1 and SECP.
        pub protocol: [u8; 3],
        /// TL or AL: how long the data is.
        pub bytes: U32,
        reserved_8: [u8; 16],
    }
}

impl Authentication {
    /// The one protocol that there is.
    pub const PROTOCOL: [u8; 3] = [1, 1, 0xe9];

    /// For `bytes` of data.
    pub fn new(bytes: u32) -> Self {
        Self { protocol: Self::PROTOCOL, bytes: bytes.into(), ..Self::default() }
    }
}

arguments!(Authentication, Connect, Property);
