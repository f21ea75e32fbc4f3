//! How a command ended.

use std::fmt;

/// The status field of a completion, without the phase bit.
///
/// The named constants have no flags set. Compare with them after [`Status::kind`].
#[bitfield_struct::bitfield(u16, debug = false)]
#[derive(PartialEq, Eq, Hash)]
pub struct Status {
    /// SC: the code within its type.
    pub code: u8,
    /// SCT: generic, command-specific, media or path.
    #[bits(3)]
    pub code_type: u8,
    /// CRD: which of the controller's delays to wait before a retry.
    #[bits(2)]
    pub retry_delay: u8,
    /// The error log has an entry for this command.
    pub more: bool,
    /// DNR: the same command would fail again.
    pub do_not_retry: bool,
    __: bool,
}

macro_rules! statuses {
    ($($name:ident = $value:literal $text:literal,)*) => {
        impl Status {
            $(#[doc = concat!("\"", $text, "\"")] pub const $name: Self = Self::from_bits($value);)*

            fn text(self) -> &'static str {
                match self.kind() {
                    $(Self::$name => $text,)*
                    _ => "unknown status",
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0x000 "success",
    INVALID_OPCODE = 0x001 "command not supported",
    INVALID_FIELD = 0x002 "invalid field in command",
    COMMAND_ID_CONFLICT = 0x003 "command ID already in use",
    DATA_TRANSFER_ERROR = 0x004 "data transfer error",
    INTERNAL_ERROR = 0x006 "internal error",
    ABORTED = 0x007 "aborted on request",
    QUEUE_DELETED = 0x008 "aborted with its queue",
    FUSED_PARTNER_FAILED = 0x009 "the other half of the fused pair failed",
    FUSED_PARTNER_MISSING = 0x00a "the other half of the fused pair is missing",
    INVALID_NAMESPACE = 0x00b "no such namespace",
    SEQUENCE_ERROR = 0x00c "command out of sequence",
    SGL_LENGTH_INVALID = 0x00f "wrong data length",
    SGL_TYPE_INVALID = 0x011 "wrong kind of data descriptor",
    ATOMIC_UNIT_EXCEEDED = 0x014 "too many blocks to compare and write at once",
    SGL_OFFSET_INVALID = 0x016 "wrong data offset",
    HOST_ID_FORMAT = 0x018 "host IDs have 128 bits here",
    KEEP_ALIVE_EXPIRED = 0x019 "keep-alive expired",
    PREEMPTED = 0x01b "aborted by another host's preemption",
    WRITE_PROTECTED = 0x020 "namespace is read-only",
    INTERRUPTED = 0x021 "command interrupted",
    TRANSIENT_TRANSPORT_ERROR = 0x022 "data damaged in transit",
    HOST_ID_MISSING = 0x027 "the host has given no ID",
    LBA_OUT_OF_RANGE = 0x080 "range is past the end of the namespace",
    CAPACITY_EXCEEDED = 0x081 "no space left behind the namespace",
    NAMESPACE_NOT_READY = 0x082 "namespace not ready",
    RESERVATION_CONFLICT = 0x083 "reservation conflict",
    INVALID_QUEUE_ID = 0x101 "invalid queue ID",
    EVENT_LIMIT_EXCEEDED = 0x105 "too many event requests",
    INVALID_LOG_PAGE = 0x109 "no such log page",
    FEATURE_NOT_SAVEABLE = 0x10d "feature cannot be saved",
    FEATURE_NOT_CHANGEABLE = 0x10e "feature cannot be changed",
    CONNECT_INCOMPATIBLE_FORMAT = 0x180 "incompatible format",
    CONNECT_BUSY = 0x181 "controller busy",
    CONNECT_INVALID_PARAMETERS = 0x182 "invalid parameters",
    SIZE_LIMIT_EXCEEDED = 0x183 "the command covers too much",
    CONNECT_INVALID_HOST = 0x184 "host not allowed",
    OVERLAPPING_RANGES = 0x187 "a copy's source overlaps its destination",
    AUTHENTICATION_REQUIRED = 0x191 "authentication required",
    WRITE_FAULT = 0x280 "the medium could not be written",
    UNRECOVERED_READ_ERROR = 0x281 "the medium could not be read",
    COMPARE_FAILURE = 0x285 "the data differs",
    ACCESS_DENIED = 0x286 "access denied",
    INTERNAL_PATH_ERROR = 0x300 "internal path error",
    ANA_PERSISTENT_LOSS = 0x301 "this path has lost the namespace",
    ANA_INACCESSIBLE = 0x302 "the namespace is inaccessible on this path",
    ANA_TRANSITION = 0x303 "this path is changing state",
}

impl Status {
    /// The type and code alone, to compare with the named constants.
    pub const fn kind(self) -> Self {
        Self::new().with_code(self.code()).with_code_type(self.code_type())
    }

    /// The same status, marked so that hosts don't retry.
    pub const fn permanent(self) -> Self {
        self.with_do_not_retry(true)
    }

    /// Whether the command did what was asked.
    pub const fn is_success(self) -> bool {
        self.kind().into_bits() == 0
    }

    /// Whether the fault lies with this path, so that another may serve.
    pub const fn is_path_error(self) -> bool {
        self.code_type() == Self::INTERNAL_PATH_ERROR.code_type()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (NVMe status {:#05x})", self.text(), self.kind().into_bits())
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x} ({})", self.into_bits(), self.text())
    }
}
