//! The demo, with and without RDMA, FUSE and root.

use farblock_tests::{Run, Scratch, binaries, lab, repository, sh};

fn demo() -> Run {
    Run::new(repository().join("scripts/demo"))
}

#[test]
#[ignore = "make test-guest"]
fn the_demo_uses_rdma_and_the_mount_where_it_can_and_cleans_up() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let temporary = scratch.folder("tmp");
        let run = || demo().arg(binaries()).env("TMPDIR", &temporary).succeeds().text();
        let uses_everything =
            |text: &str| text.contains("Using RDMA") && text.contains("matches, through the mount");
        let text = run();
        assert!(uses_everything(&text), "{text}");

        // As an ordinary user, with the rights and the limit that Debian gives one.
        let (home, binaries, script) =
            (scratch.folder("home"), binaries().display(), repository().join("scripts/demo"));
        let text = sh(format!(
            "cd {home}; cp {binaries}/farblock{{,d}} {} $(command -v fusermount3) .
             chmod a+rwx . ..; chmod 4755 fusermount3; chmod a+rw /dev/fuse /dev/infiniband/*
             prlimit --memlock=8388608 setpriv --reuid=nobody --regid=nogroup --clear-groups \
               env -i HOME={home} TMPDIR={home} PATH=/usr/bin ./demo .",
            script.display()
        ))
        .text();
        assert!(uses_everything(&text), "{text}");

        sh("rdma link delete rxe0; rm /dev/fuse");
        let text = run();
        assert!(text.contains("Using TCP") && text.contains("FUSE is not allowed"), "{text}");
        assert_eq!(std::fs::read_dir(temporary).unwrap().count(), 0);
    });
}
