//! What each of fio's options does to a job.

use anyhow::{Context, Result, bail, ensure};
use farblock::polled::Queue;

use super::given::{Given, Unsupported};
use super::values::{self, Amount, Units, each_direction};
use super::{BlockSizes, Direction, Distribution, Job, Pattern, Service, names};

const MAX_BLOCK_BYTES: u64 = 1 << 30;
const MAX_FILES: usize = 1024;

/// Options without a value that only tune fio's internals. They are accepted and ignored.
const IGNORED_SWITCHES: &str = "thread threads invalidate hipri registerfiles sqthread_poll \
    userspace_reap gtod_reduce disable_lat disable_clat disable_slat disable_bw \
    disable_bw_measurement clat_percentiles slat_percentiles disk_util create_serialize \
    verify_fatal verify_state_save softrandommap";

/// Options with a value that are ignored for the same reason.
const IGNORED_OPTIONS: &str = "iodepth_batch_complete \
    iodepth_batch_complete_min iodepth_batch_complete_max sqthread_poll_cpu nonvectored \
    force_async fadvise_hint mem iomem iomem_align mem_align clocksource random_generator \
    gtod_cpu verify_async verify_async_cpus log_compression log_entries eta-newline eta-interval \
    max-jobs alloc-size";

const SYNCHRONOUS_ENGINES: &str = "sync psync vsync pvsync pvsync2 mmap splice";
const QUEUED_ENGINES: &str = "libaio aio io_uring io_uring_cmd posixaio windowsaio solarisaio";

/// Other names of options, each with the name that fio's results give it.
const ALIASES: [(&str, &str); 17] = [
    ("nr_files", "nrfiles"),
    ("fill_fs", "fill_device"),
    ("io_limit", "io_size"),
    ("fileoffset", "offset"),
    ("readwrite", "rw"),
    ("blocksize", "bs"),
    ("blocksize_range", "bsrange"),
    ("blockalign", "ba"),
    ("iodepth_batch_submit", "iodepth_batch"),
    ("timeout", "runtime"),
    ("wait_for_previous", "stonewall"),
    ("ratemin", "rate_min"),
    ("ratecycle", "rate_cycle"),
    ("ss", "steadystate"),
    ("ss_dur", "steadystate_duration"),
    ("ss_ramp", "steadystate_ramp_time"),
    ("ss_interval", "steadystate_check_interval"),
];

pub fn main_name(name: &str) -> &str {
    ALIASES.iter().find(|alias| alias.0 == name).map_or(name, |alias| alias.1)
}

pub(super) fn listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|it| it == word)
}

/// Whether the option is on or off, so that it takes no other word of a command line than 0 or 1.
pub fn is_switch(name: &str) -> bool {
    let takes = |value| Job::default().apply(name, value).is_ok();
    listed(IGNORED_SWITCHES, name) || takes(None) && !takes(Some("2"))
}

impl Job {
    pub(super) fn apply(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        let (name, given) = (main_name(name), Given { value, units: self.units });
        type Apply = fn(&mut Job, &str, Given) -> Result<()>;
        let groups: [Apply; 6] = [
            Self::apply_own,
            |job, name, given| job.data.apply(name, given),
            |job, name, given| job.pacing.apply(name, given),
            |job, name, given| job.placement.apply(name, given),
            |job, name, given| job.logs.apply(name, given),
            |job, name, given| job.ending.apply(name, given),
        ];
        let mut outcomes = groups.into_iter().map(|apply| apply(self, name, given));
        let known = outcomes.find(|it| !it.as_ref().is_err_and(|error| error.is::<Unsupported>()));
        known.unwrap_or_else(|| bail!(Unsupported))
    }

