//! Saving what the kernel has cached for a device that must go while it is in use.
//!
//! A helper process does the waiting, because the serving one must never wait for its own device.

use std::fs::File;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use farblock_ublk::Device;

use crate::disk::Disk;

/// How long the helper gets.
pub const LIMIT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    number: u32,
}

/// Runs the helper, for as long as a path works. Removing the device ends one that is left waiting.
pub fn attempt(device: &Device) -> bool {
    let mut command = Command::new("/proc/self/exe");
    command.args(["write-back", &device.number().to_string()]).stdout(Stdio::null());
    let (Ok(mut helper), limit) = (command.spawn(), Instant::now() + LIMIT) else { return false };
    while device.is_reachable() && Instant::now() < limit {
        if let Ok(Some(status)) = helper.try_wait() {
            return status.success();
        }
        thread::sleep(Duration::from_millis(10));
    }
    _ = helper.kill();
    false
}

/// The helper.
pub fn run(Arguments { number }: Arguments) -> anyhow::Result<()> {
    let disk = Disk::new(number);
    let file_systems = disk.mounts().into_iter().map(|it| Ok(rustix::fs::syncfs(File::open(it)?)?));
    let nodes = disk.nodes().into_iter().map(|node| File::open(node)?.sync_all());
    // One failure does not excuse the rest.
    Ok(file_systems.chain(nodes).fold(Ok(()), Result::and)?)
}
