//! Warnings about drives that work, but perhaps not as the operator expects.

use farblock_backend::drive::DriveInfo;
use farblock_fabric::Size;
use farblock_target_core::export::{Geometry, WriteCache};

use crate::config::Namespace;

pub fn of_drive(wanted: &Namespace, info: &DriveInfo, geometry: Geometry) -> Vec<String> {
    let (path, mut notes) = (wanted.label(), Vec::new());
    if let Some(bytes) = wanted.bytes().filter(|&bytes| bytes != info.bytes) {
        let (actual, given) = (Size(info.bytes), Size(bytes));
        notes.push(format!(
            "{path} exists and keeps its {actual}: the size {given} only creates a missing file"
        ));
    }
    if let tail @ 1.. = info.bytes - geometry.bytes() {
        notes.push(format!(
            "the last {tail} bytes of {path} are less than a block, and are not served"
        ));
    }
    if !info.direct {
        notes.push(format!(
            "the file system of {path} refuses O_DIRECT, so its I/O goes through the page cache"
        ));
    }
    // A replicated device never has a unique fingerprint, and its disks are meant to be replaced.
    if !info.fingerprint.unique && !wanted.is_promotable {
        notes.push(format!(
            "{path} has no serial number or birth time, so a replacement may go unnoticed"
        ));
    }
    notes
}

/// Explains why write-through is slow on this drive. That is no fault, so it is no warning.
pub fn log_cache(wanted: &Namespace, info: &DriveInfo) {
    if info.volatile_cache && wanted.write_cache == WriteCache::Through && !wanted.read_only {
        tracing::info!(
            "{} has a volatile write cache, so each write waits for stable media. \
             write_cache = \"back\" (--write-cache back) is faster, but if this machine loses \
             power, hosts lose the writes that they have not flushed, and Linux's are never told",
            wanted.label()
        );
    }
}
