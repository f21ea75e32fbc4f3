//! What the operating system knows: the date, the terminal, and a thread's CPUs and use of them.

use std::mem;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use farblock_fabric::cores;

/// What a thread has cost.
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
        // SAFETY: the structure is all integers, and the call only fills it.
        let usage = unsafe {
            let mut usage = mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        let span =
            |time: libc::timeval| Duration::new(time.tv_sec as _, time.tv_usec as u32 * 1000);
        Self {
            user: span(usage.ru_utime),
            system: span(usage.ru_stime),
            switches: (usage.ru_nvcsw + usage.ru_nivcsw) as u64,
            major_faults: usage.ru_majflt as u64,
            minor_faults: usage.ru_minflt as u64,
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

/// Keeps the calling thread to `cpus`.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let remedy = "cpus_allowed names a CPU that this process cannot use. See `lscpu`";
    cores::pin(cpus.iter().copied()).ok().context(remedy)?;
    ensure!(cores::allowed()? == cpus.iter().copied().collect(), remedy);
    Ok(())
}

/// The width of the standard error, if it is a terminal that knows it.
pub fn terminal_columns() -> Option<usize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the call only fills the structure, and on failure leaves it alone.
    unsafe { libc::ioctl(libc::STDERR_FILENO, libc::TIOCGWINSZ, &raw mut size) };
    (size.ws_col > 0).then_some(size.ws_col.into())
}

pub fn memory_bytes() -> usize {
    let machine = rustix::system::sysinfo();
    machine.totalram as usize * machine.mem_unit as usize
}

pub fn since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// A time since the epoch as fio writes it, in the local zone.
pub fn date(time: Duration) -> String {
    let (seconds, mut text) = (time.as_secs() as _, [0u8; 64]);
    // SAFETY: zeroes are a valid `tm`, and `strftime` is told the size of `text`.
    let length = unsafe {
        let mut parts = mem::zeroed();
        libc::localtime_r(&seconds, &mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), c"%a %b %e %T %Y".as_ptr(), &parts)
    };
    String::from_utf8_lossy(&text[..length]).into()
}
