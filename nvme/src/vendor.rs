//! Farblock's one addition to the protocol: the Fence command.
//!
//! A host that has lost a controller can't resend that controller's writes until it knows that the
//! originals can no longer land. The standard way to know is to wait for some multiple of the
//! keep-alive timeout. Fence asks instead: sent to another controller of the same target, it ends
//! the lost one. Once it has succeeded, none of that one's writes can overtake a later write to the
//! same target. Its result is [`Fence::DRAINED`] if they are all over, which is good for any target.

use zerocopy::little_endian::{U16, U64};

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

    /// Whether a Fence sent to this controller is good for `other`.
    pub fn can_fence(&self, other: &Self) -> bool {
        self.magic == Self::MAGIC && other.magic == Self::MAGIC && self.target == other.target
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

arguments!(Fence);
