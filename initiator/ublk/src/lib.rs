//! A namespace as a Linux block device, through ublk. It serves the `farblock` command, and is not
//! a stable API.
//!
//! Each of the device's queues has a thread with one polled queue, whose ring also carries the
//! driver's commands. The device outlives the process: the kernel then holds its I/O, and reissues
//! whatever was in flight to the next process. A [`Record`] tells that process what data the device
//! stands for, and which controllers to fence before it writes.
//!
//! The serving process never opens its own device. If it were killed while it waited for I/O
//! there, it could neither end nor be replaced.

mod abi;
#[expect(unsafe_code)]
mod control;
mod create;
mod device;
#[expect(unsafe_code)]
mod driver;
mod record;
mod recovery;
mod registry;
mod sharing;
mod spec;
mod worker;

use std::fs;

use farblock_fabric::memlock;
use rustix::mm::{MlockAllFlags, mlockall};

pub use self::control::{Control, char_path, disk_path};
pub use self::device::{Device, Event, STOP_TIMEOUT};
pub use self::record::Record;
pub use self::registry::{DeviceLock, Registry};
pub use self::spec::{DeviceSpec, LockAttempt, Settings};

/// Keeps this process from waiting for writeback, which may be waiting for it. Threads inherit the
/// setting, so call this before any starts.
pub fn prevent_writeback_deadlock() {
    if let Err(error) = rustix::process::configure_io_flusher_behavior(true) {
        tracing::warn!(
            "cannot become an I/O flusher: {error}. Writeback may deadlock when memory is short. \
             Run with CAP_SYS_RESOURCE"
        );
    }
    // The program is read in now. Buffers and stacks are mostly unused address space, and are
    // locked as they are touched. Under a memlock limit, all of that space would count.
    let lock = || {
        mlockall(MlockAllFlags::CURRENT)?;
        mlockall(MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)
    };
    if memlock::limit().is_some() || lock().is_err() {
        tracing::warn!(
            "cannot lock this process's memory. Writeback may deadlock when memory is short. Run \
             with CAP_IPC_LOCK, or after `ulimit -l unlimited`"
        );
    }
    // The OOM killer would free little here, and would stop the writeback that frees more.
    _ = fs::write("/proc/self/oom_score_adj", "-1000");
}
