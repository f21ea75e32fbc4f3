//! Questions to the operating system: the date, the terminal, CPU affinity and resource usage.

use std::io;
use std::time::Duration;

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
    let remedy = "cpus_allowed names a CPU that this process cannot use. See `lscpu`";
    cores::pin(cpus.iter().copied()).ok().context(remedy)?;
    ensure!(cores::allowed()? == cpus.iter().copied().collect(), remedy);
    Ok(())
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
