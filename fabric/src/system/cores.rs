//! Which cores a thread runs on.
//!
//! The C library's `cpu_set_t` ends at 1024, and the kernel refuses to fill it on a machine that
//! could have more cores than that, as large Power partitions can.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_ulong};
use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

/// Every core's number is below this, the most that Linux can be built for.
pub const LIMIT: usize = 8192;

const WORD_BITS: usize = c_ulong::BITS as usize;

type Mask = [c_ulong; LIMIT / WORD_BITS];

/// The cores on which the calling thread may run.
pub fn allowed() -> io::Result<BTreeSet<usize>> {
    let mut mask: Mask = [0; _];
    // SAFETY: no more than that many bytes are written.
    checked(unsafe { libc::sched_getaffinity(0, size_of::<Mask>(), mask.as_mut_ptr().cast()) })?;
    Ok((0..LIMIT).filter(|it| mask[it / WORD_BITS] >> (it % WORD_BITS) & 1 == 1).collect())
}

/// Keeps the calling thread, and those that it starts, to those of `cores` that it can use. Fails
/// if that is none.
pub fn pin(cores: impl IntoIterator<Item = usize>) -> io::Result<()> {
    let mut mask: Mask = [0; _];
    for core in cores.into_iter().filter(|&core| core < LIMIT) {
        mask[core / WORD_BITS] |= 1 << (core % WORD_BITS);
    }
    // SAFETY: no more than that many bytes are read.
    checked(unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) })
}

/// Makes a thread that a real-time thread has just started an ordinary one, free to run on any core.
/// On its parent's core it would never get a turn while that polls.
pub(crate) fn release_from_real_time(thread: &JoinHandle<()>) {
    let (all, ordinary): (Mask, _) = ([!0; _], libc::sched_param { sched_priority: 0 });
    // SAFETY: the thread is neither joined nor detached, and no more than that many bytes are read.
    unsafe {
        if [libc::SCHED_FIFO, libc::SCHED_RR].contains(&libc::sched_getscheduler(0)) {
            let id = thread.as_pthread_t();
            libc::pthread_setschedparam(id, libc::SCHED_OTHER, &ordinary);
            libc::pthread_setaffinity_np(id, size_of::<Mask>(), all.as_ptr().cast());
        }
    }
}

fn checked(code: c_int) -> io::Result<()> {
    if code < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The cores of a list such as `0,5,8-15`, if it is one.
pub fn listed(text: &str) -> Option<BTreeSet<usize>> {
    let core = |text: &str| text.trim().parse::<usize>().ok().filter(|&it| it < LIMIT);
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        core(first).zip(core(last)).filter(|(first, last)| first <= last)
    };
    let mut ranges: Vec<_> = text.split(',').map(range).collect::<Option<_>>()?;
    // Ranges may overlap, and spelling each out could take minutes.
    ranges.sort_unstable();
    let mut all = BTreeSet::new();
    for (first, last) in ranges {
        all.extend(all.last().map_or(first, |&listed: &usize| first.max(listed + 1))..=last);
    }
    Some(all)
}

#[test]
fn a_thread_runs_where_it_is_pinned() {
    let all = allowed().unwrap();
    for &core in &all {
        pin([core, LIMIT]).unwrap();
        assert_eq!((rustix::thread::sched_getcpu(), allowed().unwrap()), (core, [core].into()));
    }
    assert_eq!(pin([LIMIT]).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    pin(all).unwrap();
}
