//! What reading and writing PDUs have in common.

use farblock_nvme::tcp::{Common, DIGEST_BYTES, Digests, Initialize, Layout, PduKind};
use zerocopy::FromBytes;

/// How PDUs look in one direction, as the two ends agreed at the start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Framing {
    pub digests: Digests,
    /// Data starts at a multiple of this.
    pub alignment: usize,
}

impl Default for Framing {
    fn default() -> Self {
        Self { digests: Digests::new(), alignment: 4 }
    }
}

pub(super) fn digest(bytes: &[u8]) -> [u8; DIGEST_BYTES] {
    crc32c::crc32c(bytes).to_le_bytes()
}

/// A header whose lengths and digest have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Header<'a> {
    pub common: Common,
    pub layout: Layout,
    pub bytes: &'a [u8],
}

impl Header<'_> {
    /// The header as the structure that its kind calls for.
    pub(crate) fn read<T: FromBytes>(&self) -> T {
        T::read_from_bytes(self.bytes).expect("the length of a header is checked against its kind")
    }
}

/// An ICReq or ICResp that asks for no alignment.
pub(crate) fn initialize(digests: Digests, limit: u32) -> Initialize {
    let mut pdu = Initialize::default();
    (pdu.digests, pdu.limit) = (digests, limit.into());
    pdu
}

pub(super) fn is_terminate(kind: PduKind) -> bool {
    matches!(kind, PduKind::HOST_TERMINATE | PduKind::TARGET_TERMINATE)
}
