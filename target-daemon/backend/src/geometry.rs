//! The size and block sizes of a namespace.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// The size of a block: a power of two, 512 or more, that the storage can do I/O in.
    pub block_bytes: u32,
    pub blocks: u64,
    /// The smallest write that the storage needs no read for. A multiple of the block.
    pub physical_block_bytes: u32,
    /// The storage's best size for large writes, or 0 if it names none.
    pub optimal_write_bytes: u32,
    /// The unit in which the storage frees space, or 0 if it can't.
    pub discard_bytes: u32,
}

impl Geometry {
    /// The whole blocks in `bytes`, on storage that prefers no other size.
    pub fn plain(block_bytes: u32, bytes: u64) -> Self {
        Self {
            block_bytes,
            blocks: bytes / u64::from(block_bytes.max(1)),
            physical_block_bytes: block_bytes,
            optimal_write_bytes: 0,
            discard_bytes: block_bytes,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.blocks * u64::from(self.block_bytes)
    }
}
