//! Running a test again in a process of its own, since a card reads its settings once and a breach
//! aborts it.

use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Resource, Rlimit, setrlimit};

/// Says which of a test's processes this is.
const ROLE: &str = "FARBLOCK_GUARD";

/// Values for the card's variables, each named without `FARBLOCK_CARD_`.
pub type Settings = &'static [(&'static str, &'static str)];

pub const ROCE: Settings = &[("PROFILE", "roce")];
pub const IWARP: Settings = &[("PROFILE", "iwarp")];

/// The calling test again, in `role`.
pub fn again(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ROLE, role);
    command
}

pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Runs `case` in a new process. Gives the signal that ended that, if any, and what it reported.
fn run(settings: Settings, role_name: &str, case: impl FnOnce()) -> Option<(Option<i32>, String)> {
    if let Some(role) = role() {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        if role == role_name {
            case();
            println!("the case has ended");
        }
        return None;
    }
    let network = format!("{}-{:?}", process::id(), thread::current().id());
    let variables = settings.iter().map(|(name, value)| (format!("FARBLOCK_CARD_{name}"), value));
    let mut command = again(role_name);
    let output = command.env("FARBLOCK_CARD_NETWORK", network).envs(variables).output().unwrap();
    let [said, reports] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.signal().is_some() || said.contains("the case has ended"), "{reports}");
    Some((output.status.signal(), reports))
}

/// Expects `case` to be aborted for a breach that is described with `words`.
#[track_caller]
pub fn breaches(settings: Settings, words: &str, case: impl FnOnce()) {
    if let Some((signal, reports)) = run(settings, &format!("{settings:?} {words}"), case) {
        let is_reported = reports.lines().any(|it| it.contains("breach: ") && it.contains(words));
        assert!(is_reported && signal == Some(libc::SIGABRT), "{signal:?}: {reports}");
    }
}

/// Expects `case` to pass, with one fault that is described with `words`.
#[track_caller]
pub fn faults(settings: Settings, words: &str, case: impl FnOnce()) {
    if let Some((signal, reports)) = run(settings, &format!("{settings:?} {words}"), case) {
        let is_reported = reports.contains("fault: ") && reports.contains(words);
        assert!(is_reported && reports.lines().count() == 1 && signal.is_none(), "{reports}");
    }
}

/// Expects `case` to pass with nothing reported.
#[track_caller]
pub fn passes(settings: Settings, case: impl FnOnce()) {
    if let Some(outcome) = run(settings, &format!("{settings:?}"), case) {
        assert_eq!(outcome, (None, String::new()));
    }
}

#[track_caller]
pub fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting");
        thread::sleep(Duration::from_micros(200));
    }
}
