//! Fused Compare and Write.

use farblock_nvme::Command;
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::tcp::memory_target;
use farblock_tests::raw::{Data, Sharer, block_command, command, fused};
use farblock_tests::{KIB, NQN, Scratch, Serve};

fn compare(start: u64, blocks: u32) -> Command {
    fused(1, block_command(IoOpcode::COMPARE, start, blocks))
}

fn write(start: u64, blocks: u32) -> Command {
    fused(2, block_command(IoOpcode::WRITE, start, blocks))
}

#[test]
fn a_pair_writes_only_if_it_matches_however_its_data_travels() {
    let target = memory_target();
    let mut host = Sharer::connect(target.tcp(), "host");
    let data = |bytes, by_r2t| if by_r2t { Data::OnRequest(bytes) } else { Data::InCapsule(bytes) };
    let versions = Vec::from_iter((0..5).map(|seed| pattern(seed, 4 * KIB)));
    let near_misses =
        Vec::from_iter(versions.iter().map(|it| [&it[..4095], &[!it[4095]]].concat()));
    host.queue.write(3, &versions[0]).result();
    for index in 0..4 {
        let (old, new) = (&versions[index], &versions[index + 1]);
        for (expected, statuses, left) in
            [(&near_misses[index], [0x285, 0x09], old), (old, [0, 0], new)]
        {
            let first = (compare(3, 8), data(expected, index & 1 != 0));
            let second = (write(3, 8), data(new, index & 2 != 0));
            assert_eq!(host.queue.statuses([first, second]), statuses, "way {index}");
            assert_same(&host.queue.read(3, 4 * KIB).into_data(), left);
        }
    }
}

#[test]
fn a_malformed_pair_is_refused_and_writes_nothing() {
    let target = memory_target();
    let mut host = Sharer::connect(target.tcp(), "host");
    let identify = host.controller.admin.execute(command(0x06, 0, &[1]), Data::Expect(4096));
    let identify = identify.into_data();
    assert_eq!((identify[522], &identify[532..534]), (1, &[7, 0][..]), "FUSES and ACWU");

    let old = |start, blocks| {
        (compare(start, blocks), Data::InCapsule(&[0; 8192][..blocks as usize * 512]))
    };
    let new = |start, blocks| {
        (write(start, blocks), Data::InCapsule(&[1; 8192][..blocks as usize * 512]))
    };
    let (queue, read) = (&mut host.queue, (block_command(IoOpcode::READ, 0, 1), Data::Expect(512)));
    assert_eq!(queue.statuses([new(0, 1)]), [0x0a], "no Compare");
    assert_eq!(queue.statuses([old(0, 1), read, new(0, 1)]), [0x0a, 0, 0x0a], "not adjacent");
    assert_eq!(queue.statuses([old(0, 1), new(1, 1)]), [0x02; 2], "other blocks");
    assert_eq!(queue.statuses([old(0, 1), new(0, 2)]), [0x02; 2], "more blocks");
    assert_eq!(queue.statuses([(fused(1, read.0), read.1), new(0, 1)]), [0x02; 2], "a Read");
    assert_eq!(queue.statuses([(fused(3, read.0), read.1)]), [0x02], "a reserved value");
    assert_eq!(queue.statuses([old(0, 9), new(0, 9)]), [0x14; 2], "above ACWU");
    assert_eq!(queue.statuses([old(16_383, 2), new(16_383, 2)]), [0x80, 0x09], "past the end");
    assert_same(&queue.read(0, 8 * KIB).into_data(), &[0; 8 * KIB]);

    assert_eq!(queue.statuses([old(5, 1), old(0, 1), new(0, 1)]), [0x0a, 0, 0], "two Compares");
    assert_same(&queue.read(0, 512).into_data(), &[1; 512]);
}

#[test]
fn no_two_commands_make_a_pair_that_ends_the_target_even_without_namespaces() {
    let empty = Serve::config(&format!("[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true"));
    for target in [empty.start(), memory_target()] {
        let mut host = Sharer::connect(target.tcp(), "host");
        let all = (0..0x20).flat_map(|opcode| [1, u32::MAX].map(|nsid| command(opcode, nsid, &[])));
        for first in all.clone() {
            host.queue.execute(first, Data::None);
            for second in all.clone() {
                let pair = [(fused(1, first), Data::None), (fused(2, second), Data::None)];
                assert!(!host.queue.statuses(pair).contains(&0), "{first:?} with {second:?}");
            }
        }
    }
}

#[test]
fn no_plain_write_gets_between_the_halves_of_a_pair() {
    let scratch = Scratch::new();
    let file = scratch.file("disk", [0; 4 * KIB]);
    let keys = format!("path = '{file}'\nblock_size = 512\nwrite_cache = 'back'");
    let target = Serve::namespace(&keys).start();
    // Queues go to the workers in turn, so each of these shares a core with only some of the others.
    let mut host = Sharer::connect(target.tcp(), "host");
    let mut others = [2, 3].map(|id| host.controller.queue(id, 8));
    for round in 0..600 {
        let [old, swapped, plain] = [0, 1, 2].map(|index| pattern(round * 3 + index, 512));
        let other = &mut others[round as usize % 2];
        host.queue.write(0, &old).result();
        host.queue.submit(compare(0, 1), Data::InCapsule(&old));
        host.queue.submit(write(0, 1), Data::InCapsule(&swapped));
        other.execute(block_command(IoOpcode::WRITE, 0, 1), Data::InCapsule(&plain)).result();
        let mut statuses = [(); 2].map(|()| host.queue.next_reply().unwrap().code());
        statuses.sort_unstable();
        assert!(matches!(statuses, [0, 0] | [0x09, 0x285]), "{statuses:x?}");
        // Either the pair came first and was overwritten, or it came second and did not match.
        assert_same(&other.read(0, 512).into_data(), &plain);
    }
}
