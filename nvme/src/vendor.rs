//! Farblock's additions to the protocol. A host sends them only to a controller whose
//! [`Association`] is Farblock's. All but Fence also need its `instance` not to be zero.
//!
//! # Fence
//!
//! A host that has lost a controller can't resend that controller's writes until it knows that the
//! originals can no longer land. The standard way to know is to wait for some multiple of the
//! keep-alive timeout. Fence asks instead: sent to another controller of the same target, it ends
//! the lost one. Once it has succeeded, none of that one's writes can overtake a later write to the
//! same target. Its result is [`Fence::DRAINED`] if they are all over, which is good for any
//! target.
//!
//! All gateways of one pool count as one target. One that has yet to hear from the gateway of the
//! lost controller answers Command Interrupted, and the host asks again.
//!
//! # Paths
//!
//! A log page of a gateway's I/O controllers, in the form of the Discovery log page. It lists where
//! the subsystem is served now, or may be after a failover. Its generation counter can be compared
//! among gateways, and a change comes with an ANA change event.
//!
//! # Claim
//!
//! An I/O command with the arguments and data of Reservation Acquire. It does the same, unless
//! another connected host has written to the namespace. Then it changes nothing and fails with
//! Access Denied, and the log page [`OtherWriter`] names that host.
//!
//! The holder's own Claim is refused in the same way while another controller with its host ID has
//! a Hold that is not lost. That tells a copy of a machine from the machine after a restart.
//!
//! # Hold
//!
//! An I/O command with no arguments or data. From then on, its queue may change the namespace only
//! while the host holds the reservation. Once the host has been without it, every later write on
//! that queue gets a Reservation Conflict, even if nobody holds the namespace by then.
//!
//! # The cache epoch
//!
//! A command that has changed blocks has the namespace's cache epoch as its 64-bit result if the
//! change may still be in a volatile cache, and 0 if it is on stable media. A Flush of one
//! namespace always has the epoch, which is never 0. While the epoch stays the same, through any
//! controller and any restart, no acknowledged write has been lost.

use zerocopy::little_endian::{U16, U64};

use crate::Text;

wire! {
    /// How a Farblock target names a controller, at the start of Identify's vendor area.
    pub struct Association: 32 {
        magic: [u8; 8],
        /// Equal for controllers that can fence each other.
        pub target: [u8; 16],
        /// Tells this controller from earlier and later ones with its ID.
        pub token: U64,
    }
}

impl Association {
    const MAGIC: [u8; 8] = *b"Farblck1";

    /// The name of a controller of `target`.
    pub fn new(target: [u8; 16], token: u64) -> Self {
        Self { magic: Self::MAGIC, target, token: token.into() }
    }

    /// Whether the controller is a Farblock target's.
    pub fn is_farblock(&self) -> bool {
        self.magic == Self::MAGIC
    }

    /// Whether a Fence sent to this controller is good for `other`.
    pub fn can_fence(&self, other: &Self) -> bool {
        self.is_farblock() && other.is_farblock() && self.target == other.target
    }
}

wire! {
    /// The arguments of Fence.
    pub struct Fence: 24 {
        // Dwords 10 and 11 are the lengths of data and metadata in a vendor's command.
        lengths: [u8; 8],
        /// The token of the controller to end.
        pub token: U64,
        /// Its ID.
        pub controller_id: U16,
        reserved: [u8; 6],
    }
}

impl Fence {
    /// The result when no write of the ended controller is still under way.
    pub const DRAINED: u64 = 0;
    /// The result when some may be.
    pub const DRAINING: u64 = 1;

    /// Ends the controller that has this ID and this name.
    pub fn new(controller_id: u16, association: &Association) -> Self {
        Self { token: association.token, controller_id: controller_id.into(), ..Self::default() }
    }
}

wire! {
    /// A namespace's log page of the host that stands in the way of a Claim. Zeroes if none does.
    pub struct OtherWriter: 272 {
        /// Its ID.
        pub host_id: [u8; 16],
        /// Its name.
        pub host: Text<256>,
    }
}

/// The most entries in the Paths log page.
pub const MAX_PATHS: usize = 15;

arguments!(Fence);
