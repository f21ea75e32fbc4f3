//! NVMe/TCP. `reader` and `writer` frame PDUs for `host` and `target`, which are the protocol.
//! `sockets` is the reactor's part, and has `tls` below it.

pub(crate) mod host;
mod pdu;
mod reader;
#[expect(unsafe_code)]
pub(crate) mod sockets;
pub(crate) mod target;
pub mod tls;
mod writer;

pub use self::reader::ReadBuffer;
