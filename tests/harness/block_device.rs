//! `farblock connect`, in the guest.

use std::fs;

use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::kernel::disk_attribute;
use crate::{Process, Run, Signal, binaries, farblock, lab, wait_until};

/// A block device, and the process that serves it. Both last until the case ends.
pub struct BlockDevice {
    /// Its path.
    pub path: String,
    /// The command that has returned. The serving process goes on writing to its log.
    command: Process,
    line: String,
    pid: Pid,
}

impl BlockDevice {
    /// Connects. `line` has the namespaces and any options.
    #[track_caller]
    pub fn connect(line: &str) -> Self {
        assert!(lab::is_guest());
        let mut command = farblock(format!("connect {line}")).spawn();
        let path = command.wait().exited(0).text();
        let pid = listed(&path).expect("it is listed")["pid"].as_i64().expect("it answers");
        Self { path, command, line: line.into(), pid: Pid::from_raw(pid as i32).unwrap() }
    }

    /// Runs the same command again, and expects the same device.
    #[track_caller]
    pub fn connect_again(&mut self) {
        let again = Self::connect(&self.line);
        assert_eq!(again.path, self.path);
        *self = again;
    }

    /// The serving process's ID.
    pub fn pid(&self) -> i32 {
        self.pid.as_raw_nonzero().get()
    }

    /// Sends the serving process a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid, signal).unwrap();
    }

    /// Waits until the serving process has logged these words.
    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        wait_until(words, || self.command.log().contains(words));
    }

    /// What `farblock list --json` says of it.
    #[track_caller]
    pub fn listed(&self) -> Value {
        listed(&self.path).expect("it is listed")
    }

    /// One of its attributes in sysfs.
    #[track_caller]
    pub fn attribute(&self, name: &str) -> String {
        disk_attribute(&self.path, name)
    }

    /// Waits until the kernel has at least this many of its writes under way.
    #[track_caller]
    pub fn wait_for_writes_in_flight(&self, count: usize) {
        wait_until("writes in flight", || {
            self.attribute("inflight").split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
                >= count
        });
    }

    /// `farblock disconnect`.
    pub fn disconnect(&self) -> Run {
        program().args(["disconnect", &self.path])
    }

    /// Waits until the serving process has ended, and expects no trace of the device.
    #[track_caller]
    pub fn assert_gone(&self) {
        wait_until("the serving process to end", || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.pid()));
            let status = fs::read_to_string(format!("/proc/{}/status", self.pid()));
            threads.map_or(0, Iterator::count) <= 1
                && status.map_or(true, |it| it.contains("zombie"))
        });
        for path in [self.path.clone(), self.path.replace("ublkb", "ublkc")] {
            assert!(!fs::exists(&path).unwrap(), "{path} is still there");
        }
        assert_eq!(listed(&self.path), None);
    }
}

fn program() -> Run {
    Run::new(binaries().join("farblock"))
}

fn listed(path: &str) -> Option<Value> {
    let list = program().args(["list", "--json"]).succeeds().json();
    list["attachments"].as_array().unwrap().iter().find(|it| it["path"] == path).cloned()
}
