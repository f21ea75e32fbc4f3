//! TLS 1.3 with pre-shared keys, by the system's OpenSSL.
//!
//! TLS lies below [`Sockets`](crate::io::Sockets), so protocol code sees only plain text.
//!
//! | File | Has |
//! |---|---|
//! | `library` | Opening OpenSSL at run time |
//! | `session` | One connection's state there, which works on memory alone |
//! | `records` | Moving a session's records through a socket that never blocks |
//! | `accept` | The target's handshake, which is over before a worker gets the connection |

mod accept;
#[expect(unsafe_code)]
mod library;
mod records;
#[expect(unsafe_code)]
mod session;
#[cfg(test)]
mod tests;

use std::io;

pub use self::accept::{Handshake, HandshakeStep, KeyMismatch};
pub(crate) use self::records::{Records, SpareBuffers};
pub use crate::transport::error::{Alert, TlsError};

/// The first byte of a record of the handshake. No PDU has that type.
pub(crate) const HANDSHAKE_RECORD: u8 = 0x16;

/// Loads OpenSSL, which takes some milliseconds the first time. An error says what to install.
pub fn available() -> io::Result<()> {
    library::open().map(drop)
}
