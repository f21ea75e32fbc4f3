//! The guest: a throw-away machine with an RDMA device, an NVMe drive and the kernel's NVMe-oF.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, panic, thread};

use crate::wait::poll;
use crate::{Run, Transport, binaries, repository, run};

/// The guest's address, which its RDMA device serves too.
pub const IP: &str = "192.0.2.1";

/// The guest's NVMe drive: 1 GiB of zeroes, in blocks of 512 bytes.
pub const DRIVE: &str = "/dev/nvme0n1";

/// Both transports.
pub const TRANSPORTS: [Transport; 2] = [Transport::Rdma, Transport::Tcp];

const GUESTS_AT_ONCE: usize = 2;
const GUEST_SECONDS: u64 = 900;

/// The standard port at the guest's address.
pub fn address(transport: Transport) -> String {
    format!("{transport}://{IP}:4420")
}

/// Declares the tests `NAME::rdma` and `NAME::tcp`, each of which runs in a guest of its own.
#[macro_export]
macro_rules! over_each_transport {
    ($(fn $name:ident($transport:ident) $body:block)*) => {$(
        fn $name($transport: $crate::Transport) $body

        mod $name {
            #[test]
            fn rdma() {
                $crate::lab::in_guest(|| super::$name($crate::Transport::Rdma));
            }

            #[test]
            fn tcp() {
                $crate::lab::in_guest(|| super::$name($crate::Transport::Tcp));
            }
        }
    )*};
}

/// Whether this process runs in the guest. Tests destroy [`DRIVE`], so its serial number decides.
pub fn is_guest() -> bool {
    env::var_os("LAB_ADDR").is_some()
        && fs::read_to_string("/sys/class/nvme/nvme0/serial").is_ok_and(|it| it.trim() == "lab0")
}

/// Runs `case` as root in a new guest, by running the calling test again there.
///
/// It must be all that the test does.
pub fn in_guest(case: impl FnOnce()) {
    in_guest_with_linux("6.12", case);
}

/// The same with one of the releases that `tests/lab/kernel` has.
pub fn in_guest_with_linux(release: &str, case: impl FnOnce()) {
    if is_guest() {
        run("dmesg --clear").succeeds();
        if let Err(failure) = panic::catch_unwind(panic::AssertUnwindSafe(case)) {
            let log = run("bash -c").arg("dmesg | tail -n 40").output().text();
            eprintln!("--- the end of the kernel's log\n{log}");
            panic::resume_unwind(failure);
        }
        return;
    }
    assert!(env::var_os("LAB_ADDR").is_none(), "the guest came up without its drive");
    let cache = match &*CACHE {
        Ok(cache) => cache,
        Err(reason) => return cannot_run(reason),
    };
    let guest = Run::new(repository().join("tests/lab/guest"))
        .args(["--kernel", release, "--timeout", &GUEST_SECONDS.to_string(), "env"])
        .arg(format!("{}={}", binaries::VARIABLE, binaries().display()))
        .args(env::var("ASAN_OPTIONS").map(|options| format!("ASAN_OPTIONS={options}")))
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test_name(), "--nocapture"])
        .deadline(Duration::from_secs(GUEST_SECONDS + 60));
    let _turn = take_turn(cache);
    let output = guest.succeeds().text();
    assert!(output.contains("ok. 1 passed"), "the guest ran no test:\n{output}");
    println!("{output}");
}

/// The words that run a Debian package's program of the same name, outside the guest. The package
/// is unpacked into the lab's cache.
pub fn unpacked(program: &str) -> [String; 3] {
    let folder = CACHE.as_ref().unwrap().with_file_name(program);
    Run::new(repository().join("scripts/unpack")).arg(&folder).arg(program).succeeds();
    let usr = folder.join("usr").display().to_string();
    [
        "env".into(),
        format!("LD_LIBRARY_PATH={usr}/lib/x86_64-linux-gnu"),
        format!("{usr}/bin/{program}"),
    ]
}

/// Says that the calling test cannot run on this machine. With `CI` set, that fails it.
pub fn cannot_run(reason: &str) {
    let notice = format!("NOT RUN: {}: {reason}", test_name());
    assert!(env::var_os("CI").is_none(), "{notice}");
    // The test runner hides what `eprintln!` prints, but not this.
    io::stderr().write_all(format!("\n*** {notice}\n").as_bytes()).unwrap();
}

fn test_name() -> String {
    thread::current().name().expect("called on the test's own thread").to_owned()
}

/// The lab's cache, once it is filled, or why it can't be.
static CACHE: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
    if !cfg!(target_arch = "x86_64") {
        return Err("the guest needs an x86-64 machine".into());
    }
    let prepare = Run::new(repository().join("tests/lab/prepare"));
    let output = prepare.deadline(Duration::from_secs(1800)).output();
    if output.status.success() {
        Ok(output.text().into())
    } else {
        Err(format!("the guest could not be set up: {}", output.stderr.trim()))
    }
});

/// Waits for the right to boot a guest. File locks make the limit hold across processes.
fn take_turn(cache: &Path) -> File {
    let turn = |index| {
        let file = File::create(cache.join(format!("turn-{index}"))).unwrap();
        file.try_lock().is_ok().then_some(file)
    };
    poll(Duration::from_secs(3 * 3600), || (0..GUESTS_AT_ONCE).find_map(turn))
        .expect("other guests never ended")
}
