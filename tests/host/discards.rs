//! Discards of files and memory.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use farblock_tests::data::assert_same;
use farblock_tests::fixtures::discards::ranges;
use farblock_tests::raw::{Data, Sharer, command};
use farblock_tests::{MIB, Scratch, Serve, Transport, farblock};

#[test]
fn a_discard_of_several_portions_zeroes_its_ranges_and_nothing_else_as_identify_says() {
    let scratch = Scratch::new();
    for medium in [format!("path = '{}'\nsize", scratch.path("disk")), "memory".into()] {
        let target = Serve::namespace(&format!("{medium} = '1G'\nblock_size = 512")).start();
        let mut host = Sharer::connect(target.tcp(), "host");
        let mut identify = |nsid, subject| {
            host.controller
                .admin
                .execute(command(0x06, nsid, &[subject]), Data::Expect(4096))
                .into_data()
        };
        assert_eq!(identify(1, 0)[33], 0b1001, "DLFEAT");
        assert_eq!(identify(0, 6)[4..8], (1u32 << 20).to_le_bytes(), "DMRSL");

        let marks = [0, 1, 3, 127, 128, 256, 499, 500, 600, 700, 899, 900];
        marks.iter().for_each(|mark| _ = host.queue.write(mark * 2048, &[1; 512]).result());
        let list = ranges(&[(600, 300), (2, 0), (3, 497), (1, 1)]);
        host.queue.execute(command(0x09, 1, &[3, 4]), Data::InCapsule(&list)).result();
        for mark in marks {
            let kept = [0, 500, 900].contains(&mark);
            assert_eq!(
                host.queue.read(mark * 2048, 512).into_data(),
                [u8::from(kept); 512],
                "{mark}"
            );
        }
    }
}

#[test]
fn the_holes_of_an_image_free_the_targets_space() {
    let scratch = Scratch::new();
    let served = scratch.file("disk", vec![0xff; 8 * MIB]);
    let image = File::create_new(scratch.path("image")).unwrap();
    image
        .write_all_at(b"data", 5 * MIB as u64)
        .and_then(|()| image.set_len(8 * MIB as u64))
        .unwrap();
    let target = Serve::path(&served).start();
    farblock(format!("write {}", target.namespace(Transport::Tcp))).input_from(image).succeeds();
    assert_same(&fs::read(&served).unwrap(), &fs::read(scratch.path("image")).unwrap());
    assert!(fs::metadata(&served).unwrap().blocks() * 512 < MIB as u64);
}
