//! Reading the SMART logs of the NVMe drives that namespaces lie on.
//!
//! Each drive has a thread, which lasts until no namespace needs it. So a drive that hangs holds up
//! nothing else. The thread opens the drive anew each time, and never has a part in its claim.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use farblock_fabric::smart;
use farblock_nvme::log::{Health, Warnings};
use farblock_target::DriveHealth;
use tracing::{info, warn};

use super::sysfs::BlockDevice;

const INTERVAL: Duration = Duration::from_secs(15);
/// A reading that takes longer is reported as a failure, though it goes on.
const PATIENCE: Duration = Duration::from_secs(10);
/// How many devices may lie between a namespace and its drive.
const MOST_LAYERS: usize = 16;

/// The critical warnings, lowest bit first.
pub const WARNINGS: [&str; 5] = ["spare", "temperature", "reliability", "read_only", "backup"];

/// By [`BlockDevice::nvme_drive`].
static WATCHED: Mutex<BTreeMap<PathBuf, Weak<Watched>>> = Mutex::new(BTreeMap::new());

/// An NVMe drive whose log is being read.
pub struct Watched {
    /// The kernel's name for its controller, or its subsystem if it has several.
    pub name: String,
    pub health: DriveHealth,
    folder: PathBuf,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    asked: Option<Instant>,
    error: Option<String>,
}

/// The NVMe drives under an open device or file. This only looks at sysfs.
pub fn watch(file: &File) -> Vec<Arc<Watched>> {
    let device = file.metadata().ok().and_then(|metadata| device_of(&metadata));
    let mut folders = device.map_or_else(Vec::new, |device| drives_under(&device, MOST_LAYERS));
    folders.sort();
    folders.dedup();
    let mut all = WATCHED.lock().unwrap();
    all.retain(|_, drive| drive.strong_count() > 0);
    let watched = |folder: PathBuf| {
        all.get(&folder).and_then(Weak::upgrade).unwrap_or_else(|| {
            let drive = Watched::start(folder.clone());
            all.insert(folder, Arc::downgrade(&drive));
            drive
        })
    };
    folders.into_iter().map(watched).collect()
}

fn device_of(metadata: &Metadata) -> Option<BlockDevice> {
    let is_device = metadata.file_type().is_block_device();
    BlockDevice::numbered(if is_device { metadata.rdev() } else { metadata.dev() })
}

fn drives_under(device: &BlockDevice, layers: usize) -> Vec<PathBuf> {
    let (disk, Some(layers)) = (device.disk(), layers.checked_sub(1)) else { return Vec::new() };
    if let Some(drive) = disk.nvme_drive() {
        return vec![drive];
    }
    let backing = disk.loop_over().and_then(|(path, _)| device_of(&fs::metadata(path).ok()?));
    disk.members().chain(backing).flat_map(|lower| drives_under(&lower, layers)).collect()
}

/// The names of those that are raised.
pub fn warnings(warnings: Warnings) -> Vec<&'static str> {
    let raised = WARNINGS.iter().enumerate().filter(|(bit, _)| warnings.into_bits() >> bit & 1 != 0);
    raised.map(|(_, &name)| name).collect()
}

impl Watched {
    fn start(folder: PathBuf) -> Arc<Self> {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (health, progress) = Default::default();
        let drive = Arc::new(Self { name, health, folder, progress });
        let weak = Arc::downgrade(&drive);
        let started = thread::Builder::new().name("health".to_owned()).spawn(move || {
            while weak.upgrade().map(|drive| drive.refresh()).is_some() {
                thread::sleep(INTERVAL);
            }
        });
        if let Err(error) = started {
            drive.record(Err(error));
        }
        drive
    }

    /// Why its log is missing or out of date.
    pub fn error(&self) -> Option<String> {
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
        let drive = self.name.as_str();
        let is_denied = read.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied);
        let error = read.as_ref().err().map(|error| match is_denied {
            true => "that takes CAP_SYS_ADMIN, and the right to open the drive".to_owned(),
            false => error.to_string(),
        });
        if let Ok(log) = read {
            let before = self.health.get().map_or(Vec::new(), |log| warnings(log.warnings));
            self.health.set(log);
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
