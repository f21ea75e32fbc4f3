//! What runs on the host throughout: verified writes through both multipath devices, and a probe
//! that offers writes to each node by itself. It answers one-line requests on a pair of FIFOs.

use std::fs::{self, File};
use std::mem;
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use farblock_tests::data::{Direct, Random, pattern};
use farblock_tests::wait_until;
use serde::{Deserialize, Serialize};

pub const REQUESTS: &str = "/run/requests";
pub const ANSWERS: &str = "/run/answers";

/// The disks of the kernel's host and of `farblock connect`.
pub const DISKS: [&str; 2] = ["/dev/nvme1n1", "/dev/ublkb0"];

/// The kernel's controllers on node1 and node2.
const CONTROLLERS: [&str; 2] = ["/dev/nvme1", "/dev/nvme2"];

const BLOCK_BYTES: usize = 4096;
const WRITERS: usize = 4;
const REGION_BLOCKS: usize = 128;
const ANA_INACCESSIBLE: i32 = 0x302;

/// Emulated nodes need most of their time for the cluster.
const WRITER_REST: Duration = Duration::from_millis(250);
const PROBE_REST: Duration = Duration::from_millis(100);

/// What has happened since the last report.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// I/O that failed, and blocks that did not hold their last acknowledged write.
    pub failures: Vec<String>,
    /// For each disk, the longest that one read or write took.
    pub pauses: [Duration; 2],
    /// For each disk, how many writes were acknowledged.
    pub writes: [u64; 2],
    /// For each node that accepted a probe, when the first was answered and the last was sent. So
    /// it accepted one no later than the first time, and one no sooner than the second.
    pub accepting: [Option<(Duration, Duration)>; 2],
}

impl Report {
    /// Whether each node accepted a write that was sent after the other had accepted one. A single
    /// change of roles cannot do that.
    pub fn both_accepted_writes(&self) -> bool {
        let [Some(one), Some(other)] = self.accepting else { return false };
        one.1 > other.0 && other.1 > one.0
    }
}

#[derive(Default)]
struct Workload {
    report: Mutex<Report>,
    hurry: AtomicBool,
    /// For each writer, whether it is yet to check its whole region.
    must_verify: [AtomicBool; WRITERS],
    accepted: [AtomicU64; 2],
    refused: [AtomicU64; 2],
}

/// Runs until the guest ends.
pub fn serve() -> ! {
    let work: &Workload = Box::leak(Box::default());
    let epoch = Instant::now();
    for writer in 0..WRITERS {
        thread::spawn(move || {
            let Err(failure) = work.rewrite(writer);
            work.report.lock().unwrap().failures.push(format!("{}: {failure}", DISKS[writer % 2]));
        });
    }
    for node in 0..2 {
        thread::spawn(move || work.probe(node, epoch));
    }
    loop {
        let request = fs::read_to_string(REQUESTS).unwrap();
        let mut answer = String::new();
        match Vec::from_iter(request.split_whitespace())[..] {
            ["accepts", node] => wait_for_more(&work.accepted[node.parse::<usize>().unwrap()]),
            ["refuses", node] => wait_for_more(&work.refused[node.parse::<usize>().unwrap()]),
            ["hurry"] => work.hurry(),
            ["report"] => answer = serde_json::to_string(&work.verify()).unwrap(),
            _ => panic!("cannot {request}"),
        }
        fs::write(ANSWERS, answer + "\n").unwrap();
    }
}

/// Waits for the answer to a probe that has not been sent yet.
fn wait_for_more(count: &AtomicU64) {
    let goal = count.load(Relaxed) + 2;
    wait_until("that answer to a probe", || count.load(Relaxed) >= goal);
}

impl Workload {
    /// Writes without rest until the next report. It returns once that is under way.
    fn hurry(&self) {
        self.hurry.store(true, Relaxed);
        let writes = || self.report.lock().unwrap().writes;
        let before = writes();
        wait_until("writes", || writes().iter().zip(before).all(|(now, then)| *now > then + 20));
    }

