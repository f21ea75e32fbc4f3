//! What the kernel shows of a block device. Nothing here opens it, since its server may be dead.

use std::fs;
use std::path::{Path, PathBuf};
use std::process;

use rustix::process::Pid;

use crate::mount_table;

/// A ublk disk with its partitions.
pub struct Disk {
    /// Their folders in sysfs. The whole disk comes first.
    parts: Vec<PathBuf>,
}

impl Disk {
    pub fn new(number: u32) -> Self {
        let whole = PathBuf::from(format!("/sys/block/ublkb{number}"));
        let partitions = children(&whole).filter(|child| child.join("partition").exists());
        Self { parts: [whole.clone()].into_iter().chain(partitions).collect() }
    }

    /// The whole disk's `MAJOR:MINOR`.
    pub fn device(&self) -> String {
        attribute(&self.parts[0].join("dev"))
    }

    /// The files in `/dev`.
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
        let devices = Vec::from_iter(self.parts.iter().map(|part| attribute(&part.join("dev"))));
        mount_table::folders(&devices, &self.nodes())
    }

    /// One thing that uses it, as in "is mounted at /data".
    pub fn user(&self) -> Option<String> {
        let nodes = self.nodes();
        let is_ours = |path: &str| nodes.iter().any(|node| node == Path::new(path));
        let name = |path: PathBuf| path.file_name().unwrap_or_default().display().to_string();
        let mounted = || Some(format!("is mounted at {}", self.mounts().first()?.display()));
        let stacked = || {
            let holders = self.parts.iter().flat_map(|part| children(&part.join("holders")));
            let loops = children(Path::new("/sys/block"))
                .filter(|disk| is_ours(&attribute(&disk.join("loop/backing_file"))));
            Some(format!("is in use by {}", name(holders.chain(loops).next()?)))
        };
        let swapping = || {
            let swaps = attribute(Path::new("/proc/swaps"));
            swaps.split_whitespace().any(is_ours).then(|| "is in use as swap".into())
        };
        let open = || Some(format!("is open in process {}", opener(&nodes)?.as_raw_nonzero()));
        mounted().or_else(stacked).or_else(swapping).or_else(open)
    }
}

/// Another process that has one of these files open. Links are read but never followed, since
/// that could hang on somebody's dead mount.
pub fn opener(files: &[PathBuf]) -> Option<Pid> {
    children(Path::new("/proc")).find_map(|folder| {
        let pid = folder
            .file_name()?
            .to_str()?
            .parse::<u32>()
            .ok()
            .filter(|&pid| pid != process::id())?;
        let mut open = children(&folder.join("fd")).filter_map(|link| link.read_link().ok());
        open.any(|file| files.contains(&file)).then(|| Pid::from_raw(pid as i32))?
    })
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn attribute(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}
