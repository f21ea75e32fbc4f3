//! Who else uses a drive, as far as this process is allowed to see.
//!
//! This explains a refusal, and tells a live holder from a dead one. It is the lock, not this
//! scan, that keeps two writers apart.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use procfs::process::{MountInfo, Process, StatFlags};

use super::extent::{Extent, ExtentMap};
use super::sysfs::SysfsDevice;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum User {
    Mount {
        device: String,
        at: String,
    },
    Swap,
    /// A device built on it, by LVM, RAID or dm-crypt for example.
    Stacked {
        holder: String,
        /// How to release the drive without touching what it holds.
        remedy: String,
    },
    KernelTarget,
    /// A live process that has it locked.
    Locker {
        pid: u32,
        name: String,
    },
    /// A live process that has the device open. Linux doesn't show whether that is exclusively.
    Opener {
        pid: u32,
        name: String,
    },
}

/// The users of every drive on the machine, at one moment.
pub struct Users(ExtentMap<User>);

impl Users {
    /// Looks at the mounts, the kernel's users and every process.
    pub fn scan() -> Self {
        let mut users = Self(ExtentMap::default());
        users.add_mounts(Path::new("/proc/self"), None);
        users.add_kernel_users();
        let mut namespaces: HashSet<_> = fs::read_link("/proc/self/ns/mnt").into_iter().collect();
        for process in children("/proc") {
            let Ok(pid) = file_name(&process).parse() else { continue };
            if fs::read_link(process.join("ns/mnt")).is_ok_and(|id| namespaces.insert(id)) {
                users.add_mounts(&process, Some(pid));
            }
            users.add_descriptors(&process, pid);
        }
        users
    }

    /// The users that rule out exporting `extent`.
    pub fn holders(&self, extent: &Extent) -> impl Iterator<Item = &User> {
        self.all(extent).filter(|user| !matches!(user, User::Opener { .. }))
    }

    /// The holders of `extent`, and whoever merely has it open.
    pub fn all(&self, extent: &Extent) -> impl Iterator<Item = &User> {
        self.0.overlapping(extent)
    }

    fn add(&mut self, extent: Option<Extent>, user: User) {
        if let Some(extent) = extent {
            self.0.insert(extent, user);
        }
    }

    fn add_mounts(&mut self, process: &Path, foreign_pid: Option<u32>) {
        for line in read(process.join("mountinfo")).lines() {
            let Some((number, point, source)) = mount_fields(line) else { continue };
            // Btrfs gives its mounts made-up numbers, so only the source names the device.
            let device = SysfsDevice::at(format!("/sys/dev/block/{number}")).or_else(|| {
                let node = fs::canonicalize(Some(source).filter(|s| s.starts_with("/dev/"))?);
                SysfsDevice::at(Path::new("/sys/class/block").join(node.ok()?.file_name()?))
            });
            let Some(device) = device else { continue };
            let at = match foreign_pid {
                Some(pid) => format!("{point} for process {pid}"),
                None => point,
            };
            self.add(Some(Extent::of_device(&device)), User::Mount { device: device.name(), at });
        }
    }

    fn add_kernel_users(&mut self) {
        for line in read("/proc/swaps").lines().skip(1) {
            let path = unescape(line.split_whitespace().next().unwrap_or_default());
            self.add(Extent::at(path), User::Swap);
        }
        for folder in children("/sys/class/block") {
            if let Some(holder) = children(folder.join("holders")).find_map(SysfsDevice::at) {
                let extent = SysfsDevice::at(folder).map(|device| Extent::of_device(&device));
                self.add(extent, stacked(&holder));
            }
        }
        // The kernel's target takes no exclusive lock, so nothing else would keep us out.
        let subsystems = children("/sys/kernel/config/nvmet/subsystems");
        for namespace in subsystems.flat_map(|subsystem| children(subsystem.join("namespaces"))) {
            if read(namespace.join("enable")).trim() == "1" {
                let path = read(namespace.join("device_path"));
                self.add(Extent::at(path.trim_end()), User::KernelTarget);
            }
        }
    }

