//! The protocol's identifiers, each a type of its own so that one cannot be passed for another.
//!
//! Wire structures keep raw little-endian integers. Code converts at the point where it parses
//! or builds one, with `.into()` in either direction.

use derive_more::{Debug, Display, From, Into};
use zerocopy::little_endian::{U16, U32, U64};

macro_rules! id {
    ($(#[$meta:meta])* $name:ident($integer:ty) as $wire:ty) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Debug, Display, From, Into)]
        #[debug("{_0}")]
        pub struct $name(pub $integer);

        impl From<$wire> for $name {
            fn from(wire: $wire) -> Self {
                Self(wire.get())
            }
        }

        impl From<$name> for $wire {
            fn from(id: $name) -> Self {
                id.0.into()
            }
        }
    };
}

id! {
    /// NSID: a namespace within its subsystem.
    Nsid(u32) as U32
}

id! {
    /// CNTLID: a controller within its subsystem.
    CntlId(u16) as U16
}

id! {
    /// QID: a queue within its controller.
    Qid(u16) as U16
}

id! {
    /// CID: a command within its queue. The host chooses it.
    Cid(u16) as U16
}

id! {
    /// LBA: a block within its namespace.
    Lba(u64) as U64
}

impl Nsid {
    /// The broadcast value, which stands for every namespace.
    pub const ALL: Self = Self(crate::ALL_NAMESPACES);
}

impl Qid {
    /// The admin queue.
    pub const ADMIN: Self = Self(0);
}
