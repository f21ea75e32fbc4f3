//! The disks that jobs name: namespaces, local files and devices. All are opened and checked before
//! anything is written.

mod guard;
mod local;
mod results;
mod signatures;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farblock::polled::Subsystem;
use farblock::{Location, NamespaceInfo, PathCounters, PathInfo};

use self::local::Local;
pub use self::results::{check_result_files, log_files};
use crate::cli::Arguments;
use crate::engine;
use crate::job::values::Amount;
use crate::job::{Direction, Job, names};
use crate::verify::SECTOR_BYTES;

/// One thread's work: one of the `numjobs` copies of a job.
pub struct Task<'a> {
    pub job: &'a Job,
    pub copy: usize,
    pub group: usize,
    /// Either all are namespaces, or all are local.
    pub disks: Vec<Arc<Disk>>,
    /// The task's byte range on each disk.
    pub regions: Vec<Range<u64>>,
}

impl Task<'_> {
    /// Whether some of its I/O is not whole blocks of its disks.
    pub fn has_partial_blocks(&self) -> bool {
        self.disks.iter().any(|disk| check_alignment(self.job, disk.geometry().1).is_err())
    }

    pub fn names(&self) -> String {
        Vec::from_iter(self.disks.iter().map(|disk| &*disk.name)).join(", ")
    }
}

struct TaskRegion<'a> {
    job: &'a Job,
    region: Range<u64>,
}

pub struct Disk {
    pub name: String,
    pub kind: Kind,
}

pub enum Kind {
    Namespace(Subsystem, NamespaceInfo),
    Local(Local),
}

impl Disk {
    fn open(name: &str, jobs: &[&Job], arguments: &Arguments) -> Result<Self> {
        let kind = if names::is_namespace(name) {
            let paths = names::paths(name).into_iter().map(str::parse);
            let paths: Vec<Location> = paths.collect::<Result<_, _>>()?;
            let most = |of: fn(&Job) -> usize| jobs.iter().map(|job| of(job)).max().unwrap_or(1);
            let options = arguments
                .connection()?
                .queues(most(|job| job.numjobs))
                .depth(most(|job| job.iodepth).max(128) as u16)
                .buffer_memory(most(engine::memory_for));
            let (subsystem, nsid) = Subsystem::locate(&paths, &options)?;
            let info = subsystem.namespace(nsid)?;
            Kind::Namespace(subsystem, info)
        } else {
            Kind::Local(Local::open(name.as_ref(), jobs.iter().any(|job| job.changes_data()))?)
        };
        Ok(Self { name: name.into(), kind })
    }

    /// Its size and its block size, in bytes.
    pub fn geometry(&self) -> (u64, u64) {
        match &self.kind {
            Kind::Namespace(_, info) => (info.size_bytes, info.block_size.into()),
            Kind::Local(local) => (local.bytes, local.block_bytes),
        }
    }

    fn local(&self) -> Option<&Local> {
        if let Kind::Local(local) = &self.kind { Some(local) } else { None }
    }
}

/// Without a `filename`, each copy of a job has files of its own.
fn names_of(job: &Job, copy: usize) -> Vec<String> {
    let default = || (0..job.files()).map(|file| format!("{}.{copy}.{file}", job.name)).collect();
    let names = if job.filenames.is_empty() { default() } else { job.filenames.clone() };
    Vec::from_iter(names.iter().map(|name| match &job.directory {
        Some(directory) if !names::is_namespace(name) => format!("{directory}/{name}"),
        _ => name.clone(),
    }))
}

