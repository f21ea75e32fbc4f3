//! Jobs: fio's job files and options, parsed and checked.

mod data;
mod ending;
mod file;
mod given;
mod logs;
pub mod names;
mod options;
mod pacing;
mod pattern;
mod placement;
mod refusals;
mod sources;
#[cfg(test)]
pub mod tests;
pub mod values;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use self::data::{Data, Verify};
use self::ending::Ending;
pub use self::ending::{Criterion, ExitWhat, Metric, SteadyState};
pub use self::file::{Section, Setting};
pub use self::logs::{LogKind, Logs};
pub use self::options::{is_switch, main_name};
pub use self::pacing::Pacing;
pub use self::pattern::{BlockSizes, Direction, Distribution, Pattern, Service, Zones};
pub use self::placement::Placement;
pub use self::refusals::Refusals;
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
    pub fill_device: bool,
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
    is_strided: bool,
    zones: Zones,
    pub distribution: Distribution,
    pub norandommap: bool,
    pub randseed: Option<u64>,
    pub randrepeat: bool,
    pub fsync: u64,
    pub fdatasync: u64,
    end_fsync: bool,
    pub fsync_on_close: bool,
    pub sync: bool,
    pub data: Data,

    pub iodepth: usize,
    /// How many local I/Os are submitted at once. 0 for as many as there are.
    pub iodepth_batch: usize,
    pub fixedbufs: bool,
    pub numjobs: usize,
    pub pacing: Pacing,
    pub placement: Placement,

    pub runtime: Duration,
    pub time_based: bool,
    pub ramp_time: Duration,
    pub startdelay: Duration,
    pub loops: u64,
    pub number_ios: u64,
    pub stonewall: bool,
    pub ending: Ending,

    pub new_group: bool,
    pub group_reporting: bool,
    pub percentiles: Vec<f64>,
    pub lat_percentiles: bool,
    pub logs: Logs,

    pub direct: Option<bool>,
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
        let mut refusals = Refusals::default();
        job.apply_all(&inherited, &mut refusals);
        // A `name` in a global section does not rename the job.
        job.name = section.name;
        job.apply_all(&section.settings, &mut refusals);
        point.iter().for_each(|setting| job.make_way_for(&setting.name));
        job.apply_all(&point, &mut refusals);
        refusals.finish()?;
        (job.inherited, job.own, job.point) = (inherited, section.settings, point);
        job.check().with_context(|| format!("job {}", job.name))?;
        Ok(job)
    }

    /// Forgets the options that would override or add to a sweep's.
    fn make_way_for(&mut self, swept: &str) {
        match swept {
            "bs" => (self.bsrange, self.bssplit) = Default::default(),
            "rate" | "rate_iops" => (self.pacing.rate, self.pacing.rate_iops) = Default::default(),
            "filename" => (self.filenames, self.nrfiles) = Default::default(),
            _ => {}
        }
    }

    fn apply_all(&mut self, settings: &[Setting], refusals: &mut Refusals) {
        // `kb_base` goes first, since it changes how the other options' sizes are read.
        let (first, rest): (Vec<_>, Vec<_>) = settings.iter().partition(|it| it.name == "kb_base");
        for setting in first.into_iter().chain(rest) {
            let applied = self.apply(&setting.name, setting.value.as_deref());
            refusals.note(applied.with_context(|| format!("{}: {setting}", setting.origin)));
        }
    }

    fn check(&self) -> Result<()> {
        self.data.check()?;
        self.pacing.check()?;
        self.ending.check()?;
        ensure!(!self.time_based || !self.runtime.is_zero(), "time_based needs a runtime");
        let files = self.files();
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
        let buffers = (self.iodepth * self.largest_buffer() as usize).saturating_mul(copies);
        ensure!(
            buffers < crate::system::memory_bytes(),
            "numjobs times iodepth times bs is more than this machine's memory. Lower them"
        );
        if self.data.verify() == Verify::Pattern {
            // The pattern starts afresh in each block, so writes that overlap must agree on it.
            let gap = Some(self.pattern.gap.unsigned_abs()).filter(|gap| *gap > 0);
            let steps = BTreeSet::from_iter(self.sizes_in_use().chain(self.blockalign).chain(gap));
            let bytes = self.data.verify_pattern.len() as u64;
            ensure!(
                steps.len() == 1 || steps.iter().all(|step| step % bytes == 0),
                "with blocks that can overlap, the length of verify_pattern must divide their sizes"
            );
        }
        ensure!(
            self.pacing.flow == 0 || self.ending.wait_for.is_none(),
            "flow would have the other jobs wait for this one, which has wait_for. Take out one"
        );
        ensure!(
            self.pacing.latency_target.is_zero() || !self.data.verifies(),
            "latency_target is not supported with verify. Give each its own job"
        );
        ensure!(self.is_strided || self.zones.size == 0, "zonesize needs zonemode=strided");
        if let Some(Zones { size, .. }) = self.zones() {
            ensure!(size > 0, "zonemode=strided needs a zonesize");
            let Pattern { random, gap, .. } = self.pattern;
            let is_plain = !random && gap == 0 && !self.pattern.is_mixed() && files == 1;
            ensure!(is_plain, "zones are supported only for sequential I/O one way, on one file");
        }
        ensure!(
            !self.pattern.writes_after_trim()
                || self.block_sizes(Direction::Trim) == self.block_sizes(Direction::Write),
            "trimwrite writes just what it trims. Give writes and trims the same bs"
        );
        ensure!(
            !self.data.verifies() || self.pattern.directions != [Direction::Trim],
            "verify cannot check a trim, which leaves any contents. Use rw=trimwrite"
        );
        Ok(())
    }

    /// Warnings about where this job behaves differently than it would in fio.
    pub fn notes(&self) -> impl Iterator<Item = &'static str> {
        let cache = "direct=0 is ignored: I/O never goes through the page cache";
        let depth = "iodepth is kept, though fio would run this ioengine at a depth of 1";
        let is_deeper = self.synchronous_engine && self.iodepth > 1;
        [(self.direct == Some(false)).then_some(cache), is_deeper.then_some(depth)]
            .into_iter()
            .flatten()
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

    /// The largest block that has data, which a trim has not. It may be 0.
    pub fn largest_buffer(&self) -> u64 {
        let with_data = self.pattern.directions.iter().filter(|it| **it != Direction::Trim);
        with_data.map(|&direction| self.block_sizes(direction).most()).max().unwrap_or(0)
    }

    /// How many files each of its copies has.
    pub fn files(&self) -> usize {
        match self.filenames.len() {
            0 => self.nrfiles.unwrap_or(1) as usize,
            listed => listed,
        }
    }

    pub fn zones(&self) -> Option<Zones> {
        let Zones { size, range, .. } = self.zones;
        let range = if range == 0 { size } else { range };
        self.is_strided.then_some(Zones { range, ..self.zones })
    }

    pub fn ends_with_flush(&self) -> bool {
        (self.end_fsync || self.fsync_on_close) && self.changes_data()
    }

    /// How many bytes one pass transfers, if its regions have `bytes` in all.
    pub fn pass_bytes(&self, bytes: u64) -> u64 {
        match (self.io_size, self.filesize, self.size) {
            (Some(amount), ..) => amount.of(bytes),
            // `filesize` has set the regions, which leaves `size` to limit the I/O.
            (None, Some(_), Some(Amount::Bytes(size))) => size.min(bytes),
            (None, None, Some(size)) if self.zones().is_some() => size.of(bytes),
            _ => bytes,
        }
    }

    /// Whether it writes or trims.
    pub fn changes_data(&self) -> bool {
        !self.data.verify_only && self.pattern.directions != [Direction::Read]
    }
}
