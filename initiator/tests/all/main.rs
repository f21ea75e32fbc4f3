//! The library, the command and the mount, against a target in this process on loopback.

mod api;
#[cfg(feature = "cli")]
mod command;
mod model;
#[cfg(feature = "cli")]
mod mount;
mod relay;
mod streams;
mod target;

use std::thread;
use std::time::{Duration, Instant};

use farblock::{Host, Namespace, Options, blocking};

const HOST: &str = "nqn.2026-12.org.example:host";
const MIB: usize = 1 << 20;

/// The longest that anything which should happen may take.
const PATIENCE: Duration = Duration::from_secs(60);

fn options() -> Options {
    Options::new().host(Host::from_nqn(HOST.parse().unwrap())).queues(3).deadline(Some(PATIENCE))
}

fn connect(url: &str, options: &Options) -> Namespace {
    blocking::Namespace::connect_with(&[url.parse().unwrap()], options).unwrap().into()
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Compares without printing megabytes.
#[track_caller]
fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "lengths");
    let first_difference = actual.iter().zip(expected).position(|(a, b)| a != b);
    assert_eq!(first_difference, None, "the bytes differ");
}

#[track_caller]
fn wait_until(what: &str, mut happened: impl FnMut() -> bool) {
    let limit = Instant::now() + PATIENCE;
    while !happened() {
        assert!(Instant::now() < limit, "never happened: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}
