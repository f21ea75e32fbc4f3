//! A block device as sysfs and /proc show it. Only [`Disk::write_back`] opens it, since its serving
//! process may be dead.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, process};

use rustix::process::Pid;

use super::mount_table::{self, Entry};
use crate::sysfs::{children, text};

/// How long a serving process waits for its helper to [write back](Disk::write_back).
pub const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(30);

/// A ublk disk with its partitions.
pub struct Disk {
    /// The sysfs folders of the whole disk, and then of its partitions.
    parts: Vec<PathBuf>,
    /// The `MAJOR:MINOR` of each.
    pub devices: Vec<String>,
    /// The device file of each.
    nodes: Vec<PathBuf>,
}

impl Disk {
    pub fn new(number: u32) -> Self {
        let whole = PathBuf::from(format!("/sys/block/ublkb{number}"));
        let partitions = children(&whole).into_values().filter(|it| it.join("partition").exists());
        let parts = Vec::from_iter([whole].into_iter().chain(partitions));
        let devices = parts.iter().map(|part| text(part.join("dev"))).collect();
        let nodes = parts.iter().filter_map(|it| Some(Path::new("/dev").join(it.file_name()?)));
        Self { devices, nodes: nodes.collect(), parts }
    }

    /// Where its file systems are mounted.
    pub fn mounts(&self) -> Vec<PathBuf> {
        let table = mount_table::all().unwrap_or_default().into_iter();
        table.filter(|entry| self.is_source_of(entry)).map(|entry| entry.folder).collect()
    }

    /// Whether the topmost mount at `folder` is one of its file systems.
    pub fn is_on_top_at(&self, folder: &Path) -> bool {
        let table = mount_table::all().unwrap_or_default();
        table.iter().rfind(|it| it.folder == folder).is_some_and(|top| self.is_source_of(top))
    }

    fn is_source_of(&self, entry: &Entry) -> bool {
        self.devices.contains(&entry.device) || self.nodes.contains(&entry.source.clone().into())
    }

    /// Syncs its file systems and its page cache, all of them even after a failure.
    pub fn write_back(&self) -> io::Result<()> {
        let mounts = self.mounts().into_iter().map(|it| Ok(rustix::fs::syncfs(File::open(it)?)?));
        let nodes = self.nodes.iter().map(|node| File::open(node)?.sync_all());
        mounts.chain(nodes).fold(Ok(()), Result::and)
    }

    /// Describes one user of the disk, as in "is mounted at /data".
    pub fn user(&self) -> Option<String> {
        let is_ours = |path: &str| self.nodes.iter().any(|node| node == Path::new(path));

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
        let open = || Some(format!("is open in process {}", opener(&self.nodes)?.as_raw_nonzero()));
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
