//! What works, but perhaps not as the operator expects.

use farblock_fabric::Size;
use farblock_nvme::Nqn;
use farblock_target::export::{Access, Geometry, WriteCache};
use tracing::{info, warn};

use crate::config::{Namespace, Source};
use crate::drive::Facts;

pub fn note_access(nqn: &Nqn, access: &Access) {
    if *access == Access::Hosts(Vec::new()) {
        warn!("no host may use {nqn}. Add a [[subsystem.host]], or set allow_any_host = true");
    }
}

pub fn note_drive(wanted: &Namespace, facts: &Facts, geometry: Geometry) {
    let path = wanted.label();
    if let Source::Path { create_bytes: Some(bytes), .. } = wanted.source
        && bytes != facts.bytes
    {
        let (actual, given) = (Size(facts.bytes), Size(bytes));
        warn!("{path} exists and keeps its {actual}: the size {given} only creates a missing file");
    }
    if let tail @ 1.. = facts.bytes - geometry.bytes() {
        warn!("the last {tail} bytes of {path} are less than a block, and are not served");
    }
    if !facts.direct {
        warn!("the file system of {path} refuses O_DIRECT, so its I/O goes through the page cache");
    }
    if !facts.fingerprint.unique {
        warn!("{path} has no serial number or birth time, so a replacement may go unnoticed");
    }
    if facts.volatile_cache && wanted.write_cache == WriteCache::Through && !wanted.read_only {
        info!(
            "{path} has a volatile write cache, so each write waits for stable media. \
             write_cache = \"back\" (--write-cache back) is faster, but if this machine loses \
             power, hosts lose the writes that they have not flushed and are never told"
        );
    }
}
