//! `farblock udev`, a hidden command through which the udev rules get a device's stable names.

use std::io::{self, Write};

use anyhow::Context;
use farblock_ublk::{self as ublk, Control, Registry};

use crate::attach::socket;

const MAX_NAME_BYTES: usize = 64;

/// Prints the device's properties, without opening it or waiting for its serving process.
pub fn run(number: u32) -> anyhow::Result<()> {
    let registry = Registry::within(&socket::private_runtime_folder()?);
    let record = registry.record_of(&Control::open()?, number)?;
    let record =
        record.with_context(|| format!("{} is not a Farblock device", ublk::disk_path(number)))?;
    let mut output = io::stdout().lock();
    writeln!(output, "FARBLOCK=1")?;
    if let Some(name) = &record.device_name {
        writeln!(output, "FARBLOCK_NAME={name}")?;
    }
    if let Some(uuid) = record.uuid() {
        writeln!(output, "FARBLOCK_UUID={uuid}")?;
    }
    Ok(())
}

/// Parses a name that needs no escaping in udev, fstab or systemd, and is not a partition's.
pub fn name(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !starts_well || !text.chars().all(is_plain) || text.len() > MAX_NAME_BYTES {
        return Err(format!(
            "give up to {MAX_NAME_BYTES} ASCII letters, digits, `-`, `_` and `.`, with a letter \
             or digit first"
        ));
    }
    if text.rsplit_once("-part").is_some_and(|(_, end)| end.parse::<u32>().is_ok()) {
        return Err("names that end in -partN are for partitions. Choose another".into());
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_folder_add_a_property_or_pass_for_a_partition() {
        for good in ["db", "0", "db-1.old_copy", "spare-parts", &"x".repeat(64)] {
            assert_eq!(name(good).as_deref(), Ok(good));
        }
        for bad in ["", "..", "-a", "a/b", "a b", "a\nB=1", "é", "db-part1", &"x".repeat(65)] {
            assert!(name(bad).is_err(), "{bad:?}");
        }
    }
}
