//! Reading a file that may be of any size, or endless.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use farblock_fabric::Size;

const MAX_BYTES: u64 = 64 << 20;

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    check(&bytes).map(|()| bytes)
}

/// Refuses contents that [`read`] would refuse.
pub fn check(bytes: &[u8]) -> io::Result<()> {
    if bytes.len() as u64 <= MAX_BYTES {
        return Ok(());
    }
    let text =
        format!("it is over the limit of {}. Check that it is the right file", Size(MAX_BYTES));
    Err(io::Error::new(io::ErrorKind::FileTooLarge, text))
}
