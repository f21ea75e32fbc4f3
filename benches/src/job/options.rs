//! What each of fio's options does to a job.

use anyhow::{Context, Result, bail, ensure};
use farblock::polled::Queue;

use super::values::{self, Amount, Units, boolean, each_direction, time};
use super::{BlockSizes, Direction, Distribution, Job, Pattern, Service, names};

const MAX_BLOCK_BYTES: u64 = 1 << 30;
const MAX_FILES: usize = 1024;

/// Options without a value that only tune fio's internals. They are accepted and ignored.
const IGNORED_SWITCHES: &str = "thread invalidate hipri registerfiles sqthread_poll \
    userspace_reap gtod_reduce disable_lat disable_clat disable_slat disable_bw \
    disable_bw_measurement clat_percentiles slat_percentiles disk_util create_serialize \
    verify_fatal verify_state_save softrandommap";

/// Options with a value that are ignored for the same reason.
const IGNORED_OPTIONS: &str = "iodepth_batch_complete \
    iodepth_batch_complete_min iodepth_batch_complete_max sqthread_poll_cpu nonvectored \
    force_async fadvise_hint mem iomem iomem_align mem_align clocksource random_generator \
    eta-newline eta-interval";

const SYNCHRONOUS_ENGINES: &str = "sync psync vsync pvsync pvsync2 mmap splice";
const QUEUED_ENGINES: &str = "libaio aio io_uring io_uring_cmd posixaio windowsaio solarisaio";

/// The accepted `verify` methods. All compare every byte, which is at least as strict.
const CHECKSUMS: &str = "1 md5 crc64 crc32c crc32c-intel crc32 crc16 crc7 xxhash sha512 sha256 \
    sha1 sha3-224 sha3-256 sha3-384 sha3-512 meta";

fn listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|it| it == word)
}

/// Whether the option takes no value, so that the next word of a command line is not consumed.
pub fn is_switch(name: &str) -> bool {
    name == "direct" || listed(IGNORED_SWITCHES, name) || Job::default().switch(name).is_some()
}

impl Job {
    fn switch(&mut self, name: &str) -> Option<&mut bool> {
        Some(match name {
            "time_based" => &mut self.time_based,
            "norandommap" => &mut self.norandommap,
            "randrepeat" | "allrandrepeat" => &mut self.randrepeat,
            "end_fsync" => &mut self.end_fsync,
            "do_verify" => &mut self.do_verify,
            "verify_only" => &mut self.verify_only,
            "fixedbufs" => &mut self.fixedbufs,
            "zero_buffers" => &mut self.zero_buffers,
            "refill_buffers" => &mut self.refill_buffers,
            "scramble_buffers" => &mut self.scramble_buffers,
            "stonewall" | "wait_for_previous" => &mut self.stonewall,
            "new_group" => &mut self.new_group,
            "group_reporting" => &mut self.group_reporting,
            "lat_percentiles" => &mut self.lat_percentiles,
            "buffered" => &mut self.buffered,
            _ => return None,
        })
    }

    pub(super) fn apply(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        if let Some(switch) = self.switch(name) {
            *switch = boolean(value)?;
            return Ok(());
        }
        let units = self.units;
        let text = || value.filter(|it| !it.is_empty()).context("give it a value");
        let number = || units.number(text()?);
        let within = |range| units.within(text()?, range);
        let amount = || units.amount(text()?);
        let limit = || anyhow::Ok(Some(amount()?).filter(|it| *it != Amount::Bytes(0)));
        let block = |text: &str| units.within(text, 1..=MAX_BLOCK_BYTES);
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
            "nrfiles" | "nr_files" => self.nrfiles = Some(number()?),
            "file_service_type" => self.service = service(text()?, units)?,
            "directory" => self.directory = Some(names::directory(text()?)?),
            "filesize" => {
                ensure!(!text()?.contains(['-', ':']), "a range is not supported. Give one size");
                self.filesize = Some(within(1..=i64::MAX as u64)?);
            }
            "size" => self.size = limit()?,
            "io_size" | "io_limit" => self.io_size = limit()?,
            "offset" | "fileoffset" => self.offset = amount()?,
            "offset_increment" => self.offset_increment = amount()?,

            "rw" | "readwrite" => self.pattern = pattern(text()?, units)?,
            "rwmixread" => self.read_percent = within(0..=100)?,
            "rwmixwrite" => self.read_percent = 100 - within(0..=100)?,
            "bs" | "blocksize" => each_direction(text()?, &mut self.bs, block)?,
            "bsrange" | "blocksize_range" => each_direction(text()?, &mut self.bsrange, |text| {
                let (a, b) = text.split_once(['-', ':']).context("give a range, as in 4k-64k")?;
                let (a, b) = (block(a)?, block(b)?);
                Ok(Some(BlockSizes::Range(a.min(b), a.max(b) - a.max(b) % a.min(b))))
            })?,
            "bssplit" => each_direction(text()?, &mut self.bssplit, |text| {
                Ok(Some(BlockSizes::Split(values::shares(text, block)?)))
            })?,
            "blockalign" | "ba" => self.blockalign = Some(block(text()?)?),
            "random_distribution" => self.distribution = distribution(text()?, units)?,
            "randseed" => self.randseed = Some(number()?),
            "fsync" => self.fsync = number()?,
            "fdatasync" => self.fdatasync = number()?,
            "sync" => {
                self.sync = match text()? {
                    "0" | "none" => false,
                    "1" | "sync" | "dsync" => true,
                    _ => bail!("give none, sync or dsync"),
                }
            }
            "verify" => {
                self.verify = text()? != "0";
                let known = !self.verify || listed(CHECKSUMS, text()?);
                ensure!(known, "that method is not supported. Use crc32c or another checksum");
            }

            "iodepth_batch" | "iodepth_batch_submit" => {
                self.iodepth_batch = within(0..=u32::MAX.into())? as usize
            }
            "iodepth" => self.iodepth = within(1..=Queue::CAPACITY as u64)? as usize,
            "numjobs" => self.numjobs = within(1..=4096)? as usize,
            "rate" => each_direction(text()?, &mut self.rate, |it| units.number(it))?,
            "rate_iops" => each_direction(text()?, &mut self.rate_iops, |it| units.number(it))?,
            "cpus_allowed" => self.cpus_allowed = values::cpus(text()?)?,
            "cpus_allowed_policy" => {
                ensure!(listed("shared split", text()?), "give shared or split");
                self.split_cpus = text()? == "split";
            }

            "runtime" | "timeout" => self.runtime = time(text()?)?,
            "ramp_time" => self.ramp_time = time(text()?)?,
            "startdelay" => self.startdelay = time(text()?)?,
            "loops" => self.loops = number()?.max(1),
            "number_ios" => self.number_ios = number()?,
            "percentile_list" => self.percentiles = values::percentiles(text()?)?,

            "direct" => self.buffered = !boolean(value)?,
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
            "continue_on_error" if matches!(value, Some("none" | "0")) => {}
            _ => bail!(
                "that option is not supported, and without it the job may write more, or \
                 elsewhere. Say what it does with the options that --help lists, or use fio"
            ),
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
