//! The private data with which an RDMA connection is asked for, accepted and rejected.

use std::fmt;

use zerocopy::FromBytes;
use zerocopy::little_endian::U16;

wire! {
    /// A host asks for a queue.
    pub struct Request: 32 {
        /// RECFMT.
        format: U16,
        /// QID: 0 for the admin queue.
        pub queue_id: U16,
        /// HRQSIZE.
        host_receive_depth: U16,
        /// HSQSIZE, 0's based.
        host_send_depth_less_one: U16,
        /// CNTLID.
        controller_id: U16,
        reserved: [u8; 22],
    }
}

impl Request {
    /// Asks for a queue of `depth` entries. The admin queue has no controller yet, and passes 0.
    pub fn new(queue_id: u16, depth: u16, controller_id: u16) -> Self {
        Self {
            queue_id: queue_id.into(),
            host_receive_depth: depth.into(),
            host_send_depth_less_one: depth.saturating_sub(1).into(),
            controller_id: controller_id.into(),
            ..Self::default()
        }
    }

    /// Reads a request, which the connection manager may have padded, for a queue of at most
    /// `max_depth` entries.
    pub fn decode(private_data: &[u8], max_depth: u16) -> Result<Self, Rejection> {
        let (request, _) = Self::read_from_prefix(private_data).map_err(|_| Rejection::LENGTH)?;
        if request.format.get() != 0 {
            Err(Rejection::FORMAT)
        } else if !(1..max_depth).contains(&request.host_send_depth_less_one.get()) {
            Err(Rejection::SEND_DEPTH)
        } else if request.host_receive_depth < request.host_send_depth_less_one {
            Err(Rejection::RECEIVE_DEPTH)
        } else {
            Ok(request)
        }
    }

    /// How many entries the queue has.
    pub fn depth(&self) -> u16 {
        self.host_send_depth_less_one.get().saturating_add(1)
    }
}

wire! {
    /// The target accepts.
    pub struct Accept: 32 {
        /// RECFMT.
        format: U16,
        /// CRQSIZE: how many commands it can receive at once.
        pub receive_depth: U16,
        reserved: [u8; 28],
    }
}

wire! {
    /// The target refuses.
    pub struct Reject: 4 {
        /// RECFMT.
        format: U16,
        /// STS: the reason.
        pub reason: Rejection,
        reserved: u8,
    }
}

impl From<Rejection> for Reject {
    fn from(reason: Rejection) -> Self {
        Self { reason, ..Self::default() }
    }
}

codes! {
    /// Why a target refuses a connection.
    pub struct Rejection {
        /// The request is too short.
        LENGTH = 1,
        /// The request has an unknown format.
        FORMAT = 2,
        /// The queue ID is invalid.
        QUEUE_ID = 3,
        /// The host's send queue has a depth that the target can't serve.
        SEND_DEPTH = 4,
        /// The host's receive queue is too shallow.
        RECEIVE_DEPTH = 5,
        /// The target has run out of something.
        NO_RESOURCES = 6,
        /// The host would serve no RDMA READ.
        READ_DEPTH = 7,
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::LENGTH | Self::FORMAT => "the request is malformed",
            Self::QUEUE_ID => "the queue ID is invalid",
            Self::SEND_DEPTH | Self::RECEIVE_DEPTH => "the queue depth is out of range",
            Self::NO_RESOURCES => "the target is out of resources",
            Self::READ_DEPTH => "the host allows no RDMA READ",
            Self(other) => return write!(f, "reason {other}"),
        })
    }
}
