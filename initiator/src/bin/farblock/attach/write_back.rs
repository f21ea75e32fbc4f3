//! Writes back the page cache of a device that must be removed while it is in use.
//!
//! A helper process does the waiting, because the serving one must never wait for its own device.

use std::fs::File;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use farblock_ublk::Device;

use super::disk::Disk;

/// How long the helper may take.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs the helper for as long as the target is reachable, and returns whether it succeeded.
/// Removing the device ends a helper that is still blocked.
pub fn run_helper(device: &Device) -> bool {
    let mut command = Command::new("/proc/self/exe");
    command.args(["write-back", &device.number().to_string()]).stdout(Stdio::null());
    let (Ok(mut helper), deadline) = (command.spawn(), Instant::now() + TIMEOUT) else {
        return false;
    };
    while device.is_reachable() && Instant::now() < deadline {
        if let Ok(Some(status)) = helper.try_wait() {
            return status.success();
        }
        thread::sleep(Duration::from_millis(10));
    }
    _ = helper.kill();
    false
}

/// The helper: the hidden command `farblock write-back`.
pub fn run(number: u32) -> anyhow::Result<()> {
    let disk = Disk::new(number);
    let file_systems = disk.mounts().into_iter().map(|it| Ok(rustix::fs::syncfs(File::open(it)?)?));
    let nodes = disk.nodes().into_iter().map(|node| File::open(node)?.sync_all());
    // Every one is synced, even after a failure.
    Ok(file_systems.chain(nodes).fold(Ok(()), Result::and)?)
}
