//! Jobs: from sections of settings to what they mean.

mod file;
pub mod names;
mod options;
#[cfg(test)]
pub mod tests;
pub mod values;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

pub use self::options::is_switch;
use self::values::{Amount, Units};
use crate::cli::Arguments;
use crate::workload::{BlockSizes, Direction, Distribution, Pattern, Service};

/// One option, as it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub name: String,
    pub value: Option<String>,
    /// Where, for messages.
    pub origin: String,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub settings: Vec<Setting>,
}

impl Section {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), settings: Vec::new() }
    }

    fn is_global(&self) -> bool {
        self.name.starts_with("global")
    }
}

/// A job's section, with the global settings that came before it.
#[derive(Clone, Debug)]
pub struct Definition {
    pub section: Section,
    pub inherited: Vec<Setting>,
    /// Each job file waits for the one before it.
    starts_a_file: bool,
}

/// The command line's jobs, then each file's.
pub fn gather(arguments: &Arguments) -> Result<Vec<Definition>> {
    let mut defaults = Vec::new();
    let is_chosen =
        |job: &Definition| arguments.only.is_empty() || arguments.only.contains(&job.section.name);
    let mut all = define(arguments.sections.clone(), &mut defaults);
    all.retain(is_chosen);
    for (index, path) in arguments.job_files.iter().enumerate() {
        let sections = file::read(path)?;
        for own in sections.iter().flat_map(|section| &section.settings) {
            let differs = |it: &&Setting| it.name == own.name && it.value != own.value;
            if let Some(lost) = defaults.iter().find(differs).filter(|_| !names_a_place(own)) {
                crate::tell("note", &format!("{}: {own} overrides --{lost}", own.origin));
            }
        }
        let mut jobs = define(sections, &mut defaults.clone());
        jobs.retain(is_chosen);
        jobs.iter().try_for_each(|job| refuse_other_places(job, &defaults))?;
        jobs.iter_mut().take(1).for_each(|job| job.starts_a_file = index > 0);
        all.extend(jobs);
    }
    for name in &arguments.only {
        ensure!(
            all.iter().any(|job| job.section.name == *name),
            "--section: no job is named {name}"
        );
    }
    if all.is_empty() {
        Job::default().apply_all(&defaults)?;
    }
    ensure!(!all.is_empty(), "there is no job. Start one with --name=JOB, or [JOB] in a job file");
    Ok(all)
}

fn names_a_place(setting: &Setting) -> bool {
    matches!(&*setting.name, "filename" | "directory")
}

/// Whoever gives `--filename` means that disk, and may not know that the job file names another.
fn refuse_other_places(job: &Definition, flags: &[Setting]) -> Result<()> {
    let settings = job.inherited[flags.len()..].iter().chain(&job.section.settings);
    for own in settings.filter(|setting| names_a_place(setting)) {
        let mut given = flags.iter().filter(|flag| flag.name == own.name);
        if let Some(flag) = given.clone().next()
            && given.all(|flag| flag.value != own.value)
        {
            bail!(
                "{}: {own}: the command line has --{flag}, and job {} would use this as well or \
                 instead. Take out this line, or leave out the flag",
                own.origin,
                job.section.name
            );
        }
    }
    Ok(())
}

fn define(sections: Vec<Section>, globals: &mut Vec<Setting>) -> Vec<Definition> {
    let mut jobs = Vec::new();
    for section in sections {
        if section.is_global() {
            globals.extend(section.settings);
        } else {
            jobs.push(Definition { section, inherited: globals.clone(), starts_a_file: false });
        }
    }
    jobs
}

/// The fields are fio's options. Arrays are indexed by [`Direction`].
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub name: String,
    pub description: Option<String>,
    pub inherited: Vec<Setting>,
    pub own: Vec<Setting>,
    /// What a sweep has set.
    pub point: Vec<Setting>,
    units: Units,

    /// Every `filename` adds to them, a global one too.
    pub filenames: Vec<String>,
    nrfiles: Option<u64>,
    pub service: Service,
    pub directory: Option<String>,
    pub size: Option<Amount>,
    pub filesize: Option<u64>,
    pub io_size: Option<Amount>,
    pub offset: Amount,
    pub offset_increment: Amount,

    pub pattern: Pattern,
    pub read_percent: u64,
    bs: [u64; 3],
    bsrange: [Option<BlockSizes>; 3],
    bssplit: [Option<BlockSizes>; 3],
    pub blockalign: Option<u64>,
    pub distribution: Distribution,
    pub norandommap: bool,
    pub randseed: Option<u64>,
    pub randrepeat: bool,
    pub fsync: u64,
    pub fdatasync: u64,
    pub end_fsync: bool,
    pub sync: bool,
    pub verify: bool,
    pub do_verify: bool,
    pub verify_only: bool,
    pub zero_buffers: bool,
    pub refill_buffers: bool,
    pub scramble_buffers: bool,

    pub iodepth: usize,
    /// How many local I/Os are submitted at once. 0 for as many as there are.
    pub iodepth_batch: usize,
    pub fixedbufs: bool,
    pub numjobs: usize,
    pub rate: [u64; 3],
    pub rate_iops: [u64; 3],
    pub cpus_allowed: Vec<usize>,
    pub split_cpus: bool,

    pub runtime: Duration,
    pub time_based: bool,
    pub ramp_time: Duration,
    pub startdelay: Duration,
    pub loops: u64,
    pub number_ios: u64,
    pub stonewall: bool,

    pub new_group: bool,
    pub group_reporting: bool,
    pub percentiles: Vec<f64>,
    pub lat_percentiles: bool,

    // Only for `notes`.
    buffered: bool,
    synchronous_engine: bool,
}

