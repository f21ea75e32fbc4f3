//! The SMART / Health Information that hosts see, made from that of the local drives.

use std::sync::Arc;

use farblock_backend::drive::health::DriveHealth;
use farblock_nvme::log::{Health, Warnings};

use super::Namespace;

/// The critical warnings of all drives under `namespaces`, and the target's own for lost writes.
pub(crate) fn warnings(namespaces: &[Namespace]) -> Warnings {
    let of = |namespace: &Namespace| {
        let own = Warnings::new().with_reliability_degraded(namespace.state.has_lost_writes());
        let storage = namespace.state.access().storage;
        let logs = storage.iter().flat_map(|it| &it.drives).filter_map(|drive| drive.get());
        logs.fold(own.into_bits(), |all, log| all | log.warnings.into_bits())
    };
    Warnings::from_bits(namespaces.iter().map(of).fold(0, |all, bits| all | bits))
}

/// The figures of the drives under `namespaces`. The counts of commands and data are left at zero.
pub(crate) fn of(namespaces: &[Namespace]) -> Health {
    let storages = namespaces.iter().filter_map(|namespace| namespace.state.access().storage);
    let mut health = worst(storages.flat_map(|storage| storage.drives.clone()).collect());
    health.warnings = warnings(namespaces);
    health
}

/// The worst of each figure, and the sum of the media errors. A drive counts once.
fn worst(mut drives: Vec<Arc<DriveHealth>>) -> Health {
    drives.sort_by_key(Arc::as_ptr);
    drives.dedup_by_key(|drive| Arc::as_ptr(drive));
    let logs = Vec::from_iter(drives.iter().filter_map(|drive| drive.get()));
    // A threshold means something only beside its own drive's spare capacity.
    let margin = |it: &&Health| i16::from(it.spare_percent) - i16::from(it.least_spare_percent);
    let spare = logs.iter().min_by_key(margin).map(|it| (it.spare_percent, it.least_spare_percent));
    let mut all = Health::default();
    (all.spare_percent, all.least_spare_percent) = spare.unwrap_or((100, 0));
    for it in logs {
        all.kelvin = all.kelvin.max(it.kelvin);
        all.used_percent = all.used_percent.max(it.used_percent);
        all.power_cycles = all.power_cycles.max(it.power_cycles);
        all.power_on_hours = all.power_on_hours.max(it.power_on_hours);
        all.unsafe_shutdowns = all.unsafe_shutdowns.max(it.unsafe_shutdowns);
        all.media_errors = all.media_errors.get().saturating_add(it.media_errors.get()).into();
    }
    all
}

#[test]
fn several_drives_show_the_worst_of_each_figure() {
    let log = |kelvin: u16, spare: (u8, u8), used: u8, hours: u128, errors: u128| {
        let mut it = Health::default();
        (it.kelvin, it.used_percent) = (kelvin.into(), used);
        (it.spare_percent, it.least_spare_percent) = spare;
        (it.power_on_hours, it.media_errors) = (hours.into(), errors.into());
        it
    };
    let [hot, old, unread] = [(); 3].map(|()| Arc::new(DriveHealth::new(String::new())));
    hot.set(log(512, (30, 5), 3, 255, 2));
    old.set(log(300, (40, 50), 120, 256, 5));
    assert_eq!(worst(vec![unread.clone()]), log(0, (100, 0), 0, 0, 0));
    assert_eq!(worst(vec![old.clone(), hot, unread, old]), log(512, (40, 50), 120, 256, 7));
}
