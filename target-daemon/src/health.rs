//! What local drives say of their health, and how that is passed on to hosts.

use std::sync::{Arc, Mutex};

use farblock_nvme::log::{Health, Warnings};

/// The last SMART log of a drive. Whoever reads the drive sets it, and clones share it.
#[derive(Clone, Debug, Default)]
pub struct DriveHealth(Arc<Mutex<Option<Health>>>);

impl DriveHealth {
    /// Replaces the log. Hosts that want health events are told of a new warning.
    pub fn set(&self, log: Health) {
        *self.0.lock().unwrap() = Some(log);
    }

    /// The log, once there is one.
    pub fn get(&self) -> Option<Health> {
        *self.0.lock().unwrap()
    }

    /// The worst of each figure, and the sum of the media errors. A drive counts once.
    pub(crate) fn worst(mut drives: Vec<Self>) -> Option<Health> {
        drives.sort_by_key(|drive| Arc::as_ptr(&drive.0));
        drives.dedup_by_key(|drive| Arc::as_ptr(&drive.0));
        drives.iter().filter_map(Self::get).reduce(|mut all, it| {
            all.warnings = Warnings::from_bits(all.warnings.into_bits() | it.warnings.into_bits());
            // A threshold means something only beside its own drive's spare capacity.
            let margin =
                |it: &Health| i16::from(it.spare_percent) - i16::from(it.least_spare_percent);
            if margin(&it) < margin(&all) {
                (all.spare_percent, all.least_spare_percent) =
                    (it.spare_percent, it.least_spare_percent);
            }
            all.kelvin = all.kelvin.max(it.kelvin);
            all.used_percent = all.used_percent.max(it.used_percent);
            all.power_cycles = all.power_cycles.max(it.power_cycles);
            all.power_on_hours = all.power_on_hours.max(it.power_on_hours);
            all.unsafe_shutdowns = all.unsafe_shutdowns.max(it.unsafe_shutdowns);
            all.media_errors = all.media_errors.get().saturating_add(it.media_errors.get()).into();
            all
        })
    }
}
