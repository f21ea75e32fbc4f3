//! Programs that write to a mount, and are killed, close the file, or back it up.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{ptr, slice, thread};

use farblock_nvme::nvm::IoOpcode;
use rustix::fs::{Advice, fadvise, sendfile};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::Signal;

use super::{FILE, Site, ended, has_fuse};
use crate::command::{failed, succeeded};
use crate::fake::Fake;
use crate::processes::write;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, noise, wait_until};

/// Starts `program` on the mount's file, and waits until the target has kept it waiting.
fn stuck(site: &Site, program: &str, arguments: &[&str]) -> Child {
    let child = Command::new(program).args(arguments).current_dir(&site.folder).spawn().unwrap();
    let awaited = if program == "dd" { libc::SYS_write } else { libc::SYS_fallocate };
    wait_until("it is in its call", || {
        let call = fs::read_to_string(format!("/proc/{}/syscall", child.id())).unwrap();
        call.starts_with(&format!("{awaited} "))
    });
    child
}

#[test]
fn what_a_killed_caller_had_started_lands_on_no_later_write() {
    if !has_fuse() {
        return;
    }
    let output = format!("of={FILE}");
    let dd = ["if=/dev/zero", &output, "bs=4k", "count=1", "conv=notrunc"];
    for (program, arguments) in [("fallocate", &["-p", "-l", "8M", FILE][..]), ("dd", &dd)] {
        let (target, data) = (Target::new(), noise(1, 4096));
        let relay = Relay::to(&target);
        // A second queue would connect at its first use, and be held before any command.
        let site =
            Site::mounted(&[&relay.url(1), "--deadline=never", "--keep-alive=600", "--queues=1"]);
        site.open().write_all_at(&[1; 4096], 0).unwrap();
        relay.hold();
        let mut caller = stuck(&site, program, arguments);
        // The start of a command's PDU.
        wait_until("it is on its way", || relay.holds(&[4, 0, 72]));
        let stranded = relay.strand();
        caller.kill().unwrap();
        assert_eq!(ended(&mut caller).code(), None);

        succeeded(write(&target.url(1), &[], &data).output().unwrap());
        stranded.release();
        relay.lead_to(&target);
        // It is ordered after whatever the mount still had for that block.
        site.open().write_all_at(&data[..1], 0).unwrap();
        assert_same(&target.drive().contents()[..4096], &data);
    }
}

#[test]
fn a_long_hole_stops_when_its_caller_is_killed() {
    if !has_fuse() {
        return;
    }
    let drive = Drive::new(1, 32 * MIB, 512);
    let (fake, last) = (Fake::serving(&drive), 32 * MIB - 512);
    drive.memory.write(last, &[1; 512]);
    fake.script(|asked, _| {
        if asked.is_io(IoOpcode::WRITE) {
            thread::sleep(Duration::from_millis(50));
        }
    });
    let site = Site::mounted(&[&fake.url(), "--depth=2", "--keep-alive=600"]);
    let mut caller = stuck(&site, "fallocate", &["-p", "-l", "32M", FILE]);
    let writes = || fake.seen(|it| it.is_io(IoOpcode::WRITE)).len();
    wait_until("it has begun", || writes() > 0);
    caller.kill().unwrap();
    ended(&mut caller);
    drive.memory.write(0, &vec![1; 32 * MIB]);
    site.open().write_all_at(&[1; 512], last as u64).unwrap();
    assert_same(&drive.contents(), &vec![1; 32 * MIB]);
    assert!(writes() < 256, "all of it was zeroed");
}

#[test]
fn a_mount_that_is_killed_with_no_write_in_flight_costs_no_wait() {
    if !has_fuse() {
        return;
    }
    let fake = Fake::serving(&Drive::new(1, MIB, 512));
    let mut site = Site::mounted(&[&fake.url(), "--keep-alive=600"]);
    site.open().write_all_at(&[1; 512], 0).unwrap();
    let refusal = site.open().write_all_at(&[1], 0).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    assert!(site.log().contains("--only-writer"), "{}", site.log());
    site.signal(Signal::KILL);
    assert_eq!(site.exit_status(), None);
    succeeded(write(&fake.url(), &[], &[2; 512]).output().unwrap());
}

#[test]
fn two_mounts_of_one_host_share_a_block_without_compare_and_write() {
    if !has_fuse() {
        return;
    }
    let drive = Drive::new(1, MIB, 512);
    let fake = Fake::serving(&drive);
    let sites = [(); 2].map(|()| Site::mounted(&[&fake.url(), "--only-writer"]));
    thread::scope(|scope| {
        for (number, site) in (1..).zip(&sites) {
            let (file, offsets) = (site.open(), (u64::from(number) - 1..512).step_by(2));
            scope.spawn(move || offsets.for_each(|at| file.write_all_at(&[number], at).unwrap()));
        }
    });
    assert_same(&drive.contents()[..512], &[1, 2].repeat(256));
}

