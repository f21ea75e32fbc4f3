//! Guests that stay up from one case to the next.
//!
//! A boot takes longer than most cases. So each guest runs `tests/lab/cases`, which isolates a case,
//! cleans up after it, and reports whether the kernel is as it was at boot. If it is not, or the case
//! has failed or hung, the guest is stopped and the next case gets a new one.

use std::fs::{self, File};
use std::io::{PipeWriter, Write, pipe};
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::{Pid, kill_process};
use tempfile::TempPath;

use crate::wait::poll;
use crate::{Process, Run, Signal, lab, repository};

/// How many guests the machine runs at once, over all processes.
const MAX_GUESTS: usize = 2;

/// How long a guest may live. This ends one that hangs after its test process has been killed.
const MAX_LIFETIME: Duration = Duration::from_secs(3 * 3600);

/// How long cleaning up may take before a new guest is the better choice.
const CLEANUP_DEADLINE: Duration = Duration::from_secs(60);

/// The lines of `tests/lab/cases` that follow a case's output, and the report on its cleanup.
const STATUS_MARK: &str = "\nlab: the case ended with status ";
const CLEANUP_MARK: &str = "lab: the guest is ";

/// What `tests/lab/guest` says when it boots again after a fault of the emulator's.
const REBOOT_NOTICE: &str = "Starting again.";

/// Guests that wait for a case. Each powers off when this process ends, since its input ends too.
static IDLE: Mutex<Vec<Guest>> = Mutex::new(Vec::new());

/// How a case ended.
#[derive(Debug)]
pub enum Outcome {
    /// It ran to its end.
    Ended {
        /// Its exit status.
        status: u8,
        /// Its standard output and standard error.
        output: String,
    },
    /// It ran out of time, or the guest crashed.
    Lost {
        /// Its output until then, and the end of the guest's console.
        log: String,
    },
}

/// A running guest. Dropping it stops it.
pub struct Guest {
    release: String,
    process: Process,
    input: PipeWriter,
    pid_file: TempPath,
    is_reusable: bool,
    /// A lock on one of [`MAX_GUESTS`] files.
    _permit: File,
}

impl Guest {
    /// An idle guest with this release of Linux, or a new one as soon as there is room.
    pub fn take(release: &str) -> Self {
        let find = || {
            let mut idle = IDLE.lock().unwrap();
            if let Some(index) = idle.iter().position(|guest| guest.release == release) {
                return Some(idle.swap_remove(index));
            }
            let permit = try_permit();
            if permit.is_none() {
                // A guest with another release makes room.
                idle.pop();
            }
            Some(Self::boot(release, permit?))
        };
        poll(MAX_LIFETIME, find).expect("other guests never ended")
    }

    /// Keeps it for another case if it is reusable, and stops it otherwise.
    pub fn give_back(self) {
        if self.is_reusable {
            IDLE.lock().unwrap().push(self);
        }
    }

    /// Whether every case so far has passed, and has left the kernel as it was at boot.
    pub fn is_reusable(&self) -> bool {
        self.is_reusable
    }

    fn boot(release: &str, permit: File) -> Self {
        let (reader, input) = pipe().unwrap();
        let pid_file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let process = Run::new(repository().join("tests/lab/guest"))
            .args(["--kernel", release, "--timeout", &MAX_LIFETIME.as_secs().to_string()])
            .args(["--stdin", "--pid-file"])
            .arg(&pid_file)
            .arg(repository().join("tests/lab/cases"))
            .input_from(OwnedFd::from(reader).into())
            .spawn();
        let release = release.to_owned();
        Self { release, process, input, pid_file, is_reusable: true, _permit: permit }
    }

    /// Runs a Bash script as one case, every step of which must succeed, and cleans up after it.
    pub fn run(&mut self, script: &str, deadline: Duration) -> Outcome {
        assert!(self.is_reusable, "an earlier case has changed this guest");
        self.is_reusable = false;
        let start = self.process.stdout().len();
        let Some((output, status)) = self.send_and_wait(script, start, deadline) else {
            self.stop();
            return Outcome::Lost { log: self.output_from(start) + &self.process.log() };
        };
        if status == 0 {
            self.wait_for_cleanup(start);
        }
        Outcome::Ended { status, output }
    }

    /// Gives the case's output and exit status, or `None` if it never ends.
    fn send_and_wait(
        &mut self,
        script: &str,
        start: usize,
        deadline: Duration,
    ) -> Option<(String, u8)> {
        let mut sent_after_reboots = None;
        poll(deadline, || {
            let is_running = self.process.is_running();
            let reboots = Some(self.process.log().matches(REBOOT_NOTICE).count());
            if reboots != sent_after_reboots {
                // This fails only if the guest has ended, which the next poll finds.
                _ = write!(self.input, "{script}\0");
                sent_after_reboots = reboots;
            }
            let ended = split_at_status(&self.output_from(start));
            (ended.is_some() || !is_running).then_some(ended)
        })?
    }

    fn wait_for_cleanup(&mut self, start: usize) {
        let report = poll(CLEANUP_DEADLINE, || {
            let output = self.output_from(start);
            let (_, report) = output.split_once(STATUS_MARK)?.1.split_once('\n')?;
            (report.contains(CLEANUP_MARK) && report.ends_with('\n')).then(|| report.to_owned())
        });
        let report = report.unwrap_or_else(|| "lab: the cleanup never ended\n".into());
        self.is_reusable = report.ends_with(&format!("{CLEANUP_MARK}clean\n"));
        print!("{report}");
    }

    fn output_from(&self, start: usize) -> String {
        String::from_utf8_lossy(&self.process.stdout()[start..]).into_owned()
    }

    /// Ends the emulator. Its script then writes the end of the console to its log.
    fn stop(&mut self) {
        poll(Duration::from_secs(30), || {
            if !self.process.is_running() {
                return Some(());
            }
            let pid = fs::read_to_string(&self.pid_file).ok()?;
            _ = kill_process(Pid::from_raw(pid.trim().parse().ok()?)?, Signal::TERM);
            None
        });
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A case's output and exit status, once both have arrived.
fn split_at_status(text: &str) -> Option<(String, u8)> {
    let (output, rest) = text.split_once(STATUS_MARK)?;
    Some((output.to_owned(), rest.split_once('\n')?.0.parse().unwrap()))
}

/// The right to boot a guest, if there is room. File locks make the limit hold across processes.
fn try_permit() -> Option<File> {
    (0..MAX_GUESTS).find_map(|index| {
        let cache = lab::CACHE.as_ref().unwrap();
        let file = File::create(cache.join(format!("turn-{index}"))).unwrap();
        file.try_lock().is_ok().then_some(file)
    })
}
