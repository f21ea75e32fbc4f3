//! Reading the SMART logs of the NVMe drives that namespaces lie on.
//!
//! Each drive has a thread, which lasts until no namespace needs it. So a drive that hangs holds up
//! nothing else. The thread opens the drive anew each time, and never has a part in its claim.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use farblock_fabric::smart;
use farblock_nvme::log::{Health, Warnings};
use farblock_target_api::status;
use farblock_target_core::export::DriveHealth;
use tracing::{info, warn};

use super::sysfs::{BlockDevice, MOST_LAYERS};

const INTERVAL: Duration = Duration::from_secs(15);
/// A reading that takes longer is reported as a failure, though it goes on.
const PATIENCE: Duration = Duration::from_secs(10);

/// The critical warnings, lowest bit first.
pub const WARNINGS: [&str; 5] = ["spare", "temperature", "reliability", "read_only", "backup"];

/// By [`BlockDevice::nvme_drive`].
static WATCHED: Mutex<BTreeMap<PathBuf, Arc<Watched>>> = Mutex::new(BTreeMap::new());

/// An NVMe drive whose log is being read.
struct Watched {
    /// The namespaces own this.
    health: Weak<DriveHealth>,
    folder: PathBuf,
    model: String,
    serial: String,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    asked: Option<Instant>,
    error: Option<String>,
}

/// The NVMe drives under an open device or file. This only looks at sysfs.
pub fn watch(disk: impl AsFd) -> Vec<Arc<DriveHealth>> {
    let device = rustix::fs::fstat(disk).ok().as_ref().and_then(BlockDevice::holding);
    let mut folders = device.map_or_else(Vec::new, |device| drives_under(&device, MOST_LAYERS));
    folders.sort();
    folders.dedup();
    let mut all = WATCHED.lock().unwrap();
    all.retain(|_, drive| drive.health.strong_count() > 0);
    let watched = |folder: PathBuf| {
        let serial = attribute(&folder, "serial");
        let known = all.get(&folder).filter(|drive| drive.serial == serial);
        known.and_then(|drive| drive.health.upgrade()).unwrap_or_else(|| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let health = Arc::new(DriveHealth::new(name));
            all.insert(folder.clone(), Watched::start(folder, serial, &health));
            health
        })
    };
    folders.into_iter().map(watched).collect()
}

/// Every drive that is being watched. This never waits for one.
pub fn report() -> Vec<status::Drive> {
    let report = |drive: &Arc<Watched>| {
        let health = drive.health.upgrade()?;
        Some(status::Drive {
            name: health.name().to_owned(),
            model: drive.model.clone(),
            serial: drive.serial.clone(),
            error: drive.error(),
            health: health.get().map(health_status),
        })
    };
    WATCHED.lock().unwrap().values().filter_map(report).collect()
}

fn health_status(log: Health) -> status::Health {
    let narrow = |count: u128| count.try_into().unwrap_or(u64::MAX);
    status::Health {
        critical_warnings: warnings(log.warnings).into_iter().map(Into::into).collect(),
        celsius: (log.kelvin != 0).then(|| i32::from(log.kelvin.get()) - 273),
        spare_percent: log.spare_percent,
        used_percent: log.used_percent,
        power_on_hours: narrow(log.power_on_hours.get()),
        media_errors: narrow(log.media_errors.get()),
    }
}

fn attribute(folder: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(folder.join(name)).unwrap_or_default()).trim().to_owned()
}

fn drives_under(device: &BlockDevice, layers: usize) -> Vec<PathBuf> {
    let (disk, Some(layers)) = (device.disk(), layers.checked_sub(1)) else { return Vec::new() };
    if let Some(drive) = disk.nvme_drive() {
        return vec![drive];
    }
    disk.lower().flat_map(|lower| drives_under(&lower, layers)).collect()
}

/// The names of those that are raised.
pub fn warnings(warnings: Warnings) -> Vec<&'static str> {
    let raised =
        WARNINGS.iter().enumerate().filter(|(bit, _)| warnings.into_bits() >> bit & 1 != 0);
    raised.map(|(_, &name)| name).collect()
}

impl Watched {
    fn start(folder: PathBuf, serial: String, health: &Arc<DriveHealth>) -> Arc<Self> {
        let (health, model) = (Arc::downgrade(health), attribute(&folder, "model"));
        let drive = Arc::new(Self { health, folder, model, serial, progress: Mutex::default() });
        let shared = drive.clone();
        let started = thread::Builder::new().name("health".to_owned()).spawn(move || {
            while shared.health.strong_count() > 0 {
                shared.refresh();
                thread::sleep(INTERVAL);
            }
        });
        if let Err(error) = started {
            drive.record(Err(error));
        }
        drive
    }

    /// Why its log is missing or out of date.
    fn error(&self) -> Option<String> {
        let progress = self.progress.lock().unwrap();
        let waited = progress.asked.map(|asked| asked.elapsed()).filter(|&it| it > PATIENCE);
        let late = waited.map(|it| format!("it has not answered for {} s", it.as_secs()));
        late.or(progress.error.clone())
    }

    fn refresh(&self) {
        self.progress.lock().unwrap().asked = Some(Instant::now());
        self.record(self.open().and_then(|file| smart::read(file.as_fd())));
    }

    /// Any of its namespaces will do. Their names can change, so they are looked up each time.
    fn open(&self) -> io::Result<File> {
        if attribute(&self.folder, "serial") != self.serial {
            return Err(io::Error::other("it has gone"));
        }
        let mut opened = Err(io::Error::other("it has no block device"));
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if opened.is_err() && entry.path().join("nsid").exists() {
                opened = File::open(Path::new("/dev").join(entry.file_name()));
            }
        }
        opened
    }

    fn record(&self, read: io::Result<Health>) {
        let Some(health) = self.health.upgrade() else { return };
        let drive = health.name();
        let is_denied = read.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied);
        let error = read.as_ref().err().map(|error| match is_denied {
            true => "that takes CAP_SYS_ADMIN, and the right to open the drive".to_owned(),
            false => error.to_string(),
        });
        if let Ok(log) = read {
            let before = health.get().map_or(Vec::new(), |log| warnings(log.warnings));
            health.set(log);
            match warnings(log.warnings) {
                now if now == before => {}
                now if now.is_empty() => info!(drive, "{drive} has no critical warning any more"),
                now => warn!(
                    drive,
                    "{drive} has a critical warning: {}. See `farblockd status`",
                    now.join(", ")
                ),
            }
        }
        let now = Progress { asked: None, error: error.clone() };
        let before = std::mem::replace(&mut *self.progress.lock().unwrap(), now);
        match error.filter(|error| before.error.as_ref() != Some(error)) {
            Some(reason) if is_denied => {
                info!(drive, reason, "hosts are not shown the health of {drive}: {reason}");
            }
            Some(reason) => warn!(drive, reason, "cannot read the health of {drive}: {reason}"),
            None => {}
        }
    }
}
