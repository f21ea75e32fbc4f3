//! What loading one namespace would take, as far as inspecting its path shows.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use farblock_backend::Backend;
use farblock_backend::drive::{DriveInfo, Extent, ExtentMap, Refusal, generic};
use rustix::fs::{AtFlags, CWD};

use crate::config::{Namespace, Source};

pub enum LoadAction<'a> {
    /// If `path` is an NVMe character device, `info` describes its block device.
    Open { path: &'a Path, info: DriveInfo },
    /// The file is missing, and has a `size`.
    Create { path: &'a Path, bytes: u64 },
    /// The namespace is in memory.
    Allocate { bytes: u64 },
    /// The drive is left to another target.
    StandBy { bytes: u64 },
}

/// The storage that a namespace has, and that no other may overlap.
pub enum Footprint {
    Existing(Extent),
    /// A file that is yet to be created, by its canonical path.
    Planned(PathBuf),
}

/// The storage that namespaces have, with their paths.
#[derive(Default)]
pub struct Footprints {
    existing: ExtentMap<String>,
    planned: HashMap<PathBuf, String>,
}

impl Footprints {
    pub fn add(&mut self, footprint: Option<Footprint>, label: String) {
        match footprint {
            Some(Footprint::Existing(extent)) => self.existing.insert(extent, label),
            Some(Footprint::Planned(path)) => _ = self.planned.insert(path, label),
            None => {}
        }
    }

    /// The path of a namespace that has part of `footprint`.
    pub fn user_of(&self, footprint: &Footprint) -> Option<&String> {
        match footprint {
            Footprint::Existing(extent) => self.existing.overlapping(extent).next(),
            Footprint::Planned(path) => self.planned.get(path),
        }
    }
}

impl<'a> LoadAction<'a> {
    pub fn new(wanted: &'a Namespace) -> Result<Self, Refusal> {
        let (path, create_bytes) = match &wanted.source {
            Source::Memory { bytes } => return Ok(Self::Allocate { bytes: *bytes }),
            Source::Path { path, create_bytes } => (path, *create_bytes),
        };
        let block_device = generic::block_device_of(path)?;
        let info = DriveInfo::inspect(block_device.as_ref().unwrap_or(path), wanted.read_only);
        match (info, create_bytes) {
            (Err(Refusal::Missing), _) if path.is_symlink() => Err(Refusal::DanglingLink),
            (Err(Refusal::Missing), Some(bytes)) => {
                check_creatable(path)?;
                Ok(Self::Create { path, bytes })
            }
            (info, _) => {
                let info = info?;
                match info.geometry(wanted.block_bytes.unwrap_or(info.min_block_bytes)) {
                    // The loader refuses such a file later, once it knows whether it was truncated.
                    Err(Refusal::TooSmall { .. }) if !info.is_device => {}
                    geometry => _ = geometry?,
                }
                Ok(Self::Open { path, info })
            }
        }
    }

    pub fn footprint(&self) -> Option<Footprint> {
        match self {
            Self::Open { info, .. } => Some(Footprint::Existing(info.extent.clone())),
            Self::Create { path, .. } => Extent::at(path).map(Footprint::Existing).or_else(|| {
                let folder = fs::canonicalize(path.parent()?).ok()?;
                Some(Footprint::Planned(folder.join(path.file_name()?)))
            }),
            Self::Allocate { .. } | Self::StandBy { .. } => None,
        }
    }
}

pub fn check_creatable(path: &Path) -> Result<(), Refusal> {
    let folder = path.parent().filter(|folder| folder.is_dir()).ok_or(Refusal::NoFolder)?;
    // A file in /dev would be a mistyped device name, and its data would end with the next boot.
    if fs::canonicalize(folder)?.starts_with("/dev")
        && !folder.starts_with("/dev/shm")
        && fs::metadata(folder)?.dev() == fs::metadata("/dev")?.dev()
    {
        return Err(Refusal::NoDevice);
    }
    Ok(rustix::fs::accessat(CWD, folder, rustix::fs::Access::WRITE_OK, AtFlags::EACCESS)?)
}

/// Whether the path of `wanted` is a name for `backend`.
pub fn leads_to(wanted: &Namespace, backend: &Arc<dyn Backend>) -> bool {
    let Some(path) = wanted.path() else { return !backend.abilities().is_persistent };
    let block_device = generic::block_device_of(path).ok().flatten();
    Extent::at(block_device.as_deref().unwrap_or(path))
        .is_some_and(|it| Some(it) == backend.extent())
}
