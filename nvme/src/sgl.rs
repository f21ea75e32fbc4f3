//! The descriptor that tells where a command's data is.

use zerocopy::little_endian::U64;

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
        length: [u8; 3],
        /// Without a key, the first byte of this is the fourth of the length.
        key: [u8; 4],
        /// How to read the other fields.
        pub kind: SglKind,
    }
}

impl Sgl {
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
    /// Unless `length` fits in 24 bits.
    pub fn keyed(address: u64, length: u32, key: u32) -> Self {
        let [length @ .., high] = length.to_le_bytes();
        assert_eq!(high, 0);
        Self { address: address.into(), length, key: key.to_le_bytes(), kind: SglKind::KEYED }
    }

    fn plain(kind: SglKind, length: u32) -> Self {
        let [length @ .., high] = length.to_le_bytes();
        Self { address: 0.into(), length, key: [high, 0, 0, 0], kind }
    }

    /// How many bytes the descriptor names.
    pub fn length(&self) -> u32 {
        let [first, second, third] = self.length;
        let high = if self.key().is_some() { 0 } else { self.key[0] };
        u32::from_le_bytes([first, second, third, high])
    }

    /// The remote key, if this is a keyed descriptor.
    pub fn key(&self) -> Option<u32> {
        let is_keyed = matches!(self.kind, SglKind::KEYED | SglKind::KEYED_INVALIDATE);
        is_keyed.then_some(u32::from_le_bytes(self.key))
    }
}