    fn verify(&self) -> Report {
        self.hurry.store(false, Relaxed);
        self.must_verify.iter().for_each(|flag| flag.store(true, Relaxed));
        wait_until("every writer to check its region", || {
            !self.report.lock().unwrap().failures.is_empty()
                || self.must_verify.iter().all(|flag| !flag.load(Relaxed))
        });
        mem::take(&mut self.report.lock().unwrap())
    }

    /// No two writes have the same contents, and each block is checked before it is written again.
    fn rewrite(&self, writer: usize) -> Result<std::convert::Infallible, String> {
        let (disk, base) = (Direct::open(DISKS[writer % 2]), writer * REGION_BLOCKS * BLOCK_BYTES);
        let mut model = vec![0; REGION_BLOCKS * BLOCK_BYTES];
        let mut random = Random::new(writer as u64);
        let check = |offset: usize, expected: &[u8]| {
            let found = disk.try_read(base + offset, expected.len());
            let same = found.map_err(|error| format!("reading: {error}"))? == expected;
            same.then_some(()).ok_or(format!("a write is lost, at or after byte {}", base + offset))
        };
        loop {
            let verifying = self.must_verify[writer].load(Relaxed);
            let blocks = 1 << random.below(4);
            let offset = random.below(REGION_BLOCKS - blocks + 1) * BLOCK_BYTES;
            let part = &mut model[offset..][..blocks * BLOCK_BYTES];

            let began = Instant::now();
            check(offset, part)?;
            let reading = began.elapsed();
            part.copy_from_slice(&pattern(random.word(), part.len()));
            disk.try_write(base + offset, part).map_err(|error| format!("writing: {error}"))?;
            let took = reading.max(began.elapsed() - reading);

            let mut report = self.report.lock().unwrap();
            report.writes[writer % 2] += 1;
            report.pauses[writer % 2] = took.max(report.pauses[writer % 2]);
            drop(report);
            if verifying {
                check(0, &model)?;
                self.must_verify[writer].store(false, Relaxed);
            }
            if !self.hurry.load(Relaxed) {
                sleep(WRITER_REST);
            }
        }
    }

    fn probe(&self, node: usize, epoch: Instant) {
        let controller = File::open(CONTROLLERS[node]).unwrap();
        loop {
            let sent = epoch.elapsed();
            let status = pass_write(&controller, WRITERS * REGION_BLOCKS + node);
            if status == 0 {
                let answered = epoch.elapsed();
                self.report.lock().unwrap().accepting[node].get_or_insert((answered, sent)).1 =
                    sent;
                self.accepted[node].fetch_add(1, Relaxed);
            } else if status & 0x7ff == ANA_INACCESSIBLE {
                self.refused[node].fetch_add(1, Relaxed);
            }
            sleep(PROBE_REST);
        }
    }
}

/// Sends a Write to this controller, whatever its ANA state. Gives the NVMe status, or -1.
#[expect(unsafe_code)]
fn pass_write(controller: &File, block: usize) -> i32 {
    const NVME_IOCTL_IO_CMD: libc::Ioctl = 0xc048_4e43_u32 as _;
    let data = [0x5a_u8; BLOCK_BYTES];
    let address = data.as_ptr() as u64;
    // Linux's `struct nvme_passthru_cmd`, as little-endian words.
    let mut command = [0_u32; 18];
    (command[0], command[1]) = (0x01, 1);
    (command[6], command[7], command[9]) =
        (address as u32, (address >> 32) as u32, BLOCK_BYTES as u32);
    command[10] = block as u32;
    // SAFETY: the command has the size that the request names, and it and the data outlive the call.
    unsafe { libc::ioctl(controller.as_raw_fd(), NVME_IOCTL_IO_CMD, command.as_mut_ptr()) }
}
