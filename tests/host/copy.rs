//! Copy and Verify.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::copy::copy_in_model;
use farblock_tests::raw::{Data, Queue, Sharer, block_command, command, copy_sources};
use farblock_tests::{KIB, MIB, Scratch, Serve};

/// Copies `sources`, each its first block and its count, to block `to`, and gives the status.
fn copy(queue: &mut Queue, to: u64, sources: &[(u64, u32)]) -> u16 {
    let copy = command(0x19, 1, &[to as u32, (to >> 32) as u32, sources.len() as u32 - 1]);
    queue.execute(copy, Data::OnRequest(&copy_sources(sources))).code()
}

fn verify(queue: &mut Queue, start: u64, blocks: u32) -> u16 {
    queue.execute(block_command(IoOpcode::VERIFY, start, blocks), Data::None).code()
}

#[test]
fn a_copy_joins_its_sources_in_order() {
    let (scratch, mut model) = (Scratch::new(), pattern(1, 4 * MIB));
    let file = scratch.file("disk", &model);
    let target = Serve::namespace(&format!("path = '{file}'\nblock_size = 512")).start();
    let mut host = Sharer::connect(target.tcp(), "host");
    let most = Vec::from_iter((0..256).map(|index| (2000 - index * 7, 1 + index as u32 % 3)));
    for (to, sources) in [
        (8191, &[(0, 1)][..]),
        (100, &[(92, 8), (116, 8)]),
        (4001, &[(3000, 1), (7, 1500), (7, 3), (8000, 192), (1000, 513)]),
        (7000, &most),
    ] {
        assert_eq!(copy(&mut host.queue, to, sources), 0, "to block {to}");
        copy_in_model(&mut model, to, sources);
        assert_same(&fs::read(&file).unwrap(), &model);
    }
}

#[test]
fn a_refused_copy_changes_nothing() {
    let target = Serve::namespace("memory = '80M'\nblock_size = 512").start();
    let (mut host, data) = (Sharer::connect(target.tcp(), "host"), pattern(1, 64 * KIB));
    let (queue, end) = (&mut host.queue, 80 * 2048);
    queue.write(0, &data).result();
    for (to, sources, status) in [
        (0, &[(64, 8), (end - 1, 2)][..], 0x80),
        (0, &[(64, 8), (u64::MAX, 2)], 0x80),
        (end - 9, &[(0, 8), (8, 2)], 0x80),
        (u64::MAX, &[(0, 2)], 0x80),
        (0, &[(64, 8), (15, 8)], 0x187),
        (0, &[(70_000, 40_000), (70_000, 25_537)], 0x183),
    ] {
        assert_eq!(copy(queue, to, sources), status, "{sources:?} to {to}");
    }
    let one = copy_sources(&[(64, 8)]);
    for (dword, status) in [(0x100, 0x02), (1, 0x0f)] {
        let reply = queue.execute(command(0x19, 1, &[0, 0, dword]), Data::InCapsule(&one));
        assert_eq!(reply.code(), status, "dword 12 of {dword:#x}");
    }
    assert_same(&queue.read(0, data.len()).into_data(), &data);
    assert_same(&queue.read(end - 9, 9 * 512).into_data(), &[0; 9 * 512]);

    assert_eq!(copy(queue, 70_000, &[(128, 65_408), (0, 128)]), 0, "32 MiB is the limit");
    assert_same(&queue.read(70_000 + 65_408, data.len()).into_data(), &data);
}

#[test]
fn a_read_only_namespace_is_verified_but_takes_no_copy() {
    let target = Serve::namespace("memory = '40M'\nblock_size = 4096\nread_only = true").start();
    let mut host = Sharer::connect(target.tcp(), "host");
    assert_eq!(copy(&mut host.queue, 0, &[(1, 1)]), 0x20);
    for (start, blocks, status) in
        [(10_239, 1, 0), (1, 8192, 0), (0, 8193, 0x02), (10_239, 2, 0x80), (u64::MAX, 1, 0x80)]
    {
        assert_eq!(verify(&mut host.queue, start, blocks), status, "{blocks} from {start}");
    }
}
