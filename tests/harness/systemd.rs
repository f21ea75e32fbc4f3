//! Debian's systemd in the guest, as the first process of a PID namespace.
//!
//! The test stays outside. So it can boot, power off, and look at what a shutdown has left, for
//! less than the cost of another guest.

use std::{fs, thread};

use crate::{Output, Process, Run, lab, repository, run, wait_for};

/// A system that has booted. `tests/lab/systemd` says what it runs.
pub struct Systemd {
    outer: Process,
    pid: String,
}

impl Systemd {
    /// Boots, and waits for the services that are enabled.
    #[track_caller]
    pub fn boot() -> Self {
        assert!(lab::is_guest());
        let mut outer = Run::new(repository().join("tests/lab/systemd")).spawn();
        let children = format!("/proc/{0}/task/{0}/children", outer.id());
        let pid = wait_for("systemd to listen", || {
            assert!(outer.is_running(), "systemd has ended");
            let pid = fs::read_to_string(&children).ok()?.trim().to_owned();
            fs::exists(format!("/proc/{pid}/root/run/systemd/private")).ok()?.then_some(pid)
        });
        let system = Self { outer, pid };
        system.sh("systemctl start multi-user.target remote-fs.target");
        system
    }

    /// A Bash script that runs in the system, and ends at the first step that fails.
    pub fn run(&self, script: impl AsRef<str>) -> Run {
        run(format!("nsenter --target {} --mount --pid --cgroup bash -euo pipefail -c", self.pid))
            .arg(script.as_ref())
            .env("PATH", "/usr/sbin:/usr/bin")
            .env("LC_ALL", "C")
    }

    /// Runs such a script, every step of which must succeed.
    #[track_caller]
    pub fn sh(&self, script: impl AsRef<str>) -> Output {
        self.run(script).succeeds()
    }

    /// The values of one property, of the units with these names, with spaces between them.
    #[track_caller]
    pub fn show(&self, units: &str, property: &str) -> String {
        let values = self.sh(format!("systemctl show --value --property {property} {units}"));
        Vec::from_iter(values.text().split_whitespace()).join(" ")
    }

    /// Whether the system has this file, which may be on one of its own mounts.
    pub fn has(&self, path: &str) -> bool {
        fs::exists(format!("/proc/{}/root{path}", self.pid)).unwrap()
    }

    /// Shuts down in order, and gives the log of this boot.
    #[track_caller]
    pub fn power_off(mut self) -> String {
        // SIGRTMIN+4 starts poweroff.target.
        run("bash -c").arg(format!("kill -s RTMIN+4 {}", self.pid)).succeeds();
        self.outer.wait();
        journal()
    }
}

impl Drop for Systemd {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the journal\n{}", journal());
        }
    }
}

fn journal() -> String {
    run("journalctl --directory /var/log/journal --output short-monotonic").output().text()
}