#[test]
fn close_fails_if_cached_writes_cannot_be_flushed_and_so_does_the_unmount() {
    if !has_fuse() {
        return;
    }
    let drive = Drive { write_back: true, ..Drive::new(1, MIB, 512) };
    let target = Target::serving(&[(NQN, &[&drive])]);
    let relay = Relay::to(&target);
    let mut site = Site::mounted(&[&relay.url(1), "--deadline=1"]);
    let mut command = Command::new("dd");
    command.args([&format!("of={FILE}"), "bs=4", "conv=notrunc"]).current_dir(&site.folder);
    let mut dd = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    dd.stdin.as_ref().unwrap().write_all(b"data").unwrap();
    wait_until("it waits for more", || {
        let call = fs::read_to_string(format!("/proc/{}/syscall", dd.id())).unwrap();
        drive.contents().starts_with(b"data") && call.starts_with(&format!("{} ", libc::SYS_read))
    });
    relay.cut();
    drop(dd.stdin.take());
    failed(dd.wait_with_output().unwrap(), 1, "Input/output error");
    failed(site.run_on_folder(&["disconnect", "--force"]), 1, "could not be flushed");
    assert_eq!(site.exit_status(), Some(1));
}

#[test]
fn a_backup_that_goes_by_times_is_never_stale_and_an_open_files_times_hold_still() {
    if !has_fuse() {
        return;
    }
    let (drive, backups) = (Drive::new(1, MIB, 512), tempfile::tempdir().unwrap());
    let target = Target::serving(&[(NQN, &[&drive])]);
    let back_up = |site: &Site| {
        let mut copy = Command::new("cp");
        succeeded(
            copy.arg("-pu").arg(site.folder.join(FILE)).arg(backups.path()).output().unwrap(),
        );
        assert_same(&fs::read(backups.path().join(FILE)).unwrap(), &drive.contents());
    };
    for seed in 1..3 {
        let site = Site::mounted(&[&target.url(1)]);
        back_up(&site);
        let file = site.open();
        let modified = || file.metadata().unwrap().modified().unwrap();
        let before = modified();
        file.read_exact_at(&mut [0; 512], 0).unwrap();
        assert_eq!(modified(), before);
        file.write_all_at(&noise(seed, 512), 0).unwrap();
        assert!(modified() > before);
        back_up(&site);
        // As another host would, while it is mounted and while it is not.
        drive.memory.write(512, &noise(seed, 512));
        back_up(&site);
        drive.memory.write(1024, &noise(seed, 512));
    }
}

fn by_sendfile(file: &fs::File) -> Vec<u8> {
    let (copy, mut offset) = (tempfile::NamedTempFile::new().unwrap(), 0);
    while sendfile(&copy, file, Some(&mut offset), MIB).unwrap() > 0 {}
    fs::read(copy).unwrap()
}

/// Some kernels spare `sendfile` the page cache, but none can spare a mapping.
#[expect(unsafe_code)]
fn by_mapping(file: &fs::File) -> Vec<u8> {
    // SAFETY: the kernel picks the address, and nothing writes the file while it is copied.
    unsafe {
        let start =
            mmap(ptr::null_mut(), MIB, ProtFlags::READ, MapFlags::PRIVATE, file, 0).unwrap();
        let copy = slice::from_raw_parts(start.cast::<u8>(), MIB).to_vec();
        munmap(start, MIB).map(|()| copy).unwrap()
    }
}

#[test]
fn what_was_read_through_the_page_cache_hides_no_later_write() {
    if !has_fuse() {
        return;
    }
    let drive = Drive::new(1, MIB, 512);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let site = Site::mounted(&[&target.url(1)]);
    let file = site.open();
    for (seed, read) in (1..).zip([by_sendfile, by_mapping].repeat(2)) {
        fadvise(&file, 0, None, Advice::WillNeed).unwrap();
        read(&file);
        let data = noise(seed, MIB);
        succeeded(write(&target.url(1), &[], &data).output().unwrap());
        // A thread of the mount drops the pages, and it may be kept waiting for a core.
        wait_until("the write is seen", || read(&file) == data);
    }
}

/// The pages of a plain `sendfile` are dropped a moment after it returns. These never use them.
#[test]
fn a_direct_or_reopened_file_and_a_new_mapping_see_a_write_at_once() {
    if !has_fuse() {
        return;
    }
    let drive = Drive::new(1, MIB, 512);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let site = Site::mounted(&[&target.url(1)]);
    let (cached, path) = (site.open(), site.folder.join(FILE));
    let direct = fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
    let reads: [(&str, &dyn Fn() -> Vec<u8>); 3] = [
        ("O_DIRECT", &|| by_sendfile(&direct)),
        ("reopened", &|| by_sendfile(&site.open())),
        ("mapped", &|| by_mapping(&cached)),
    ];
    for (seed, (name, read)) in (1..).zip(reads.repeat(10)) {
        let data = noise(seed, MIB);
        by_sendfile(&cached);
        drive.memory.write(0, &data);
        assert!(read() == data, "{name}: stale data in round {seed}");
    }
}
