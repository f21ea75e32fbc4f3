//! The descriptor that tells where a command's data is.

use zerocopy::little_endian::{U32, U64};

codes! {
    /// The type and subtype of a descriptor.
    pub struct SglKind {
        /// The data follows the command in its capsule.
        IN_CAPSULE = 0x01,
        /// RDMA: the data is in the host's memory, under a key.
        KEYED = 0x40,
        /// RDMA: the same, and the response should invalidate the key.
        KEYED_INVALIDATE = 0x4f,
        /// TCP: the data travels in PDUs of its own.
        TRANSPORT = 0x5a,
    }
}

wire! {
    /// SGL: a scatter-gather descriptor.
    pub struct Sgl: 16 {
        /// The host's address, or the offset in the capsule.
        pub address: U64,
        extent: [u8; 7],
        /// How to read the other fields.
        pub kind: SglKind,
    }
}

wire! {
    /// The middle of a keyed descriptor.
    pub struct Keyed: 7 {
        length: [u8; 3],
        key: U32,
    }
}

wire! {
    /// The middle of any other descriptor.
    pub struct Plain: 7 {
        length: U32,
        reserved: [u8; 3],
    }
}

impl Sgl {
    /// The most bytes that a keyed descriptor can name.
    pub const MAX_KEYED_BYTES: u32 = (1 << 24) - 1;

    /// `length` bytes that follow the command.
    pub fn in_capsule(length: u32) -> Self {
        Self::plain(SglKind::IN_CAPSULE, length)
    }

    /// `length` bytes that TCP carries apart from the command.
    pub fn transport(length: u32) -> Self {
        Self::plain(SglKind::TRANSPORT, length)
    }

    /// `length` bytes of registered memory.
    ///
    /// # Panics
    /// If `length` is above [`Sgl::MAX_KEYED_BYTES`].
    pub fn keyed(address: u64, length: u32, key: u32) -> Self {
        assert!(length <= Self::MAX_KEYED_BYTES);
        let [length @ .., _] = length.to_le_bytes();
        let extent = zerocopy::transmute!(Keyed { length, key: key.into() });
        Self { address: address.into(), extent, kind: SglKind::KEYED }
    }

    fn plain(kind: SglKind, length: u32) -> Self {
        let extent = zerocopy::transmute!(Plain { length: length.into(), ..Plain::default() });
        Self { address: 0.into(), extent, kind }
    }

    /// How many bytes the descriptor names.
    pub fn length(&self) -> u32 {
        if self.key().is_some() {
            let Keyed { length: [low, middle, high], .. } = zerocopy::transmute!(self.extent);
            u32::from_le_bytes([low, middle, high, 0])
        } else {
            let Plain { length, .. } = zerocopy::transmute!(self.extent);
            length.get()
        }
    }

    /// The remote key, if this is a keyed descriptor.
    pub fn key(&self) -> Option<u32> {
        let Keyed { key, .. } = zerocopy::transmute!(self.extent);
        matches!(self.kind, SglKind::KEYED | SglKind::KEYED_INVALIDATE).then(|| key.get())
    }
}
