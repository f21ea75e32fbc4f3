//! Gathers information about this machine and this process.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use farblock_fabric::{CHUNK_BYTES, PoolSize, Reactor, Role, cores, memlock, survey};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::hardware::Hardware;
use crate::sysfs::{children, text};

#[derive(Debug, Default)]
pub struct System {
    pub release: String,
    pub distribution: Option<Distribution>,
    /// The modules that the kernel has or can load. `None` if its module lists cannot be read.
    pub modules: Option<BTreeSet<String>>,
    pub is_root: bool,
    pub is_admin: bool,
    pub has_seccomp_filter: bool,
    pub cores: BTreeSet<usize>,
    pub memlock_bytes: Option<u64>,
    /// The error from creating an io_uring, if that fails.
    pub ring_error: Option<io::Error>,
    /// The sysctl `kernel.io_uring_disabled`.
    pub ring_disabled: u8,
    pub fuse: DeviceFile,
    pub has_fusermount: bool,
    pub ublk: DeviceFile,
    /// The devices that rdma-core can drive, and whether each opens. `None` without the libraries.
    pub verbs: Option<BTreeMap<String, io::Result<()>>>,
    pub connection_manager: DeviceFile,
    /// For each RDMA device, the path and state of its uverbs device file.
    pub verbs_files: BTreeMap<String, (String, DeviceFile)>,
    pub hardware: Hardware,
}

/// The family of the Linux distribution, which decides the names of packages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    Debian,
    Fedora,
}

#[derive(Debug, Default)]
pub enum DeviceFile {
    #[default]
    Opens,
    NoDriver,
    NoFile {
        major: u32,
        minor: u32,
    },
    Denied,
    Fails(io::Error),
}

pub const FUSE: &str = "/dev/fuse";
pub const UBLK: &str = "/dev/ublk-control";
pub const CONNECTION_MANAGER: &str = "/dev/infiniband/rdma_cm";

/// A reactor as small as the one that carries a host's admin queues.
pub fn reactor() -> io::Result<Reactor> {
    let size = PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes: 256 << 10 };
    Reactor::new(Role::Host, size, size)
}

impl System {
    /// The RDMA libraries are loaded only if `with_rdma`.
    pub fn gather(with_rdma: bool) -> Self {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let addresses = if_addrs::get_if_addrs().unwrap_or_default();
        let hardware = Hardware::read(Path::new("/sys"), &addresses);
        // This can make the kernel load modules, so it comes before opening their device files.
        let verbs = with_rdma.then(survey::devices).and_then(Result::ok);
        let verbs_files = children("/sys/class/infiniband_verbs").into_iter().map(|(name, at)| {
            let path = format!("/dev/infiniband/{name}");
            let node = DeviceFile::at(&path, &at);
            (text(at.join("ibdev")), (path, node))
        });
        let misc = |path, name| DeviceFile::at(path, &Path::new("/sys/class/misc").join(name));
        let search_path = env::var_os("PATH").unwrap_or_default();
        Self {
            distribution: Distribution::of(&text("/etc/os-release")),
            modules: modules(&Path::new("/lib/modules").join(&release)),
            release,
            is_root: rustix::process::geteuid().is_root(),
            is_admin: capabilities(None)
                .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN)),
            has_seccomp_filter: text("/proc/self/status").lines().any(|it| it == "Seccomp:\t2"),
            cores: cores::allowed().unwrap_or_default(),
            memlock_bytes: memlock::limit(),
            ring_error: reactor().err(),
            ring_disabled: text("/proc/sys/kernel/io_uring_disabled").parse().unwrap_or(0),
            fuse: misc(FUSE, "fuse"),
            has_fusermount: env::split_paths(&search_path)
                .any(|it| it.join("fusermount3").exists() || it.join("fusermount").exists()),
            ublk: misc(UBLK, "ublk-control"),
            verbs,
            connection_manager: misc(CONNECTION_MANAGER, "rdma_cm"),
            verbs_files: verbs_files.collect(),
            hardware,
        }
    }
}

impl Distribution {
    pub fn of(os_release: &str) -> Option<Self> {
        let lines = os_release.lines();
        let ids = lines.filter_map(|it| it.strip_prefix("ID=").or(it.strip_prefix("ID_LIKE=")));
        ids.flat_map(|ids| ids.split([' ', '"', '\''])).find_map(|id| match id {
            "debian" | "ubuntu" => Some(Self::Debian),
            "fedora" | "rhel" => Some(Self::Fedora),
            _ => None,
        })
    }
}

impl DeviceFile {
    /// Tries to open `path`. The device has the folder `in_sysfs` if its driver is loaded.
    fn at(path: &str, in_sysfs: &Path) -> Self {
        let Err(error) = File::options().read(true).write(true).open(path) else {
            return Self::Opens;
        };
        let number = text(in_sysfs.join("dev"));
        let number = number.split_once(':').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        match number {
            None => Self::NoDriver,
            Some((major, minor)) if error.kind() == ErrorKind::NotFound => {
                Self::NoFile { major, minor }
            }
            // A device cgroup refuses with EPERM, and then `chmod` would not help.
            Some(_) if Errno::from_io_error(&error) == Some(Errno::ACCESS) => Self::Denied,
            Some(_) => Self::Fails(error),
        }
    }
}

/// The modules in the lists that depmod keeps in `folder`.
pub fn modules(folder: &Path) -> Option<BTreeSet<String>> {
    let lists = ["modules.dep", "modules.builtin"].map(|list| text(folder.join(list)));
    let name = |line: &str| Some(line.split_once(".ko")?.0.rsplit('/').next()?.replace('-', "_"));
    (!lists[0].is_empty())
        .then(|| lists.iter().flat_map(|it| it.lines()).filter_map(name).collect())
}