pub fn plan<'a>(jobs: &'a [Job], arguments: &Arguments) -> Result<Vec<Task<'a>>> {
    let mut users = HashMap::<String, Vec<&Job>>::new();
    for job in jobs {
        for name in (0..job.numjobs).flat_map(|copy| names_of(job, copy)) {
            users.entry(name).or_default().push(job);
        }
    }
    // Each disk with its size so far, since an earlier job may have given a new file its size.
    let mut opened = HashMap::<String, (Arc<Disk>, u64)>::new();
    let (mut tasks, mut group) = (Vec::<Task>::new(), 0);
    for job in jobs {
        group += usize::from((job.stonewall || job.new_group) && !tasks.is_empty());
        for copy in 0..job.numjobs {
            let mut task = Task { job, copy, group, disks: vec![], regions: vec![] };
            for (file, name) in names_of(job, copy).into_iter().enumerate() {
                let about = || format!("job {}: {name}", job.name);
                if !opened.contains_key(&name) {
                    let disk = Disk::open(&name, &users[&name], arguments).with_context(about)?;
                    let bytes = disk.geometry().0;
                    opened.insert(name.clone(), (disk.into(), bytes));
                }
                let (disk, bytes) = opened.get_mut(&name).expect("it has been opened");
                let region = region(job, copy, file, disk, *bytes).with_context(about)?;
                *bytes = whole_blocks(job, disk, &region).end.max(*bytes);
                task.disks.push(disk.clone());
                task.regions.push(region);
            }
            tasks.push(task);
        }
    }
    for (disk, uses) in by_disk(&tasks) {
        guard::check_overwrite(disk, &uses, arguments)?;
    }
    Ok(tasks)
}

fn by_disk<'a>(tasks: &'a [Task]) -> Vec<(&'a Disk, Vec<TaskRegion<'a>>)> {
    let (mut all, mut indices) = (Vec::<(&Disk, Vec<_>)>::new(), HashMap::new());
    for task in tasks {
        for (disk, region) in task.disks.iter().zip(&task.regions) {
            let index = *indices.entry(&disk.name).or_insert_with(|| {
                all.push((disk, vec![]));
                all.len() - 1
            });
            all[index]
                .1
                .push(TaskRegion { job: task.job, region: whole_blocks(task.job, disk, region) });
        }
    }
    all
}

/// What a job can touch, if this is its region.
fn whole_blocks(job: &Job, disk: &Disk, region: &Range<u64>) -> Range<u64> {
    let block = disk.geometry().1;
    let unit = if check_alignment(job, block).is_ok() { 1 } else { block };
    region.start..region.end.next_multiple_of(unit)
}

fn check_alignment(job: &Job, unit: u64) -> Result<()> {
    let sizes = job.sizes_in_use().map(|size| ("the block size", size));
    let sizes = sizes.chain(job.blockalign.map(|alignment| ("blockalign", alignment)));
    let zones = job.zones().unwrap_or_default();
    let gap = job.pattern.gap.unsigned_abs();
    let steps = [("rw's gap", gap), ("zonerange", zones.range), ("zoneskip", zones.skip)];
    for (what, value) in sizes.chain(steps) {
        ensure!(value % unit == 0, "{what} is {value}. Make it a multiple of {unit}");
    }
    Ok(())
}

/// One file's share of `size`. The first files get the blocks that are left over.
fn share(job: &Job, file: usize, size: u64) -> u64 {
    let (files, block) = (job.files() as u64, job.smallest_block());
    if files <= 1 {
        return size;
    }
    let blocks = size / block;
    (blocks / files + u64::from((file as u64) < blocks % files)) * block
}

