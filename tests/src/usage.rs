//! What a process has of the machine.

use std::fs;

use crate::{KIB, Process};

impl Process {
    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    /// The bytes on one line of its `/proc/PID/status`, such as `VmRSS`.
    pub fn memory(&self, key: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        KIB * line.expect(key).trim_end_matches("kB").trim().parse::<usize>().unwrap()
    }

    /// Waits until one line of its log has all of `words`.
    #[track_caller]
    pub fn logs(&mut self, words: &[&str]) {
        let has_them = |line: &str| words.iter().all(|word| line.contains(word));
        self.wait_for_log(|log| log.lines().any(has_them).then_some(()));
    }
}
