//! Running programs, or a whole test, on the stand-in RDMA card of `tests/card`.
//!
//! Whatever the card reports fails the test, unless the test has called [`expect_faults`] for it.

// It calls the card's hooks.
#![expect(unsafe_code)]

use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::LazyLock;
use std::{env, fs, thread};

use libloading::{Library, Symbol};

use crate::{DEADLINE, Process, Run, Scratch, binaries, lab, wait_until};

/// Any free port at an address of the first of the two devices. The second has 127.1.0.0/16.
pub const ADDRESS: &str = "rdma://127.0.0.1:0";

const LOG_VARIABLE: &str = "FARBLOCK_CARD_LOG";

const JOURNAL_VARIABLE: &str = "FARBLOCK_CARD_JOURNAL";

/// The threads that poll, on which the card lets no call block.
const POLLERS: &str = "worker- farblock-io farblock-admin farblock-ublk";

/// A kind of card. `tests/card/src/profile.rs` says what each does.
#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[expect(missing_docs, reason = "the others are named after their makes")]
pub enum Profile {
    /// It shares receives, and a sender waits for one.
    Roce,
    /// It shares no receives, and the peer can write to the destination of an RDMA READ.
    Iwarp,
    ConnectxIb,
    ConnectxRoce,
    Broadcom,
    /// A Broadcom under another vendor's ID.
    Rebranded,
    E810Roce,
    E810Iwarp,
    Chelsio,
    MarvellRoce,
    MarvellIwarp,
}

/// A network of cards that no other test can reach. Dropping it expects nothing to be reported.
pub struct Card {
    profile: Profile,
    folder: Scratch,
}

impl Card {
    /// Makes a network whose cards are all of one kind.
    pub fn new(profile: Profile) -> Self {
        // Cargo builds a dependency's shared library beside the test.
        let library = env::current_exe().unwrap().with_file_name("libfarblock_card.so");
        assert!(library.exists(), "{} is missing", library.display());
        let folder = Scratch::new();
        for name in ["librdmacm.so.1", "libibverbs.so.1"] {
            symlink(&library, folder.path(name)).unwrap();
        }
        folder.file("log", "");
        folder.file("journal", "");
        Self { profile, folder }
    }

    /// Gives `program`, and whatever it starts, a card on this network in place of rdma-core.
    pub fn plug(&self, program: Run) -> Run {
        let folder = self.folder.path("");
        let network = folder.trim_end_matches('/').rsplit('/').next().unwrap();
        program
            .env("LD_LIBRARY_PATH", &folder)
            .env("FARBLOCK_CARD_PROFILE", self.profile.to_string())
            .env("FARBLOCK_CARD_DEVICES", "2")
            .env("FARBLOCK_CARD_POLLERS", POLLERS)
            .env(JOURNAL_VARIABLE, self.folder.path("journal"))
            .env("FARBLOCK_CARD_NETWORK", network)
            .env("FARBLOCK_CARD_CHECKS", "on")
            .env("FARBLOCK_CARD_PAYLOAD", "on")
            .env(LOG_VARIABLE, self.folder.path("log"))
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let reports = fs::read_to_string(self.folder.path("log")).unwrap();
        if !reports.is_empty() {
            eprintln!("--- what the RDMA card has reported\n{reports}");
            assert!(thread::panicking(), "the RDMA card has reported a breach or a fault");
        }
    }
}

/// Whether this process is a test that runs on the card.
pub fn is_plugged() -> bool {
    env::var_os(LOG_VARIABLE).is_some()
}

/// Runs `case` on a card, by running the calling test again. It must be all that the test does.
///
/// There [`Serve`](crate::Serve) listens on RDMA as well as on TCP.
pub fn run(profile: Profile, case: impl FnOnce()) {
    if is_plugged() {
        return case();
    }
    let test = Run::new(env::current_exe().unwrap())
        .args(["--exact", &lab::test_name(), "--include-ignored", "--nocapture"])
        .env(binaries::VARIABLE, binaries())
        // The test's own deadlines come first, so that it cleans up and says what it waited for.
        .deadline(5 * DEADLINE);
    let card = Card::new(profile);
    let output = card.plug(test).succeeds().text();
    assert!(output.contains("ok. 1 passed"), "no test ran on the card:\n{output}");
}

/// Declares a test `NAME::CARD` for each make of card.
#[macro_export]
macro_rules! on_each_card {
    ($(fn $name:ident() $body:block)*) => {$(
        fn $name() $body

        $crate::on_each_card!(
            $name: connectx_ib ConnectxIb, connectx_roce ConnectxRoce, broadcom Broadcom,
            e810_roce E810Roce, e810_iwarp E810Iwarp, chelsio Chelsio, marvell_roce MarvellRoce,
            marvell_iwarp MarvellIwarp
        );
    )*};
    ($name:ident: $($test:ident $profile:ident),*) => {
        mod $name {$(
            #[test]
            fn $test() {
                $crate::card::run($crate::card::Profile::$profile, super::$name);
            }
        )*}
    };
}

