//! The card's own thread, which listens to its peers and works while the program does not poll.

use std::mem::MaybeUninit;
use std::sync::Once;
use std::time::Duration;
use std::{ptr, thread};

use crate::{cm, commands, completion_queue, waker};

/// How often it looks at queue pairs that are waiting for a time, or for a receive.
const TICK: Duration = Duration::from_millis(1);

/// Starts the thread, unless it is running.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        waker::open();
        commands::open();
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // The thread inherits a full mask, so that it takes none of the program's signals.
        // SAFETY: each set is written before it is read.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        }
        let builder = thread::Builder::new().name("rdma-card".into());
        builder.spawn(|| run()).expect("the card needs a thread");
        // SAFETY: as above.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    });
}

/// Its C calling convention makes a panic abort the process.
extern "C" fn run() {
    loop {
        let again = completion_queue::progress_all();
        for token in waker::sleep(again.then_some(TICK)) {
            if token == commands::TOKEN { commands::obey() } else { cm::socket_ready(token) }
        }
    }
}
