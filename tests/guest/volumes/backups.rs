//! Exports and imports. `tests/cluster/volumes.rs` gives the same streams to Ceph.

use std::fs;

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::fixtures::volumes::*;
use farblock_tests::{HOST, KIB, MIB, Signal, run, sh, wait_until};

use super::attach;
use super::pools::Kind;

pub fn a_chain_of_backups_restores_the_same_bytes(kind: Kind) {
    let mut target = kind.make(128).start();
    let (host, path) = attach(&create(&target, "db --size 8M --block-size 4K"));
    let (disk, mut model) = (Direct::open(&path), vec![0; 8 * MIB]);
    let write_both = |model: &mut [u8], offset: usize, bytes: &[u8]| {
        disk.write(offset, bytes);
        model[offset..][..bytes.len()].copy_from_slice(bytes);
    };
    let back_up = |name: &str, options: &str| {
        target.ask(format!("snapshot create db {name}")).succeeds();
        target.ask(format!("volume export db@{name} /run/{name} {options}")).succeeds();
        fs::read(format!("/run/{name}")).unwrap()
    };
    write_both(&mut model, MIB, &pattern(1, 2 * MIB));
    let full = back_up("one", "");
    assert!((2 * MIB..2 * MIB + KIB).contains(&full.len()), "{} bytes", full.len());

    // An overwrite, a new block, zeroes over data, a discard, and a write beyond the old end.
    write_both(&mut model, MIB + 4 * KIB, &pattern(2, 4 * KIB));
    write_both(&mut model, 6 * MIB, &pattern(3, 4 * KIB));
    write_both(&mut model, 2 * MIB, &[0; 8 * KIB]);
    run(format!("blkdiscard -f -o 2560K -l 512K {path}")).succeeds();
    model[2560 * KIB..3 * MIB].fill(0);
    target.ask("volume grow db 13M").succeeds();
    model.resize(13 * MIB, 0);
    wait_until("Linux to see the new size", || {
        disk.try_read(12 * MIB, 4 * KIB).is_ok_and(|it| it == [0; 4 * KIB])
    });
    write_both(&mut model, 12 * MIB, &pattern(4, 4 * KIB));
    let changes_only = back_up("two", "--since one");
    assert!(changes_only.len() < 200 * KIB, "{} bytes", changes_only.len());
    write_both(&mut model, 0, &pattern(5, 4 * KIB));
    back_up("three", "--since db@two");
    disk.assert_holds(0, &model);
    drop((disk, host));

    // An export that is interrupted leaves no file.
    target.process.signal(Signal::STOP);
    let (mut export, parts) =
        (target.ask("volume export db@one /run/cut").spawn(), || sh("ls /run").text());
    wait_until("the export to begin", || parts().contains("cut.partial"));
    export.signal(Signal::INT);
    export.wait().exited(1).says(&["no backup"]);
    assert!(!parts().contains("cut"));
    target.process.signal(Signal::CONT);

    let import = |line: &str| target.ask(format!("volume import {line}"));
    import("copy /run/two").fails().says(&["full backup first"]);
    import("copy /run/one").succeeds();
    target.ask(format!("volume allow copy {HOST}")).succeeds();
    let before = inventory(&target);
    import("copy /run/three").fails().says(&["copy@two", "in order"]);
    let mut altered = changes_only.clone();
    altered[changes_only.len() / 2] ^= 1;
    import("copy").input(&altered).fails().says(&["damaged"]);
    assert_eq!((inventory(&target), kind.stored()), (before.clone(), before.len()));
    assert!(
        changes(&target, "volume import copy /run/two")
            && !changes(&target, "volume import copy /run/two")
    );
    write(&target, "copy", 0, &[9; 4 * KIB]);
    wait_until_idle(&target, "copy");
    import("copy /run/two").fails().says(&["differs", "--overwrite"]);
    import("copy /run/three").fails().says(&["changed since copy@two"]);
    import("copy /run/three --overwrite").succeeds();
    assert_same(&read(&target, "copy"), &model);
    assert_eq!(show(&target, "copy")["block_size"], 4 * KIB);

    // A snapshot of the right name is not the right base.
    create(&target, "other --size 8M");
    target.ask("snapshot create other one").succeeds();
    import("other /run/two").fails().says(&["another snapshot"]);

    // What a smaller snapshot has cut off must not come back when the volume grows.
    let back = target.ask("volume export copy@one --since three").succeeds().stdout;
    target.ask("snapshot delete copy one").succeeds();
    wait_until_idle(&target, "copy");
    import("copy").input(&back).succeeds();
    target.ask("volume grow copy 13M").succeeds();
    assert_same(
        &read(&target, "copy"),
        &[vec![0; MIB], pattern(1, 2 * MIB), vec![0; 10 * MIB]].concat(),
    );
}

/// Ceph's streams have ranges of any size, and a thin pool discards only whole chunks.
pub fn zeroes_of_any_size_replace_the_base(kind: Kind) {
    let (target, mut model) = (kind.make(128).start(), pattern(1, 2 * MIB));
    create(&target, "db --size 2M");
    write(&target, "db", 0, &model);
    target.ask("snapshot create db a").succeeds();
    let number = |it: usize| (it as u64).to_le_bytes();
    let mut stream = [b"rbd diff v1\nf\x01\0\0\0as", &number(2 * MIB)[..]].concat();
    for (offset, length) in [(0, 512), (1024, 512), (2048, 130 * KIB), (133 * KIB, 70 * KIB)] {
        stream.extend([&b"z"[..], &number(offset), &number(length)].concat());
        model[offset..][..length].fill(0);
    }
    stream.push(b'e');
    wait_until_idle(&target, "db");
    target.ask("volume import db --no-checksum").input(&stream).succeeds();
    assert_same(&read(&target, "db"), &model);
}
