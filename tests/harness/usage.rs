//! The descriptors, memory and log of a running process.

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

    /// The bytes of its private, writable mappings: first the data, then the small thread stacks.
    pub fn data_and_small_stacks(&self) -> [usize; 2] {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.id())).unwrap();
        let (mut totals, mut follows_guard) = ([0; 2], false);
        for line in maps.lines() {
            let fields = Vec::from_iter(line.split(['-', ' ']).take(2));
            let [start, end] = [0, 1].map(|at| usize::from_str_radix(fields[at], 16).unwrap());
            let (bytes, rights) = (end - start, line.split(' ').nth(1).unwrap());
            if rights == "rw-p" {
                totals[usize::from(follows_guard && bytes <= 256 * KIB)] += bytes;
            }
            follows_guard = rights == "---p" && bytes == 4 * KIB;
        }
        totals
    }

    /// Waits until one line of its log has all of `words`.
    #[track_caller]
    pub fn logs(&mut self, words: &[&str]) {
        let has_them = |line: &str| words.iter().all(|word| line.contains(word));
        self.wait_for_log(|log| log.lines().any(has_them).then_some(()));
    }
}
