//! What is measured.

use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    Memory,
    /// With O_DIRECT.
    File,
}

#[derive(Clone, Copy)]
pub struct Work {
    /// As fio and SPDK both name it.
    pub pattern: &'static str,
    pub bytes: usize,
    pub depth: usize,
    pub digests: bool,
    pub backend: Backend,
}

impl Work {
    fn new(pattern: &'static str, kib: usize, depth: usize) -> Self {
        Self { pattern, bytes: kib << 10, depth, digests: false, backend: Backend::Memory }
    }

    pub fn writes(&self) -> bool {
        self.pattern.ends_with("write")
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = if self.backend == Backend::File { "file" } else { "memory" };
        write!(f, "{}K {}, depth {}, {backend}", self.bytes >> 10, self.pattern, self.depth)?;
        f.write_str(if self.digests { ", digests" } else { "" })
    }
}

pub fn over_tcp() -> Vec<Work> {
    let small = [Work::new("randread", 4, 128), Work::new("randwrite", 4, 128)];
    let others =
        [Work::new("randread", 4, 1), Work::new("read", 128, 32), Work::new("write", 128, 32)];
    let digested = small.map(|work| Work { digests: true, ..work });
    let on_file = small.map(|work| Work { backend: Backend::File, ..work });
    [&small[..], &digested, &others, &on_file].concat()
}

pub fn over_rdma() -> Vec<Work> {
    vec![Work::new("randread", 4, 32), Work::new("randwrite", 4, 32)]
}

/// The outcome of one run.
#[derive(Clone, Copy)]
pub struct Sample {
    pub iops: f64,
    pub p99_micros: Option<f64>,
}
