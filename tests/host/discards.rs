//! Discards of files and memory.

use farblock_tests::fixtures::discards::ranges;
use farblock_tests::raw::{Data, Sharer, command};
use farblock_tests::{Scratch, Serve};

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
