//! Opens what the jobs name, and checks all of it before anything is written.

mod guard;
mod local;

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farblock::polled::Subsystem;
use farblock::{Location, NamespaceInfo};

use self::local::Local;
use crate::cli::Arguments;
use crate::job::Job;
use crate::job::values::Amount;
use crate::run::engine::{self, Engine, Fabric};
use crate::verify::SECTOR_BYTES;
use crate::workload::Direction;

/// One thread's work: one of a job's `numjobs`.
pub struct Task<'a> {
    pub job: &'a Job,
    /// Which of them.
    pub copy: usize,
    /// Its reporting group.
    pub group: usize,
    pub place: Arc<Place>,
    pub region: Range<u64>,
}

pub struct Place {
    pub name: String,
    pub kind: Kind,
}

pub enum Kind {
    Namespace(Subsystem, NamespaceInfo),
    Local(Local),
}

impl Place {
    fn open(name: &str, jobs: &[&Job], arguments: &Arguments) -> Result<Self> {
        let kind = if name.contains("://") {
            let location: Location = name.parse()?;
            let most = |of: fn(&Job) -> usize| jobs.iter().map(|job| of(job)).max().unwrap_or(1);
            let options = arguments
                .connection()
                .queues(most(|job| job.numjobs))
                .depth(most(|job| job.iodepth).max(128) as u16)
                .buffer_memory(most(engine::memory_for));
            let (subsystem, nsid) = Subsystem::locate(&[location], &options)?;
            let info = subsystem.namespace(nsid)?;
            Kind::Namespace(subsystem, info)
        } else {
            Kind::Local(Local::open(name.as_ref(), jobs.iter().any(|job| job.changes_data()))?)
        };
        Ok(Self { name: name.into(), kind })
    }

    /// Its size, and the unit of its I/O.
    fn geometry(&self) -> (u64, u64) {
        match &self.kind {
            Kind::Namespace(_, info) => (info.size_bytes, info.block_size.into()),
            Kind::Local(local) => (local.bytes, local.block_bytes),
        }
    }

    fn can_grow(&self) -> bool {
        matches!(&self.kind, Kind::Local(local) if !local.is_device)
    }

    fn is_at(&self, path: &Path) -> bool {
        matches!(&self.kind, Kind::Local(local) if local.is_at(path))
    }

    /// Names the file system, partition table or the like that it holds.
    fn contents(&self) -> Result<Option<&'static str>> {
        match &self.kind {
            Kind::Namespace(subsystem, info) => {
                let mut engine = Fabric::new(subsystem, info.id)?;
                guard::recognise(info.size_bytes, |offset, bytes| engine.read_now(offset, bytes))
            }
            Kind::Local(local) => {
                guard::recognise(local.bytes, |offset, bytes| local.read(offset, bytes))
            }
        }
    }
}

/// Without a `filename`, each copy of a job has a file of its own.
fn name_of(job: &Job, copy: usize) -> String {
    let name = job.filename.clone().unwrap_or_else(|| format!("{}.{copy}.0", job.name));
    match &job.directory {
        Some(directory) if !name.contains("://") => format!("{directory}/{name}"),
        _ => name,
    }
}

pub fn plan<'a>(jobs: &'a [Job], arguments: &Arguments) -> Result<Vec<Task<'a>>> {
    let (mut tasks, mut group) = (Vec::<Task>::new(), 0);
    for job in jobs {
        group += usize::from((job.stonewall || job.new_group) && !tasks.is_empty());
        for copy in 0..job.numjobs {
            let name = name_of(job, copy);
            let about = || format!("job {}: {name}", job.name);
            let place = match tasks.iter().find(|task| task.place.name == name) {
                Some(task) => task.place.clone(),
                None => {
                    let uses = |job: &&Job| (0..job.numjobs).any(|it| name_of(job, it) == name);
                    let users: Vec<_> = jobs.iter().filter(uses).collect();
                    Arc::new(Place::open(&name, &users, arguments).with_context(about)?)
                }
            };
            // An earlier job may be the one that gives a new file its size.
            let earlier = tasks.iter().filter(|task| Arc::ptr_eq(&task.place, &place));
            let bytes = earlier.map(|task| task.region.end).fold(place.geometry().0, u64::max);
            let region = region(job, copy, &place, bytes).with_context(about)?;
            tasks.push(Task { job, copy, group, place, region });
        }
    }
    for (place, users) in by_place(&tasks) {
        let grows = users.iter().any(|task| task.region.end > place.geometry().0);
        if grows || users.iter().any(|task| task.job.changes_data()) {
            permit_writing(place, arguments)?;
        }
    }
    Ok(tasks)
}

