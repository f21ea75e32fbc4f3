//! Holes in what `write` is given, and in what `read` leaves.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use fastrand::Rng;

use crate::command::{farblock, succeeded};
use crate::fake::Fake;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, noise};

/// A file with a few runs of data, and its contents.
fn image(rng: &mut Rng, bytes: usize) -> (File, Vec<u8>) {
    let (file, mut contents) = (tempfile::tempfile().unwrap(), vec![0; bytes]);
    file.set_len(bytes as u64).unwrap();
    for _ in 0..rng.usize(..4) {
        let at = rng.usize(..bytes);
        let data = noise(rng.u64(..), rng.usize(..20_000).min(bytes - at));
        file.write_all_at(&data, at as u64).unwrap();
        contents[at..][..data.len()].copy_from_slice(&data);
    }
    (file, contents)
}

#[test]
fn holes_replace_old_data_from_any_position_to_any_offset() {
    let (drive, mut rng) = (Drive::new(1, 4 * MIB, 4096), Rng::with_seed(1));
    let target = Target::serving(&[(NQN, &[&drive])]);
    for _ in 0..24 {
        let [offset, skipped, cut] = [(); 3].map(|()| rng.choice([0, 0, 100, 8192]).unwrap());
        let (mut file, contents) = image(&mut rng, 4 * MIB - offset - cut);
        let mut expected = vec![0xff; 4 * MIB];
        drive.memory.write(0, &expected);
        expected[offset..][..contents.len() - skipped].copy_from_slice(&contents[skipped..]);
        file.seek(SeekFrom::Start(skipped as u64)).unwrap();
        let mut write = farblock(&["write", &target.url(1), "--offset", &offset.to_string()]);
        succeeded(write.stdin(file).output().unwrap());
        assert_same(&drive.contents(), &expected);
    }
}

#[test]
fn a_target_without_write_zeroes_is_sent_the_holes() {
    let drive = Drive::new(1, 4 * MIB, 4096);
    drive.memory.write(0, &vec![0xff; 4 * MIB]);
    let ((file, contents), fake) = (image(&mut Rng::with_seed(2), 4 * MIB), Fake::serving(&drive));
    succeeded(farblock(&["write", &fake.url()]).stdin(file).output().unwrap());
    assert_same(&drive.contents(), &contents);
}

#[test]
fn read_leaves_holes_only_in_an_empty_file() {
    let (drive, folder) = (Drive::new(1, 4 * MIB, 512), tempfile::tempdir().unwrap());
    drive.memory.write(MIB - 100, &noise(1, 5000));
    let target = Target::serving(&[(NQN, &[&drive])]);
    for (index, (old, appends)) in [(0, false), (0, true), (4 * MIB, false)].into_iter().enumerate()
    {
        let path = folder.path().join(index.to_string());
        fs::write(&path, vec![0xff; old]).unwrap();
        let file = File::options().write(true).append(appends).open(&path).unwrap();
        succeeded(
            farblock(&["read", &target.url(1), "--offset", "1"]).stdout(file).output().unwrap(),
        );
        let mut expected = drive.contents()[1..].to_vec();
        expected.extend((old > 0).then_some(0xff));
        assert_same(&fs::read(&path).unwrap(), &expected);
        assert_eq!(fs::metadata(&path).unwrap().blocks() * 512 < MIB as u64, old == 0);
    }
}
