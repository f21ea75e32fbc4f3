//! fio, as an independent check of data. It is installed only in the guest.

use std::time::Duration;

use crate::{Run, run};

/// A job that writes at random with checksums, and then reads everything back.
pub struct Fio {
    options: String,
}

impl Fio {
    /// A job with these further options, such as `--size=8M --bs=4k --iodepth=16`.
    pub fn new(options: &str) -> Self {
        Self { options: options.to_owned() }
    }

    /// Writes to `path`, and verifies it there.
    #[track_caller]
    pub fn write_and_verify(&self, path: &str) {
        let report = self.command(path).succeeds().json();
        let bytes = |direction: &str| report["jobs"][0][direction]["io_bytes"].as_u64().unwrap();
        assert!(bytes("write") > 0 && bytes("read") == bytes("write"), "{report:#}");
    }

    /// Verifies that `path` holds what the job wrote, perhaps by another way.
    #[track_caller]
    pub fn verify(&self, path: &str) {
        let report = self.command(path).arg("--verify_only").succeeds().json();
        assert!(report["jobs"][0]["read"]["io_bytes"].as_u64().unwrap() > 0, "{report:#}");
    }

    /// The command that runs the job on `path`.
    pub fn command(&self, path: &str) -> Run {
        run("fio --name=verify --output-format=json --ioengine=libaio --direct=1 --rw=randwrite")
            .args(["--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0"])
            .args(["--allow_file_create=0", "--fallocate=none"])
            .arg(format!("--filename={}", path.replace(':', r"\:")))
            .args(self.options.split_whitespace())
            .deadline(Duration::from_secs(600))
    }
}