/// Expects the cards of this test to have refused one request for each of `reasons`, in that
/// order, and to have reported nothing else. Those reports then no longer fail the test.
#[track_caller]
pub fn expect_faults(reasons: &[&str]) {
    let log = env::var(LOG_VARIABLE).expect("the test runs on the card");
    let reports = fs::read_to_string(&log).unwrap();
    let is_expected =
        |(line, reason): (&str, &&str)| line.contains("fault: ") && line.contains(reason);
    assert!(
        reports.lines().count() == reasons.len() && reports.lines().zip(reasons).all(is_expected),
        "expected faults for {reasons:?}, but the card has reported:\n{reports}"
    );
    fs::write(log, "").unwrap();
}

/// Like [`expect_faults`] for any number of one `reason`, where timing decides if there is a fault.
pub fn allow_faults(reason: &str) {
    let log = env::var(LOG_VARIABLE).expect("the test runs on the card");
    expect_faults(&vec![reason; fs::read_to_string(log).unwrap().lines().count()]);
}

/// One of the functions of `tests/card/src/api/hooks.rs`, in this process's card.
///
/// # Safety
/// `F` must be its type.
unsafe fn hook<F>(name: &str) -> Symbol<'static, F> {
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
        assert!(is_plugged(), "the test does not run on the card");
        // SAFETY: the card has no initialisers.
        unsafe { Library::new("librdmacm.so.1") }.unwrap()
    });
    // SAFETY: the caller vouches for the type.
    unsafe { LIBRARY.get(name) }.unwrap()
}

/// Makes peers' RDMA READs of this process wait, as on a slow link, or lets them go on.
pub fn hold_reads(holds: bool) {
    // SAFETY: that is its type.
    let hold = unsafe { hook::<extern "C" fn(bool)>("farblock_card_hold_reads") };
    hold(holds);
}

/// Waits until [`hold_reads`] has held an RDMA READ.
#[track_caller]
pub fn wait_for_held_read() {
    // SAFETY: that is its type.
    let has_held = unsafe { hook::<extern "C" fn() -> bool>("farblock_card_has_held_read") };
    wait_until("an RDMA READ to be held", || has_held());
}

/// How many regions of `length` bytes this process has, and the remote key of one.
pub fn regions_of(length: usize) -> (usize, u32) {
    // SAFETY: that is its type.
    let find =
        unsafe { hook::<extern "C" fn(usize, &mut u32) -> usize>("farblock_card_find_regions") };
    let mut key = 0;
    (find(length, &mut key), key)
}

/// The remote key of this process's region of `length` bytes. There must be at most one.
pub fn remote_key_of_region(length: usize) -> Option<u32> {
    let (count, key) = regions_of(length);
    assert!(count <= 1, "{count} regions have {length} bytes");
    (count == 1).then_some(key)
}

/// How many of this process's regions lack relaxed ordering.
pub fn strictly_ordered_regions() -> usize {
    // SAFETY: that is its type.
    let count =
        unsafe { hook::<extern "C" fn() -> usize>("farblock_card_strictly_ordered_regions") };
    count()
}

/// What the card of a process has noted.
pub fn journal_of(process: u32) -> Vec<String> {
    let all = fs::read_to_string(env::var(JOURNAL_VARIABLE).unwrap()).unwrap();
    let start = format!("{process} ");
    all.lines().filter_map(|line| Some(line.strip_prefix(&start)?.to_owned())).collect()
}

/// Sends a line to the card of a process, and waits until it has obeyed.
#[track_caller]
pub fn tell(process: u32, line: &str) {
    let name = format!("farblock-card/{}/{process}", env::var("FARBLOCK_CARD_NETWORK").unwrap());
    let obeyed = || journal_of(process).iter().filter(|it| it.starts_with("obeyed")).count();
    let (to, before) = (SocketAddr::from_abstract_name(name).unwrap(), obeyed());
    UnixDatagram::unbound().unwrap().send_to_addr(line.as_bytes(), &to).unwrap();
    wait_until("the card to obey", || obeyed() > before);
}

impl Process {
    /// What its card has noted, as `tests/card/src/report.rs` describes.
    pub fn card_journal(&self) -> Vec<String> {
        journal_of(self.id())
    }

    /// Does something to its card, such as `down 1`. `tests/card/src/commands.rs` has the lines.
    #[track_caller]
    pub fn tell_card(&self, line: &str) {
        tell(self.id(), line);
    }

    /// How many connections its card has. Each has one mapping of shared memory.
    pub fn rdma_connections(&self) -> usize {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.id())).unwrap();
        maps.matches("/memfd:farblock-card").count()
    }
}
