//! Shared mappings.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;

use memmap2::{MmapMut, MmapOptions};

use super::{Site, has_fuse};
use crate::fake::Fake;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, noise, wait_until};

#[expect(unsafe_code)]
fn map(file: &File) -> std::io::Result<MmapMut> {
    // SAFETY: the tests look only at bytes that nothing else is changing.
    unsafe { MmapOptions::new().map_mut(file) }
}

/// Linux has had them for files with direct I/O since 6.6. Before that, the mount must say so.
fn has_shared_mappings(site: &Site) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version = Vec::from_iter(release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()));
    let has_them = version >= vec![6, 6];
    assert_eq!(site.log().contains("Use Linux 6.6 or later"), !has_them, "{}", site.log());
    has_them
}

#[test]
fn a_shared_mapping_is_read_and_written_and_sees_other_writers() {
    if !has_fuse() {
        return;
    }
    let drive = Drive::new(1, 4 * MIB + 512, 512);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let site = Site::mounted(&[&target.url(1)]);
    if has_shared_mappings(&site) {
        let (file, data) = (site.open(), noise(1, 4 * MIB + 512));
        let mut mapping = map(&file).unwrap();
        mapping.copy_from_slice(&data);
        mapping.flush().unwrap();
        assert_same(&drive.contents(), &data);

        mapping[5] = !data[5];
        let mut read = [0];
        file.read_exact_at(&mut read, 5).unwrap();
        file.write_all_at(b"local", 100).unwrap();
        assert_eq!((read[0], &mapping[100..105]), (!data[5], &b"local"[..]));
        drive.memory.write(200, b"remote");
        wait_until("the other host's write is seen", || {
            std::hint::black_box(&mapping)[200..206] == *b"remote"
        });
    }
}

#[test]
fn two_hosts_that_map_the_same_pages_keep_each_others_bytes() {
    if !has_fuse() {
        return;
    }
    for block_bytes in [4096, 16384] {
        keep_each_others_bytes(block_bytes);
    }
}

fn keep_each_others_bytes(block_bytes: u32) {
    let drive = Drive::new(1, MIB / 4, block_bytes);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let sites = [(); 2].map(|()| Site::mounted(&[&target.url(1)]));
    if has_shared_mappings(&sites[0]) {
        let mut mappings = sites.each_ref().map(|site| map(&site.open()).unwrap());
        for round in 1..=5 {
            thread::scope(|scope| {
                for (own, mapping) in mappings.iter_mut().enumerate() {
                    scope.spawn(move || {
                        mapping
                            .iter_mut()
                            .skip(own)
                            .step_by(2)
                            .for_each(|it| *it = 2 * round + own as u8);
                        mapping.flush().unwrap();
                    });
                }
            });
            assert_same(&drive.contents(), &[2 * round, 2 * round + 1].repeat(MIB / 8));
        }
    }
}

#[test]
fn a_program_cannot_run_far_ahead_of_its_writeback() {
    if !has_fuse() {
        return;
    }
    let drive = Drive::new(1, 24 * MIB, 4096);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let site = Site::mounted(&[&target.url(1)]);
    if has_shared_mappings(&site) {
        let mut mapping = map(&site.open()).unwrap();
        mapping.chunks_mut(4096).for_each(|page| page[0] = 1);
        let written = drive.contents().chunks(4096).filter(|page| page[0] == 1).count() * 4096;
        assert!(written >= 8 * MIB, "{written}");
    }
}

#[test]
fn without_compare_and_write_only_a_sole_writer_has_shared_mappings() {
    if !has_fuse() {
        return;
    }
    let drive = Drive::new(1, MIB, 4096);
    let fake = Fake::serving(&drive);
    let shared = Site::mounted(&[&fake.url()]);
    assert_eq!(map(&shared.open()).unwrap_err().raw_os_error(), Some(libc::ENODEV));
    assert!(shared.log().contains("--claim or --only-writer"), "{}", shared.log());

    let sole = Site::mounted(&[&fake.url(), "--only-writer"]);
    if has_shared_mappings(&sole) {
        let (mut mapping, mut expected) = (map(&sole.open()).unwrap(), vec![0; MIB]);
        for (at, data) in [(10, noise(1, 3)), (5000, noise(2, 20_000)), (MIB - 1, vec![1])] {
            mapping[at..][..data.len()].copy_from_slice(&data);
            expected[at..][..data.len()].copy_from_slice(&data);
        }
        mapping.flush().unwrap();
        assert_same(&drive.contents(), &expected);
    }
}
