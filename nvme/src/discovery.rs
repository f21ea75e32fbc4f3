//! The discovery log: a [`Header`], then one [`Entry`] for each subsystem at each address.

use zerocopy::little_endian::{U16, U64};

use crate::Text;

wire! {
    /// The start of the log.
    pub struct Header: 1024 {
        /// GENCTR: changes whenever the log does.
        pub generation: U64,
        /// NUMREC: how many entries follow.
        pub entries: U64,
        /// RECFMT: 0.
        pub format: U16,
        reserved: [u8; 1006],
    }
}

codes! {
    /// TRTYPE.
    pub struct TransportType {
        /// InfiniBand, RoCE or iWARP.
        RDMA = 1,
        /// TCP.
        TCP = 3,
    }
}

codes! {
    /// ADRFAM.
    pub struct AddressFamily {
        /// IPv4.
        IPV4 = 1,
        /// IPv6.
        IPV6 = 2,
    }
}

codes! {
    /// SUBTYPE.
    pub struct EntryKind {
        /// Another discovery service.
        REFERRAL = 1,
        /// A subsystem with namespaces.
        STORAGE = 2,
        /// This discovery service.
        CURRENT = 3,
    }
}

bits! {
    /// TREQ.
    pub struct Requirements: u8 {
        /// 0 unspecified, 1 a secure channel is required, 2 it is not.
        #[bits(2)]
        pub secure_channel: u8,
        /// Flow control can be turned off.
        pub optional_flow_control: bool,
        #[bits(5)]
        __: u8,
    }
}

impl Requirements {
    /// The value of `secure_channel` at a port that takes no connection without one.
    pub const REQUIRED: u8 = 1;
}

wire! {
    /// One subsystem at one address.
    pub struct Entry: 1024 {
        /// TRTYPE: the transport.
        pub transport: TransportType,
        /// ADRFAM: the kind of address.
        pub family: AddressFamily,
        /// SUBTYPE: the kind of subsystem.
        pub kind: EntryKind,
        /// TREQ: what a connection needs.
        pub requirements: Requirements,
        /// PORTID: tells the target's listeners apart.
        pub port_id: U16,
        /// CNTLID: the controller to ask for.
        pub controller_id: U16,
        /// ASQSZ: the deepest admin queue.
        pub admin_depth: U16,
        reserved_10: [u8; 22],
        /// TRSVCID: the port number, in decimal.
        pub service: Text<32>,
        reserved_64: [u8; 192],
        /// SUBNQN: the subsystem.
        pub subsystem: Text<256>,
        /// TRADDR: the IP address.
        pub address: Text<256>,
        /// The start of TSAS: [`Entry::RDMA_DETAILS`], [`Entry::TLS_DETAILS`], or zeroes for plain TCP.
        pub details: [u8; 3],
        reserved_771: [u8; 253],
    }
}

impl Entry {
    /// Reliable connected queue pairs, on any kind of card, connected through RDMA CM.
    pub const RDMA_DETAILS: [u8; 3] = [1, 1, 1];

    /// SECTYPE: TLS 1.3.
    pub const TLS_DETAILS: [u8; 3] = [2, 0, 0];
}