    fn add_descriptors(&mut self, process: &Path, pid: u32) {
        if is_dying(pid) {
            return;
        }
        let name = read(process.join("comm")).trim_end().to_owned();
        for descriptor in children(process.join("fd")) {
            let Some(target) = fs::read_link(&descriptor).ok().filter(|to| to.is_absolute()) else {
                continue;
            };
            let info = read(process.join("fdinfo").join(file_name(&descriptor)));
            let holds = |kind| info.lines().any(|l| l.starts_with("lock:") && l.contains(kind));
            // udev takes a passing flock on each device that it probes, which is no lock.
            let device = target.starts_with("/dev") && !descriptor.is_file();
            if holds("OFDLCK") || holds("POSIX") || (holds("FLOCK") && !device) {
                self.add(Extent::at(&descriptor), User::Locker { pid, name: name.clone() });
            } else if device {
                self.add(Extent::at(&descriptor), User::Opener { pid, name: name.clone() });
            }
        }
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mount { device, at } => {
                write!(f, "it is mounted at {at} (as {device}). Unmount it first")
            }
            Self::Swap => write!(f, "it is in use as swap. Run swapoff first"),
            Self::Stacked { holder, remedy } => write!(
                f,
                "it is in use as part of /dev/{holder}. If a host made that, it holds the host's \
                 data, so only deactivate it here{remedy}. If it is this machine's own, export it \
                 instead"
            ),
            Self::KernelTarget => {
                write!(f, "it is already exported by the kernel's target. Disable it there first")
            }
            Self::Locker { pid, name } if name == "farblockd" => {
                write!(f, "it is already exported by process {pid} ({name}). Stop that first")
            }
            Self::Locker { pid, name } | Self::Opener { pid, name } => {
                write!(f, "it is in use by process {pid} ({name}). Stop that first")
            }
        }
    }
}

/// A machine activates the volumes that it finds on its drives, also those that hosts have made.
pub(super) fn stacked(device: &SysfsDevice) -> User {
    let holder = device.name();
    let [uuid, name] = ["dm/uuid", "dm/name"].map(|it| device.text(it).unwrap_or_default());
    let remedy = if uuid.starts_with("LVM-") {
        // A hyphen parts the group from the volume, and one within a name is doubled.
        let group = name.replace("--", "/").split('-').next().unwrap_or_default().replace('/', "-");
        format!(
            ": run `vgchange --activate n {group}`, and list only this machine's own groups in \
             auto_activation_volume_list in /etc/lvm/lvm.conf. See docs/tasks/lvm.md"
        )
    } else if uuid.starts_with("CRYPT-") {
        format!(": run `cryptsetup close {name}`, and keep the drive out of /etc/crypttab")
    } else if device.text("md/level").is_some() || holder.starts_with("md") {
        format!(
            ": run `mdadm --stop /dev/{holder}`, and put `AUTO -all` in mdadm.conf, after an ARRAY \
             line for each of this machine's own arrays"
        )
    } else {
        ", and keep this machine from activating it again".to_owned()
    };
    User::Stacked { holder, remedy }
}

/// Whether process `pid` is gone, is exiting, or has been killed and will run no more.
pub fn is_dying(pid: u32) -> bool {
    const SIGKILL_BIT: u64 = 1 << (libc::SIGKILL - 1);
    let Ok(process) = Process::new(pid as i32) else { return true };
    let is_exiting = |flags| flags & StatFlags::PF_EXITING.bits() != 0;
    process.status().is_ok_and(|status| (status.sigpnd | status.shdpnd) & SIGKILL_BIT != 0)
        || process.stat().map_or(true, |stat| is_exiting(stat.flags))
}

/// The device number, mount point and source in a line of `mountinfo`.
pub(super) fn mount_fields(line: &str) -> Option<(String, String, String)> {
    let MountInfo { majmin, mount_point, mount_source, .. } = MountInfo::from_line(line).ok()?;
    let point = unescape(&mount_point.to_string_lossy());
    Some((majmin, point, unescape(&mount_source.unwrap_or_default())))
}

fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn children(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
