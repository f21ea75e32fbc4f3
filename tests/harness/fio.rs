//! fio, as an independent check of data. It is installed only in the guest, and unpacked outside.

use std::path::Path;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use crate::{Run, binaries, lab, repository, run};

/// Debian's fio, in the guest or outside.
pub fn fio() -> Run {
    static COMMAND: LazyLock<[String; 3]> = LazyLock::new(|| lab::unpacked_from("fio", "fio"));
    if lab::is_guest() {
        return Run::new("fio");
    }
    let [env, libraries, program] = &*COMMAND;
    let ceph = libraries.split_once('=').unwrap().1.to_owned() + "/ceph";
    Run::new(env).arg(format!("{libraries}:{ceph}")).arg(program)
}

/// Farblock's engine for that fio. In the guest, it is the one that was built before.
pub fn fio_engine(temporary: &str) -> String {
    let folder = Path::new(temporary).join("fio-engine");
    static BUILT: OnceLock<()> = OnceLock::new();
    if !lab::is_guest() {
        BUILT.get_or_init(|| {
            let build = Run::new(repository().join("initiator/fio/build")).env("CFLAGS", "-Werror");
            build.arg(binaries().join("libfarblock_c.so")).arg(&folder).succeeds();
        });
    }
    format!("--ioengine={}/farblock.so", folder.display())
}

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
