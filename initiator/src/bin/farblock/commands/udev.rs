//! `farblock udev`, a hidden command through which the udev rules get a device's stable names.

use std::io::{self, Write};

use anyhow::{Context, Result};
use farblock::Uuid;
use farblock_ublk::{self as ublk, Control, Registry};

use crate::attach::socket;

/// Prints the device's properties, without opening it or waiting for its serving process.
pub fn run(number: u32) -> Result<()> {
    let registry = Registry::within(&socket::private_runtime_folder()?);
    let record = registry.record_of(&Control::open()?, number)?;
    let record =
        record.with_context(|| format!("{} is not a Farblock device", ublk::disk_path(number)))?;
    let mut output = io::stdout().lock();
    writeln!(output, "FARBLOCK=1")?;
    if let Some(name) = &record.device_name {
        writeln!(output, "FARBLOCK_NAME={name}")?;
    }
    if let Some(uuid) = record.identity.uuid.map(Uuid::from_bytes) {
        writeln!(output, "FARBLOCK_UUID={uuid}")?;
    }
    Ok(())
}
