//! The guest: a throw-away machine with an RDMA device, an NVMe drive and the kernel's NVMe-oF.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs, panic, thread};

use crate::{Guest, Outcome, Run, Transport, binaries, repository, run};

/// The guest's address, which its RDMA device serves too.
pub const IP: &str = "192.0.2.1";

/// The guest's NVMe drive: 1 GiB of zeroes, in blocks of 512 bytes.
pub const DRIVE: &str = "/dev/nvme0n1";

/// Both transports.
pub const TRANSPORTS: [Transport; 2] = [Transport::Rdma, Transport::Tcp];

/// How long one case may take, with the boot of its guest.
const CASE_DEADLINE: Duration = Duration::from_secs(900);

/// The standard port at the guest's address.
pub fn address(transport: Transport) -> String {
    format!("{transport}://{IP}:4420")
}

/// Declares the tests `NAME::rdma` and `NAME::tcp`, which `make test-guest` runs in the guest.
#[macro_export]
macro_rules! over_each_transport {
    ($(fn $name:ident($transport:ident) $body:block)*) => {$(
        fn $name($transport: $crate::Transport) $body

        mod $name {
            #[test]
            #[ignore = "make test-guest"]
            fn rdma() {
                $crate::lab::in_guest(|| super::$name($crate::Transport::Rdma));
            }

            #[test]
            #[ignore = "make test-guest"]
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

/// Whether this machine can boot a guest. If not, the calling test has been reported as not run.
pub fn is_available() -> bool {
    CACHE.as_ref().inspect_err(|reason| cannot_run(reason)).is_ok()
}

/// Runs `case` as root in a guest, by running the calling test again there. It must be all that
/// the test does.
///
/// The guest may have run other cases, but nothing of them is left. It has Linux 6.12, unless
/// `LAB_KERNEL` names another release.
pub fn in_guest(case: impl FnOnce()) {
    in_guest_with_linux(env::var("LAB_KERNEL").as_deref().unwrap_or("6.12"), case);
}

/// Like [`in_guest`], with one of the releases that `tests/lab/kernel` has.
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
    if !is_available() {
        return;
    }
    let (command, mut guest) = (command_for_this_test(), Guest::take(release));
    let outcome = guest.run(&command, CASE_DEADLINE);
    guest.give_back();
    match outcome {
        Outcome::Ended { status: 0, output } => {
            assert!(output.contains("ok. 1 passed"), "the guest ran no test:\n{output}");
            println!("{output}");
        }
        Outcome::Ended { output, .. } => panic!("the case failed in the guest:\n{output}"),
        Outcome::Lost { log } => panic!("the guest crashed, or the case never ended:\n{log}"),
    }
}

/// The shell command that runs the calling test alone, with the same programs.
fn command_for_this_test() -> String {
    let mut words = vec![format!("{}={}", binaries::VARIABLE, binaries().display())];
    words.push(format!("{CACHE_VARIABLE}={}", cache().display()));
    words.extend(env::var("ASAN_OPTIONS").map(|options| format!("ASAN_OPTIONS={options}")));
    words.extend([env::current_exe().unwrap().display().to_string(), test_name()]);
    let quoted = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    format!("env {} --exact --include-ignored --nocapture", Vec::from_iter(quoted).join(" "))
}

/// The words that run a Debian package's program of the same name, outside the guest. The package
/// is unpacked into the lab's cache.
pub fn unpacked(program: &str) -> [String; 3] {
    unpacked_from(program, program)
}

/// The same for a program that is not named after its package.
pub fn unpacked_from(package: &str, program: &str) -> [String; 3] {
    let usr = unpack(&[package]).join("usr").display().to_string();
    [
        "env".into(),
        format!("LD_LIBRARY_PATH={usr}/lib/x86_64-linux-gnu"),
        format!("{usr}/bin/{program}"),
    ]
}

/// Unpacks Debian's packages into the lab's cache, and gives their root. The guest cannot do
/// that, and finds what was unpacked before it started.
pub fn unpack(packages: &[&str]) -> PathBuf {
    let folder = cache().with_file_name(packages[0]);
    if is_guest() {
        return folder;
    }
    let unpack = Run::new(repository().join("scripts/unpack")).arg(&folder).args(packages);
    unpack.deadline(Duration::from_secs(900)).succeeds();
    folder
}

/// Says that the calling test cannot run on this machine. With `CI` set, that fails it.
pub fn cannot_run(reason: &str) {
    let notice = format!("NOT RUN: {}: {reason}", test_name());
    assert!(env::var_os("CI").is_none(), "{notice}");
    // The test runner hides what `eprintln!` prints, but not this.
    io::stderr().write_all(format!("\n*** {notice}\n").as_bytes()).unwrap();
}

pub(crate) fn test_name() -> String {
    thread::current().name().expect("called on the test's own thread").to_owned()
}

/// Tells a test that is run again, in the guest or with no network, where the filled cache is.
pub(crate) const CACHE_VARIABLE: &str = "FARBLOCK_LAB_CACHE";

pub(crate) fn cache() -> PathBuf {
    CACHE.clone().unwrap()
}

/// The lab's cache, once it is filled, or why it can't be.
pub(crate) static CACHE: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
    if let Some(cache) = env::var_os(CACHE_VARIABLE) {
        return Ok(cache.into());
    } else if !cfg!(target_arch = "x86_64") {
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