fn by_place<'a>(tasks: &'a [Task]) -> Vec<(&'a Place, Vec<&'a Task<'a>>)> {
    let mut all: Vec<(&Place, Vec<_>)> = Vec::new();
    for task in tasks {
        match all.iter_mut().find(|(place, _)| place.name == task.place.name) {
            Some((_, users)) => users.push(task),
            None => all.push((&task.place, vec![task])),
        }
    }
    all
}

fn permit_writing(place: &Place, arguments: &Arguments) -> Result<()> {
    let name = &place.name;
    ensure!(!arguments.read_only, "a job would write to {name}, which --readonly forbids");
    if !arguments.destroy_data
        && let Some(found) = place.contents().with_context(|| format!("cannot read {name}"))?
    {
        bail!("{name} holds {found}, and a job would write to it. To lose it, add --destroy-data");
    }
    Ok(())
}

/// Refuses an `--output` or `--report` that would replace something that matters.
pub fn permit_results(tasks: &[Task], arguments: &Arguments) -> Result<()> {
    let mut others: Vec<_> = arguments.job_files.iter().collect();
    for path in arguments.output.iter().chain(&arguments.report) {
        let (shown, remedy) = (path.display(), "Put the results in another file");
        let kind = fs::metadata(path).map(|it| it.file_type()).ok();
        if kind.is_some_and(|kind| !kind.is_file() && !kind.is_block_device()) {
            continue;
        }
        let is_measured = tasks.iter().any(|task| task.place.is_at(path));
        ensure!(!is_measured, "{shown} is what a job measures. {remedy}");
        let is_key = arguments.keys().any(|(file, _)| local::is_same(file, path));
        ensure!(!is_key, "{shown} holds a key. {remedy}");
        let is_taken = others.iter().any(|other| local::is_same(other, path));
        ensure!(!is_taken, "{shown} is a job file, or takes the other results. {remedy}");
        others.push(path);
        let about = || format!("cannot put the results in {shown}");
        let local = Local::open(path, true).with_context(about)?;
        ensure!(!local.is_device, "{shown} is a block device. {remedy}");
        let contents = guard::recognise(local.bytes, |offset, bytes| local.read(offset, bytes));
        if let Some(found) = contents.with_context(about)? {
            bail!("{shown} holds {found}. {remedy}");
        }
    }
    Ok(())
}

fn region(job: &Job, copy: usize, place: &Place, bytes: u64) -> Result<Range<u64>> {
    let (smallest, largest) = (job.smallest_block(), job.largest_block());
    let aligned = |amount: Amount| match amount {
        Amount::Bytes(bytes) => bytes,
        Amount::Percent(_) => amount.of(bytes).next_multiple_of(smallest),
    };
    let increment = aligned(job.offset_increment).saturating_mul(copy as u64);
    let start = aligned(job.offset).saturating_add(increment);
    let end = match job.size {
        Some(Amount::Bytes(size)) if place.can_grow() => start.saturating_add(size),
        Some(size) => start.saturating_add(size.of(bytes)).min(bytes),
        None => bytes,
    };
    ensure!(end > 0, "it is missing or empty. To create it, give a size, as in size=1g");
    ensure!(start < end && end <= i64::MAX as u64, "offset {start} is past its end, at {bytes}");
    ensure!(end - start >= largest, "size is {}, less than a block of {largest}", end - start);

    let unit = place.geometry().1.max(if job.verify { SECTOR_BYTES as u64 } else { 1 });
    let sizes = job.sizes_in_use().map(|size| ("the block size", size));
    let sizes = sizes.chain(job.blockalign.map(|alignment| ("blockalign", alignment)));
    for (what, value) in
        sizes.chain([("offset", start), ("rw's gap", job.pattern.gap.unsigned_abs())])
    {
        ensure!(value % unit == 0, "{what} is {value}. Make it a multiple of {unit}");
    }
    if let Kind::Namespace(_, info) = &place.kind {
        ensure!(!info.read_only || !job.changes_data(), "it is read-only. Use a read job");
        let trims = job.pattern.directions.contains(&Direction::Trim);
        ensure!(info.can_discard || !trims, "its target cannot trim. Use another rw");
    }
    Ok(start..end)
}

/// Creates the files that are missing, and lengthens those that are short.
pub fn lay_out(tasks: &[Task]) -> Result<()> {
    for (place, users) in by_place(tasks) {
        if let Kind::Local(local) = &place.kind {
            let end = users.iter().map(|task| task.region.end).max().unwrap_or(0);
            let is_read =
                users.iter().any(|task| task.job.pattern.directions[0] != Direction::Write);
            local
                .lay_out(end, is_read)
                .with_context(|| format!("cannot lay out {}", place.name))?;
        }
    }
    Ok(())
}