    fn apply_own(&mut self, name: &str, given @ Given { value, units }: Given) -> Result<()> {
        let text = || given.text();
        let amount = || units.amount(text()?);
        let limit = || anyhow::Ok(Some(amount()?).filter(|it| *it != Amount::Bytes(0)));
        let block = |text: &str| units.within(text, 1..=MAX_BLOCK_BYTES);
        let bytes = || given.within(0..=1 << 60);
        match name {
            "name" => self.name = text()?.into(),
            "description" => self.description = text().ok().map(Into::into),
            "kb_base" => {
                self.units = match text()? {
                    "1024" => Units::Traditional,
                    "1000" => Units::Standard,
                    _ => bail!("give 1000 or 1024"),
                }
            }

            "filename" => {
                for name in names::filenames(text()?)? {
                    if !self.filenames.contains(&name) {
                        self.filenames.push(name);
                    }
                    ensure!(self.filenames.len() <= MAX_FILES, "a job may have {MAX_FILES} files");
                }
            }
            "nrfiles" => self.nrfiles = Some(given.within(1..=MAX_FILES as u64)?),
            "file_service_type" => self.service = service(text()?, units)?,
            "directory" => self.directory = Some(names::directory(text()?)?),
            "filesize" => {
                ensure!(!text()?.contains(['-', ':']), "a range is not supported. Give one size");
                self.filesize = Some(given.within(1..=i64::MAX as u64)?);
            }
            "size" => self.size = limit()?,
            "fill_device" => self.fill_device = given.switch()?,
            "io_size" => self.io_size = limit()?,
            "offset" => self.offset = amount()?,
            "offset_increment" => self.offset_increment = amount()?,

            "rw" => self.pattern = pattern(text()?, units)?,
            "rwmixread" => self.read_percent = given.within(0..=100)?,
            "rwmixwrite" => self.read_percent = 100 - given.within(0..=100)?,
            "bs" => each_direction(text()?, &mut self.bs, block)?,
            "bsrange" => each_direction(text()?, &mut self.bsrange, |text| {
                let (a, b) = text.split_once(['-', ':']).context("give a range, as in 4k-64k")?;
                let (a, b) = (block(a)?, block(b)?);
                Ok(Some(BlockSizes::Range(a.min(b), a.max(b) - a.max(b) % a.min(b))))
            })?,
            "bssplit" => each_direction(text()?, &mut self.bssplit, |text| {
                Ok(Some(BlockSizes::Split(values::shares(text, block)?)))
            })?,
            "ba" => self.blockalign = Some(block(text()?)?),
            "zonemode" => {
                ensure!(listed("none strided", text()?), "only none and strided are supported");
                self.is_strided = text()? == "strided";
            }
            "zonesize" => self.zones.size = bytes()?,
            "zonerange" => self.zones.range = bytes()?,
            "zoneskip" => self.zones.skip = bytes()?,
            "random_distribution" => self.distribution = distribution(text()?, units)?,
            "norandommap" => self.norandommap = given.switch()?,
            "randseed" => self.randseed = Some(given.number()?),
            "randrepeat" | "allrandrepeat" => self.randrepeat = given.switch()?,
            "fsync" => self.fsync = given.number()?,
            "fdatasync" => self.fdatasync = given.number()?,
            "end_fsync" => self.end_fsync = given.switch()?,
            "fsync_on_close" => self.fsync_on_close = given.switch()?,
            "sync" => {
                self.sync = match text()? {
                    "0" | "none" => false,
                    "1" | "sync" | "dsync" => true,
                    _ => bail!("give none, sync or dsync"),
                }
            }

            "iodepth_batch" => self.iodepth_batch = given.within(0..=u32::MAX.into())? as usize,
            "iodepth" => self.iodepth = given.within(1..=Queue::CAPACITY as u64)? as usize,
            "fixedbufs" => self.fixedbufs = given.switch()?,
            "numjobs" => self.numjobs = given.within(1..=4096)? as usize,

            "runtime" => self.runtime = given.seconds()?,
            "time_based" => self.time_based = given.switch()?,
            "ramp_time" => self.ramp_time = given.seconds()?,
            "startdelay" => self.startdelay = given.seconds()?,
            "loops" => self.loops = given.number()?.max(1),
            "number_ios" => self.number_ios = given.number()?,
            "stonewall" => self.stonewall = given.switch()?,

            "new_group" => self.new_group = given.switch()?,
            "group_reporting" => self.group_reporting = given.switch()?,
            "percentile_list" => self.percentiles = values::percentiles(text()?)?,
            "lat_percentiles" => self.lat_percentiles = given.switch()?,

            "direct" => self.direct = Some(given.switch()?),
            "buffered" => self.direct = Some(!given.switch()?),
            "ioengine" => {
                ensure!(
                    !text()?.contains("spdk"),
                    "that engine is not supported. Without it, filename=tcp://HOST:PORT/NQN/NSID \
                     names a namespace"
                );
                self.synchronous_engine = listed(SYNCHRONOUS_ENGINES, text()?);
                ensure!(
                    self.synchronous_engine || listed(QUEUED_ENGINES, text()?),
                    "that engine is not supported, since it does other work than I/O to filename"
                );
            }
            _ if listed(IGNORED_SWITCHES, name) || listed(IGNORED_OPTIONS, name) => {}
            // These values ask for what happens anyway.
            "cmd_type" if value == Some("nvme") => {}
            "continue_on_error" | "unified_rw_reporting" if matches!(value, Some("none" | "0")) => {
            }
            "allow_file_create" if value == Some("1") => {}
            _ => bail!(Unsupported),
        }
        Ok(())
    }
}

