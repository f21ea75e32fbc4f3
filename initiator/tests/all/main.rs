//! The library, the command and the mount, against a target in this process on loopback.

mod api;
mod authentication;
#[cfg(feature = "cli")]
mod claims;
#[cfg(feature = "cli")]
mod command;
#[cfg(feature = "cli")]
mod doctor;
mod durability;
mod fake;
mod fencing;
#[cfg(feature = "cli")]
mod following;
mod forks;
#[cfg(feature = "cli")]
mod keys;
mod memory;
mod misbehaviour;
mod model;
#[cfg(feature = "cli")]
mod mount;
mod multipath;
#[cfg(feature = "cli")]
mod processes;
mod reconnection;
mod referrals;
mod relay;
mod reservations;
#[cfg(feature = "cli")]
mod scale;
mod sharing;
#[cfg(feature = "cli")]
mod short_names;
#[cfg(feature = "cli")]
mod sparse;
mod streams;
mod target;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farblock::{Error, Host, Namespace, Options, blocking};

const HOST: &str = "nqn.2026-12.org.example:host";
const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// The longest that anything which should happen may take.
const TIMEOUT: Duration = Duration::from_secs(60);

fn options() -> Options {
    let host = Host::from_nqn(HOST.parse().unwrap());
    // The fake target has no compare-and-write.
    Options::new().host(host).queues(3).deadline(Some(TIMEOUT)).only_writer(true)
}

/// The options of the host with this number.
fn host(number: u8) -> Options {
    options().host(Host::from_id([number; 16])).queues(1)
}

fn connect(url: &str, options: &Options) -> Namespace {
    connect_by(&[url.into()], options)
}

fn connect_by(urls: &[String], options: &Options) -> Namespace {
    try_connect_by(urls, options).unwrap()
}

/// For a keep-alive under 2 s, which can run out during the connection on a busy machine.
fn connect_with_one_retry(urls: &[String], options: &Options) -> Namespace {
    match try_connect_by(urls, options) {
        Err(Error::Unreachable { .. }) => connect_by(urls, options),
        connected => connected.unwrap(),
    }
}

fn try_connect_by(urls: &[String], options: &Options) -> Result<Namespace, Error> {
    let paths = Vec::from_iter(urls.iter().map(|url| url.parse().unwrap()));
    blocking::Namespace::connect_with(&paths, options).map(Into::into)
}

/// Runs a future to its end, which must come within [`TIMEOUT`].
#[track_caller]
fn finish<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let (mut future, limit) = (pin!(future), Instant::now() + TIMEOUT);
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome;
        }
        thread::park_timeout(limit.checked_duration_since(Instant::now()).expect("it hangs"));
    }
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
    let limit = Instant::now() + TIMEOUT;
    while !happened() {
        assert!(Instant::now() < limit, "never happened: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}