impl Job {
    pub fn new(definition: Definition, point: Vec<Setting>) -> Result<Self> {
        let Definition { section, inherited, starts_a_file } = definition;
        let mut job = Self {
            name: section.name,
            stonewall: starts_a_file,
            read_percent: 50,
            bs: [4096; 3],
            randrepeat: true,
            do_verify: true,
            scramble_buffers: true,
            iodepth: 1,
            iodepth_batch: 1,
            numjobs: 1,
            loops: 1,
            percentiles: vec![
                1., 5., 10., 20., 30., 40., 50., 60., 70., 80., 90., 95., 99., 99.5, 99.9, 99.95,
                99.99,
            ],
            ..Self::default()
        };
        // A global `name` names no job.
        let name = job.name.clone();
        job.apply_all(&inherited)?;
        job.name = name;
        job.apply_all(&section.settings)?;
        if point.iter().any(|setting| setting.name == "bs") {
            (job.bsrange, job.bssplit) = Default::default();
        }
        job.apply_all(&point)?;
        (job.inherited, job.own, job.point) = (inherited, section.settings, point);
        job.check().with_context(|| format!("job {}", job.name))?;
        Ok(job)
    }

    fn apply_all(&mut self, settings: &[Setting]) -> Result<()> {
        // `kb_base` says how to read the others, wherever it stands.
        let (first, rest): (Vec<_>, Vec<_>) = settings.iter().partition(|it| it.name == "kb_base");
        first.into_iter().chain(rest).try_for_each(|setting| {
            self.apply(&setting.name, setting.value.as_deref())
                .with_context(|| format!("{}: {setting}", setting.origin))
        })
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.time_based || !self.runtime.is_zero(), "time_based needs a runtime");
        let files = self.filenames.len().max(1);
        ensure!(
            self.nrfiles.is_none_or(|count| count == files as u64),
            "nrfiles must be the number of files that filename lists, which is {files}"
        );
        let namespaces = self.filenames.iter().filter(|name| names::is_namespace(name)).count();
        ensure!(
            namespaces == 0 || namespaces == files,
            "it names both namespaces and local files: {}. Give each kind its own job",
            self.filenames.join(", ")
        );
        // Each namespace has buffers of its own.
        let copies = self.numjobs * namespaces.max(1);
        let buffers = (self.iodepth * self.largest_block() as usize).saturating_mul(copies);
        ensure!(
            buffers < crate::system::memory_bytes(),
            "numjobs times iodepth times bs is more than this machine's memory. Lower them"
        );
        ensure!(!self.verify_only || self.verify, "verify_only needs verify, as in verify=crc32c");
        ensure!(!self.verify_only || self.do_verify, "verify_only with do_verify=0 checks nothing");
        ensure!(
            self.rate.iter().zip(self.rate_iops).all(|(&bytes, ios)| bytes == 0 || ios == 0),
            "rate and rate_iops limit the same I/O. Give only one"
        );
        ensure!(
            !self.pattern.writes_after_trim()
                || self.block_sizes(Direction::Trim) == self.block_sizes(Direction::Write),
            "trimwrite writes just what it trims. Give writes and trims the same bs"
        );
        ensure!(
            !self.verify || self.pattern.directions != [Direction::Trim],
            "verify cannot check a trim, which leaves any contents. Use rw=trimwrite"
        );
        Ok(())
    }

    /// Where this job will not do just what fio would.
    pub fn notes(&self) -> Vec<String> {
        let notes = [
            (self.buffered, "direct=0 is ignored: I/O never goes through the page cache"),
            (
                self.synchronous_engine && self.iodepth > 1,
                "iodepth is kept, though fio would run this ioengine at a depth of 1",
            ),
        ];
        notes.into_iter().filter(|note| note.0).map(|note| note.1.into()).collect()
    }

    pub fn block_sizes(&self, direction: Direction) -> BlockSizes {
        let index = direction as usize;
        let mixed = self.bssplit[index].as_ref().or(self.bsrange[index].as_ref());
        mixed.cloned().unwrap_or(BlockSizes::Range(self.bs[index], self.bs[index]))
    }

    /// Every size that bounds this job's I/O.
    pub fn sizes_in_use(&self) -> impl Iterator<Item = u64> {
        self.pattern.directions.iter().flat_map(|&direction| self.block_sizes(direction).bounds())
    }

    pub fn smallest_block(&self) -> u64 {
        self.sizes_in_use().min().expect("every pattern has a direction")
    }

    pub fn largest_block(&self) -> u64 {
        self.sizes_in_use().max().expect("every pattern has a direction")
    }

    /// How much one pass does, in regions of `bytes` in all.
    pub fn pass_bytes(&self, bytes: u64) -> u64 {
        match (self.io_size, self.filesize, self.size) {
            (Some(amount), ..) => amount.of(bytes),
            // `filesize` has set the regions, which leaves `size` to limit the I/O.
            (None, Some(_), Some(Amount::Bytes(size))) => size.min(bytes),
            _ => bytes,
        }
    }

    /// Whether it writes or trims.
    pub fn changes_data(&self) -> bool {
        !self.verify_only && self.pattern.directions != [Direction::Read]
    }
}