/// The byte range that a copy of the job uses in its file number `file`, whose size is `bytes`.
fn region(job: &Job, copy: usize, file: usize, disk: &Disk, bytes: u64) -> Result<Range<u64>> {
    let (smallest, largest) = (job.smallest_block(), job.largest_block());
    let aligned = |amount: Amount| match amount {
        Amount::Bytes(bytes) => bytes,
        Amount::Percent(_) => amount.of(bytes).next_multiple_of(smallest),
    };
    let increment = aligned(job.offset_increment).saturating_mul(copy as u64);
    let start = aligned(job.offset).saturating_add(increment);
    let end = match (job.filesize, job.size) {
        (Some(whole), Some(size @ Amount::Percent(_))) => {
            start.saturating_add(size.of(whole)).min(whole)
        }
        (Some(whole), _) => whole,
        (None, Some(Amount::Bytes(size))) => start.saturating_add(share(job, file, size)),
        (None, Some(size)) => start.saturating_add(size.of(bytes)).min(bytes),
        (None, None) => bytes,
    };
    let can_grow = disk.local().is_some_and(|local| !local.is_device);
    ensure!(
        !job.fill_device || !can_grow,
        "fill_device would fill its file system. Give a size instead, or name a device or a namespace"
    );
    // As in fio, zones go on to the end of the disk, and the size limits only the I/O.
    let end = if job.zones().is_some() { end.max(bytes) } else { end };
    let end = if can_grow { end } else { end.min(bytes) };
    let has_size =
        bytes > 0 || job.filesize.is_some() || matches!(job.size, Some(Amount::Bytes(_)));
    ensure!(has_size, "it is missing or empty. To create it, give a size, as in size=1g");
    let last = job.filesize.map_or(bytes, |_| end);
    let is_inside = start < end || start == end && (start == 0 || start < last);
    ensure!(is_inside && end <= i64::MAX as u64, "offset {start} is past its end, at {last}");

    let unit = disk.geometry().1.max(if job.data.verifies() { SECTOR_BYTES as u64 } else { 1 });
    ensure!(start % unit == 0, "offset is {start}. Make it a multiple of {unit}");
    let trims = job.pattern.directions.contains(&Direction::Trim);
    let is_plain = !trims && !job.data.verifies() && !job.data.is_reducible();
    let end = match check_alignment(job, unit) {
        Ok(()) => end,
        Err(error) if job.direct == Some(true) || !is_plain || job.iodepth > 1 => {
            bail!("{error}, or use plain reads and writes with iodepth=1 and without direct=1")
        }
        // The last block of a file is not written if that would lengthen it.
        Err(_) if end <= bytes => end.min(bytes - bytes % unit),
        Err(_) => end,
    };
    ensure!(end - start >= largest, "size is {}, less than a block of {largest}", end - start);
    if let Kind::Namespace(_, info) = &disk.kind {
        ensure!(!info.read_only || !job.changes_data(), "it is read-only. Use a read job");
        ensure!(info.can_discard || !trims, "its target cannot trim. Use another rw");
    }
    Ok(start..end)
}

/// Creates the files that are missing, and lengthens those that are short.
pub fn lay_out(tasks: &[Task]) -> Result<()> {
    for (disk, uses) in by_disk(tasks) {
        let Some(local) = disk.local() else { continue };
        let end = uses.iter().map(|it| it.region.end).max().unwrap_or(0);
        let is_read = uses.iter().any(|it| it.job.pattern.directions[0] != Direction::Write);
        local.lay_out(end, is_read).with_context(|| format!("cannot lay out {}", disk.name))?;
    }
    Ok(())
}

/// Says what each path has carried, unless there was only one and it has always worked. Without that,
/// one path's figures could pass for those of two.
pub fn describe_paths(tasks: &[Task]) {
    for (disk, _) in by_disk(tasks) {
        let Kind::Namespace(subsystem, _) = &disk.kind else { continue };
        let (paths, counters) = (subsystem.paths(), subsystem.path_counters());
        for PathInfo { address, state, .. } in &paths {
            let own = counters.iter().find(|it| it.0 == *address).map(|it| it.1);
            let PathCounters { reads, writes, reconnections, .. } = own.unwrap_or_default();
            if paths.len() > 1 || reconnections > 0 {
                let counts =
                    format!("{reads} reads, {writes} writes and {reconnections} reconnections");
                crate::log("note", &format!("the path {address} is {state}, and has had {counts}"));
            }
        }
    }
}
