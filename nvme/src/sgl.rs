//! The descriptor that tells where a command's data is.

use zerocopy::IntoBytes;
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
        /// With a key, the last byte of this is the first of the key.
        length: U32,
        key: [u8; 3],
        /// How to read the other fields.
        pub kind: SglKind,
    }
}

impl Sgl {
    /// `length` bytes that follow the command.
    #[inline]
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
    #[inline]
    pub fn keyed(address: u64, length: u32, key: u32) -> Self {
        assert_eq!(length >> 24, 0);
        Self::new(SglKind::KEYED, address, u64::from(length) | u64::from(key) << 24)
    }

    #[inline]
    fn plain(kind: SglKind, length: u32) -> Self {
        Self::new(kind, 0, length.into())
    }

    #[inline]
    fn new(kind: SglKind, address: u64, length_and_key: u64) -> Self {
        zerocopy::transmute!([
            U64::new(address),
            U64::new(length_and_key | u64::from(kind.0) << 56)
        ])
    }

    #[inline]
    fn is_keyed(&self) -> bool {
        matches!(self.kind, SglKind::KEYED | SglKind::KEYED_INVALIDATE)
    }

    /// How many bytes the descriptor names.
    #[inline]
    pub fn length(&self) -> u32 {
        if self.is_keyed() { self.length.get() & 0xff_ffff } else { self.length.get() }
    }

    /// The remote key, if this is a keyed descriptor.
    #[inline]
    pub fn key(&self) -> Option<u32> {
        let key = self.as_bytes()[11..].first_chunk().expect("a descriptor has 16 bytes");
        self.is_keyed().then_some(u32::from_le_bytes(*key))
    }
}
