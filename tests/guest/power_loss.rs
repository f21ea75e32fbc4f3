//! Whether all that hosts were promised would outlast a loss of power.

use farblock_tests::data::{Direct, Random, pattern};
use farblock_tests::{KIB, MIB, Scratch, Serve, Transport, WriteLog, kernel, lab, run, sh};

const DRIVE_BYTES: usize = 10 * MIB;

const BLOCK_BYTES: usize = 4 * KIB;

const BLOCKS: usize = 64;

/// For each block, what it was last promised to hold, and then all that was written to it since.
type Model = Vec<Vec<Vec<u8>>>;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Write,
    Zero,
    Copy,
    ForcedWrite,
    ForcedZero,
    ForcedCopy,
    Flush,
}

/// The kernel's host, which sets a mark whenever it has been promised something.
struct Writer<'a> {
    disk: String,
    log: &'a WriteLog,
    writes_through: bool,
    random: Random,
    model: Model,
    marks: Vec<Model>,
}

impl Writer<'_> {
    fn take(&mut self, step: Step) {
        use Step::*;
        let forced = matches!(step, ForcedWrite | ForcedZero | ForcedCopy);
        let nvme = |line: String| {
            let flag = if forced { "--force-unit-access" } else { "" };
            run(format!("nvme {line} {flag} {}", self.disk))
        };
        // Blocks that hold data, so that losing a change always shows. The others are still holes.
        let used = (0..BLOCKS).filter(|&it| self.model[it].last().unwrap() != &[0; BLOCK_BYTES]);
        let used = Vec::from_iter(used);
        let (start, data) = match step {
            Write | ForcedWrite => {
                let data = pattern(self.random.word(), (2 + self.random.below(7)) * BLOCK_BYTES);
                let start = self.random.below(BLOCKS - 8);
                if forced {
                    let (less_one, bytes) = (data.len() / BLOCK_BYTES - 1, data.len());
                    nvme(format!("write -s {start} -c {less_one} -z {bytes}"))
                        .input(&data)
                        .succeeds();
                } else {
                    Direct::open(&self.disk).write(start * BLOCK_BYTES, &data);
                }
                (start, data)
            }
            Zero | ForcedZero => {
                nvme(format!("write-zeroes -s {} -c 0", used[0])).succeeds();
                (used[0], vec![0; BLOCK_BYTES])
            }
            Copy | ForcedCopy => {
                let (from, to) = (used[0], used[used.len() - 1] + 1);
                nvme(format!("copy --sdlba={to} --slbs={from} --blocks=0")).succeeds();
                (to, self.model[from].last().unwrap().clone())
            }
            Flush => {
                nvme("flush".into()).succeeds();
                self.model.iter_mut().for_each(|versions| _ = versions.drain(..versions.len() - 1));
                (0, Vec::new())
            }
        };
        let is_promised = forced || self.writes_through || step == Flush;
        for (versions, block) in self.model[start..].iter_mut().zip(data.chunks(BLOCK_BYTES)) {
            versions.retain(|_| !is_promised);
            versions.push(block.to_vec());
        }
        if is_promised {
            self.log.mark(self.marks.len());
            self.marks.push(self.model.clone());
        }
    }
}

/// The file in an image of ext4, once its journal has been replayed.
fn recover_file(image: &[u8]) -> Vec<u8> {
    let scratch = Scratch::new();
    let (image, folder) = (scratch.file("image", image), scratch.folder("ext4"));
    sh(format!("mount -t ext4 -o loop {image} {folder}; cat {folder}/disk; umount {folder}")).stdout
}

/// Writes, then goes on with the flushes lost, and expects only the latter to break promises.
fn keeps_its_promises(on_ext4: bool, mode: &str) {
    use Step::*;
    let (scratch, bytes) = (Scratch::new(), BLOCKS * BLOCK_BYTES);
    Direct::open(lab::DRIVE).write(0, &vec![0; bytes]);
    if on_ext4 {
        let options = "-qF -b 4096 -E lazy_itable_init=0,lazy_journal_init=0";
        sh(format!("mkfs.ext4 {options} {} {}K", lab::DRIVE, DRIVE_BYTES / KIB));
    }
    let (log, folder) = (WriteLog::start(DRIVE_BYTES), scratch.folder("ext4"));
    let place = if on_ext4 {
        // No periodic commit may do the target's work for it.
        sh(format!("mount -o commit=900 {} {folder}", log.path));
        format!("path = '{folder}/disk'\nsize = {bytes}")
    } else {
        format!("path = '{}'", log.path)
    };
    let keys = format!("{place}\nblock_size = {BLOCK_BYTES}\nwrite_cache = '{mode}'");
    let mut target = Serve::namespace(&keys).start();
    let host = kernel::Host::connect(target.address(Transport::Rdma));
    let mut writer = Writer {
        disk: host.disk(1),
        log: &log,
        writes_through: mode == "through",
        random: Random::new(1),
        model: vec![vec![vec![0; BLOCK_BYTES]]; BLOCKS],
        marks: Vec::new(),
    };
    let steps: &[Step] = match mode {
        "through" => &[Write, Write, Zero, Write, Copy, Write, Write],
        _ => &[
            Write,
            Write,
            Flush,
            Write,
            ForcedWrite,
            ForcedZero,
            ForcedCopy,
            Zero,
            Copy,
            Write,
            Flush,
            ForcedWrite,
        ],
    };
    steps.iter().for_each(|&step| writer.take(step));
    let honest = writer.marks.len();
    log.lose_flushes();
    [Write, Flush].into_iter().for_each(|step| writer.take(step));
    let marks = writer.marks;
    drop(host);
    target.stop();
    if on_ext4 {
        sh(format!("umount {folder}"));
    }

    let mut kept = Vec::new();
    log.replay(|mark, image| {
        let found = if on_ext4 { recover_file(image) } else { image[..bytes].to_vec() };
        assert_eq!((mark, found.len()), (kept.len(), bytes));
        let mut blocks = found.chunks(BLOCK_BYTES).zip(&marks[mark]);
        kept.push(blocks.all(|(block, versions)| versions.iter().any(|it| it == block)));
    });
    let expected = Vec::from_iter((0..marks.len()).map(|mark| mark < honest));
    assert_eq!(kept, expected, "the marks with every promise kept, in write-{mode}, {place}");
}

#[test]
#[ignore = "make test-guest"]
fn replaying_to_every_mark_shows_all_that_was_promised() {
    lab::in_guest(|| {
        sh("modprobe loop");
        for on_ext4 in [false, true] {
            keeps_its_promises(on_ext4, "through");
            keeps_its_promises(on_ext4, "back");
        }
    });
}
