//! Reading the SMART logs of the NVMe drives that namespaces lie on.
//!
//! Each drive has a thread, which lasts until no namespace needs it. So a drive that hangs holds up
//! nothing else. The thread opens the drive anew each time, and never holds its lock.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use farblock_nvme::log::{Health, Warnings};
use tracing::{info, warn};

use super::sysfs::{MAX_LAYERS, SysfsDevice};
use crate::ioctls;

const INTERVAL: Duration = Duration::from_secs(15);
/// A reading that takes longer is reported as a failure, though it goes on.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// The critical warnings, lowest bit first.
pub const WARNINGS: [&str; 5] = ["spare", "temperature", "reliability", "read_only", "backup"];

/// The drives that are watched, by their folders in sysfs.
static WATCHED: Mutex<BTreeMap<PathBuf, Arc<Watched>>> = Mutex::new(BTreeMap::new());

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

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Replaces the log. Hosts that want health events are told of a new warning.
    pub fn set(&self, log: Health) {
        *self.log.lock().unwrap() = Some(log);
    }

    pub fn get(&self) -> Option<Health> {
        *self.log.lock().unwrap()
    }
}

#[derive(Debug)]
pub struct DriveReport {
    /// The kernel's name for it.
    pub name: String,
    pub model: String,
    pub serial: String,
    /// Why its log is missing or out of date.
    pub error: Option<String>,
    /// Its last SMART log.
    pub health: Option<Health>,
}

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
pub(crate) fn watch(disk: impl AsFd) -> Vec<Arc<DriveHealth>> {
    let device = rustix::fs::fstat(disk).ok().as_ref().and_then(SysfsDevice::holding);
    let mut folders = device.map_or_else(Vec::new, |device| drives_under(&device, MAX_LAYERS));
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
pub fn report() -> Vec<DriveReport> {
    let report = |drive: &Arc<Watched>| {
        let health = drive.health.upgrade()?;
        Some(DriveReport {
            name: health.name().to_owned(),
            model: drive.model.clone(),
            serial: drive.serial.clone(),
            error: drive.error(),
            health: health.get(),
        })
    };
    WATCHED.lock().unwrap().values().filter_map(report).collect()
}

fn attribute(folder: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(folder.join(name)).unwrap_or_default()).trim().to_owned()
}

fn drives_under(device: &SysfsDevice, layers: usize) -> Vec<PathBuf> {
    let (disk, Some(layers)) = (device.disk(), layers.checked_sub(1)) else { return Vec::new() };
    if let Some(drive) = disk.nvme_drive() {
        return vec![drive];
    }
    disk.lower().flat_map(|lower| drives_under(&lower, layers)).collect()
}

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

    fn error(&self) -> Option<String> {
        let progress = self.progress.lock().unwrap();
        let waited = progress.asked.map(|asked| asked.elapsed()).filter(|&it| it > READ_TIMEOUT);
        let late = waited.map(|it| format!("it has not answered for {} s", it.as_secs()));
        late.or(progress.error.clone())
    }

    fn refresh(&self) {
        self.progress.lock().unwrap().asked = Some(Instant::now());
        self.record(self.open().and_then(|file| ioctls::health_log(file.as_fd())));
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
