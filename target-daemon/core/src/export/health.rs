//! What a local drive reports of its health.

use std::sync::Mutex;

use farblock_nvme::log::Health;

/// The last SMART / Health Information log of a drive. The code that polls the drive sets it.
#[derive(Debug)]
pub struct DriveHealth {
    name: String,
    log: Mutex<Option<Health>>,
}

impl DriveHealth {
    /// The health of a drive that has not been read yet.
    pub fn new(name: String) -> Self {
        Self { name, log: Mutex::default() }
    }

    /// The drive's name, for people.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Replaces the log. Hosts that want health events are told of a new warning.
    pub fn set(&self, log: Health) {
        *self.log.lock().unwrap() = Some(log);
    }

    /// The log, once there is one.
    pub fn get(&self) -> Option<Health> {
        *self.log.lock().unwrap()
    }
}
