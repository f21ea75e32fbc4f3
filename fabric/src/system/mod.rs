//! The kernel and the machine: nothing here knows of connections.

pub(crate) mod blocking;
#[expect(unsafe_code)]
pub mod cores;
#[expect(unsafe_code)]
pub mod fork;
pub mod key_file;
pub mod memlock;
pub mod numa;
pub(crate) mod printable;
#[expect(unsafe_code)]
pub(crate) mod ring;
pub(crate) mod size;
pub(crate) mod spin;
pub(crate) mod time;
pub(crate) mod waker;
