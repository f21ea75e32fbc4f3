//! Jobs: fio's job files and options, parsed and checked.

mod file;
pub mod names;
mod options;
mod pattern;
mod sources;
#[cfg(test)]
pub mod tests;
pub mod values;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use self::file::{Section, Setting};
pub use self::options::is_switch;
pub use self::pattern::{BlockSizes, Direction, Distribution, Pattern, Service};
pub use self::sources::{Definition, Sources};
use self::values::{Amount, Units};

/// The fields are fio's options. Arrays are indexed by [`Direction`].
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub name: String,
    pub description: Option<String>,
    pub inherited: Vec<Setting>,
    pub own: Vec<Setting>,
    /// The settings that `--sweep` has applied.
    pub point: Vec<Setting>,
    units: Units,

    /// Each `filename` option adds to this list, even a global one.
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
        job.apply_all(&inherited)?;
        // A `name` in a global section does not rename the job.
        job.name = section.name;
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
        // `kb_base` goes first, since it changes how the other options' sizes are read.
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

    /// Warnings about where this job behaves differently than it would in fio.
    pub fn notes(&self) -> impl Iterator<Item = &'static str> {
        let cache = "direct=0 is ignored: I/O never goes through the page cache";
        let depth = "iodepth is kept, though fio would run this ioengine at a depth of 1";
        let is_deeper = self.synchronous_engine && self.iodepth > 1;
        [self.buffered.then_some(cache), is_deeper.then_some(depth)].into_iter().flatten()
    }

    pub fn block_sizes(&self, direction: Direction) -> BlockSizes {
        let index = direction as usize;
        let mixed = self.bssplit[index].as_ref().or(self.bsrange[index].as_ref());
        mixed.cloned().unwrap_or(BlockSizes::Range(self.bs[index], self.bs[index]))
    }

    /// The smallest and largest block sizes of each direction that the job uses.
    pub fn sizes_in_use(&self) -> impl Iterator<Item = u64> {
        self.pattern.directions.iter().flat_map(|&direction| self.block_sizes(direction).bounds())
    }

    pub fn smallest_block(&self) -> u64 {
        self.sizes_in_use().min().expect("every pattern has a direction")
    }

    pub fn largest_block(&self) -> u64 {
        self.sizes_in_use().max().expect("every pattern has a direction")
    }

    /// How many bytes one pass transfers, if its regions have `bytes` in all.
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
