//! Shared mappings.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::{env, thread};

use memmap2::{MmapMut, MmapOptions};

use super::{Site, has_fuse};
use crate::fake::Fake;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, noise, wait_until};

/// The files that a test's second process maps.
const FILES: &str = "FARBLOCK_TEST_MAPPED_FILES";

#[expect(unsafe_code)]
fn map(file: &File) -> std::io::Result<MmapMut> {
    // SAFETY: the tests look only at bytes that nothing else is changing.
    unsafe { MmapOptions::new().map_mut(file) }
}

/// Runs `case`, whose argument has another process do `work` on the files of some mounts, and says
/// whether the kernel allows that. A page fault or an `munmap` here would wait for the target, while
/// it held a lock of this process that the target needs.
fn with_mapper(work: fn(&[File]), case: impl FnOnce(&dyn Fn(&[Site]) -> bool)) {
    if let Some(files) = env::var_os(FILES) {
        let open = |path| File::options().read(true).write(true).open(path).unwrap();
        return work(&Vec::from_iter(env::split_paths(&files).map(open)));
    }
    let run = |sites: &[Site]| {
        let mut mapper = Command::new(env::current_exe().unwrap());
        mapper.args(["--exact", thread::current().name().unwrap()]);
        mapper.env(FILES, env::join_paths(sites.iter().map(Site::file)).unwrap());
        let report = String::from_utf8(mapper.output().unwrap().stdout).unwrap();
        assert!(report.contains(" 1 passed"), "{report}");
    };
    if has_fuse() {
        case(&|sites| has_shared_mappings(&sites[0]).then(|| run(sites)).is_some());
    }
}

/// Linux has had them for files with direct I/O since 6.6. Before that, the mount must say so.
fn has_shared_mappings(site: &Site) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version = Vec::from_iter(release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()));
    let has_them = version >= vec![6, 6];
    assert_eq!(site.log().contains("Use Linux 6.6 or later"), !has_them, "{}", site.log());
    has_them
}

/// Has two hosts mount a new drive, and runs the mapper on both.
fn on_two_hosts(bytes: usize, block_bytes: u32, run: &dyn Fn(&[Site]) -> bool) {
    let drive = Drive::new(1, bytes, block_bytes);
    let target = Target::serving(&[(NQN, &[&drive])]);
    run(&[(); 2].map(|()| Site::mounted(&[&target.url(1)])));
}

fn contents(file: &File) -> Vec<u8> {
    let mut data = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut data, 0).unwrap();
    data
}

#[test]
fn a_shared_mapping_is_read_and_written_and_sees_other_writers() {
    let work = |files: &[File]| {
        let (mut mapping, data) = (map(&files[0]).unwrap(), noise(1, 4 * MIB + 512));
        mapping.copy_from_slice(&data);
        mapping.flush().unwrap();
        assert_same(&contents(&files[1]), &data);

        mapping[5] = !data[5];
        let mut read = [0];
        files[0].read_exact_at(&mut read, 5).unwrap();
        files[0].write_all_at(b"local", 100).unwrap();
        assert_eq!((read[0], &mapping[100..105]), (!data[5], &b"local"[..]));
        files[1].write_all_at(b"remote", 200).unwrap();
        wait_until("the other host's write is seen", || {
            std::hint::black_box(&mapping)[200..206] == *b"remote"
        });
    };
    with_mapper(work, |run| on_two_hosts(4 * MIB + 512, 512, run));
}

#[test]
fn two_hosts_that_map_the_same_pages_keep_each_others_bytes() {
    let work = |files: &[File]| {
        let mut mappings = Vec::from_iter(files.iter().map(|file| map(file).unwrap()));
        for round in 1..=5 {
            thread::scope(|scope| {
                for (own, mapping) in mappings.iter_mut().enumerate() {
                    scope.spawn(move || {
                        let bytes = mapping.iter_mut().skip(own).step_by(2);
                        bytes.for_each(|it| *it = 2 * round + own as u8);
                        mapping.flush().unwrap();
                    });
                }
            });
            assert_same(&contents(&files[0]), &[2 * round, 2 * round + 1].repeat(MIB / 8));
        }
    };
    with_mapper(work, |run| {
        [4096, 16384].into_iter().for_each(|block_bytes| on_two_hosts(MIB / 4, block_bytes, run));
    });
}

#[test]
fn a_program_cannot_run_far_ahead_of_its_writeback() {
    let work = |files: &[File]| {
        let mut mapping = map(&files[0]).unwrap();
        mapping.chunks_mut(4096).for_each(|page| page[0] = 1);
        let written = contents(&files[1]).chunks(4096).filter(|page| page[0] == 1).count() * 4096;
        assert!(written >= 8 * MIB, "{written}");
    };
    with_mapper(work, |run| on_two_hosts(24 * MIB, 4096, run));
}

#[test]
fn without_compare_and_write_only_a_sole_writer_has_shared_mappings() {
    fn change(bytes: &mut [u8]) {
        for (at, data) in [(10, noise(1, 3)), (5000, noise(2, 20_000)), (MIB - 1, vec![1])] {
            bytes[at..][..data.len()].copy_from_slice(&data);
        }
    }
    let work = |files: &[File]| {
        let mut mapping = map(&files[0]).unwrap();
        change(&mut mapping);
        mapping.flush().unwrap();
    };
    with_mapper(work, |run| {
        let (drive, mut expected) = (Drive::new(1, MIB, 4096), vec![0; MIB]);
        let fake = Fake::serving(&drive);
        let shared = Site::mounted(&[&fake.url()]);
        assert_eq!(map(&shared.open()).unwrap_err().raw_os_error(), Some(libc::ENODEV));
        assert!(shared.log().contains("--claim or --only-writer"), "{}", shared.log());

        if run(&[Site::mounted(&[&fake.url(), "--only-writer"])]) {
            change(&mut expected);
            assert_same(&drive.contents(), &expected);
        }
    });
}
