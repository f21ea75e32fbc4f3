//! Questions to the operating system: the date, the terminal, the machine, placement and resource usage.

use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use farblock_fabric::cores;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::{TimeVal, TimeValLike};
use time::OffsetDateTime;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub user: Duration,
    pub system: Duration,
    pub switches: u64,
    pub major_faults: u64,
    pub minor_faults: u64,
}

impl Usage {
    pub fn of_this_thread() -> Self {
        let usage = getrusage(UsageWho::RUSAGE_THREAD).expect("every thread has its usage");
        let span = |time: TimeVal| Duration::from_micros(time.num_microseconds() as u64);
        Self {
            user: span(usage.user_time()),
            system: span(usage.system_time()),
            switches: (usage.voluntary_context_switches() + usage.involuntary_context_switches())
                as u64,
            major_faults: usage.major_page_faults() as u64,
            minor_faults: usage.minor_page_faults() as u64,
        }
    }

    /// Adds what was used between two readings.
    pub fn add(&mut self, from: Self, to: Self) {
        self.user += to.user.saturating_sub(from.user);
        self.system += to.system.saturating_sub(from.system);
        self.switches += to.switches - from.switches;
        self.major_faults += to.major_faults - from.major_faults;
        self.minor_faults += to.minor_faults - from.minor_faults;
    }
}

pub fn pin(cpus: &[usize]) -> Result<()> {
    let remedy = "cpus_allowed or its kin names a CPU that this process cannot use. See `lscpu`";
    cores::pin(cpus.iter().copied()).ok().context(remedy)?;
    ensure!(cores::allowed()? == cpus.iter().copied().collect(), remedy);
    Ok(())
}

/// The CPUs of some NUMA nodes.
pub fn cpus_of_nodes(nodes: &[usize]) -> Result<Vec<usize>> {
    let mut cpus = Vec::new();
    for node in nodes {
        let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"));
        let list = list.with_context(|| format!("there is no NUMA node {node}. See `lscpu`"))?;
        cpus.extend(cores::listed(list.trim()).into_iter().flatten());
    }
    Ok(cpus)
}

#[derive(Clone, Debug)]
pub struct MemoryPolicy {
    /// An `MPOL_` constant.
    pub mode: i32,
    pub nodes: Vec<usize>,
}

impl MemoryPolicy {
    /// Has the calling thread's new pages placed so.
    #[expect(unsafe_code)]
    pub fn apply(&self) -> Result<()> {
        let mut mask = vec![0u64; self.nodes.iter().max().map_or(1, |last| last / 64 + 1)];
        self.nodes.iter().for_each(|node| mask[node / 64] |= 1 << (node % 64));
        // SAFETY: the kernel reads one bit fewer than it is told, which is all of the mask.
        let status = unsafe {
            libc::syscall(libc::SYS_set_mempolicy, self.mode, mask.as_ptr(), mask.len() * 64 + 1)
        };
        let error = io::Error::last_os_error();
        ensure!(status == 0, "cannot set numa_mem_policy: {error}. See `lscpu` for the nodes");
        Ok(())
    }
}

/// The idle time and the whole time so far, of all CPUs together and then of each.
pub fn cpu_times() -> Vec<(u64, u64)> {
    let text = fs::read_to_string("/proc/stat").unwrap_or_default();
    let times = |line: &str| {
        let ticks = line.split_whitespace().skip(1).take(8).map(|it| it.parse().unwrap_or(0));
        let ticks: Vec<u64> = ticks.collect();
        (ticks.iter().skip(3).take(2).sum(), ticks.iter().sum())
    };
    text.lines().filter(|line| line.starts_with("cpu")).map(times).collect()
}

/// Its name, processors, memory and kernel.
pub fn machine() -> String {
    let (text, names) = (fs::read_to_string("/proc/cpuinfo"), rustix::system::uname());
    let mut fields = text.iter().flat_map(|it| it.lines()).filter_map(|it| it.split_once(':'));
    let model = fields.find(|(key, _)| matches!(key.trim(), "model name" | "cpu"));
    let [name, kind, kernel] =
        [names.nodename(), names.machine(), names.release()].map(|it| it.to_string_lossy());
    let (model, cpus) = (model.map_or(&*kind, |it| it.1.trim()), cpu_times().len().max(2) - 1);
    let gib = memory_bytes() as f64 / f64::from(1 << 30);
    format!("{name} · {cpus} CPUs, {model} · {gib:.1} GiB · Linux {kernel}")
}

/// The width of standard error, if it is a terminal that reports one.
pub fn terminal_columns() -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(io::stderr()).ok()?;
    (size.ws_col > 0).then_some(size.ws_col.into())
}

pub fn memory_bytes() -> usize {
    let machine = rustix::system::sysinfo();
    machine.totalram as usize * machine.mem_unit as usize
}

/// A time as fio writes it.
pub fn date(time: OffsetDateTime) -> String {
    let (weekday, month) = (time.weekday().to_string(), time.month().to_string());
    let (day, (hour, minute, second), year) = (time.day(), time.to_hms(), time.year());
    format!("{weekday:.3} {month:.3} {day:2} {hour:02}:{minute:02}:{second:02} {year}")
}

#[test]
fn a_date_is_written_as_ctime_writes_it() {
    let time = OffsetDateTime::from_unix_timestamp(1_000_000_000).unwrap();
    assert_eq!(date(time), "Sun Sep  9 01:46:40 2001");
}
