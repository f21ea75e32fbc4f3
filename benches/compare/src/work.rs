//! What is measured.

use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    Memory,
    /// With O_DIRECT.
    File,
}

/// What a workload compares.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contest {
    /// Farblock beside other targets and initiators.
    Peers,
    /// Farblock beside SPDK, with TLS at both ends.
    Tls,
    /// The async API beside the polled one.
    Apis,
    /// C and Python beside the polled API.
    Bindings,
    /// fio with Farblock's engine, beside `farblock-bench` and fio's engine that does nothing.
    Engine,
    /// Writes to SPDK that wait for a flush, beside those that don't.
    Flushes,
    /// The mount beside a FUSE file system that does nothing.
    Fuse,
    /// A target with many idle connections beside one with none.
    Crowd,
    /// Many hosts' queues under a reservation, beside one queue.
    Queues,
    /// `farblock-bench` beside fio, with no fabric.
    Local,
}

#[derive(Clone, Copy)]
pub struct Work {
    /// As fio and SPDK both name it.
    pub pattern: &'static str,
    pub bytes: usize,
    pub depth: usize,
    pub digests: bool,
    pub backend: Backend,
    pub contest: Contest,
}

impl Work {
    pub fn new(pattern: &'static str, kib: usize, depth: usize) -> Self {
        Self {
            pattern,
            bytes: kib << 10,
            depth,
            digests: false,
            backend: Backend::Memory,
            contest: Contest::Peers,
        }
    }

    pub fn writes(&self) -> bool {
        self.pattern.ends_with("write")
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = if self.backend == Backend::File { "file" } else { "memory" };
        let (size, unit) =
            if self.bytes < 1024 { (self.bytes, "B") } else { (self.bytes >> 10, "K") };
        write!(f, "{size}{unit} {}, depth {}, {backend}", self.pattern, self.depth)?;
        f.write_str(match self.contest {
            Contest::Peers if self.digests => ", digests",
            Contest::Peers => "",
            Contest::Tls => ", TLS",
            Contest::Apis => ", APIs",
            Contest::Bindings => ", bindings",
            Contest::Engine => ", engine",
            Contest::Flushes => ", flushes",
            Contest::Fuse => ", FUSE",
            Contest::Crowd => ", crowd",
            Contest::Queues => ", queues",
            Contest::Local => ", local",
        })
    }
}

pub fn over_tcp() -> Vec<Work> {
    let small = [Work::new("randread", 4, 128), Work::new("randwrite", 4, 128)];
    let others =
        [Work::new("randread", 4, 1), Work::new("read", 128, 32), Work::new("write", 128, 32)];
    let digested = small.map(|work| Work { digests: true, ..work });
    let on_file = small.map(|work| Work { backend: Backend::File, ..work });
    let as_contest = |contest| small.map(|work| Work { contest, ..work });
    let (apis, fuse, crowd) =
        (as_contest(Contest::Apis), as_contest(Contest::Fuse), as_contest(Contest::Crowd));
    let local = [&small[..], &others].concat().into_iter();
    let local = Vec::from_iter(local.map(|work| Work {
        backend: Backend::File,
        contest: Contest::Local,
        ..work
    }));
    let flushes = |backend| {
        [1, 128].map(|depth| Work {
            backend,
            contest: Contest::Flushes,
            ..Work::new("randwrite", 4, depth)
        })
    };
    let flushes = [flushes(Backend::Memory), flushes(Backend::File)].concat();
    [
        &small[..],
        &digested,
        &others,
        &[small[0], small[1], others[1], others[2]]
            .map(|work| Work { contest: Contest::Tls, ..work }),
        &apis,
        &bindings(),
        &as_contest(Contest::Engine),
        &fuse,
        &crowd[..1],
        &on_file,
        &local,
        &flushes,
    ]
    .concat()
}

fn bindings() -> [Work; 4] {
    [("randread", 4, 128), ("randwrite", 4, 128), ("randread", 1024, 1), ("randread", 1024, 16)]
        .map(|(pattern, kib, depth)| Work {
            contest: Contest::Bindings,
            ..Work::new(pattern, kib, depth)
        })
}

pub fn over_rdma() -> Vec<Work> {
    let reads = Work::new("randread", 4, 32);
    vec![reads, Work::new("randwrite", 4, 32), Work { contest: Contest::Crowd, ..reads }]
}

pub fn on_the_stand_in() -> Vec<Work> {
    let small = [Work::new("randread", 4, 128), Work::new("randwrite", 4, 128)];
    let as_contest = |contest| small.map(|work| Work { contest, ..work });
    [
        &small.map(|work| Work { bytes: 512, ..work })[..],
        &small,
        &[Work::new("randread", 4, 1)],
        &as_contest(Contest::Queues),
        &as_contest(Contest::Apis),
        &bindings(),
        &as_contest(Contest::Engine),
        &as_contest(Contest::Fuse),
        &small.map(|work| Work { backend: Backend::File, ..work }),
    ]
    .concat()
}

/// The outcome of one run.
#[derive(Clone, Copy)]
pub struct Sample {
    pub iops: f64,
    pub p99_micros: Option<f64>,
}
