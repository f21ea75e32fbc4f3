//! Protects data: without `--destroy-data`, a run overwrites only what is blank or watermarked.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::signatures::{self, WINDOW_BYTES};
use super::{Disk, Kind, TaskRegion};
use crate::cli::Arguments;
use crate::engine::{Engine, Fabric};
use crate::watermark;

/// A check of more than this is announced, since it takes a while.
const QUICK_BYTES: u64 = 1 << 30;

/// Fails if any of `uses` would overwrite data that the benchmark did not write.
pub fn check_overwrite(disk: &Disk, uses: &[TaskRegion], arguments: &Arguments) -> Result<()> {
    let (name, bytes) = (&disk.name, disk.geometry().0);
    let written = uses.iter().filter(|it| it.job.changes_data()).map(|it| it.region.clone());
    let mut written = Vec::from_iter(written);
    let end = written.iter().map(|region| region.end).fold(bytes, u64::max);
    let beyond = uses.iter().find(|it| it.region.end > end);
    let exists = disk.local().is_none_or(|local| local.existing.is_some());
    if let Some(TaskRegion { job, region }) = beyond.filter(|_| exists) {
        bail!(
            "job {}: {name} has {bytes} bytes, and the job would read up to {}. A job that only \
             reads never lengthens a file: lower its size, or name a new file",
            job.name,
            region.end
        );
    }
    if written.is_empty() && beyond.is_none() {
        return Ok(());
    }
    ensure!(!arguments.read_only, "a job would write to {name}, which --readonly forbids");
    if arguments.destroy_data || bytes == 0 {
        return Ok(());
    }
    if end > bytes {
        // Lengthening a file can damage its format, so all of it is checked.
        written.push(0..bytes);
    }
    let patterns = BTreeSet::from_iter(uses.iter().flat_map(|it| it.job.data.patterns()));
    let found = inspect(disk, written, &Vec::from_iter(patterns));
    if let Some(found) = found.with_context(|| format!("cannot read {name}"))? {
        bail!("{name} holds {found}, and a job would write to it. To lose it, add --destroy-data");
    }
    Ok(())
}

/// Describes any other program's data in `regions`, or at either end of the disk. The ends are
/// checked because zeroes inside a file system or a database are not free space.
fn inspect(disk: &Disk, regions: Vec<Range<u64>>, patterns: &[&[u8]]) -> Result<Option<String>> {
    let (bytes, unit) = disk.geometry();
    let mut read = reader(disk)?;
    let tail = bytes.saturating_sub(WINDOW_BYTES) / unit * unit..bytes;
    let mut found = find_foreign(disk, &mut read, &[0..bytes.min(WINDOW_BYTES), tail], patterns)?;
    if found.is_none() {
        let whole = |it: Range<u64>| it.start.min(bytes)..it.end.next_multiple_of(unit).min(bytes);
        let regions = merged(regions.into_iter().map(whole).collect());
        let total: u64 = regions.iter().map(|region| region.end - region.start).sum();
        if total > QUICK_BYTES {
            let (gib, name) = (total >> 30, &disk.name);
            let note = format!("checking {gib} GiB of {name} for data. --destroy-data skips this");
            crate::log("note", &note);
        }
        found = find_foreign(disk, &mut read, &regions, patterns)?;
    }
    let Some(offset) = found else { return Ok(None) };
    let known = signatures::recognise(bytes, read)?;
    let unknown = || format!("data at offset {offset} that the benchmark did not write");
    Ok(Some(known.map_or_else(unknown, Into::into)))
}

/// Sorts the regions, and joins those that overlap or touch.
fn merged(mut regions: Vec<Range<u64>>) -> Vec<Range<u64>> {
    regions.sort_by_key(|region| region.start);
    regions.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    regions
}

/// Takes an offset and a length.
type Reader<'a> = Box<dyn FnMut(u64, usize) -> Result<Vec<u8>> + 'a>;

fn reader(disk: &Disk) -> Result<Reader<'_>> {
    Ok(match &disk.kind {
        Kind::Namespace(subsystem, info) => {
            let mut engine = Fabric::new([(subsystem, info.id)])?;
            Box::new(move |offset, bytes| engine.read_now(0, offset, bytes))
        }
        Kind::Local(local) => Box::new(|offset, bytes| local.read(offset, bytes)),
    })
}

fn find_foreign(
    disk: &Disk,
    read: &mut Reader,
    regions: &[Range<u64>],
    patterns: &[&[u8]],
) -> Result<Option<u64>> {
    let skip_hole = |offset| disk.local().map_or(offset, |local| local.skip_hole(offset));
    for region in regions {
        let mut offset = skip_hole(region.start);
        while offset < region.end {
            let data = read(offset, WINDOW_BYTES.min(region.end - offset) as usize)?;
            if let Some(found) = watermark::find_foreign(&data, offset, patterns) {
                return Ok(Some(found));
            }
            offset = skip_hole(offset + data.len() as u64);
        }
    }
    Ok(None)
}
