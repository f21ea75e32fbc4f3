//! Backing files that change under the target, or between two of its runs.

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::fixtures::backing_files::{epoch_at, first};
use farblock_tests::raw::{Data, Sharer, command};
use farblock_tests::{Scratch, Serve, Target, device, lab, sh, wait_until};

#[test]
#[ignore = "make test-guest"]
fn a_failed_flush_or_a_new_attachment_changes_the_epoch_and_each_file_system_shows_truncation() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let linear = format!("0 131072 linear {} 0", lab::DRIVE);
        let path = device::mapped("volume", &linear);
        let mut target =
            Serve::namespace(&format!("path = '{path}'\nwrite_cache = 'back'")).start();
        let mut epochs = vec![epoch_at(&target)];
        let mut restart = |target: &mut Target, meanwhile: &dyn Fn()| {
            target.kill();
            meanwhile();
            target.restart();
            let now = epoch_at(target);
            let is_new = !epochs.contains(&now);
            epochs.push(now);
            is_new
        };
        assert!(!restart(&mut target, &|| ()));
        let attach_anew = || {
            wait_until("the drive to be unlocked", || {
                device::dmsetup("remove volume").output().status.success()
            });
            device::mapped("volume", &linear);
        };
        assert!(restart(&mut target, &attach_anew));
        device::remap("volume", &format!("0 131072 flakey {} 0 0 1000", lab::DRIVE));
        let flush = command(IoOpcode::FLUSH.0, 1, &[]);
        assert_ne!(
            Sharer::connect(target.tcp(), "host").queue.execute(flush, Data::None).code(),
            0
        );
        assert!(restart(&mut target, &|| device::remap("volume", &linear)));
        target.stop();
        device::remap("volume", &format!("0 65536 linear {} 0", lab::DRIVE));
        target.restart();
        target.offline(0).says(&["32 MiB", "had 64 MiB"]);
        drop(target);

        let (xfs, memory) = (scratch.folder("xfs"), scratch.folder("tmpfs"));
        let rest = device::mapped("rest", &format!("0 1048576 linear {} 131072", lab::DRIVE));
        sh(format!("mkfs.xfs -qfK {rest}; mount {rest} {xfs}; mount -t tmpfs none {memory}"));
        for folder in [xfs, memory] {
            let mut target =
                Serve::arguments(&format!("{folder}/a {folder}/b --size 1M --allow-any-host"))
                    .start();
            sh(format!("cd {folder}; fallocate -p -o 0 -l 1M a; cp a b"));
            target.process.logs(&["namespace 2", "truncated"]);
            assert_eq!(first(&target)["active"], true, "{folder}");
            target.stop();
            sh(format!("umount {folder}"));
        }
    });
}
