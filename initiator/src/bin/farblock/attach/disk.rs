//! Inspects a block device through sysfs and /proc. Nothing here opens it, since its serving
//! process may be dead.

use std::path::{Path, PathBuf};
use std::process;

use rustix::process::Pid;

use super::mount_table;
use crate::sysfs::{children, text};

/// A ublk disk with its partitions.
pub struct Disk {
    /// The sysfs folders of the whole disk, and then of its partitions.
    parts: Vec<PathBuf>,
}

impl Disk {
    pub fn new(number: u32) -> Self {
        let whole = PathBuf::from(format!("/sys/block/ublkb{number}"));
        let partitions =
            children(&whole).into_values().filter(|child| child.join("partition").exists());
        Self { parts: [whole.clone()].into_iter().chain(partitions).collect() }
    }

    /// The whole disk's `MAJOR:MINOR`.
    pub fn device(&self) -> String {
        text(self.parts[0].join("dev"))
    }

    /// The device files of the disk and its partitions.
    pub fn nodes(&self) -> Vec<PathBuf> {
        self.parts
            .iter()
            .filter_map(|part| Some(Path::new("/dev").join(part.file_name()?)))
            .collect()
    }

    /// Where its file systems are mounted.
    pub fn mounts(&self) -> Vec<PathBuf> {
        self.table().into_iter().filter_map(|(folder, is_ours)| is_ours.then_some(folder)).collect()
    }

    /// Whether the topmost mount at `folder` is one of its file systems.
    pub fn is_on_top_at(&self, folder: &Path) -> bool {
        self.table().iter().rfind(|(at, _)| at == folder).is_some_and(|&(_, is_ours)| is_ours)
    }

    fn table(&self) -> Vec<(PathBuf, bool)> {
        let devices = Vec::from_iter(self.parts.iter().map(|part| text(part.join("dev"))));
        mount_table::folders(&devices, &self.nodes())
    }

    /// Describes one user of the disk, as in "is mounted at /data".
    pub fn user(&self) -> Option<String> {
        let nodes = self.nodes();
        let is_ours = |path: &str| nodes.iter().any(|node| node == Path::new(path));

        let mounted = || Some(format!("is mounted at {}", self.mounts().first()?.display()));
        let stacked = || {
            let holders = self.parts.iter().flat_map(|part| children(part.join("holders")));
            let loops = children("/sys/block")
                .into_iter()
                .filter(|(_, disk)| is_ours(&text(disk.join("loop/backing_file"))));
            Some(format!("is in use by {}", holders.chain(loops).next()?.0))
        };
        let swapping = || {
            let swaps = text("/proc/swaps");
            swaps.split_whitespace().any(is_ours).then(|| "is in use as swap".into())
        };
        let open = || Some(format!("is open in process {}", opener(&nodes)?.as_raw_nonzero()));
        mounted().or_else(stacked).or_else(swapping).or_else(open)
    }
}

/// Finds another process that has one of these files open. Links are read but never followed, since
/// following one into a dead mount could hang.
pub fn opener(files: &[PathBuf]) -> Option<Pid> {
    children("/proc").into_iter().find_map(|(name, folder)| {
        let pid = name.parse::<u32>().ok().filter(|&pid| pid != process::id())?;
        let mut open = children(folder.join("fd")).into_values().flat_map(|link| link.read_link());
        open.any(|file| files.contains(&file)).then(|| Pid::from_raw(pid as i32))?
    })
}
