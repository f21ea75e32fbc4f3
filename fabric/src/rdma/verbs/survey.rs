//! Asking rdma-core which devices it can use, without connecting to anything.

use std::collections::BTreeMap;
use std::io;

use super::cm::EventChannel;
use super::library;

/// Each device that has a provider, by name, and whether it opens. An error means that the
/// libraries cannot be loaded.
///
/// As on any first use, the kernel may load the modules that the libraries need.
pub fn devices() -> io::Result<BTreeMap<String, io::Result<()>>> {
    library::open()?;
    drop(EventChannel::new());
    library::devices().map_err(io::Error::other)
}
