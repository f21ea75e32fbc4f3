//! Reservations: how hosts that share a namespace keep each other out of it.

use zerocopy::little_endian::{U16, U32, U64};

codes! {
    /// RTYPE: who may do what while a reservation is held. 0 means that none is.
    pub struct ReservationType {
        /// Others may read.
        WRITE_EXCLUSIVE = 1,
        /// Others may do nothing.
        EXCLUSIVE_ACCESS = 2,
        /// Registrants may write, and others read.
        WRITE_EXCLUSIVE_REGISTRANTS_ONLY = 3,
        /// Registrants may read and write.
        EXCLUSIVE_ACCESS_REGISTRANTS_ONLY = 4,
        /// Like type 3, and every registrant holds it.
        WRITE_EXCLUSIVE_ALL_REGISTRANTS = 5,
        /// Like type 4, and every registrant holds it.
        EXCLUSIVE_ACCESS_ALL_REGISTRANTS = 6,
    }
}

impl ReservationType {
    /// Whether it is one of the six.
    pub fn is_valid(self) -> bool {
        (1..=6).contains(&self.0)
    }

    /// Whether every registrant may read and write.
    pub fn admits_registrants(self) -> bool {
        (3..=6).contains(&self.0)
    }

    /// Whether every registrant is a holder.
    pub fn is_held_by_all(self) -> bool {
        (5..=6).contains(&self.0)
    }

    /// Whether those who may not write may still read.
    pub fn lets_anyone_read(self) -> bool {
        matches!(self.0, 1 | 3 | 5)
    }
}

wire! {
    /// The arguments of Register, Acquire and Release. The data is [`Keys`], or for Release only
    /// the first of them.
    pub struct Reserve: 24 {
        /// What to do.
        pub flags: ReserveFlags,
        /// RTYPE: for Acquire and Release.
        pub kind: ReservationType,
        reserved_2: u8,
        /// For Register.
        pub persistence: PersistenceChange,
        reserved_4: [u8; 20],
    }
}

bits! {
    /// The first byte of [`Reserve`].
    pub struct ReserveFlags: u8 {
        /// RREGA, RACQA or RRELA: one of the constants of [`Reserve`] that belong to the command.
        #[bits(3)]
        pub action: u8,
        /// IEKEY: the current key need not match.
        pub ignore_key: bool,
        #[bits(4)]
        __: u8,
    }
}

bits! {
    /// CPTPL: the last byte of the first dword of [`Reserve`].
    pub struct PersistenceChange: u8 {
        #[bits(6)]
        __: u8,
        /// Whether reservations are to outlast a power loss, if `change` is set.
        pub persist: bool,
        /// Set that. Without this, `persist` must be clear.
        pub change: bool,
    }
}

impl Reserve {
    /// Register: become a registrant.
    pub const REGISTER: u8 = 0;
    /// Register: cease to be one.
    pub const UNREGISTER: u8 = 1;
    /// Register: change keys.
    pub const REPLACE: u8 = 2;
    /// Acquire: take a reservation that nobody holds.
    pub const ACQUIRE: u8 = 0;
    /// Acquire: remove the registrants that have the other key, and take what they held.
    pub const PREEMPT: u8 = 1;
    /// Acquire: the same, and end their commands.
    pub const PREEMPT_AND_ABORT: u8 = 2;
    /// Release: give the reservation up.
    pub const RELEASE: u8 = 0;
    /// Release: remove it, and every registrant.
    pub const CLEAR: u8 = 1;

    /// `action`, with nothing else set but the type.
    pub fn new(action: u8, kind: ReservationType) -> Self {
        Self { flags: ReserveFlags::new().with_action(action), kind, ..Self::default() }
    }
}

wire! {
    /// The data of Register and Acquire.
    pub struct Keys: 16 {
        /// CRKEY: the key that the host is registered with.
        pub current: U64,
        /// NRKEY, its new key, or PRKEY, the key to preempt.
        pub other: U64,
    }
}

wire! {
    /// The arguments of Report. Its data is a [`ReportHeader`], and a list of [`Registrant`].
    pub struct Report: 24 {
        /// NUMD, 0's based.
        dwords_less_one: U32,
        /// EDS, in the lowest bit: host IDs have 128 bits, as they must on fabrics.
        pub extended: u8,
        reserved: [u8; 19],
    }
}

impl Report {
    /// Asks for `bytes` bytes, rounded up to whole dwords, in the extended form.
    pub fn new(bytes: u32) -> Self {
        let dwords_less_one = bytes.div_ceil(4).saturating_sub(1).into();
        Self { dwords_less_one, extended: 1, ..Self::default() }
    }

    /// How many bytes are asked for.
    pub fn bytes(&self) -> u64 {
        (u64::from(self.dwords_less_one.get()) + 1) * 4
    }
}

wire! {
    /// The start of a report.
    pub struct ReportHeader: 64 {
        /// GEN: rises with each registration, preemption and clearing.
        pub generation: U32,
        /// RTYPE: the reservation that is held, or 0.
        pub kind: ReservationType,
        /// REGCTL: how many registrants there are, even if fewer fit.
        pub registrants: U16,
        reserved_7: [u8; 2],
        /// PTPLS: 1 if all of this outlasts a power loss.
        pub persistent: u8,
        reserved_10: [u8; 54],
    }
}

wire! {
    /// One registrant in a report.
    pub struct Registrant: 64 {
        /// CNTLID: one of its controllers, or all ones.
        pub controller_id: U16,
        /// RCSTS: 1 in the lowest bit if it holds the reservation.
        pub holds: u8,
        reserved_3: [u8; 5],
        /// RKEY: its key.
        pub key: U64,
        /// HOSTID: the host.
        pub host_id: [u8; 16],
        reserved_32: [u8; 32],
    }
}

codes! {
    /// What another host has done. Bit `n` of the notification mask hides kind `n`.
    pub struct NotificationKind {
        /// It has removed this host's registration.
        REGISTRATION_PREEMPTED = 1,
        /// It has released the reservation, or changed its type.
        RESERVATION_RELEASED = 2,
        /// It has cleared the reservation and every registration.
        RESERVATION_PREEMPTED = 3,
    }
}

wire! {
    /// The notification log: its oldest record, which reading removes. Zeroes if there is none.
    pub struct Notification: 64 {
        /// Which of this controller's notifications it is, counting from 1.
        pub count: U64,
        /// What happened.
        pub kind: NotificationKind,
        /// How many more records there are, up to 255.
        pub remaining: u8,
        reserved_10: [u8; 2],
        /// To which namespace.
        pub nsid: U32,
        reserved_16: [u8; 48],
    }
}

arguments!(Reserve, Report);