fn service(text: &str, units: Units) -> Result<Service> {
    let (name, count) = text.split_once(':').unwrap_or((text, "1"));
    let count = || units.within(count, 1..=u32::MAX.into());
    Ok(match name {
        "roundrobin" => Service::RoundRobin(count()?),
        "random" => Service::Random(count()?),
        "sequential" => Service::Sequential,
        _ => bail!("give roundrobin, random or sequential"),
    })
}

fn pattern(text: &str, units: Units) -> Result<Pattern> {
    use Direction::*;
    let (name, modifier) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
    let (random, order) = name.strip_prefix("rand").map_or((false, name), |rest| (true, rest));
    let directions: &[_] = match order {
        "read" => &[Read],
        "write" => &[Write],
        "trim" => &[Trim],
        "rw" | "readwrite" => &[Read, Write],
        "trimwrite" => &[Trim, Write],
        _ => bail!("give read, write, trim, rw or trimwrite, with or without rand in front"),
    };
    let mut pattern = Pattern { name: name.into(), directions, random, ..Pattern::default() };
    match modifier {
        Some(count) if random => pattern.run = units.within(count, 1..=u32::MAX.into())?,
        Some(gap) => {
            let (sign, gap) = gap.strip_prefix('-').map_or((1, gap), |gap| (-1, gap));
            pattern.gap = sign * units.within(gap, 0..=1 << 60)? as i64;
        }
        None => {}
    }
    Ok(pattern)
}

fn distribution(text: &str, units: Units) -> Result<Distribution> {
    let (name, rest) = text.split_once(':').unwrap_or((text, ""));
    if let "zoned" | "zoned_abs" = name {
        return zones(rest, (name == "zoned_abs").then_some(units)).map(Distribution::Zoned);
    }
    ensure!(!rest.contains(':'), "a center for the distribution is not supported");
    let parameter = |default: f64| match rest {
        "" => Ok(default),
        _ => rest.parse().ok().filter(|it: &f64| it.is_finite()).context("give a number"),
    };
    Ok(match name {
        "random" => Distribution::Uniform,
        "zipf" => {
            let theta = parameter(1.1)?;
            ensure!(theta > 0. && theta != 1., "give a theta above 0, other than 1");
            Distribution::Zipf(theta)
        }
        "pareto" => {
            let h = parameter(0.2)?;
            ensure!(0. < h && h < 1., "give a power between 0 and 1");
            Distribution::Pareto(h)
        }
        "normal" => {
            let deviation = parameter(0.)?;
            ensure!((0. ..100.).contains(&deviation), "give a deviation from 0 to under 100");
            Distribution::Normal(deviation)
        }
        _ => bail!("give random, zipf, pareto, normal, zoned or zoned_abs"),
    })
}

/// Parses `SHARE/SIZE:...`. Sizes are in `units` if given. Otherwise they are percentages, and
/// zones without a size share the remainder.
fn zones(text: &str, units: Option<Units>) -> Result<Vec<(Amount, f64)>> {
    ensure!(!text.contains(','), "zones for each direction are not supported");
    let percent = |text| Units::default().within(text, 0..=100);
    let mut zones = Vec::new();
    for zone in text.split(':') {
        let (share, size) = zone.split_once('/').unwrap_or((zone, ""));
        let size = match units {
            Some(units) => Some(Amount::Bytes(units.number(size)?)),
            None if size.is_empty() => None,
            None => Some(Amount::Percent(percent(size)?)),
        };
        zones.push((size, percent(share)?));
    }
    let shares: u64 = zones.iter().map(|zone| zone.1).sum();
    ensure!(shares == 100, "the zones' shares of the I/O add up to {shares}, not 100");
    let sizes = zones.iter().filter_map(|zone| zone.0).filter(|_| units.is_none());
    let left = 100u64.checked_sub(sizes.map(|size| size.of(100)).sum());
    let left = left.context("the zones' sizes add up to over 100")?;
    let blank = zones.iter().filter(|zone| zone.0.is_none()).count().max(1) as u64;
    let rest = Amount::Percent(left / blank);
    Ok(zones.into_iter().map(|(size, share)| (size.unwrap_or(rest), share as f64 / 100.)).collect())
}
