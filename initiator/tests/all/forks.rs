//! A forked child and its parent's handles.

use std::panic::{AssertUnwindSafe, catch_unwind};

use farblock::polled::{Operation, Subsystem};
use farblock::{Error, Memory};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::target::Target;
use crate::{assert_same, connect, finish, noise, options, wait_until};

/// Runs `case` in a child, which gets a copy of `inherited` and drops that.
#[expect(unsafe_code)]
fn in_child<T>(inherited: T, case: impl FnOnce(T)) -> T {
    // SAFETY: the child runs only the library, which allows that, and then exits at once.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let has_failed = catch_unwind(AssertUnwindSafe(|| case(inherited))).is_err();
        // SAFETY: as above.
        unsafe { libc::_exit(has_failed.into()) }
    };
    wait_until("the child ends", || {
        let ended = waitpid(Some(child), WaitOptions::NOHANG).unwrap();
        ended.inspect(|(_, status)| assert_eq!(status.exit_status(), Some(0))).is_some()
    });
    inherited
}

#[test]
fn a_child_gets_errors_from_its_parents_handles_and_can_connect_afresh() {
    let target = Target::new();
    let (url, data) = (target.url(1), noise(1, 4096));
    let disk = connect(&url, &options());
    finish(disk.write_at(0, "parent")).unwrap();
    let (subsystem, _) = Subsystem::locate(&[url.parse().unwrap()], &options()).unwrap();
    let mut queue = subsystem.queue().unwrap();
    queue.submit(1, Operation::ReadInto { offset: 0, memory: vec![Memory::new([0; 4096])] }, 1);

    let (disk, _, mut queue) =
        in_child((disk, subsystem, queue), |(disk, subsystem, mut queue)| {
            assert!(matches!(finish(disk.read_at(0, 1)), Err(Error::Forked)));
            assert!(matches!(disk.info(), Err(Error::Forked)) && disk.paths().is_empty());
            assert!(matches!(subsystem.queue(), Err(Error::Forked)));
            let buffer = queue.buffer(4096).unwrap();
            queue.submit(1, Operation::Read { offset: 0, buffer }, 2);
            queue.wait(None);
            let ended = Vec::from_iter(std::iter::from_fn(|| queue.completion()));
            assert!(
                ended.len() == 2 && ended.iter().all(|it| matches!(it.result, Err(Error::Forked)))
            );
            disk.close();
            finish(connect(&url, &options()).write_at(4096, data.clone())).unwrap();
        });

    assert_same(&finish(disk.read_at(4096, 4096)).unwrap(), &data);
    wait_until("the parent's read ends", || {
        queue.poll();
        queue.completion().inspect(|read| assert!(read.memory[0].starts_with(b"parent"))).is_some()
    });
    assert_eq!(disk.path_counters()[0].1.reconnections, 0);
}
